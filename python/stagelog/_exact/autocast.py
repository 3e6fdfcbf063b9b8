"""One policy of autocast for all devices. torch's policies for the CPU and for CUDA cast other operators."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .patches import Patches

#: These take the 16-bit type that autocast was given.
_IN_16_BITS = """
    addbmm addmm addmv addr baddbmm bmm conv1d conv2d conv3d conv_transpose1d conv_transpose2d
    conv_transpose3d convolution einsum linalg_multi_dot linalg_vecdot linear matmul mm mv prelu
    scaled_dot_product_attention
"""
_IN_FLOAT32 = """
    acos asin binary_cross_entropy binary_cross_entropy_with_logits cosh cosine_embedding_loss
    cosine_similarity cross_entropy_loss cumprod cumsum dist erfinv exp expm1 group_norm
    hinge_embedding_loss huber_loss kl_div l1_loss layer_norm linalg_matrix_norm linalg_vector_norm log log10
    log1p log2 log_softmax logsumexp margin_ranking_loss mse_loss nll_loss nll_loss2d norm poisson_nll_loss
    pow prod reciprocal rms_norm rsqrt sinh smooth_l1_loss soft_margin_loss softmax softplus sum tan
    triplet_margin_loss
"""
#: These take the widest type among their tensors.
_IN_WIDEST = "addcdiv addcmul atan2 bilinear dot index_copy index_put scatter_add tensordot vdot"

_POLICIES = {
    **dict.fromkeys(_IN_16_BITS.split(), "16 bits"),
    **dict.fromkeys(_IN_FLOAT32.split(), "float32"),
    **dict.fromkeys(_IN_WIDEST.split(), "widest"),
}
_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_internals: Any = torch._C


def install(patches: Patches) -> None:
    all_names = [
        name.removeprefix("aten::")
        for name in _internals._dispatch_get_all_op_names()
        if name.startswith("aten::")
    ]
    for key, device_type in [("AutocastCPU", "cpu"), ("AutocastCUDA", "cuda")]:
        kernels: dict[str, Callable[..., Any]] = {}
        for name in all_names:
            packet, _, overload = name.partition(".")
            if packet in _POLICIES:
                operator = getattr(getattr(torch.ops.aten, packet), overload or "default")
                if not operator._schema.is_mutable:
                    kernels[name] = functools.partial(
                        _cast_and_call, operator, _POLICIES[packet], key, device_type
                    )
            elif _internals._dispatch_has_kernel_for_dispatch_key(f"aten::{name}", key):
                kernels[name] = torch.library.fallthrough_kernel
        patches.replace_kernels(key, kernels)


def _cast_and_call(
    operator: Any, policy: str, key: str, device_type: str, /, *arguments: Any, **keywords: Any
) -> Any:
    def is_castable(value: Any) -> bool:
        return isinstance(value, Tensor) and value.dtype in _CASTABLE and value.device.type == device_type

    dtype = torch.get_autocast_dtype(device_type)
    if policy == "float32":
        dtype = torch.float32
    elif policy == "widest":
        dtype = functools.reduce(
            torch.promote_types, [value.dtype for value in arguments if is_castable(value)], dtype
        )

    def cast(value: Any) -> Any:
        if isinstance(value, list):
            return [cast(item) for item in value]
        return value.to(dtype) if is_castable(value) else value

    with _internals._ExcludeDispatchKeyGuard(_internals.DispatchKeySet(_internals._parse_dispatch_key(key))):
        return operator(*map(cast, arguments), **keywords)

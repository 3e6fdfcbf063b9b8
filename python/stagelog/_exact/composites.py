"""Operators that torch composes from others, but in another way on each device.

These run above autograd, which takes their gradients from the operators that they call.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .core.rounding import working_type
from .host_math import EXACT_MATH


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """The bias is a term of the exact sum, however the input lies in memory."""
    if bias is None or weight.dim() != 2 or bias.dim() != 1:
        result = torch.matmul(x, weight.t())
        return result if bias is None else result + bias
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    return torch.ops.aten._unsafe_view(torch.addmm(bias, rows, weight.t()), [*x.shape[:-1], len(weight)])  # type: ignore[no-any-return]


def dropout(x: Tensor, chance: float, is_training: bool) -> Tensor:
    if not 0 <= chance <= 1:
        raise RuntimeError(f"dropout probability has to be between 0 and 1, but got {chance}")
    if chance == 0 or not is_training or x.numel() == 0:
        return x
    return torch.native_dropout(x, chance, True)[0]


def dropout_in_place(x: Tensor, chance: float, is_training: bool) -> Tensor:
    result = dropout(x, chance, is_training)
    return x if result is x else x.copy_(result)


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    dropout_chance: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    dtype = query.dtype
    if not dtype == key.dtype == value.dtype:
        raise RuntimeError(
            f"query, key and value must have one dtype, but have {dtype}, {key.dtype} and {value.dtype}"
        )
    query, key, value = (tensor.to(working_type(dtype)) for tensor in (query, key, value))
    if enable_gqa:
        key, value = (
            tensor.repeat_interleave(query.shape[-3] // tensor.shape[-3], -3) for tensor in (key, value)
        )
    if scale is None:
        scale = 1 / math.sqrt(max(query.shape[-1], 1))

    scores = torch.matmul(query * scale, key.mT)
    if is_causal:
        scores = scores + scores.new_full(scores.shape[-2:], -math.inf).triu(1)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores + scores.new_zeros(mask.shape).masked_fill(~mask, -math.inf)
    elif mask is not None:
        scores = scores + mask
    shares = dropout(torch.ops.aten._safe_softmax(scores, -1), dropout_chance, True)
    return torch.matmul(shares, value).to(dtype)


def root_mean_square_norm(
    x: Tensor, shape: list[int], weight: Tensor | None = None, eps: float | None = None
) -> Tensor:
    if list(x.shape[x.dim() - len(shape) :]) != list(shape):
        raise RuntimeError(f"an input of size {list(x.shape)} does not end in the normalized_shape {shape}")
    values = x.to(working_type(x.dtype))
    mean_square = (values * values).mean(list(range(-len(shape), 0)), keepdim=True)
    result = values * torch.rsqrt(mean_square + (torch.finfo(values.dtype).eps if eps is None else eps))
    return (result if weight is None else result * weight).to(x.dtype)


def weight_norm(direction: Tensor, length: Tensor, dim: int = 0) -> Tensor:
    return direction * (length / torch.norm_except_dim(direction, 2, dim))


def embedding_bag(
    weight: Tensor,
    indices: Tensor,
    offsets: Tensor,
    scales_by_frequency: bool = False,
    mode: int = 0,
    is_sparse: bool = False,
    sample_weights: Tensor | None = None,
    has_last_offset: bool = False,
    padding_index: int | None = None,
) -> tuple[Tensor, ...]:
    """Only the first result is for the caller. The others are what torch's own gradient would need."""
    count = len(offsets) - has_last_offset
    bags = torch.bucketize(torch.arange(len(indices), device=indices.device), offsets.long(), right=True) - 1
    is_used = bags < count
    if padding_index is not None:
        is_used = is_used & (indices != padding_index % len(weight))
    rows = torch.embedding(weight, indices, -1, scales_by_frequency, is_sparse)
    if sample_weights is not None:
        rows = rows * sample_weights[:, None]
    rows = rows[is_used]
    places = bags[is_used, None].expand_as(rows)
    blank = rows.new_zeros(count, weight.shape[1])
    result = blank.scatter_reduce(0, places, rows, ("sum", "mean", "amax")[mode], include_self=False)
    return result, *(offsets.new_empty(0) for _ in range(3))


def binary_cross_entropy_of_logits(
    x: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    weight_of_yes: Tensor | None = None,
    reduction: int = 1,
) -> Tensor:
    """This is the same on each device, but torch's own formula for its gradient changes with the release."""
    logits, target = x.to(working_type(x.dtype)), target.to(working_type(x.dtype))
    of_yes = target if weight_of_yes is None else target * weight_of_yes
    log_sigmoid = torch.nn.functional.logsigmoid
    losses = (target - 1) * log_sigmoid(-logits) - of_yes * log_sigmoid(logits)
    if weight is not None:
        losses = losses * weight
    if reduction != 0:
        losses = losses.mean() if reduction == 1 else losses.sum()
    return losses.to(x.dtype)


def truncated_normal(
    x: Tensor, mean: float, std: float, a: float, b: float, generator: torch.Generator | None = None
) -> Tensor:
    """This stands in for the body of `trunc_normal_`, whose method changes with torch's release."""
    if x.is_meta:
        return x
    width = std * math.sqrt(2)
    low, high = (EXACT_MATH.erf((limit - mean) / width) for limit in (a, b))
    with torch.no_grad():
        values = torch.empty_like(x, dtype=working_type(x.dtype)).uniform_(low, high, generator=generator)
        # The least value of a wide range would be -1, whose inverse is infinite.
        values = values.clamp_min(-1 + torch.finfo(values.dtype).eps / 2).erfinv()
        return x.copy_((values * width + mean).clamp(a, b))


KERNELS: dict[str, Callable[..., Any]] = {
    "linear": linear,
    "dropout": dropout,
    "dropout_": dropout_in_place,
    "scaled_dot_product_attention": attention,
    "embedding_bag": embedding_bag,
    "embedding_bag.padding_idx": embedding_bag,
    "rms_norm": root_mean_square_norm,
    "_weight_norm": weight_norm,
}
#: These are no composites in torch. Above autograd, they take the place of its formula for their gradient.
KERNELS_OF_AUTOGRAD: dict[str, Callable[..., Any]] = {
    "binary_cross_entropy_with_logits": binary_cross_entropy_of_logits,
}

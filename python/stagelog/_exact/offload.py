"""Has a GPU compute the rules of a program whose tensors are on the CPU."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from .rules.table import computes

#: `native_batch_norm` writes to these arguments, although its schema does not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


def compute_on(
    device: torch.device, compute: Callable[..., Any], operator: Any, args: Any, kwargs: Any
) -> Any:
    """Runs a rule on copies of its tensors on `device`, and brings back all that it has made or changed."""
    if operator.namespace != "aten" or not computes(operator):
        return compute(*args, **kwargs)
    originals: dict[int, Tensor] = {}

    def send(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        copy = _copy_with_strides(value, device)
        originals[id(copy)] = value
        return copy

    def fetch(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return originals[id(value)] if id(value) in originals else value.cpu()

    with torch._C.DisableTorchFunction():
        sent_args, sent_kwargs = tree_map(send, (args, kwargs))
        results = compute(*sent_args, **sent_kwargs)
        for position, declared in enumerate(operator._schema.arguments):
            is_written = declared.alias_info is not None and declared.alias_info.is_write
            if is_written or declared.name in _RUNNING_STATISTICS:
                sent = sent_args[position] if position < len(sent_args) else sent_kwargs.get(declared.name)
                for copy in [leaf for leaf in tree_leaves(sent) if isinstance(leaf, Tensor)]:
                    original = originals[id(copy)]
                    (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
        return tree_map(fetch, results)


def _copy_with_strides(tensor: Tensor, device: torch.device) -> Tensor:
    """The layout of a result follows that of the operands, so that must not change on the way."""
    if tensor.numel() == 0:
        return tensor.to(device, copy=True)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([extent], [1]).to(device, copy=True).as_strided(tensor.shape, tensor.stride())

"""Brings an operator's arguments into the form in which the core takes them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.blocks import block_elements, fill_in_blocks
from ..core.rounding import convert, narrow, rounded, scalar, working_type
from ..refusal import refuse


def common_type(*operands: Any) -> torch.dtype:
    """Returns the type of a result, by torch's rules of promotion. The first operand may be a number."""
    tensors = [operand for operand in operands if isinstance(operand, Tensor)]
    leader = max(tensors, key=lambda tensor: tensor.dim() > 0)
    types = [torch.result_type(leader, operand) for operand in operands if operand is not None]
    return functools.reduce(torch.promote_types, types)


def float_type(*operands: Any) -> torch.dtype:
    dtype = common_type(*operands)
    return dtype if dtype.is_floating_point else torch.get_default_dtype()


def device_of(operands: Sequence[Any]) -> torch.device:
    """A tensor with no axes may be on the CPU while the others are not."""
    devices = [operand.device for operand in operands if isinstance(operand, Tensor)]
    return max(devices, key=lambda device: device.type != "cpu")


def as_operand(operand: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns a tensor or number as a float tensor whose values the working type of `dtype` can hold."""
    if not isinstance(operand, Tensor):
        return torch.full((), scalar(operand, dtype), dtype=working_type(dtype), device=device)
    tensor = operand
    if not tensor.is_floating_point() or tensor.dtype == torch.float64:
        tensor = tensor.to(working_type(dtype))
    return tensor.to(device) if tensor.dim() == 0 else tensor


def elementwise(
    formula: Callable[..., Tensor], dtype: torch.dtype, *operands: Any, is_wide: bool = True
) -> Tensor:
    """Applies a formula to broadcast operands in float64, or in the working type, and rounds the result."""
    device = device_of(operands)
    tensors = [as_operand(operand, dtype, device) for operand in operands]
    formula_type = torch.float64 if is_wide else working_type(dtype)
    expanded = torch.broadcast_tensors(*tensors)
    shape = expanded[0].shape
    if math.prod(shape) <= block_elements(device):
        return _own(rounded(formula(*[tensor.to(formula_type) for tensor in tensors]), dtype), tensors, shape)

    # As in stock torch, the result lies in memory as the first operand of its shape does.
    result = _empty_result(tensors, shape, dtype)
    axes = sorted(range(len(shape)), key=lambda axis: -result.stride()[axis])
    aligned = [tensor[(None,) * (len(shape) - tensor.dim())].permute(axes) for tensor in tensors]
    fill_in_blocks([result.permute(axes)], formula, aligned, len(shape), formula_type)
    return result


def _empty_result(operands: list[Tensor], shape: torch.Size, dtype: torch.dtype) -> Tensor:
    for operand in operands:
        if operand.shape == shape and 0 not in operand.stride():
            return torch.empty_like(operand, dtype=dtype)
    return operands[0].new_empty(shape, dtype=dtype)


def _own(result: Tensor, operands: list[Tensor], shape: torch.Size) -> Tensor:
    """Gives a small result the layout of a large one, since a later reshape may depend on that."""
    if result.shape == shape and all(tensor.is_contiguous() for tensor in [result, *operands]):
        return result
    return _empty_result(operands, shape, result.dtype).copy_(result)


def axis_of(tensor: Tensor, dim: int) -> int:
    count = max(tensor.dim(), 1)
    if not -count <= dim < count:
        raise IndexError(
            f"Dimension out of range (expected to be in range of [{-count}, {count - 1}], but got {dim})"
        )
    return dim % count


def for_each_axis(axes: int, given: int | Sequence[int]) -> list[int]:
    """Spells out a setting that was given once for all axes."""
    listed = [given] if isinstance(given, int) else list(given)
    return listed * axes if len(listed) == 1 else listed


class Rows:
    """A tensor whose reduced axes have been moved to the end, in their order."""

    def __init__(self, tensor: Tensor, dims: int | Sequence[int] | None, keepdim: bool = False) -> None:
        listed = [dims] if isinstance(dims, int) else dims or range(tensor.dim())
        reduced = sorted({axis_of(tensor, dim) for dim in listed}) if tensor.dim() else []
        kept = [axis for axis in range(tensor.dim()) if axis not in reduced]
        self.order = [*kept, *reduced]
        self.view = tensor.permute(self.order)
        #: How many axes lead to a row.
        self.axes = len(kept)
        self.length = math.prod(self.view.shape[self.axes :])
        self._result_shape = [
            1 if axis in reduced else size
            for axis, size in enumerate(tensor.shape)
            if keepdim or axis in kept
        ]

    def result(self, one_for_each_row: Tensor) -> Tensor:
        return one_for_each_row.reshape(self._result_shape)

    def reduce(self, formula: Callable[[Tensor], Any], *dtypes: torch.dtype) -> list[Tensor]:
        """`formula` is given whole rows in float64, and returns their results with all axes kept."""
        shape = [*self.view.shape[: self.axes], *[1] * (self.view.dim() - self.axes)]
        outputs = [self.view.new_empty(shape, dtype=dtype) for dtype in dtypes]
        fill_in_blocks(outputs, formula, [self.view], self.axes)
        return [self.result(output) for output in outputs]


def as_type(tensor: Tensor, dtype: torch.dtype | None) -> Tensor:
    """Converts the input of an operator that was given a `dtype`."""
    return tensor if dtype is None else convert(tensor, dtype)


def at_most_32_bits(what: str, *tensors: Tensor) -> torch.dtype:
    """Returns the one float type of the factors of a product. Two float64 have no exact product."""
    dtype = tensors[0].dtype
    if any(tensor.dtype != dtype for tensor in tensors):
        types = " and ".join(str(tensor.dtype) for tensor in tensors)
        raise RuntimeError(f"the operands of {what} must have the same dtype, but got {types}")
    if dtype == torch.float64 or not dtype.is_floating_point:
        refuse(f"{what} in {str(dtype).removeprefix('torch.')}")
    return dtype


def as_number(number: Any, like: Tensor) -> Tensor:
    """Returns a number or a tensor in the very type of `like`, as a comparison takes it."""
    return narrow(as_operand(number, like.dtype, like.device), like.dtype)

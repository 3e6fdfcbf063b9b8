"""Operators that write to places which an index names, and may name twice.

Values that are added to one place make an exact sum with what was there. Of values that are put in one
place, the last one stays.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..core import order
from ..core.blocks import block_elements
from ..core.rounding import HALVES, bits_of, canonical, convert, divide, rounded, wide
from ..core.sums import exact_sums
from ..refusal import refuse
from .elementwise import multiply
from .operands import as_number, axis_of
from .reductions import norm
from .table import rule


@rule("gather", takes_any_type=True)
def gather(x: Tensor, dim: int, index: Tensor, *, sparse_grad: bool = False) -> Tensor:
    """Some of torch's kernels take a 16-bit float through float32 here, which changes a NaN."""
    if x.dtype in HALVES:
        return bits_of(x).gather(dim, index).view(x.dtype)
    return x.gather(dim, index)


def add_at(table: Tensor, rows: Tensor, terms: Tensor) -> Tensor:
    """Adds each row of `terms` to the row of `table` that `rows` names, in place."""
    if terms.numel() == 0:
        return table
    if rows.min() < 0 or rows.max() >= len(table):
        raise IndexError("index out of range in self")
    if not table.is_floating_point():
        return table.index_add_(0, rows, terms)
    # Only the rows that are named take part, which are few in the gradient of an embedding.
    named, slots = rows.unique(return_inverse=True)
    slots = torch.cat([torch.arange(len(named), device=rows.device), slots])

    def add_up(digits: Tensor) -> Tensor:
        if digits.shape[1] == 1:
            return digits.new_zeros(len(named)).index_add_(0, slots, digits[:, 0])[:, None]
        return digits.new_zeros(len(named), digits.shape[1]).index_add_(0, slots, digits)

    width = max(block_elements(table.device) // len(slots), 16)
    for columns, their_terms in zip(table.split(width, 1), terms.split(width, 1), strict=True):
        all_terms = torch.cat([wide(columns[named]), wide(their_terms)])
        columns[named] = exact_sums(all_terms, add_up, len(slots), table.dtype)
    return table


def _put_at(table: Tensor, rows: Tensor, values: Tensor) -> Tensor:
    named, slots = rows.unique(return_inverse=True)
    numbers = torch.arange(len(rows), device=rows.device)
    latest = torch.zeros_like(named).scatter_reduce_(0, slots, numbers, "amax")
    return table.index_copy_(0, named.long(), values[latest.long()])


def _dense_copy(x: Tensor) -> Tensor:
    return x.clone(memory_format=torch.contiguous_format)


def _write_elements(x: Tensor, places: Tensor, values: Tensor, accumulates: bool) -> Tensor:
    """Returns a copy of `x` in which `values` are written to `places`, which count its elements."""
    if values.dtype != x.dtype:
        raise RuntimeError(f"the values are {values.dtype}, and their destination is {x.dtype}")
    result = _dense_copy(x)
    write = add_at if accumulates else _put_at
    write(result.view(-1, 1), places.flatten(), values.to(x.device).expand(places.shape).reshape(-1, 1))
    return result


def _write_slices(x: Tensor, dim: int, index: Tensor, source: Tensor, accumulates: bool) -> Tensor:
    axis = axis_of(x, dim)
    table, slices = (torch.atleast_1d(tensor).movedim(axis, 0) for tensor in (x, source))
    if slices.shape != (index.numel(), *table.shape[1:]) or source.dtype != x.dtype:
        raise RuntimeError(
            f"a {source.dtype} source of size {list(source.shape)} does not fit the index and self"
        )
    table = _dense_copy(table)
    width = math.prod(table.shape[1:])
    write = add_at if accumulates else _put_at
    write(table.view(len(table), width), index.flatten().long(), slices.reshape(len(slices), width))
    return table.movedim(0, axis).reshape(x.shape).contiguous()


@rule("index_add", is_native_on_integers=True)
def index_add(x: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Any = 1) -> Tensor:
    return _write_slices(x, dim, index, source if alpha == 1 else multiply(source, alpha), accumulates=True)


@rule("index_copy")
def index_copy(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return _write_slices(x, dim, index, source, accumulates=False)


def _offsets_along_axes(x: Tensor) -> list[Tensor]:
    """Returns, for each axis, what a coordinate adds to an element's number. All have the shape of `x`."""
    offsets = []
    for axis, size in enumerate(x.shape):
        along_axis = torch.arange(size, device=x.device) * math.prod(x.shape[axis + 1 :])
        offsets.append(along_axis.reshape(size, *[1] * (x.dim() - axis - 1)).expand(x.shape))
    return offsets


@rule("index_put", "_unsafe_index_put")
def index_put(x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False) -> Tensor:
    return index_put_in_place(_dense_copy(x), indices, values, accumulate)


@rule("index_put_", "_index_put_impl_")
def index_put_in_place(
    x: Tensor, indices: list[Tensor | None], values: Tensor, accumulate: bool = False, _unsafe: bool = False
) -> Tensor:
    aten: Any = torch.ops.aten
    if values.numel() == 1 and values.dtype != x.dtype:
        values = convert(values, x.dtype)
    are_masks = all(index is None or index.dtype == torch.bool for index in indices)
    has_one_mask = are_masks and sum(index is not None for index in indices) == 1
    if not accumulate and (has_one_mask or values.numel() == 1):
        return aten.index_put_.default(x, indices, values)  # type: ignore[no-any-return]
    places = sum(aten.index.Tensor(offsets, indices) for offsets in _offsets_along_axes(x))
    assert isinstance(places, Tensor)
    while values.dim() > places.dim() and len(values) == 1:
        values = values[0]
    return x.copy_(_write_elements(x, places, values, accumulate))


@rule("put")
def put(x: Tensor, index: Tensor, source: Tensor, accumulate: bool = False) -> Tensor:
    places = index.flatten()
    return _write_elements(x, places + (places < 0) * x.numel(), source.flatten(), accumulate)


def _scattered(x: Tensor, dim: int, index: Tensor, source: Any) -> tuple[Tensor, Tensor]:
    """Returns the numbers of the elements that a scatter writes to, and the values."""
    if index.numel() == 0:
        return index.flatten().long(), x.new_empty(0)
    index = torch.atleast_1d(index)
    places = sum(offsets.gather(dim, index) for offsets in _offsets_along_axes(torch.atleast_1d(x)))
    assert isinstance(places, Tensor)
    if isinstance(source, Tensor):
        return places, torch.atleast_1d(source)[tuple(map(slice, index.shape))]
    return places, as_number(source, x) if x.is_floating_point() else x.new_full((), source)


@rule("scatter")
def scatter(x: Tensor, dim: int, index: Tensor, source: Any, *, reduce: str | None = None) -> Tensor:
    if reduce not in (None, "add"):
        refuse(f"aten.scatter with reduce={reduce!r}")
    return _write_elements(x, *_scattered(x, dim, index, source), accumulates=reduce == "add")


@rule("scatter_add", is_native_on_integers=True)
def scatter_add(x: Tensor, dim: int, index: Tensor, source: Tensor) -> Tensor:
    return scatter(x, dim, index, source, reduce="add")


@rule("scatter_reduce", is_native_on_integers=True)
def scatter_reduce(
    x: Tensor, dim: int, index: Tensor, source: Tensor, reduce: str, *, include_self: bool = True
) -> Tensor:
    if reduce == "amin":
        return canonical(-scatter_reduce(-x, dim, index, -source, "amax", include_self=include_self))
    if reduce == "amax":
        keys = order.keys_of(x).scatter_reduce(
            dim, index, order.keys_of(source), "amax", include_self=include_self
        )
        return order.values_of(keys, x.dtype)
    if reduce not in ("sum", "mean"):
        refuse(f"aten.scatter_reduce with reduce={reduce!r}")
    counts = torch.zeros_like(x, dtype=torch.int64).scatter_add(
        dim, index, torch.ones_like(index, dtype=torch.int64)
    )
    sums = scatter_add(x if include_self else x.masked_fill(counts > 0, 0.0), dim, index, source)
    if reduce == "sum":
        return sums
    return rounded(divide(wide(sums), (counts + int(include_self)).clamp_min(1).double()), x.dtype)


@rule("embedding_dense_backward")
def embedding_backward(
    grad: Tensor, indices: Tensor, count: int, padding_index: int, scales_by_frequency: bool
) -> Tensor:
    rows = indices.flatten().long()
    width = grad.shape[-1]
    result = add_at(grad.new_zeros(count, width), rows, grad.reshape(len(rows), width))
    if scales_by_frequency:
        frequencies = rows.bincount(minlength=count).clamp_min(1)
        result = rounded(divide(wide(result), frequencies.double()[:, None]), grad.dtype)
    if padding_index >= 0:
        result[padding_index] = 0
    return result


@rule("embedding_renorm_")
def limit_norms(weight: Tensor, indices: Tensor, limit: float, exponent: float) -> Tensor:
    rows = indices.unique().long()
    lengths = wide(norm(weight[rows], exponent, [1], True))
    scales = torch.where(lengths > limit, divide(limit, lengths + 1e-7), 1.0)
    weight[rows] = rounded(wide(weight[rows]) * scales, weight.dtype)
    return weight


def _gradient_of_picking(grad: Tensor, shape: list[int], pick: Any) -> Tensor:
    """Returns the gradient of an operator that only picks elements. `pick` does that to their numbers."""
    numbers = torch.arange(math.prod(shape), device=grad.device).view(shape)
    return _write_elements(grad.new_zeros(shape), pick(numbers), grad, accumulates=True)


@rule("unfold_backward")
def unfold_backward(grad: Tensor, shape: list[int], dim: int, size: int, step: int) -> Tensor:
    return _gradient_of_picking(grad, shape, lambda numbers: numbers.unfold(dim, size, step))


def _add_padding_rule(name: str) -> None:
    pad = getattr(torch.ops.aten, name)

    @rule(f"{name}_backward")
    def backward(grad: Tensor, x: Tensor, padding: list[int]) -> Tensor:
        return _gradient_of_picking(
            grad, list(x.shape), lambda numbers: pad(numbers.double(), padding).long()
        )


for _axes in (1, 2, 3):
    _add_padding_rule(f"reflection_pad{_axes}d")
    _add_padding_rule(f"replication_pad{_axes}d")


@rule("col2im")
def fold_patches(patches: Tensor, size: list[int], kernel: list[int], *geometry: list[int]) -> Tensor:
    shape = [*patches.shape[:-2], patches.shape[-2] // math.prod(kernel), *size]
    # The elements count from 1, so that the padding falls on a spare element 0.
    numbers = torch.arange(1, math.prod(shape) + 1, dtype=torch.float64, device=patches.device).view(shape)
    places = torch.ops.aten.im2col(numbers, kernel, *geometry).long()
    return (
        _write_elements(patches.new_zeros(numbers.numel() + 1), places, patches, accumulates=True)[1:]
        .view(shape)
        .clone()
    )

"""Sums, means, moments, norms and scans."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..core import functions, order
from ..core.blocks import fill_in_blocks
from ..core.products import Factor, product
from ..core.rounding import divide, rounded, wide, working_type
from ..core.sums import exact_sums, fold
from .operands import Rows, as_type, axis_of, elementwise, float_type
from .table import rule

Dims = int | list[int] | None

#: Short sums are often exactly between two floats, which no estimate decides.
_SHORTEST_ESTIMATED_SUM = 32


def _sums(rows: Rows, dtype: torch.dtype) -> Tensor:
    view = rows.view
    if view.dtype != torch.float64 and rows.length >= _SHORTEST_ESTIMATED_SUM:
        ones = view.new_ones(()).expand(1, 1, *view.shape[rows.axes :])
        return rows.result(product(Factor(view[None, None], rows.axes + 1), Factor(ones), dtype))

    def add_rows(block: Tensor) -> Tensor:
        terms = block.reshape(math.prod(block.shape[: rows.axes]), rows.length)
        sums = exact_sums(terms, lambda digits: digits.sum(1), rows.length, dtype)
        return sums.reshape([*block.shape[: rows.axes], *[1] * (block.dim() - rows.axes)])

    return rows.reduce(add_rows, dtype)[0]


@rule("sum", is_native_on_integers=True)
def total(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    x = as_type(x, dtype)
    if not x.is_floating_point():
        return torch.sum(x, dims, keepdim, dtype=dtype)
    return _sums(Rows(x, dims, keepdim), x.dtype)


@rule("nansum", is_native_on_integers=True)
def total_without_nan(
    x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    return total(x.masked_fill(x.isnan(), 0), dims, keepdim, dtype=dtype)


@rule("trace", is_native_on_integers=True)
def trace(x: Tensor) -> Tensor:
    return total(x.diagonal())


@rule("mean")
def mean(x: Tensor, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor:
    x = as_type(x, dtype)
    if not x.is_floating_point():
        raise RuntimeError(f"mean(): the input must be a floating point tensor, and is {x.dtype}")
    rows = Rows(x, dims, keepdim)
    return rows.reduce(lambda block: divide(fold(block, rows.axes), rows.length), x.dtype)[0]


def _moments(x: Tensor, dims: Dims, correction: Any, keepdim: bool, takes_root: bool) -> list[Tensor]:
    rows = Rows(x, dims, keepdim)
    freedom = max(rows.length - (1 if correction is None else correction), 0)

    def formula(block: Tensor) -> tuple[Tensor, Tensor]:
        centre = divide(fold(block, rows.axes), rows.length)
        variance = divide(fold((block - centre).square_(), rows.axes), freedom)
        return functions.sqrt(x.dtype, variance) if takes_root else variance, centre

    return rows.reduce(formula, x.dtype, x.dtype)


@rule("var_mean.correction")
def variance_and_mean(
    x: Tensor, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    return tuple(_moments(x, dims, correction, keepdim, takes_root=False))


@rule("std_mean.correction")
def deviation_and_mean(
    x: Tensor, dims: Dims = None, *, correction: Any = None, keepdim: bool = False
) -> tuple[Tensor, ...]:
    return tuple(_moments(x, dims, correction, keepdim, takes_root=True))


@rule("var.correction")
def variance(*arguments: Any, **keywords: Any) -> Tensor:
    return variance_and_mean(*arguments, **keywords)[0]


@rule("std.correction")
def deviation(*arguments: Any, **keywords: Any) -> Tensor:
    return deviation_and_mean(*arguments, **keywords)[0]


@rule("linalg_vector_norm", "norm")
def norm(
    x: Tensor, ord: Any = 2, dims: Dims = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    x = as_type(x, dtype)
    rows = Rows(x, dims, keepdim)
    exponent = 2 if ord is None else ord

    def formula(block: Tensor) -> Tensor:
        if exponent == 2:
            return functions.sqrt(x.dtype, fold(block * block, rows.axes))
        if exponent in (0, 1):
            return fold(block.abs() if exponent else (block != 0).double(), rows.axes)
        if math.isinf(exponent):
            return fold(block.abs(), rows.axes, order.maximum if exponent > 0 else order.minimum)
        powers = functions.power(x.dtype, block.abs(), block.new_full((), exponent))
        return functions.power(x.dtype, fold(powers, rows.axes), block.new_full((), 1 / exponent))

    return rows.reduce(formula, x.dtype)[0]


@rule("_foreach_norm")
def norms(tensors: list[Tensor], ord: Any = 2, dtype: torch.dtype | None = None) -> list[Tensor]:
    return [norm(x, ord, dtype=dtype) for x in tensors]


@rule("dist")
def distance(x: Tensor, other: Tensor, ord: Any = 2) -> Tensor:
    return norm(elementwise(torch.sub, float_type(x, other), x, other), ord)


@rule("prod", is_native_on_integers=True)
def product_of_all(
    x: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: torch.dtype | None = None
) -> Tensor:
    x = as_type(x, dtype)
    rows = Rows(x, dim, keepdim)
    return rows.reduce(lambda block: fold(block, rows.axes, torch.mul), x.dtype)[0]


def largest_in_rows(block: Tensor, row_axes: int) -> Tensor:
    """Returns each row's maximum. Its NaN may be any, and its zero is +0."""
    row = tuple(range(row_axes, block.dim()))
    return block.amax(row, keepdim=True) + 0.0 if row else block + 0.0


@rule("logsumexp")
def logarithm_of_sum(x: Tensor, dims: Dims, keepdim: bool = False) -> Tensor:
    x = as_type(x, float_type(x))
    rows = Rows(x, dims, keepdim)
    if rows.length == 0:
        return rows.result(x.new_full(rows.view.shape[: rows.axes], -math.inf))

    def formula(block: Tensor) -> Tensor:
        shift = largest_in_rows(block, rows.axes).nan_to_num(math.nan, 0.0, 0.0)
        return shift + functions.log(x.dtype, fold(functions.exp(x.dtype, block - shift), rows.axes))

    return rows.reduce(formula, x.dtype)[0]


def _scan(x: Tensor, dim: int, formula: Any) -> Tensor:
    """`formula` is given float64 rows that run along `dim`."""
    result = torch.empty_like(x, memory_format=torch.contiguous_format)
    axis = axis_of(x, dim)
    rows, result_rows = (torch.atleast_1d(tensor).movedim(axis, -1) for tensor in (x, result))
    fill_in_blocks([result_rows], formula, [rows], rows.dim() - 1)
    return result


@rule("cumsum", is_native_on_integers=True)
def running_sum(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    x = as_type(x, dtype)
    if not x.is_floating_point():
        return torch.cumsum(x, dim, dtype=dtype)
    return _scan(
        x, dim, lambda rows: exact_sums(rows, lambda digits: digits.cumsum(-1), rows.shape[-1], x.dtype)
    )


@rule("cumprod", is_native_on_integers=True)
def running_product(x: Tensor, dim: int, *, dtype: torch.dtype | None = None) -> Tensor:
    def by_doubling(rows: Tensor) -> Tensor:
        reach = 1
        while reach < rows.shape[-1]:
            rows = torch.cat([rows[..., :reach], rows[..., reach:] * rows[..., :-reach]], -1)
            reach *= 2
        return rows

    return _scan(as_type(x, dtype), dim, by_doubling)


def total_as(x: Tensor, dims: Dims, dtype: torch.dtype) -> Tensor:
    """Returns exact sums in `dtype`, for the gradient of a parameter whose type is not that of `x`."""
    return rounded(wide(_sums(Rows(x, dims), working_type(dtype))), dtype)

"""Extremes, sorting and selection. Of equal elements, the one with the lowest index always comes first."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..core import order
from ..core.rounding import canonical
from .indexing import gather
from .operands import Rows
from .table import rule

Picked = tuple[Tensor, Tensor]


@rule("amax", "max.default", "max.unary_out", is_native_on_integers=True)
def largest(x: Tensor, dims: Any = (), keepdim: bool = False) -> Tensor:
    return order.values_of(order.keys_of(x).amax(dims, keepdim), x.dtype)


@rule("amin", "min.default", "min.unary_out", is_native_on_integers=True)
def smallest(x: Tensor, dims: Any = (), keepdim: bool = False) -> Tensor:
    return canonical(-largest(-x, dims, keepdim))


@rule("aminmax", is_native_on_integers=True)
def smallest_and_largest(x: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Picked:
    dims = () if dim is None else dim
    return smallest(x, dims, keepdim), largest(x, dims, keepdim)


# torch documents that `argmax` and `argmin` return the first of equal elements.
@rule("argmax", is_native_on_integers=True)
def place_of_largest(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return order.tied_keys_of(x).argmax(dim, keepdim)


@rule("argmin", is_native_on_integers=True)
def place_of_smallest(x: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    return place_of_largest(-x, dim, keepdim)


def _picked(x: Tensor, dim: int, places: Tensor, keepdim: bool = True) -> Picked:
    places = places.contiguous()
    values = gather(x, dim, places)
    return (values, places) if keepdim else (values.squeeze(dim), places.squeeze(dim))


@rule("max.dim", "max.dim_max", is_native_on_integers=True)
def largest_with_place(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    return _picked(x, dim, place_of_largest(x, dim, True), keepdim)


@rule("min.dim", "min.dim_min", is_native_on_integers=True)
def smallest_with_place(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    return _picked(x, dim, place_of_smallest(x, dim, True), keepdim)


def _sorted_places(x: Tensor, dim: int, descending: bool) -> Tensor:
    return order.tied_keys_of(x).argsort(stable=True, dim=dim, descending=descending)


def _stretch(places: Tensor, dim: int, start: int, count: int) -> Tensor:
    if start < 0 or start + count > (places.shape[dim] if places.dim() else 1):
        raise RuntimeError("selected index k out of range")
    return places.narrow(dim, start, count) if places.dim() else places


@rule("sort")
def sort(x: Tensor, dim: int = -1, descending: bool = False, *, stable: bool | None = None) -> Picked:
    return _picked(x, dim, _sorted_places(x, dim, descending))


@rule("topk")
def top(x: Tensor, count: int, dim: int = -1, largest: bool = True, _sorted: bool = True) -> Picked:
    return _picked(x, dim, _stretch(_sorted_places(x, dim, largest), dim, 0, count))


@rule("kthvalue")
def kth_smallest(x: Tensor, rank: int, dim: int = -1, keepdim: bool = False) -> Picked:
    return _picked(x, dim, _stretch(_sorted_places(x, dim, False), dim, rank - 1, 1), keepdim)


@rule("median.dim", "median.dim_values")
def median_with_place(x: Tensor, dim: int, keepdim: bool = False) -> Picked:
    _, places = kth_smallest(x, (Rows(x, dim).length + 1) // 2, dim, True)
    # A NaN is the median of any row that has one.
    is_nan = x.isnan()
    places = torch.where(is_nan.any(dim, keepdim=True), is_nan.byte().argmax(dim, keepdim=True), places)
    return _picked(x, dim, places, keepdim)


@rule("median.default")
def median(x: Tensor) -> Tensor:
    return median_with_place(x.flatten(), 0)[0] if x.numel() else x.new_full((), math.nan)


def _running_extreme(x: Tensor, dim: int, keys: Tensor) -> Picked:
    """As in stock torch, the last of equal elements is taken here."""
    if x.dim() == 0:
        return x.clone(), torch.zeros_like(x, dtype=torch.int64)
    is_record = keys.cummax(dim).values == keys
    numbers = torch.ones_like(x, dtype=torch.int64).cumsum(dim) - 1
    return _picked(x, dim, (numbers * is_record).cummax(dim).values)


@rule("cummax")
def running_maximum(x: Tensor, dim: int) -> Picked:
    return _running_extreme(x, dim, order.tied_keys_of(x))


@rule("cummin")
def running_minimum(x: Tensor, dim: int) -> Picked:
    return _running_extreme(x, dim, order.tied_keys_of(-x if x.is_floating_point() else ~x))


@rule("_unique2", is_native_on_integers=True)
def distinct(
    x: Tensor, _sorted: bool = True, wants_inverse: bool = False, wants_counts: bool = False
) -> tuple[Tensor, ...]:
    """The two zeros count as +0, and all NaN as one."""
    keys, inverse, counts = torch.ops.aten._unique2(order.tied_keys_of(x), True, wants_inverse, wants_counts)
    return order.values_of(keys, x.dtype), inverse, counts

"""Compares floats as integers.

Kernels disagree on the greater of +0 and -0, and on which NaN they hand on. An integer has no such cases, so
its maximum and its stable order are the same everywhere.
"""

from __future__ import annotations

import torch
from torch import Tensor

from .rounding import bits_of, canonical


def keys_of(values: Tensor) -> Tensor:
    """Returns integers in the order of the values, with -0 before +0, and NaN last."""
    if not values.is_floating_point():
        return values
    return _flip_negatives(bits_of(canonical(values.clone())))


def tied_keys_of(values: Tensor) -> Tensor:
    """Returns keys that are equal for the two zeros, as they are in a sort."""
    return keys_of(values + 0.0) if values.is_floating_point() else values


def values_of(keys: Tensor, dtype: torch.dtype) -> Tensor:
    return _flip_negatives(keys).view(dtype) if dtype.is_floating_point else keys


def _flip_negatives(bits: Tensor) -> Tensor:
    """A negative float's bits grow with its magnitude, so all but its sign are inverted."""
    limits = torch.iinfo(bits.dtype)
    return bits ^ ((bits >> (limits.bits - 1)) & limits.max)


def maximum(first: Tensor, second: Tensor) -> Tensor:
    return values_of(torch.maximum(keys_of(first), keys_of(second)), first.dtype)


def minimum(first: Tensor, second: Tensor) -> Tensor:
    # By way of the maximum, a NaN wins here too.
    return -maximum(-first, -second)

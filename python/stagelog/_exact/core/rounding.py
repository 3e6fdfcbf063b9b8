"""Converts between types, and finds the elements that an estimate does not decide."""

from __future__ import annotations

import math
import struct
from typing import Any

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)
FLOATS = (*HALVES, torch.float32, torch.float64)
#: The largest relative error of one float64 operation.
UNIT_ROUNDOFF = 2.0**-53

_INTEGERS_BY_SIZE = {2: torch.int16, 4: torch.int32, 8: torch.int64}
_NAN_BITS = {torch.float16: 0x7E00, torch.bfloat16: 0x7FC0}
_LARGEST_DOUBLE_IN_INT64 = 2.0**63 - 1024


def working_type(dtype: torch.dtype) -> torch.dtype:
    """An operator on 16-bit floats is the float32 operator, with its result rounded once more."""
    return torch.float64 if dtype == torch.float64 else torch.float32


def bits_of(values: Tensor) -> Tensor:
    return values.view(_INTEGERS_BY_SIZE[values.element_size()])


def wide(values: Tensor) -> Tensor:
    """Returns the same values in float64, which holds all other floats exactly."""
    return values.to(torch.float64)


def narrow(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds to `dtype`. Devices disagree on whether the way to 16 bits leads through float32, so it does."""
    if dtype in HALVES and values.dtype != dtype:
        values = values.to(torch.float32)
    return values.to(dtype)


def canonical(values: Tensor) -> Tensor:
    """Makes each NaN the positive, quiet one with no payload, in place. Each processor has its own NaN."""
    if values.dtype in HALVES:
        bits_of(values).masked_fill_(values.isnan(), _NAN_BITS[values.dtype])
    elif values.is_floating_point():
        values.nan_to_num_(math.nan, math.inf, -math.inf)
    return values


def rounded(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Turns a temporary into an operator's result."""
    return canonical(narrow(values, dtype))


def convert(values: Tensor, dtype: torch.dtype) -> Tensor:
    """Converts from any real type to any other."""
    if values.dtype == dtype:
        return values
    if dtype.is_floating_point:
        return rounded(values, dtype)
    if not values.is_floating_point() or dtype == torch.bool:
        return values.to(dtype)
    # C leaves NaN and values out of range undefined here, and processors differ on them.
    in_range = wide(values).nan_to_num(0.0).clamp(-(2.0**63), _LARGEST_DOUBLE_IN_INT64)
    return in_range.to(torch.int64).to(dtype)


def scalar(number: Any, dtype: torch.dtype) -> float:
    """Returns a Python number as an operator on `dtype` takes it, which is rounded to the working type."""
    if dtype == torch.float64:
        return float(number)
    try:
        return float(struct.unpack("<f", struct.pack("<f", number))[0])
    except OverflowError:
        return math.copysign(math.inf, number)


def divide(dividend: Tensor | float, divisor: Tensor | float) -> Tensor:
    """Python's `/` would multiply by a reciprocal where one side is a number, and so round twice."""
    if not isinstance(dividend, Tensor):
        assert isinstance(divisor, Tensor)
        dividend = divisor.new_full((), dividend)
    if not isinstance(divisor, Tensor):
        divisor = dividend.new_full((), divisor)
    return torch.div(dividend, divisor)


def settle(low: Tensor, high: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """Rounds values of which only two bounds are known. Also returns the coordinates of those left in doubt.

    Rounding is monotonic. So if both bounds round to the same bits, all that lies between them does too, and
    the result does not depend on how the bounds were found.
    """
    result = narrow(high, dtype)
    differences = bits_of(narrow(low, dtype)) ^ bits_of(result)
    if not differences.count_nonzero():
        return result, None
    return result, differences.nonzero()

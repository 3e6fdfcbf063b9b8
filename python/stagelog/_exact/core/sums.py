"""The two ways to add up: exactly, or in a fixed order."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..refusal import refuse
from .rounding import bits_of, divide, rounded

#: Adds up int64 terms, in any order and grouping: along an axis, by index, or as a running sum.
AddUp = Callable[[Tensor], Tensor]

_SMALLEST_EXPONENT = -1074
#: Below this, no part of any sum can overflow.
_LARGEST_TERM = 1e280


def exact_sums(terms: Tensor, add_up: AddUp, most_terms: int, dtype: torch.dtype) -> Tensor:
    """Returns sums of float64 `terms`, each correctly rounded. No sum may have more than `most_terms`.

    Why the order does not matter: each term is cut into digits, which are integers times a power of two. The
    digits are so short that no sum of them overflows, and integer addition is exact. The device adds nothing
    but those integers.
    """
    largest = terms.abs().max().item() if terms.numel() else 0.0
    if not math.isfinite(largest):
        return _sums_with_infinities(terms, add_up, most_terms, dtype)
    if largest >= _LARGEST_TERM:
        refuse("a float64 sum with a term beyond 1e280")
    width = min(52, 61 - most_terms.bit_length())
    exponent = math.frexp(largest)[1]
    digit_sums: list[Tensor] = []
    exponents = []
    rest = terms
    while not digit_sums or rest.count_nonzero():
        exponent = max(exponent - width, _SMALLEST_EXPONENT)
        unit = math.ldexp(1.0, exponent)
        digits = divide(rest, unit).to(torch.int64)
        rest = rest - digits.to(torch.float64).mul_(unit)
        digit_sums.append(add_up(digits))
        exponents.append(exponent)
    return _round_parts(_parts_without_overlap(digit_sums, exponents, width), dtype)


def _sums_with_infinities(terms: Tensor, add_up: AddUp, most_terms: int, dtype: torch.dtype) -> Tensor:
    sums = exact_sums(terms.nan_to_num(0.0, 0.0, 0.0), add_up, most_terms, dtype)
    is_nan = terms.isnan()
    rises = add_up((is_nan | (terms == math.inf)).long()) > 0
    falls = add_up((is_nan | (terms == -math.inf)).long()) > 0
    sums.masked_fill_(rises, math.inf).masked_fill_(falls, -math.inf).masked_fill_(rises & falls, math.nan)
    return rounded(sums, dtype)


def _parts_without_overlap(digit_sums: list[Tensor], exponents: list[int], width: int) -> list[Tensor]:
    """Carries from each digit to the one above. Returns floats that add up to the sum, the largest first."""
    parts = []
    carry: Tensor | int = 0
    for position in reversed(range(len(digit_sums))):
        shift = exponents[position - 1] - exponents[position] if position > 0 else width
        digit = digit_sums[position] + carry
        carry = (digit + (1 << (shift - 1))) >> shift
        parts.append((digit - carry * (1 << shift)).double() * math.ldexp(1.0, exponents[position]))
    assert isinstance(carry, Tensor)
    parts.append(carry.double() * 2.0**width * math.ldexp(1.0, exponents[0]))
    return parts[::-1]


def _round_parts(parts: list[Tensor], dtype: torch.dtype) -> Tensor:
    """Adds parts until an addition is inexact. Its error then outweighs all later parts together."""
    total = parts[0]
    error = torch.zeros_like(total)
    beyond_error = torch.zeros_like(total)
    for part in parts[1:]:
        is_exact = error == 0
        if dtype == torch.float64:
            beyond_error = torch.where(~is_exact & (beyond_error == 0), part, beyond_error)
        part = part * is_exact
        next_total = total + part
        error = error + (part - (next_total - total))
        total = next_total

    if dtype == torch.float64:
        # The last addition took a half-way case for a tie, which the later parts break.
        other = total + 2 * error
        was_tie = (other - total == 2 * error) & (error.sign() == beyond_error.sign())
        return rounded(torch.where(was_tie, other, total), dtype)
    # An inexact sum gets an odd last bit. It then rounds to fewer bits as the exact sum would.
    is_even = 1 - (bits_of(total) & 1)
    outwards = (error.sign() * total.sign()).to(torch.int64)
    return rounded((bits_of(total) + is_even * outwards).view(torch.float64), dtype)


def fold(values: Tensor, row_axes: int, combine: Callable[..., Tensor] = torch.add) -> Tensor:
    """Adds up each row of float64 values, which is all behind the first `row_axes` axes. Keeps the axes.

    Why it is the same everywhere: the device only ever adds two tensors, element by element. The second half
    of a row is added to the first, and a last element that is left over is added to the very first, until
    one is left.
    """
    rows = values.shape[:row_axes]
    length = math.prod(values.shape[row_axes:])
    kept_shape = (*rows, *[1] * (values.dim() - row_axes))
    if length == 0:
        return values.new_full(kept_shape, 0.0 if combine is torch.add else 1.0)
    remaining = values.reshape(math.prod(rows), length)
    while length > 1:
        half = length // 2
        halves = remaining.split_with_sizes([half, half, length % 2], 1)
        remaining = combine(halves[0], halves[1])
        if length % 2:
            remaining[:, :1] = combine(remaining[:, :1], halves[2])
        length = half
    return remaining.reshape(kept_shape)

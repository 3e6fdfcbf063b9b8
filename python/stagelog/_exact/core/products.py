"""Matrix products in which each element is the exact sum of its terms, rounded once.

Why the device's own product may be used: two floats of at most 32 bits have an exact product in float64. So
a float64 product of matrices errs only in its additions. In whatever order it takes those, fused or not, a
sum of n terms is off by at most about n * 2^-53 times the sum of their magnitudes (Higham, Accuracy and
Stability of Numerical Algorithms, section 4.2). That decides the rounding of all but about one element in a
thousand, and `exact_sums` decides the rest.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .blocks import Block, block_elements, blocks_of
from .rounding import UNIT_ROUNDOFF, bits_of, canonical, narrow, settle, wide
from .sums import exact_sums, fold

#: The device adds about this many terms at a time. Fewer give a tighter bound, and so fewer doubts.
_TERMS_AT_ONCE = 384
_MOST_TERMS_AT_ONCE = 2048
_WIDEST_NARROW_PRODUCT = 128
#: If more than one element in this many is in doubt, a second product to tighten the bound pays.
_TIGHTEN_FROM_ONE_IN = 64


class Factor:
    """One side of a product: any view whose axes are those of a group, of a line, and of the terms.

    A line is a row of the left matrix or a column of the right one. Lines and terms may each span several
    axes, so that the patches of a convolution are never all copied at once.
    """

    def __init__(self, view: Tensor, line_axes: int = 1) -> None:
        self.view = view
        self.groups = view.shape[0]
        self.lines = view.shape[1 : 1 + line_axes]
        self.terms = view.shape[1 + line_axes :]
        # To copy in the order of the memory is several times as quick.
        self._lines_are_inner = _finest_stride(view, 1, 1 + line_axes) < _finest_stride(
            view, 1 + line_axes, view.dim()
        )

    def matrices(self, groups: slice, lines: Block, terms: Block) -> Tensor:
        """Returns a block in float64, by group, line and term."""
        part = self.view[(groups, *lines, *terms)]
        line_count = math.prod(part.shape[1 : 1 + len(lines)])
        if self._lines_are_inner:
            part = part.permute(0, *range(1 + len(lines), part.dim()), *range(1, 1 + len(lines)))
        copy = part.to(torch.float64, memory_format=torch.contiguous_format)
        if self._lines_are_inner:
            return copy.reshape(part.shape[0], -1, line_count).mT
        return copy.reshape(part.shape[0], line_count, -1)

    def chosen_lines(self, groups: Tensor, lines: Tensor) -> Tensor:
        """Returns one line for each pair of a group and a line's number, in float64."""
        coordinates = []
        for size in reversed(self.lines[1:]):
            coordinates.append(lines % size)
            lines = lines // size
        return wide(self.view[(groups, lines, *reversed(coordinates))]).reshape(len(groups), -1)


def _finest_stride(view: Tensor, first_axis: int, end_axis: int) -> float:
    strides = [view.stride(axis) for axis in range(first_axis, end_axis) if view.shape[axis] > 1]
    return min(strides, default=math.inf)


class _Tile(NamedTuple):
    groups: slice
    rows: Block
    columns: Block


def product(left: Factor, right: Factor, dtype: torch.dtype, addend: Tensor | None = None) -> Tensor:
    """Returns the products by group, left line and right line. `addend` is one more term of each sum."""
    return _Product(left, right, dtype, addend).compute()


def estimate_product(left: Tensor, right: Tensor) -> Tensor:
    """This is the only place where a device adds floats in an order of its own."""
    return torch.bmm(left, right.mT)


class _Product:
    def __init__(self, left: Factor, right: Factor, dtype: torch.dtype, addend: Tensor | None) -> None:
        self._left = left
        self._right = right
        self._dtype = dtype
        self._shape = (left.groups, math.prod(left.lines), math.prod(right.lines))
        self._addend = None if addend is None else addend[(None,) * (3 - addend.dim())]
        self._term_count = math.prod(left.terms)
        self._room = block_elements(left.view.device)

    def compute(self) -> Tensor:
        result = self._left.view.new_empty(self._shape, dtype=self._dtype)
        if result.numel() == 0:
            return result
        if self._term_count == 0:
            addend = result.new_zeros(()) if self._addend is None else self._addend + 0.0
            return canonical(result.copy_(addend))

        tiles, term_blocks = self._plan()
        doubts = []
        for tile in tiles:
            place = (tile.groups, _stretch(tile.rows, self._left), _stretch(tile.columns, self._right))
            values, in_doubt = self._settle_tile(tile, term_blocks, place)
            result[place] = values
            if in_doubt is not None:
                doubts.append(in_doubt + in_doubt.new_tensor([stretch.start for stretch in place]))
        if doubts:
            self._resolve(result, torch.cat(doubts))
        return result

    def _resolve(self, result: Tensor, doubts: Tensor) -> None:
        """Works out single elements: first in a fixed order, which errs far less, and if need be exactly."""
        batch_size = max(self._room // self._term_count, 1)
        sums = []
        magnitudes = []
        for batch in doubts.split(batch_size):
            terms = self._terms_of(batch)
            sums.append(fold(terms, 1)[:, 0])
            magnitudes.append(terms.abs().sum(1))
        # A term passes through at most two additions each time that its row is halved.
        share = (2 * self._term_count.bit_length() + 4) * UNIT_ROUNDOFF * 1.01
        values, still_in_doubt = self._settle(torch.cat(sums), torch.cat(magnitudes) * share, None)
        result[doubts.unbind(1)] = values
        if still_in_doubt is None:
            return
        for batch in doubts[still_in_doubt[:, 0]].split(batch_size):
            terms = self._terms_of(batch)
            result[batch.unbind(1)] = exact_sums(
                terms, lambda digits: digits.sum(1), terms.shape[1], self._dtype
            )

    def _plan(self) -> tuple[list[_Tile], list[Block]]:
        """Cuts the result into tiles, and the terms into blocks. This decides the speed and nothing else."""
        _, rows, columns = self._shape
        # A narrow product uses each copied number a few times only, so its copies should stay in the cache.
        tile_room = self._room if min(rows, columns) <= _WIDEST_NARROW_PRODUCT else 4 * self._room
        # For a small result, the calls would take longer than the arithmetic.
        terms = min(max(32 * self._room // (rows * columns), _TERMS_AT_ONCE), _MOST_TERMS_AT_ONCE)
        if self._term_count <= 2 * terms:
            terms = self._term_count
        columns = min(columns, max(math.isqrt(tile_room), tile_room // max(rows, terms)))
        rows = min(rows, max(tile_room // max(columns, terms), 1))
        groups = self._room // max(rows * columns, rows * terms, columns * terms)
        tiles = [
            _Tile(of_groups, of_rows, of_columns)
            for (of_groups,) in blocks_of([self._shape[0]], groups)
            for of_rows in blocks_of(self._left.lines, rows)
            for of_columns in blocks_of(self._right.lines, columns)
        ]
        return tiles, list(blocks_of(self._left.terms, terms))

    def _matrices(self, tile: _Tile, terms: Block) -> tuple[Tensor, Tensor]:
        left = self._left.matrices(tile.groups, tile.rows, terms)
        return left, self._right.matrices(tile.groups, tile.columns, terms)

    def _settle_tile(
        self, tile: _Tile, term_blocks: list[Block], place: Block
    ) -> tuple[Tensor, Tensor | None]:
        estimate, left_squares, right_squares, longest = self._estimate(tile, term_blocks)
        addend = None
        if self._addend is not None:
            stretches = [
                part if size > 1 else slice(1) for part, size in zip(place, self._addend.shape, strict=True)
            ]
            addend = wide(self._addend[tuple(stretches)])
            estimate += addend
        # A term passes through at most this many additions. The spare ones and the 1% cover the rounding of
        # the bound itself, and a square root that is off in its last bits.
        share = (longest + len(term_blocks) + 4) * UNIT_ROUNDOFF * 1.01
        # By the Cauchy-Schwarz inequality, the product of the norms is at least the sum of the magnitudes.
        error = (left_squares.sqrt_() * share).unsqueeze(2) * right_squares.sqrt_().unsqueeze(1)
        checksum = left_squares.sum() + right_squares.sum() + (0 if addend is None else addend.sum())
        if not math.isfinite(checksum.item()):
            return self._settle_with_infinities(tile, term_blocks, estimate, error, addend)

        values, doubts = self._settle(estimate, error, addend)
        if doubts is not None and len(doubts) * _TIGHTEN_FROM_ONE_IN > max(values.numel(), 4096):
            # Sparse lines that do not overlap have large norms, and no terms at all.
            magnitudes = torch.zeros_like(estimate)
            for terms in term_blocks:
                left, right = self._matrices(tile, terms)
                magnitudes += estimate_product(left.abs(), right.abs())
            values, doubts = self._settle(estimate, magnitudes * share, addend)
        return values, doubts

    def _estimate(self, tile: _Tile, term_blocks: list[Block]) -> tuple[Tensor, Tensor, Tensor, int]:
        """Also returns each line's sum of squares, and the most terms that the device has added at once."""
        sums: list[Tensor] = []
        longest = 0
        for terms in term_blocks:
            left, right = self._matrices(tile, terms)
            longest = max(longest, left.shape[2])
            parts = [estimate_product(left, right), _sum_of_squares(left), _sum_of_squares(right)]
            sums = [total.add_(part) for total, part in zip(sums, parts, strict=True)] if sums else parts
        return sums[0], sums[1], sums[2], longest

    def _settle(self, estimate: Tensor, error: Tensor, addend: Tensor | None) -> tuple[Tensor, Tensor | None]:
        if addend is not None:
            error += addend.abs() * (4 * UNIT_ROUNDOFF)
        # The upper bound of a sum of zeros is +0, whatever their signs.
        return settle(estimate - error, error.add_(estimate), self._dtype)

    def _settle_with_infinities(
        self, tile: _Tile, term_blocks: list[Block], estimate: Tensor, error: Tensor, addend: Tensor | None
    ) -> tuple[Tensor, Tensor | None]:
        """A library may skip a product with zero, so its estimate is not trusted with infinity or NaN.

        A sum is infinite if all of its terms that are not finite are infinities of one sign, and else NaN.
        Those terms are counted with their signs, in products of small integers, which are exact.
        """
        balance = torch.zeros_like(estimate)
        count = torch.zeros_like(estimate)
        for terms in term_blocks:
            left, right = self._matrices(tile, terms)
            balance += estimate_product(_signs_of_infinities(left), right.nan_to_num().sign())
            balance += estimate_product(left.nan_to_num().sign(), _signs_of_infinities(right))
            count += (~left.isfinite()).sum(2).unsqueeze(2) + (~right.isfinite()).sum(2).unsqueeze(1)
        if addend is not None:
            balance += _signs_of_infinities(addend)
            count += ~addend.isfinite()
            addend = addend.nan_to_num(0.0, 0.0, 0.0)
        is_special = count > 0
        values, doubts = self._settle(
            estimate.masked_fill(is_special, 1.0), error.masked_fill(is_special, 0.0), addend
        )
        special = narrow(torch.where(balance.abs() == count, balance * math.inf, math.nan), self._dtype)
        if doubts is not None:
            doubts = doubts[~is_special[doubts.unbind(1)]]
        values = torch.where(is_special, bits_of(canonical(special)), bits_of(values)).view(self._dtype)
        return values, doubts if doubts is not None and len(doubts) else None

    def _terms_of(self, elements: Tensor) -> Tensor:
        groups, rows, columns = elements.unbind(1)
        terms = self._left.chosen_lines(groups, rows).mul_(self._right.chosen_lines(groups, columns))
        if self._addend is None:
            return terms
        addends = self._addend.expand(self._shape)[groups, rows, columns]
        return torch.cat([terms, wide(addends).unsqueeze(1)], 1)


def _stretch(block: Block, factor: Factor) -> slice:
    """Returns the numbers of the lines in a block."""
    first = 0
    for stretch, size in zip(block, factor.lines, strict=True):
        first = first * size + stretch.start
    return slice(first, first + math.prod(stretch.stop - stretch.start for stretch in block))


def _sum_of_squares(matrices: Tensor) -> Tensor:
    """This may overwrite its argument."""
    if matrices.stride(2) == 1:
        return torch.linalg.vector_norm(matrices, dim=2).square_()  # type: ignore[no-any-return]
    # torch is slow to take a norm across the order of the memory.
    return matrices.mT.mul_(matrices.mT).sum(1)


def _signs_of_infinities(values: Tensor) -> Tensor:
    return values.isposinf().double() - values.isneginf().double()

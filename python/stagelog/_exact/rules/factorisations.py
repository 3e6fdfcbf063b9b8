"""The two factorisations that initialisers and samplers need. Both work in float64, column by column."""

from __future__ import annotations

import torch
from torch import Tensor

from ..core import functions
from ..core.rounding import divide, rounded, wide
from ..core.sums import fold
from ..refusal import refuse
from .table import rule


def _row_sums(rows: Tensor) -> Tensor:
    return fold(rows, rows.dim() - 1)


@rule("linalg_cholesky_ex")
def cholesky(x: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    """Also returns, for each matrix, the number of the first column at which it is not positive, or 0."""
    if x.dim() < 2 or x.shape[-1] != x.shape[-2]:
        raise RuntimeError(f"linalg.cholesky needs square matrices, but got {list(x.shape)}")
    matrices = wide(x.mT if upper else x)
    lower = matrices.new_zeros(x.shape)
    failures = x.new_zeros(x.shape[:-2], dtype=torch.int32)
    for column in range(x.shape[-1]):
        known = lower[..., column:, :column]
        rest = matrices[..., column:, column : column + 1] - _row_sums(known * known[..., :1, :])
        pivot = rest[..., :1, :]
        failures.masked_fill_(~(pivot[..., 0, 0] > 0) & (failures == 0), column + 1)
        lower[..., column:, column : column + 1] = divide(rest, functions.sqrt(torch.float64, pivot))
    if check_errors and failures.any():
        raise RuntimeError("linalg.cholesky: the input is not positive-definite")
    return rounded(lower.mT.contiguous() if upper else lower, x.dtype), failures


@rule("linalg_qr")
def orthogonal_and_triangular(x: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    """This takes Householder's reflections, with the signs that LAPACK gives them."""
    if mode != "reduced":
        refuse(f"aten.linalg_qr with mode={mode!r}")
    height, rank = x.shape[-2], min(x.shape[-2:])
    columns = x.mT.to(torch.float64, memory_format=torch.contiguous_format, copy=True)
    mirrors = []
    for position in range(min(rank, height - 1)):
        mirror = columns[..., position : position + 1, position:].clone()
        length = functions.sqrt(torch.float64, _row_sums(mirror * mirror))
        mirror[..., :1] += torch.where(mirror[..., :1] < 0, -length, length)
        mirrors.append(mirror)
        _reflect(columns[..., position:, position:], mirror)

    basis = torch.eye(rank, height, dtype=torch.float64, device=x.device).repeat(*x.shape[:-2], 1, 1)
    for position, mirror in reversed(list(enumerate(mirrors))):
        _reflect(basis[..., position:, position:], mirror)
    return rounded(basis.mT.contiguous(), x.dtype), rounded(
        columns[..., :rank].mT.contiguous().triu(), x.dtype
    )


def _reflect(vectors: Tensor, mirror: Tensor) -> None:
    square = _row_sums(mirror * mirror)
    scale = torch.where(square == 0, 0.0, divide(2.0, square))
    vectors.sub_(_row_sums(vectors * mirror) * scale * mirror)

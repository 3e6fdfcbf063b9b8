"""Softmax, its logarithm, and their gradients."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..core import functions
from ..core.blocks import fill_in_blocks
from ..core.rounding import divide
from ..core.sums import fold
from .operands import as_type, axis_of
from .reductions import largest_in_rows
from .table import rule


def _along(dim: int, formula: Callable[..., Tensor], dtype: torch.dtype, *operands: Tensor) -> Tensor:
    """`formula` is given float64 rows that run along `dim`, and returns such rows."""
    result = torch.empty_like(operands[0], dtype=dtype, memory_format=torch.contiguous_format)
    if result.numel() > 0:
        axis = axis_of(result, dim)
        result_rows, *rows = (torch.atleast_1d(tensor).movedim(axis, -1) for tensor in (result, *operands))
        fill_in_blocks([result_rows], formula, rows, result_rows.dim() - 1)
    return result


def _row_sums(rows: Tensor) -> Tensor:
    return fold(rows, rows.dim() - 1)


def _shifted(rows: Tensor) -> Tensor:
    return rows - largest_in_rows(rows, rows.dim() - 1)


def _shares(rows: Tensor, dtype: torch.dtype) -> Tensor:
    # Math libraries are slow where their result underflows, as it does under every mask. This is far below
    # where it rounds to zero in the working type.
    lowest = -math.inf if dtype == torch.float64 else -200.0
    weights = functions.exp(dtype, _shifted(rows).clamp_min_(lowest))
    return weights * divide(1.0, _row_sums(weights))


@rule("_softmax")
def softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    return _along(dim, lambda rows: _shares(rows, x.dtype), torch.float32 if half_to_float else x.dtype, x)


@rule("_safe_softmax")
def softmax_or_zeros(x: Tensor, dim: int, dtype: torch.dtype | None = None) -> Tensor:
    """Attention gives zeros for a row that is masked throughout."""
    x = as_type(x, dtype)

    def formula(rows: Tensor) -> Tensor:
        shares = _shares(rows, x.dtype)
        is_masked = largest_in_rows(rows, rows.dim() - 1) == -math.inf
        return shares.masked_fill(is_masked, 0.0) if is_masked.any() else shares

    return _along(dim, formula, x.dtype, x)


@rule("_log_softmax")
def log_softmax(x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    def formula(rows: Tensor) -> Tensor:
        shifted = _shifted(rows)
        return shifted - functions.log(x.dtype, _row_sums(functions.exp(x.dtype, shifted)))

    return _along(dim, formula, torch.float32 if half_to_float else x.dtype, x)


@rule("_softmax_backward_data")
def softmax_backward(grad: Tensor, result: Tensor, dim: int, input_type: torch.dtype) -> Tensor:
    return _along(dim, lambda grad, y: y * (grad - _row_sums(grad * y)), input_type, grad, result)


@rule("_log_softmax_backward_data")
def log_softmax_backward(grad: Tensor, result: Tensor, dim: int, input_type: torch.dtype) -> Tensor:
    def formula(grad: Tensor, y: Tensor) -> Tensor:
        return grad - functions.exp(result.dtype, y) * _row_sums(grad)

    return _along(dim, formula, input_type, grad, result)

"""Products of matrices and vectors."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..core.products import Factor, product
from ..core.rounding import rounded
from .operands import at_most_32_bits, elementwise
from .table import rule


def _products(
    left: Tensor, right: Tensor, addend: Tensor | None = None, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """Returns `beta * addend + alpha * (left @ right)` for two batches of matrices."""
    dtype = at_most_32_bits("a matrix product", left, right, *([] if addend is None else [addend]))
    if left.dim() != 3 or right.dim() != 3 or left.shape[::2] != right.shape[:2]:
        shapes = f"{list(left.shape[1:])} and {list(right.shape[1:])}"
        raise RuntimeError(f"mat1 and mat2 shapes cannot be multiplied ({shapes})")
    if addend is not None:
        # This raises an error unless the addend can be broadcast to the result.
        addend.expand(*left.shape[:2], right.shape[2])
    if beta == 0:
        addend = None
    if alpha == 1 and (addend is None or beta == 1):
        return product(Factor(left), Factor(right.mT), dtype, addend)

    plain = product(Factor(left), Factor(right.mT), torch.float32)
    if addend is None:
        return elementwise(torch.mul, dtype, plain, alpha)
    return rounded(elementwise(lambda x, a, y, b: x * a + y * b, dtype, plain, alpha, addend, beta), dtype)


@rule("bmm", is_native_on_integers=True)
def batch_product(left: Tensor, right: Tensor) -> Tensor:
    return _products(left, right)


@rule("baddbmm", is_native_on_integers=True)
def add_batch_product(addend: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return _products(left, right, addend, **scales)


@rule("mm", is_native_on_integers=True)
def matrix_product(left: Tensor, right: Tensor) -> Tensor:
    return _products(left[None], right[None])[0]


@rule("addmm", is_native_on_integers=True)
def add_matrix_product(addend: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return _products(left[None], right[None], addend, **scales)[0]


@rule("addbmm", is_native_on_integers=True)
def add_all_products(addend: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return add_matrix_product(addend, left.transpose(0, 1).flatten(1), right.flatten(0, 1), **scales)


@rule("mv", is_native_on_integers=True)
def times_vector(matrix: Tensor, vector: Tensor) -> Tensor:
    return matrix_product(matrix, vector[:, None])[:, 0]


@rule("addmv", is_native_on_integers=True)
def add_times_vector(addend: Tensor, matrix: Tensor, vector: Tensor, **scales: Any) -> Tensor:
    return add_matrix_product(addend[..., None], matrix, vector[:, None], **scales)[:, 0]


@rule("dot", "vdot", is_native_on_integers=True)
def dot(left: Tensor, right: Tensor) -> Tensor:
    return times_vector(left[None], right)[0]


@rule("addr", is_native_on_integers=True)
def add_outer_product(addend: Tensor, left: Tensor, right: Tensor, **scales: Any) -> Tensor:
    return add_matrix_product(addend, left[:, None], right[None], **scales)

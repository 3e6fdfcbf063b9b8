"""The losses that torch does not compose from other operators, and their gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .. import composites
from ..core import functions
from ..core.rounding import bits_of, divide, rounded, wide, working_type
from .activations import keep_where, soft_plus
from .indexing import gather
from .operands import common_type, elementwise
from .reductions import mean, total, total_as
from .table import rule

_NO_REDUCTION = 0
_MEAN = 1
#: Binary cross-entropy keeps its logarithms and its divisor within these, as torch documents.
_LOWEST_LOGARITHM = -100.0
_SMALLEST_DIVISOR = 1e-12


def _loss(formula: Callable[..., Tensor], reduction: int, x: Tensor, target: Tensor, *others: Any) -> Tensor:
    dtype = common_type(x, target)
    losses = elementwise(formula, working_type(dtype), x, target, *others)
    if reduction != _NO_REDUCTION:
        losses = mean(losses) if reduction == _MEAN else total(losses)
    return rounded(losses, dtype)


def _gradient(slope: Callable[..., Tensor], reduction: int, grad: Tensor, x: Tensor, *others: Any) -> Tensor:
    count = x.numel() if reduction == _MEAN else 1
    return elementwise(lambda grad, *rest: slope(*rest) * divide(grad, count), x.dtype, grad, x, *others)


@rule("mse_loss")
def squared_error(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _loss(lambda x, target: (x - target) * (x - target), reduction, x, target)


@rule("mse_loss_backward")
def squared_error_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    return _gradient(lambda x, target: (x - target) * 2, reduction, grad, x, target)


@rule("smooth_l1_loss")
def smooth_error(x: Tensor, target: Tensor, reduction: int = _MEAN, beta: float = 1.0) -> Tensor:
    def formula(x: Tensor, target: Tensor, beta: Tensor) -> Tensor:
        distance = (x - target).abs()
        return torch.where(distance < beta, divide(distance * distance * 0.5, beta), distance - beta * 0.5)

    return _loss(formula, reduction, x, target, beta)


@rule("smooth_l1_loss_backward")
def smooth_error_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, beta: float) -> Tensor:
    def slope(x: Tensor, target: Tensor, beta: Tensor) -> Tensor:
        error = x - target
        return torch.where(error.abs() >= beta, error.sign(), divide(error, beta))

    return _gradient(slope, reduction, grad, x, target, beta)


@rule("huber_loss")
def huber(x: Tensor, target: Tensor, reduction: int = _MEAN, delta: float = 1.0) -> Tensor:
    def formula(x: Tensor, target: Tensor, delta: Tensor) -> Tensor:
        distance = (x - target).abs()
        return torch.where(distance < delta, distance * distance * 0.5, delta * (distance - delta * 0.5))

    return _loss(formula, reduction, x, target, delta)


@rule("huber_loss_backward")
def huber_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int, delta: float) -> Tensor:
    def slope(x: Tensor, target: Tensor, delta: Tensor) -> Tensor:
        error = x - target
        return torch.where(error.abs() > delta, delta.copysign(error), error)

    return _gradient(slope, reduction, grad, x, target, delta)


@rule("soft_margin_loss")
def soft_margin(x: Tensor, target: Tensor, reduction: int = _MEAN) -> Tensor:
    return _loss(lambda wide_x, target: soft_plus(-(wide_x * target), x.dtype), reduction, x, target)


@rule("soft_margin_loss_backward")
def soft_margin_backward(grad: Tensor, x: Tensor, target: Tensor, reduction: int) -> Tensor:
    def slope(wide_x: Tensor, target: Tensor) -> Tensor:
        return -target * functions.sigmoid(x.dtype, -(wide_x * target))

    return _gradient(slope, reduction, grad, x, target)


def _or_one(weight: Tensor | None) -> Tensor | float:
    return 1.0 if weight is None else weight


@rule("binary_cross_entropy")
def binary_cross_entropy(
    x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    if not ((x >= 0) & (x <= 1)).all():
        raise RuntimeError("all elements of input should be between 0 and 1")

    def formula(chance: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        of_yes = functions.log(x.dtype, chance).clamp_min(_LOWEST_LOGARITHM)
        of_no = functions.log1p(x.dtype, -chance).clamp_min(_LOWEST_LOGARITHM)
        return ((target - 1) * of_no - target * of_yes) * weight

    return _loss(formula, reduction, x, target, _or_one(weight))


@rule("binary_cross_entropy_backward")
def binary_cross_entropy_backward(
    grad: Tensor, x: Tensor, target: Tensor, weight: Tensor | None = None, reduction: int = _MEAN
) -> Tensor:
    def slope(x: Tensor, target: Tensor, weight: Tensor) -> Tensor:
        return divide(x - target, ((1 - x) * x).clamp_min(_SMALLEST_DIVISOR)) * weight

    return _gradient(slope, reduction, grad, x, target, _or_one(weight))


rule("binary_cross_entropy_with_logits", is_composed=True)(composites.binary_cross_entropy_of_logits)


def _targets(
    x: Tensor, target: Tensor, weight: Tensor | None, ignored: int
) -> tuple[int, Tensor, Tensor, Tensor]:
    """Returns the axis of the classes, and for each target whether it counts, its class, and its weight."""
    axis = min(1, x.dim() - 1)
    if x.dim() == 1:
        target = target.reshape(())
    if target.is_floating_point() or target.shape != x.shape[:axis] + x.shape[axis + 1 :]:
        raise ValueError(
            f"an input of size {list(x.shape)} does not fit {target.dtype} targets of {list(target.shape)}"
        )
    counts = target != ignored
    classes = target.long() * counts
    is_out_of_bounds = (classes < 0) | (classes >= x.shape[axis])
    if is_out_of_bounds.any():
        raise IndexError(f"Target {classes[is_out_of_bounds][0]} is out of bounds.")
    weights = counts.double() if weight is None else keep_where(counts, wide(weight)[classes])
    return axis, counts, classes.unsqueeze(axis), weights


@rule("nll_loss_forward", "nll_loss2d_forward")
def likelihood(
    x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: int
) -> tuple[Tensor, Tensor]:
    axis, counts, classes, weights = _targets(x, target, weight, ignored)
    losses = keep_where(counts, -wide(gather(x, axis, classes).squeeze(axis)) * weights)
    all_weight = total(weights)
    if reduction == _MEAN:
        losses = divide(total(losses), all_weight)
    elif reduction != _NO_REDUCTION:
        losses = total(losses)
    return rounded(losses, x.dtype), total_as(all_weight, None, x.dtype)


@rule("nll_loss_backward", "nll_loss2d_backward")
def likelihood_backward(
    grad: Tensor,
    x: Tensor,
    target: Tensor,
    weight: Tensor | None,
    reduction: int,
    ignored: int,
    _all_weight: Tensor,
) -> Tensor:
    axis, counts, classes, weights = _targets(x, target, weight, ignored)
    # The weight that the forward pass has handed on is rounded, in 16 bits by up to 0.4%.
    share = divide(wide(grad), total(weights)) if reduction == _MEAN else wide(grad)
    slopes = rounded(keep_where(counts, -weights * share), x.dtype)
    result = x.new_zeros(x.shape)
    bits_of(result).scatter_(axis, classes, bits_of(slopes).unsqueeze(axis))
    return result

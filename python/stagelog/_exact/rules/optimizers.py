"""The fused optimizers and the loss scaler.

A fused optimizer takes the very operators that the plain and the `foreach` form take, so all three give the
same bits.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..host_math import power
from .table import rule


def _unscaled(grads: list[Tensor], maximize: bool, grad_scale: Tensor | None) -> list[Tensor]:
    if grad_scale is not None:
        for grad in grads:
            grad.div_(grad_scale)
    return [-grad for grad in grads] if maximize else grads


def _adam(
    is_decoupled: bool,
    parameters: list[Tensor],
    grads: list[Tensor],
    averages: list[Tensor],
    squares: list[Tensor],
    largest_squares: list[Tensor],
    steps: list[Tensor],
    *,
    lr: Any,
    beta1: float,
    beta2: float,
    weight_decay: float,
    eps: float,
    amsgrad: bool,
    maximize: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if found_inf is not None and found_inf.item():
        return
    rate = float(lr)
    for position, grad in enumerate(_unscaled(grads, maximize, grad_scale)):
        parameter, average, square = parameters[position], averages[position], squares[position]
        step = steps[position].item()
        if weight_decay != 0 and is_decoupled:
            parameter.mul_(1 - rate * weight_decay)
        elif weight_decay != 0:
            grad = grad.add(parameter, alpha=weight_decay)
        average.lerp_(grad, 1 - beta1)
        square.mul_(beta2).addcmul_(grad, grad, value=1 - beta2)
        if amsgrad:
            square = largest_squares[position].copy_(torch.maximum(largest_squares[position], square))
        divisor = (square.sqrt() / math.sqrt(1 - power(beta2, step))).add_(eps)
        parameter.addcdiv_(average, divisor, value=-rate / (1 - power(beta1, step)))


@rule("_fused_adam_", is_composed=True)
def adam(*arguments: Any, **keywords: Any) -> None:
    _adam(False, *arguments, **keywords)


@rule("_fused_adamw_", is_composed=True)
def adam_with_decoupled_decay(*arguments: Any, **keywords: Any) -> None:
    _adam(True, *arguments, **keywords)


@rule("_fused_sgd_", is_composed=True)
def descent(
    parameters: list[Tensor],
    grads: list[Tensor],
    velocities: list[Tensor],
    *,
    weight_decay: float,
    momentum: float,
    lr: Any,
    dampening: float,
    nesterov: bool,
    maximize: bool,
    is_first_step: bool,
    grad_scale: Tensor | None = None,
    found_inf: Tensor | None = None,
) -> None:
    if found_inf is not None and found_inf.item():
        return
    for position, grad in enumerate(_unscaled(grads, maximize, grad_scale)):
        parameter = parameters[position]
        if weight_decay != 0:
            grad = grad.add(parameter, alpha=weight_decay)
        if momentum != 0:
            velocity = velocities[position]
            if is_first_step:
                velocity.copy_(grad)
            else:
                velocity.mul_(momentum).add_(grad, alpha=1 - dampening)
            grad = grad.add(velocity, alpha=momentum) if nesterov else velocity
        parameter.add_(grad, alpha=-float(lr))


@rule("_amp_foreach_non_finite_check_and_unscale_", is_composed=True)
def unscale(grads: list[Tensor], found_inf: Tensor, inverse_scale: Tensor) -> None:
    for grad in grads:
        if not grad.isfinite().all():
            found_inf.fill_(1.0)
        grad.mul_(inverse_scale.reshape(()))


@rule("_amp_update_scale_", is_composed=True)
def update_scale(
    scale: Tensor, good_steps: Tensor, found_inf: Tensor, growth: float, backoff: float, interval: int
) -> Tensor:
    if found_inf.item():
        good_steps.zero_()
        return scale.mul_(backoff)
    if good_steps.add_(1).item() == interval:
        good_steps.zero_()
        if (scale * growth).isfinite().all():
            scale.mul_(growth)
    return scale

"""Activation functions and their gradients.

Each formula runs in float64. Only its elementary functions and its result are rounded to the working type.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..core import functions
from ..core.rounding import bits_of, divide, scalar
from .elementwise import clamp
from .operands import as_number, elementwise
from .table import rule

# A square root is correctly rounded on every host, so these are the same everywhere.
_ROOT_OF_HALF = math.sqrt(0.5)
_NORMAL_DENSITY_AT_0 = 1 / math.sqrt(2 * math.pi)
_GELU_SCALE = math.sqrt(8 / math.pi)
_GELU_CUBIC = 0.044715


def keep_where(is_kept: Tensor, values: Tensor) -> Tensor:
    """Returns the values, or +0. `torch.where` takes ten times as long on a mask with no pattern."""
    bits = bits_of(values)
    return (bits * is_kept.to(bits.dtype)).view(values.dtype)


@rule("relu", is_native_on_integers=True)
def relu(x: Tensor) -> Tensor:
    # Kernels differ on the greater of the two zeros, and to add +0 makes either one +0.
    return elementwise(lambda x: x.clamp_min(0.0).add_(0.0), x.dtype, x, is_wide=False)


@rule("threshold", is_native_on_integers=True)
def threshold(x: Tensor, limit: Any, value: Any) -> Tensor:
    formula = lambda x, limit, value: torch.where(x <= limit, value, x)  # noqa: E731
    return elementwise(formula, x.dtype, x, limit, value, is_wide=False)


@rule("threshold_backward")
def threshold_backward(grad: Tensor, x: Tensor, limit: Any) -> Tensor:
    limit = scalar(limit, x.dtype)
    return elementwise(lambda grad, x: keep_where(~(x <= limit), grad), grad.dtype, grad, x, is_wide=False)


@rule("leaky_relu", "_prelu_kernel")
def leaky_relu(x: Tensor, slope: Any = 0.01) -> Tensor:
    return leaky_relu_backward(x, x, slope, False)


@rule("leaky_relu_backward")
def leaky_relu_backward(grad: Tensor, x: Tensor, slope: Any, is_result: bool) -> Tensor:
    if is_result and slope < 0:
        raise RuntimeError("an in-place leaky_relu with a negative slope has no gradient")
    formula = lambda grad, x, slope: torch.where(x > 0, grad, grad * slope)  # noqa: E731
    return elementwise(formula, grad.dtype, grad, x, slope, is_wide=False)


@rule("_prelu_kernel_backward")
def prelu_backward(grad: Tensor, x: Tensor, slope: Tensor) -> tuple[Tensor, Tensor]:
    of_slope = elementwise(lambda grad, x: keep_where(~(x > 0), grad * x), grad.dtype, grad, x, is_wide=False)
    return leaky_relu_backward(grad, x, slope, False), of_slope


@rule("hardtanh", is_native_on_integers=True)
def hardtanh(x: Tensor, lowest: Any = -1, highest: Any = 1) -> Tensor:
    return clamp(x, lowest, highest) if x.is_floating_point() else x.clamp(int(lowest), int(highest))


@rule("hardtanh_backward")
def hardtanh_backward(grad: Tensor, x: Tensor, lowest: Any, highest: Any) -> Tensor:
    is_outside = (x <= as_number(lowest, x)) | (x >= as_number(highest, x))
    return elementwise(
        lambda grad, is_outside: keep_where(is_outside == 0, grad), grad.dtype, grad, is_outside
    )


def _hard_sigmoid(x: Tensor) -> Tensor:
    return divide((x + 3).clamp(0, 6), 6)


@rule("hardsigmoid")
def hardsigmoid(x: Tensor) -> Tensor:
    return elementwise(_hard_sigmoid, x.dtype, x)


@rule("hardsigmoid_backward")
def hardsigmoid_backward(grad: Tensor, x: Tensor) -> Tensor:
    return elementwise(lambda grad, x: keep_where(x.abs() < 3, divide(grad, 6)), grad.dtype, grad, x)


@rule("hardswish")
def hardswish(x: Tensor) -> Tensor:
    return elementwise(lambda x: x * _hard_sigmoid(x), x.dtype, x)


@rule("hardswish_backward")
def hardswish_backward(grad: Tensor, x: Tensor) -> Tensor:
    def formula(grad: Tensor, x: Tensor) -> Tensor:
        return keep_where(~(x <= -3), torch.where(x >= 3, grad, grad * (divide(x, 3) + 0.5)))

    return elementwise(formula, grad.dtype, grad, x)


@rule("hardshrink")
def hardshrink(x: Tensor, limit: Any = 0.5) -> Tensor:
    return shrink_backward(x, x, limit)


@rule("softshrink")
def softshrink(x: Tensor, limit: Any = 0.5) -> Tensor:
    return elementwise(
        lambda x, limit: keep_where(~(x.abs() <= limit), x - limit.copysign(x)), x.dtype, x, limit
    )


@rule("hardshrink_backward", "softshrink_backward")
def shrink_backward(grad: Tensor, x: Tensor, limit: Any) -> Tensor:
    return elementwise(
        lambda grad, x, limit: keep_where(~(x.abs() <= limit), grad), grad.dtype, grad, x, limit
    )


@rule("sigmoid_backward")
def sigmoid_backward(grad: Tensor, result: Tensor) -> Tensor:
    return elementwise(lambda grad, y: grad * ((1 - y) * y), grad.dtype, grad, result)


@rule("tanh_backward")
def tanh_backward(grad: Tensor, result: Tensor) -> Tensor:
    return elementwise(lambda grad, y: grad * (1 - y * y), grad.dtype, grad, result)


@rule("silu")
def silu(x: Tensor) -> Tensor:
    return elementwise(lambda wide: wide * functions.sigmoid(x.dtype, wide), x.dtype, x)


@rule("silu_backward")
def silu_backward(grad: Tensor, x: Tensor) -> Tensor:
    dtype = grad.dtype

    def formula(grad: Tensor, x: Tensor) -> Tensor:
        gate = functions.sigmoid(dtype, x)
        return grad * (gate * (1 + x * (1 - gate)))

    return elementwise(formula, dtype, grad, x)


def _gelu_gate(x: Tensor, dtype: torch.dtype, approximate: str) -> Tensor:
    if approximate == "tanh":
        # This equals (1 + tanh(u / 2)) / 2, in which nothing cancels.
        return functions.sigmoid(dtype, x * (x * x * _GELU_CUBIC + 1) * _GELU_SCALE)
    return functions.erfc(dtype, x * -_ROOT_OF_HALF) * 0.5


@rule("gelu")
def gelu(x: Tensor, approximate: str = "none") -> Tensor:
    return elementwise(lambda wide: wide * _gelu_gate(wide, x.dtype, approximate), x.dtype, x)


@rule("gelu_backward")
def gelu_backward(grad: Tensor, x: Tensor, approximate: str = "none") -> Tensor:
    dtype = grad.dtype

    def formula(grad: Tensor, x: Tensor) -> Tensor:
        gate = _gelu_gate(x, dtype, approximate)
        if approximate == "tanh":
            slope = gate * (1 - gate) * (x * x * (3 * _GELU_CUBIC) + 1) * _GELU_SCALE
        else:
            slope = functions.exp(dtype, x * x * -0.5) * _NORMAL_DENSITY_AT_0
        return grad * (gate + x * slope)

    return elementwise(formula, dtype, grad, x)


@rule("elu")
def elu(x: Tensor, alpha: Any = 1, scale: Any = 1, input_scale: Any = 1) -> Tensor:
    dtype = x.dtype

    def formula(x: Tensor, alpha: Tensor, scale: Tensor, input_scale: Tensor) -> Tensor:
        return torch.where(x > 0, x, functions.expm1(dtype, x * input_scale) * alpha) * scale

    return elementwise(formula, dtype, x, alpha, scale, input_scale)


@rule("celu")
def celu(x: Tensor, alpha: Any = 1.0) -> Tensor:
    return elu(x, alpha, 1, 1 / alpha)


@rule("elu_backward")
def elu_backward(
    grad: Tensor, alpha: Any, scale: Any, input_scale: Any, is_result: bool, x: Tensor
) -> Tensor:
    dtype = grad.dtype

    def formula(grad: Tensor, x: Tensor, alpha: Tensor, scale: Tensor, input_scale: Tensor) -> Tensor:
        below = x + alpha * scale if is_result else functions.exp(dtype, x * input_scale) * (alpha * scale)
        return grad * torch.where(x <= 0, below * input_scale, scale)

    return elementwise(formula, dtype, grad, x, alpha, scale, input_scale)


def soft_plus(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns log(1 + exp(x)) of float64 values, with no overflow."""
    return (x.clamp_min(0.0) + 0.0) + functions.log1p(dtype, functions.exp(dtype, -x.abs()))


@rule("softplus")
def softplus(x: Tensor, beta: Any = 1, limit: Any = 20) -> Tensor:
    dtype = x.dtype

    def formula(x: Tensor, beta: Tensor, limit: Tensor) -> Tensor:
        return torch.where(x * beta > limit, x, divide(soft_plus(x * beta, dtype), beta))

    return elementwise(formula, dtype, x, beta, limit)


@rule("softplus_backward")
def softplus_backward(grad: Tensor, x: Tensor, beta: Any, limit: Any) -> Tensor:
    dtype = grad.dtype

    def formula(grad: Tensor, x: Tensor, beta: Tensor, limit: Tensor) -> Tensor:
        return torch.where(x * beta > limit, grad, grad * functions.sigmoid(dtype, x * beta))

    return elementwise(formula, dtype, grad, x, beta, limit)


@rule("mish")
def mish(x: Tensor) -> Tensor:
    return elementwise(lambda wide: wide * functions.tanh(x.dtype, soft_plus(wide, x.dtype)), x.dtype, x)


@rule("mish_backward")
def mish_backward(grad: Tensor, x: Tensor) -> Tensor:
    dtype = grad.dtype

    def formula(grad: Tensor, x: Tensor) -> Tensor:
        gate = functions.tanh(dtype, soft_plus(x, dtype))
        return grad * (gate + x * functions.sigmoid(dtype, x) * (1 - gate * gate))

    return elementwise(formula, dtype, grad, x)


@rule("log_sigmoid_forward")
def log_sigmoid(x: Tensor) -> tuple[Tensor, Tensor]:
    return elementwise(lambda wide: -soft_plus(-wide, x.dtype), x.dtype, x), x.new_empty(0)


@rule("log_sigmoid_backward")
def log_sigmoid_backward(grad: Tensor, x: Tensor, _buffer: Tensor) -> Tensor:
    return elementwise(
        lambda wide_grad, x: wide_grad * functions.sigmoid(grad.dtype, -x), grad.dtype, grad, x
    )


def _halves(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    if x.shape[dim] % 2:
        raise RuntimeError(f"Halving dimension must be even, but dimension {dim} is size {x.shape[dim]}")
    return x.tensor_split(2, dim)


@rule("glu")
def glu(x: Tensor, dim: int = -1) -> Tensor:
    return elementwise(
        lambda value, gate: value * functions.sigmoid(x.dtype, gate), x.dtype, *_halves(x, dim)
    )


@rule("glu_backward")
def glu_backward(grad: Tensor, x: Tensor, dim: int) -> Tensor:
    dtype = grad.dtype
    value, gate = _halves(x, dim)
    opening = elementwise(
        lambda gate: functions.sigmoid(dtype, gate), torch.promote_types(dtype, torch.float32), gate
    )
    of_value = elementwise(torch.mul, dtype, grad, opening)
    of_gate = elementwise(lambda grad, value, y: grad * value * ((1 - y) * y), dtype, grad, value, opening)
    return torch.cat([of_value, of_gate], dim)

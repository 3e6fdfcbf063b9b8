"""Arithmetic, functions, comparisons and conversions of single elements."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import functions, order
from ..core.functions import Function
from ..core.rounding import FLOATS, canonical, convert, divide, narrow, scalar, wide
from ..refusal import refuse
from .operands import as_operand, common_type, device_of, elementwise, float_type
from .table import rule

aten: Any = torch.ops.aten


def _basic(operation: Callable[..., Tensor], dtype: torch.dtype, *operands: Any) -> Tensor:
    """One operation of IEEE 754 needs no wider type."""
    return elementwise(operation, dtype, *operands, is_wide=False)


@rule("add", is_native_on_integers=True)
def add(x: Any, other: Any, alpha: Any = 1) -> Tensor:
    dtype = common_type(x, other)
    if alpha == 1:
        return _basic(torch.add, dtype, x, other)
    return elementwise(lambda x, other, alpha: x + other * alpha, dtype, x, other, alpha)


@rule("sub", is_native_on_integers=True)
def subtract(x: Any, other: Any, alpha: Any = 1) -> Tensor:
    return _basic(torch.sub, common_type(x, other), x, other) if alpha == 1 else add(x, other, -alpha)


@rule("rsub", is_native_on_integers=True)
def subtract_from(x: Tensor, other: Any, alpha: Any = 1) -> Tensor:
    return subtract(other, x, alpha)


@rule("mul", is_native_on_integers=True, takes_any_type=True)
def multiply(x: Tensor, other: Any) -> Tensor:
    dtype = common_type(x, other)
    if dtype in FLOATS:
        return _basic(torch.mul, dtype, x, other)
    if not isinstance(other, Tensor) or {x.dtype, other.dtype} != {torch.complex64}:
        refuse(f"aten.mul in {dtype}")
    # Rotary embeddings are often written with complex numbers.
    parts = (x.real, x.imag, other.real, other.imag)
    real = elementwise(lambda a, b, c, d: a * c - b * d, torch.float32, *parts)
    return torch.complex(real, elementwise(lambda a, b, c, d: a * d + b * c, torch.float32, *parts))


@rule("polar")
def polar(length: Tensor, angle: Tensor) -> Tensor:
    real, imaginary = (
        multiply(length, apply(function, angle)) for function in (functions.cos, functions.sin)
    )
    return torch.complex(real, imaginary)


@rule("div")
def quotient(x: Any, other: Any, rounding_mode: str | None = None) -> Tensor:
    if rounding_mode is None:
        return _basic(torch.div, float_type(x, other), x, other)
    dtype = common_type(x, other)
    if not dtype.is_floating_point:
        return torch.div(x, _nonzero_integers(other), rounding_mode=rounding_mode)
    if rounding_mode == "trunc":
        return _basic(lambda x, other: torch.div(x, other).trunc(), dtype, x, other)
    return elementwise(_floored_quotient, dtype, x, other)


def _nonzero_integers(divisor: Any) -> Any:
    """A GPU would divide by zero in silence."""
    if not torch.as_tensor(divisor).all():
        raise RuntimeError("ZeroDivisionError")
    return divisor


def _floored_quotient(x: Tensor, divisor: Tensor) -> Tensor:
    plain = torch.div(x, divisor)
    floored = torch.div(x - _remainder(x, divisor), divisor).round()
    floored = torch.where(divisor.isinf() & x.isfinite(), -(x.sign() == -divisor.sign()).double(), floored)
    return torch.where(divisor == 0, plain, floored.copysign(plain))


def _truncated_remainder(x: Tensor, divisor: Tensor) -> Tensor:
    """IEEE 754 makes this exact. Some vector libraries fail only where the quotient overflows."""
    if (torch.div(x, divisor).abs() > 1e299).logical_and(x.isfinite() & (divisor != 0)).any():
        refuse("a remainder whose quotient is beyond 1e299")
    return torch.fmod(x, divisor)


def _remainder(x: Tensor, divisor: Tensor) -> Tensor:
    rest = _truncated_remainder(x, divisor)
    return torch.where((rest != 0) & ((rest < 0) != (divisor < 0)), rest + divisor, rest)


@rule("floor_divide")
def floor_divide(x: Tensor, other: Any) -> Tensor:
    return quotient(x, other, "floor")


@rule("remainder")
def remainder(x: Any, other: Any) -> Tensor:
    dtype = common_type(x, other)
    if not dtype.is_floating_point:
        return torch.remainder(x, _nonzero_integers(other))
    return elementwise(_remainder, dtype, x, other)


@rule("fmod")
def truncated_remainder(x: Tensor, other: Any) -> Tensor:
    dtype = common_type(x, other)
    if not dtype.is_floating_point:
        return torch.fmod(x, _nonzero_integers(other))
    return elementwise(_truncated_remainder, dtype, x, other)


@rule("reciprocal")
def reciprocal(x: Tensor) -> Tensor:
    return quotient(1.0, x)


@rule("addcmul", is_native_on_integers=True)
def add_product(x: Tensor, first: Tensor, second: Tensor, value: Any = 1) -> Tensor:
    dtype = common_type(x, first, second)
    return elementwise(lambda x, a, b, value: x + a * b * value, dtype, x, first, second, value)


@rule("addcdiv")
def add_quotient(x: Tensor, first: Tensor, second: Tensor, value: Any = 1) -> Tensor:
    dtype = float_type(x, first, second)
    return elementwise(lambda x, a, b, value: x + divide(a, b) * value, dtype, x, first, second, value)


@rule("lerp")
def interpolate(start: Tensor, end: Tensor, weight: Any) -> Tensor:
    def from_nearer_end(start: Tensor, end: Tensor, weight: Tensor) -> Tensor:
        if weight.numel() == 1 and abs(weight.item()) < 0.5:
            return start + (end - start) * weight
        distance = end - start
        return torch.where(weight.abs() < 0.5, start + distance * weight, end - distance * (1 - weight))

    return elementwise(from_nearer_end, common_type(start, end), start, end, weight)


def _sign(x: Tensor) -> Tensor:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


def _add_basic_rule(name: str, operation: Callable[[Tensor], Tensor]) -> None:
    rule(name, is_native_on_integers=True)(lambda x: _basic(operation, x.dtype, x))


for _name in ("neg", "abs", "floor", "ceil", "trunc"):
    _add_basic_rule(_name, getattr(torch, _name))
_add_basic_rule("round.default", torch.round)
_add_basic_rule("frac", lambda x: x - x.trunc())
_add_basic_rule("sign", _sign)
_add_basic_rule("sgn", _sign)


@rule("round.decimals", is_native_on_integers=True)
def round_to_decimals(x: Tensor, decimals: int) -> Tensor:
    scale = float(10 ** abs(decimals))
    if decimals < 0:
        return elementwise(lambda x: divide(x, scale).round() * scale, x.dtype, x)
    return elementwise(lambda x: divide((x * scale).round(), scale), x.dtype, x)


@rule("copysign")
def with_sign_of(x: Tensor, other: Any) -> Tensor:
    return _basic(lambda x, other: x.copysign(canonical(other.clone())), float_type(x, other), x, other)


@rule("nan_to_num", is_native_on_integers=True)
def replace_specials(
    x: Tensor, nan: float | None = None, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    largest = torch.finfo(x.dtype).max
    given = [(nan, 0.0), (posinf, largest), (neginf, -largest)]
    numbers = [scalar(default if number is None else number, x.dtype) for number, default in given]
    return _basic(lambda x: x.nan_to_num(*numbers), x.dtype, x)


def apply(function: Function, *operands: Any) -> Tensor:
    dtype = float_type(*operands)
    return elementwise(lambda *arguments: function(dtype, *arguments), dtype, *operands)


def _add_function_rule(name: str) -> None:
    rule(name)(lambda *operands: apply(getattr(functions, name), *operands))


for _name in (
    *("exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "sqrt", "rsqrt", "sigmoid"),
    *("sinh", "cosh", "tanh", "atanh", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"),
    *("asinh", "acosh", "hypot", "erf", "erfc", "erfinv"),
):
    _add_function_rule(_name)


@rule("pow", is_native_on_integers=True)
def power(base: Any, exponent: Any) -> Tensor:
    if not isinstance(exponent, Tensor):
        dtype = common_type(base, exponent)
        if exponent == 0.5:
            return apply(functions.sqrt, base)
        if exponent == -0.5:
            return apply(functions.rsqrt, base)
        # Small powers are common, and often lie exactly between two floats, where `Function` is slow.
        if exponent in (1, 2, 3, 4):
            return elementwise(lambda x: math.prod([x] * int(exponent)), dtype, base)  # type: ignore[arg-type, return-value]
    return apply(functions.power, base, exponent)


@rule("xlogy")
def times_logarithm(x: Any, y: Any) -> Tensor:
    dtype = float_type(x, y)

    def formula(x: Tensor, y: Tensor) -> Tensor:
        return torch.where((x == 0) & ~y.isnan(), 0.0, x * functions.log(dtype, y))

    return elementwise(formula, dtype, x, y)


@rule("logaddexp")
def add_logarithms(x: Tensor, other: Tensor) -> Tensor:
    dtype = float_type(x, other)

    def formula(x: Tensor, y: Tensor) -> Tensor:
        distance = torch.where(x == y, 0.0, (x - y).abs())
        return torch.maximum(x, y) + functions.log1p(dtype, functions.exp(dtype, -distance))

    return elementwise(formula, dtype, x, other)


@rule("logit")
def logit(x: Tensor, eps: float | None = None) -> Tensor:
    dtype = float_type(x)
    if eps is not None and eps >= 0:
        x = clamp(x, eps, 1 - eps)
    return elementwise(lambda x: functions.log(dtype, divide(x, 1 - x)), dtype, x)


@rule("logit_backward")
def logit_backward(grad: Tensor, x: Tensor, eps: float | None = None) -> Tensor:
    margin, outside = (0.0, math.nan) if eps is None else (eps, 0.0)

    def formula(grad: Tensor, x: Tensor, margin: Tensor) -> Tensor:
        return torch.where((x < margin) | (x > 1 - margin), outside, divide(grad, x * (1 - x)))

    return elementwise(formula, grad.dtype, grad, x, margin)


@rule("deg2rad")
def to_radians(x: Tensor) -> Tensor:
    return elementwise(lambda x: x * (math.pi / 180), float_type(x), x)


@rule("rad2deg")
def to_degrees(x: Tensor) -> Tensor:
    return elementwise(lambda x: x * (180 / math.pi), float_type(x), x)


@rule("maximum", "clamp_min", is_native_on_integers=True)
def maximum(x: Tensor, other: Any) -> Tensor:
    return _basic(order.maximum, common_type(x, other), x, other)


@rule("minimum", "clamp_max", is_native_on_integers=True)
def minimum(x: Tensor, other: Any) -> Tensor:
    return _basic(order.minimum, common_type(x, other), x, other)


@rule("clamp", is_native_on_integers=True)
def clamp(x: Tensor, min: Any = None, max: Any = None) -> Tensor:
    if min is None and max is None:
        raise RuntimeError("torch.clamp: At least one of 'min' or 'max' must not be None")
    x = convert(x, common_type(x, min, max))
    if min is not None:
        x = maximum(x, min)
    return x if max is None else minimum(x, max)


def in_common_type(*operands: Any) -> list[Tensor]:
    """Devices differ on whether a number is rounded to 16 bits before it meets such a tensor, so it is."""
    dtype = common_type(*operands)
    device = device_of(operands)
    return [
        operand
        if isinstance(operand, Tensor) and operand.dtype == dtype
        else narrow(as_operand(operand, dtype, device), dtype)
        for operand in operands
    ]


def _add_comparison_rule(name: str) -> None:
    rule(name, is_native_on_integers=True)(lambda x, other: getattr(torch, name)(*in_common_type(x, other)))


for _name in ("eq", "ne", "lt", "le", "gt", "ge"):
    _add_comparison_rule(_name)


@rule("allclose")
def are_all_close(
    x: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    x, other = wide(x), wide(other)
    distance = (x - other).abs()
    is_close = (x == other) | (distance.isfinite() & (distance <= other.abs() * rtol + atol))
    return bool((is_close | (x.isnan() & other.isnan() & equal_nan)).all())


@rule("where.self", takes_any_type=True)
def choose(condition: Tensor, x: Tensor, other: Tensor) -> Tensor:
    dtype = torch.result_type(x, other)
    return torch.where(condition, _converted(x, dtype), _converted(other, dtype))


def _add_joining_rule(name: str) -> None:
    @rule(name, is_native_on_integers=True, takes_any_type=True)
    def join(tensors: list[Tensor], dim: int = 0) -> Any:
        dtype = functools.reduce(torch.promote_types, [tensor.dtype for tensor in tensors])
        return getattr(torch, name)([_converted(tensor, dtype) for tensor in tensors], dim)


_add_joining_rule("cat")
_add_joining_rule("stack")


def _converted(x: Tensor, dtype: torch.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    for either in (x.dtype, dtype):
        if either.is_complex or (either.is_floating_point and either not in FLOATS):
            refuse(f"a conversion from {x.dtype} to {dtype}")
    return convert(x, dtype)


@rule("_to_copy", takes_any_type=True)
def copy_as(x: Tensor, dtype: torch.dtype | None = None, **placement: Any) -> Any:
    if dtype is None or dtype == x.dtype:
        return aten._to_copy.default(x, **placement)
    converted = _converted(x, dtype)
    is_placed = placement.get("device", x.device) == x.device and not placement.get("pin_memory")
    if is_placed and placement.get("memory_format") in (None, torch.preserve_format):
        return converted
    return aten._to_copy.default(converted, **placement)


@rule("copy_", takes_any_type=True)
def copy_into(x: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    if not isinstance(source, Tensor):
        source = torch.tensor(source, dtype=torch.float64 if isinstance(source, float) else None)
    return x.copy_(_converted(source, x.dtype), non_blocking)

"""Elementary functions of single numbers, correctly rounded.

They are worked out with Python's `decimal`, which uses integers alone. So they are slow, and the same on
every host. Each function here is good to nearly all digits of the present decimal context.
"""

from __future__ import annotations

import decimal
import functools
import math
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

RealFunction = Callable[..., Decimal]

#: The bits of the significand, the exponent of the smallest subnormal, and that of the first overflow.
FLOAT32 = (24, -149, 128)
FLOAT64 = (53, -1074, 1024)
#: A value is worked out with more and more digits, until those decide its rounding.
_PRECISIONS = (40, 120, 900)
_DOUBTFUL_DIGITS = 10
#: Beyond this, `erfc` is far below the smallest float64.
_ERFC_IS_NIL_FROM = 30


@functools.lru_cache(maxsize=1 << 14)
def correctly_rounded(
    function: RealFunction, arguments: tuple[float, ...], target: tuple[int, int, int]
) -> float | None:
    """Returns None where an argument or the value is zero, infinite or NaN. IEEE 754 has rules for those."""
    if not all(math.isfinite(argument) and argument != 0 for argument in arguments):
        return None
    traps = [decimal.InvalidOperation, decimal.DivisionByZero, decimal.Overflow]
    for precision in _PRECISIONS:
        context = decimal.Context(precision, decimal.ROUND_HALF_EVEN, -9999, 9999, 1, 0, [], traps)
        with decimal.localcontext(context) as present:
            try:
                value = function(*map(Decimal, arguments))
            except ArithmeticError:
                return None
            if not value.is_finite() or value.is_zero():
                return None
            error = value.scaleb(_DOUBTFUL_DIGITS - precision)
            nearest = _nearest_float(value - error, target)
            if nearest == _nearest_float(value + error, target):
                return nearest
            present.prec -= _DOUBTFUL_DIGITS
            value = +value
    # Only a value that lies exactly between two floats comes this far, as a power may.
    return _nearest_float(value, target)


def _nearest_float(value: Decimal, target: tuple[int, int, int]) -> float:
    bits, least_exponent, overflow_exponent = target
    sign = -1.0 if value.is_signed() else 1.0
    magnitude = abs(Fraction(value))
    exponent = magnitude.numerator.bit_length() - magnitude.denominator.bit_length()
    if magnitude >= Fraction(2) ** exponent:
        exponent += 1
    unit_exponent = max(exponent - bits, least_exponent)
    units = round(magnitude / Fraction(2) ** unit_exponent)
    if units.bit_length() + unit_exponent > overflow_exponent:
        return sign * math.inf
    return sign * math.ldexp(units, unit_exponent)


def _with_more_digits(digits: int, compute: Callable[[], Decimal]) -> Decimal:
    """Makes up for digits that cancel."""
    with decimal.localcontext() as context:
        context.prec += max(digits, 0)
        return compute()


def _series(first: Decimal, ratio: Callable[[int], Decimal]) -> Decimal:
    """Adds terms, each `ratio(n)` times the one before, until they no longer count."""
    total = term = first
    position = 1
    while True:
        term *= ratio(position)
        if total + term == total:
            return total
        total += term
        position += 1


@functools.cache
def _pi() -> Decimal:
    """This has enough digits to reduce the largest float64 at the highest precision."""
    with decimal.localcontext(decimal.Context(prec=2400)):
        return 16 * _small_arctangent(Decimal(1) / 5) - 4 * _small_arctangent(Decimal(1) / 239)


def _small_arctangent(x: Decimal) -> Decimal:
    square = x * x
    return _series(x, lambda n: -square * (2 * n - 1) / (2 * n + 1))


def exp(x: Decimal) -> Decimal:
    return x.exp()


def exp2(x: Decimal) -> Decimal:
    return Decimal(2) ** x


def expm1(x: Decimal) -> Decimal:
    return _with_more_digits(-x.adjusted(), lambda: x.exp() - 1)


def log(x: Decimal) -> Decimal:
    return x.ln()


def log2(x: Decimal) -> Decimal:
    return x.ln() / Decimal(2).ln()


def log10(x: Decimal) -> Decimal:
    return x.log10()


def log1p(x: Decimal) -> Decimal:
    return _with_more_digits(-x.adjusted(), lambda: (1 + x).ln())


def sqrt(x: Decimal) -> Decimal:
    return x.sqrt()


def rsqrt(x: Decimal) -> Decimal:
    return 1 / x.sqrt()


def power(base: Decimal, exponent: Decimal) -> Decimal:
    return base**exponent


def sigmoid(x: Decimal) -> Decimal:
    return 1 / (1 + (-x).exp())


def sinh(x: Decimal) -> Decimal:
    return (expm1(x) - expm1(-x)) / 2


def cosh(x: Decimal) -> Decimal:
    return (x.exp() + (-x).exp()) / 2


def tanh(x: Decimal) -> Decimal:
    growth = expm1(2 * x)
    return growth / (growth + 2)


def _sine_after_quarter_turns(x: Decimal, quarter_turns: int) -> Decimal:
    def reduce() -> Decimal:
        shifted = x + quarter_turns * +_pi() / 2
        half_turns = (shifted / _pi()).to_integral_value()
        return (shifted - half_turns * _pi()) * (-1 if half_turns % 2 else 1)

    # No float64 comes closer than 1e-20 to a multiple of a quarter turn.
    angle = _with_more_digits(max(x.adjusted(), 0) + 25, reduce)
    square = angle * angle
    return _series(+angle, lambda n: -square / (2 * n * (2 * n + 1)))


def sin(x: Decimal) -> Decimal:
    return _sine_after_quarter_turns(x, 0)


def cos(x: Decimal) -> Decimal:
    return _sine_after_quarter_turns(x, 1)


def tan(x: Decimal) -> Decimal:
    return sin(x) / cos(x)


def atan(x: Decimal) -> Decimal:
    # Each round halves the angle.
    for _ in range(3):
        x /= 1 + (1 + x * x).sqrt()
    return 8 * _small_arctangent(x)


def atan2(y: Decimal, x: Decimal) -> Decimal:
    if x.is_zero():
        return (_pi() / 2).copy_sign(y)
    if x.is_signed():
        return (_pi() - atan(abs(y / x))).copy_sign(y)
    return atan(y / x)


def asin(x: Decimal) -> Decimal:
    return atan2(x, ((1 - x) * (1 + x)).sqrt())


def acos(x: Decimal) -> Decimal:
    return atan2(((1 - x) * (1 + x)).sqrt(), x)


def atanh(x: Decimal) -> Decimal:
    return (log1p(x) - log1p(x.copy_negate())) / 2


def asinh(x: Decimal) -> Decimal:
    square = x * x
    return log1p(abs(x) + square / (1 + (1 + square).sqrt())).copy_sign(x)


def acosh(x: Decimal) -> Decimal:
    return log1p((x - 1) + ((x - 1) * (x + 1)).sqrt())


def hypot(x: Decimal, y: Decimal) -> Decimal:
    return (x * x + y * y).sqrt()


def erf(x: Decimal) -> Decimal:
    if abs(x) > _ERFC_IS_NIL_FROM:
        return Decimal(1).copy_sign(x)
    square = x * x
    series = _series(+x, lambda n: 2 * square / (2 * n + 1))
    return 2 * series * (-square).exp() / (+_pi()).sqrt()


def erfc(x: Decimal) -> Decimal:
    cancelled_digits = int(x * x / 2) + 1 if 0 < x <= _ERFC_IS_NIL_FROM else 0
    return _with_more_digits(cancelled_digits, lambda: 1 - erf(x))


def erfinv(x: Decimal) -> Decimal:
    if abs(x) >= 1:
        raise ArithmeticError
    enough = Decimal(1).scaleb(-decimal.getcontext().prec)

    def solve() -> Decimal:
        # `erf` bends towards its limits, so Newton's method from 0 approaches the root from one side.
        root = Decimal(0)
        while True:
            step = (x - erf(root)) * (root * root).exp() * (+_pi()).sqrt() / 2
            root += step
            if abs(step) <= abs(root) * enough:
                return root

    return _with_more_digits(25, solve)

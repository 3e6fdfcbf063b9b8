"""Elementary functions of tensors, correctly rounded.

Why the device's own functions may be used: they only give an estimate, in float64. The vendors of math
libraries promise such an estimate to within a few units in its last place, and this trusts it to 256. That
decides the rounding to float32 of all but about two elements in a million, and `reals` decides the rest.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from . import reals
from .rounding import narrow, settle, wide

#: The relative error that an estimate may have.
MARGIN = 2.0**-44


@dataclass(frozen=True)
class Function:
    estimate: Callable[..., Tensor]
    real: reals.RealFunction

    def __call__(self, dtype: torch.dtype, *arguments: Tensor) -> Tensor:
        """Takes float64 tensors. Returns float64 values that are rounded to the working type of `dtype`."""
        estimate = self.estimate(*arguments)
        if dtype == torch.float64:
            # A float64 estimate cannot decide a float64 result, so each element is worked out alone.
            values, doubts = estimate, torch.ones_like(estimate).nonzero()
        else:
            values, doubts = settle(estimate * (1 - MARGIN), estimate * (1 + MARGIN), torch.float32)  # type: ignore[assignment]
        if doubts is not None:
            places = doubts.unbind(1)
            columns = [argument.expand(estimate.shape)[places] for argument in arguments]
            values[places] = self._decide(columns, estimate[places], values.dtype)
        return wide(values)

    def _decide(self, columns: list[Tensor], estimates: Tensor, dtype: torch.dtype) -> Tensor:
        target = reals.FLOAT64 if dtype == torch.float64 else reals.FLOAT32
        decided = estimates.reshape(-1).tolist()
        rows = zip(*[column.reshape(-1).tolist() for column in columns], strict=True)
        for position, row in enumerate(rows):
            value = reals.correctly_rounded(self.real, row, target)
            if value is not None:
                decided[position] = value
        return narrow(estimates.new_tensor(decided), dtype).reshape(estimates.shape)


def _inverse_error_function(x: Tensor) -> Tensor:
    """torch's own is off by 2^-35 near the ends. One step of Newton's method mends that."""
    target = x.abs()
    root = target.erfinv()
    shortfall = torch.where(target < 0.5, target - root.erf(), root.erfc() - (1 - target))
    step = shortfall * (root * root).exp() * (math.sqrt(math.pi) / 2)
    return torch.where(root.isfinite(), root + step, root).copysign(x)


exp = Function(torch.exp, reals.exp)
exp2 = Function(torch.exp2, reals.exp2)
expm1 = Function(torch.expm1, reals.expm1)
log = Function(torch.log, reals.log)
log2 = Function(torch.log2, reals.log2)
log10 = Function(torch.log10, reals.log10)
log1p = Function(torch.log1p, reals.log1p)
sqrt = Function(torch.sqrt, reals.sqrt)
rsqrt = Function(torch.rsqrt, reals.rsqrt)
power = Function(torch.pow, reals.power)
sigmoid = Function(torch.sigmoid, reals.sigmoid)
sinh = Function(torch.sinh, reals.sinh)
cosh = Function(torch.cosh, reals.cosh)
tanh = Function(torch.tanh, reals.tanh)
sin = Function(torch.sin, reals.sin)
cos = Function(torch.cos, reals.cos)
tan = Function(torch.tan, reals.tan)
asin = Function(torch.asin, reals.asin)
acos = Function(torch.acos, reals.acos)
atan = Function(torch.atan, reals.atan)
atan2 = Function(torch.atan2, reals.atan2)
atanh = Function(torch.atanh, reals.atanh)
asinh = Function(torch.asinh, reals.asinh)
acosh = Function(torch.acosh, reals.acosh)
hypot = Function(torch.hypot, reals.hypot)
erf = Function(torch.erf, reals.erf)
erfc = Function(torch.erfc, reals.erfc)
erfinv = Function(_inverse_error_function, reals.erfinv)

"""Operators that make tensors from no other tensor's values."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ..core.rounding import convert
from .table import rule

aten: Any = torch.ops.aten


def _add_zeroing_rule(name: str) -> None:
    """What a program reads before it has written must not depend on the allocator."""
    packet, _, overload = name.partition(".")
    allocate = getattr(getattr(aten, packet), overload)

    @rule(name, takes_any_type=True)
    def zeroed(*arguments: Any, **keywords: Any) -> Any:
        result = allocate(*arguments, **keywords)
        if result.layout == torch.strided:
            result.untyped_storage().fill_(0)
        return result


for _name in ("empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"):
    _add_zeroing_rule(f"{_name}.default")
_add_zeroing_rule("empty.memory_format")


@rule("resize_", takes_any_type=True)
def resize(x: Tensor, shape: list[int], **keywords: Any) -> Tensor:
    old_bytes = x.untyped_storage().nbytes()
    aten.resize_.default(x, shape, **keywords)
    x.new_empty(0, dtype=torch.uint8).set_(x.untyped_storage())[old_bytes:].zero_()
    return x


@rule("resize_as_", takes_any_type=True)
def resize_as(x: Tensor, other: Tensor, **keywords: Any) -> Tensor:
    return resize(x, list(other.shape), **keywords)


def _counted(count: int, options: dict[str, Any]) -> Tensor:
    return torch.arange(count, dtype=torch.float64, device=options.get("device") or "cpu")


@rule("arange", is_native_on_integers=True)
def arange(*limits: Any, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    start, end, step = (0, *limits, 1) if len(limits) == 1 else (*limits, 1)[:3]
    if step == 0 or (end - start) * step < 0:
        raise RuntimeError("upper bound and lower bound inconsistent with step sign")
    dtype = dtype or torch.get_default_dtype()
    if not dtype.is_floating_point:
        return torch.arange(start, end, step, dtype=dtype, device="cpu").to(options.get("device") or "cpu")
    values = _counted(math.ceil((end - start) / step), options) * float(step) + float(start)
    return convert(values, dtype)


@rule("linspace")
def linspace(start: Any, end: Any, count: int, *, dtype: torch.dtype | None = None, **options: Any) -> Tensor:
    dtype = dtype or torch.get_default_dtype()
    start, end = (float(limit) if dtype.is_floating_point else float(int(limit)) for limit in (start, end))
    step = (end - start) / max(count - 1, 1)
    numbers = _counted(count, options)
    # Each half counts from its own end, so that both ends are met exactly.
    values = torch.where(
        numbers < max(count // 2, 1), numbers * step + start, (numbers - (count - 1)) * step + end
    )
    return convert(values, dtype)

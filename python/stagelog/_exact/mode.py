"""The dispatch mode, which hands each operator to its rule, lets it pass, or refuses it."""

from __future__ import annotations

import dataclasses
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from .core.rounding import FLOATS, HALVES, convert, scalar
from .refusal import refuse
from .rules.collectives import MOVING_ONLY
from .rules.table import EXACT_BY_NATURE, EXACT_ON_INTEGERS, PLACING_A_NUMBER, RULES, Rule

Handler = Callable[..., Any]

_SMALLEST_NORMAL = sys.float_info.min
_PLAIN_DISPATCH = Tensor.__torch_dispatch__
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd


class ExactMode(TorchDispatchMode):
    def __init__(self, run_rule: Callable[[Handler, Any, Any, Any], Any]) -> None:
        """`run_rule` is given each rule with its operator, arguments and keywords, and must call it."""
        super().__init__()
        self._run_rule = run_rule

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        # torch would import its compiler, which takes seconds, only to keep that away from this mode.
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(kind.__torch_dispatch__ is not _PLAIN_DISPATCH for kind in types):
            # A subclass of tensors turns the call into operators on plain ones, which come here in turn.
            return NotImplemented
        if _is_exact_by_nature(func):
            return func(*args, **kwargs)
        if _is_composite(func):
            # With autograd off, torch has not yet taken such an operator apart.
            with self:
                return func._op_dk(_COMPOSITE, *args, **kwargs)

        tensors = list(tensors_in([args, list(kwargs.values())]))
        device = kwargs.get("device")
        if any(tensor.is_meta for tensor in tensors) or (device is not None and device.type == "meta"):
            return func(*args, **kwargs)
        rule = _rule_for(func)
        if rule.is_native_on_integers and not _has_floats(tensors, args, kwargs):
            return func(*args, **kwargs)
        _check_operands(func, rule, tensors, kwargs)
        if not rule.is_composed:
            return self._run_rule(rule.compute, func, args, kwargs)
        with self:
            return rule.compute(*args, **kwargs)


def is_under_mode() -> bool:
    return any(isinstance(mode, ExactMode) for mode in _get_current_dispatch_mode_stack())


def is_beside_arithmetic(schema: Any) -> bool:
    """Says whether a library's operator has no tensors, or is an image codec of torchvision."""
    types = [str(argument.type) for argument in [*schema.arguments, *schema.returns]]
    return schema.name.startswith("image::") or not any("Tensor" in one for one in types)


def _names_of(operator: Any) -> tuple[str, str]:
    """Returns the operator's name, which has no namespace if that is torch's own, and its overload."""
    name = operator._schema.name.removeprefix("aten::")
    return name, operator._overloadname


def _without_underscore(name: str) -> str:
    return name if name.endswith("__") else name.removesuffix("_")


@functools.cache
def _is_exact_by_nature(operator: Any) -> bool:
    name, _ = _names_of(operator)
    if operator.namespace != "aten":
        return name in MOVING_ONLY or operator.namespace == "prim" or is_beside_arithmetic(operator._schema)
    if _is_composite(operator) or name in RULES:
        return False
    is_view = operator.is_view or torch.Tag.inplace_view in operator.tags
    return is_view or _without_underscore(name.removeprefix("_foreach_")) in EXACT_BY_NATURE


@functools.cache
def _is_composite(operator: Any) -> bool:
    if operator.namespace == "prim" or _written_rule(*_names_of(operator)) is not None:
        return False
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, operator.name())
    return operator.namespace == "aten" and has_kernel("CompositeImplicitAutograd")


def _written_rule(name: str, overload: str) -> Rule | None:
    return RULES.get(f"{name}.{overload}") or RULES.get(name)


@functools.cache
def _rule_for(operator: Any) -> Rule:
    name, overload = _names_of(operator)
    if _without_underscore(name) in PLACING_A_NUMBER:
        compute = functools.partial(_with_rounded_numbers, operator)
        return Rule(compute, is_native_on_integers=True, takes_any_type=True)
    outputs = [argument.name for argument in operator._schema.arguments if argument.is_out]
    if outputs:
        rule = _rule_with_outputs(name, overload, outputs)
    else:
        rule = _written_rule(name, overload) or _derived_rule(operator)
    if rule is not None:
        return rule
    what = f"{operator.namespace}.{name.rpartition('::')[2]}"
    return Rule(lambda *_, **__: refuse(what), name in EXACT_ON_INTEGERS, takes_any_type=True)


def _rule_with_outputs(name: str, overload: str, outputs: list[str]) -> Rule | None:
    plain_overload = overload.removesuffix("out").removesuffix("_") or "default"
    plain = _written_rule(name, overload) or _written_rule(name, plain_overload)
    if plain is None:
        return None
    return dataclasses.replace(plain, compute=functools.partial(_into_outputs, outputs, plain.compute))


def _derived_rule(operator: Any) -> Rule | None:
    """Returns the rule of an operator that takes lists, or works in place."""
    name, overload = _names_of(operator)
    if name.startswith("_foreach_"):
        return Rule(functools.partial(_for_each, operator), is_composed=True, takes_any_type=True)
    plain = _written_rule(_without_underscore(name), overload)
    if plain is None:
        return None
    return dataclasses.replace(plain, compute=functools.partial(_in_place, plain.compute))


def _store(target: Tensor, result: Tensor) -> Tensor:
    if not torch.can_cast(result.dtype, target.dtype):
        raise RuntimeError(
            f"result type {result.dtype} can't be cast to the desired output type {target.dtype}"
        )
    if result.shape != target.shape:
        raise RuntimeError(
            f"output with shape {list(target.shape)} doesn't match the broadcast shape {list(result.shape)}"
        )
    return target.copy_(convert(result, target.dtype))


def _in_place(compute: Handler, target: Tensor, /, *arguments: Any, **keywords: Any) -> Tensor:
    return _store(target, compute(target, *arguments, **keywords))


def _into_outputs(names: list[str], compute: Handler, /, *arguments: Any, **keywords: Any) -> Any:
    targets = [keywords.pop(name) for name in names]
    if not list(tensors_in(arguments)):
        # An operator that takes no tensor learns its type and device from its output.
        keywords.update(dtype=targets[0].dtype, device=targets[0].device)
    results = compute(*arguments, **keywords)
    for target, result in zip(targets, [results] if isinstance(results, Tensor) else results, strict=True):
        _store(target if target.shape == result.shape else target.resize_(result.shape), result)
    return targets[0] if len(targets) == 1 else tuple(targets)


def _for_each(operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Calls the plain operator for each tensor of a list, with its share of the other lists."""
    name = _names_of(operator)[0].removeprefix("_foreach_")
    count = len(next(argument for argument in arguments if isinstance(argument, list)))
    results = []
    for position in range(count):
        own = [argument[position] if isinstance(argument, list) else argument for argument in arguments]
        own_keywords = dict(keywords)
        if name.startswith("addc") and len(own) == 4:
            value = own.pop()
            own_keywords["value"] = value[position].item() if isinstance(value, Tensor) else value
        plain_name = name.replace("maximum", "clamp_min").replace("minimum", "clamp_max")
        results.append(getattr(torch.ops.aten, plain_name)(*own, **own_keywords))
    return None if name.endswith("_") else results


def _with_rounded_numbers(operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
    """Hosts differ on whether a number reaches 16 bits by way of float32, so it is rounded to that first."""
    like = keywords.get("out", arguments[0])
    dtype = keywords.get("dtype") or (like.dtype if isinstance(like, Tensor) else torch.get_default_dtype())
    if dtype in FLOATS:
        arguments = tuple(_rounded_number(argument, dtype) for argument in arguments)
    return operator(*arguments, **keywords)


def _rounded_number(argument: Any, dtype: torch.dtype) -> Any:
    if isinstance(argument, Tensor) and argument.dim() == 0 and argument.dtype == torch.float64:
        return convert(argument, dtype)
    return scalar(argument, dtype) if isinstance(argument, float) and dtype in HALVES else argument


def tensors_in(values: Any) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)


def _has_floats(tensors: list[Tensor], args: Any, kwargs: Any) -> bool:
    dtypes = [tensor.dtype for tensor in tensors] + [kwargs.get("dtype") or torch.int64]
    has_float_type = any(dtype.is_floating_point or dtype.is_complex for dtype in dtypes)
    return has_float_type or any(isinstance(value, float | complex) for value in [*args, *kwargs.values()])


def _check_operands(operator: Any, rule: Rule, tensors: list[Tensor], kwargs: Any) -> None:
    if _SMALLEST_NORMAL / 2 == 0:
        refuse("a processor that flushes subnormal numbers to zero, as after torch.set_flush_denormal")
    for tensor in tensors:
        if not tensor.is_cpu and not tensor.is_cuda:
            refuse(f"the device {tensor.device.type}")
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            refuse(f"{operator.overloadpacket} on a sparse, nested or quantized tensor")
    if rule.takes_any_type:
        return
    for dtype in [tensor.dtype for tensor in tensors] + [kwargs.get("dtype") or torch.int64]:
        if dtype.is_complex or (dtype.is_floating_point and dtype not in FLOATS):
            refuse(f"{operator.overloadpacket} in {str(dtype).removeprefix('torch.')}")

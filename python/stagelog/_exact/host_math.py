"""Gives torch's optimizers, schedulers and initialisers a correctly rounded `**` and `math`.

They work out some numbers in Python, such as Adam's bias correction and a cosine schedule. Python takes
those from the C library, whose last bit differs between hosts.
"""

from __future__ import annotations

import ast
import inspect
import math
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any

from .core import reals
from .patches import Patches

_OF_TORCH = ("torch.optim.", "torch.nn.init")
#: A `Trainer` takes its schedules from here.
_OF_TRANSFORMERS = "transformers.optimization"
_POWER = "_stagelog_power"
_FUNCTIONS = ("exp", "expm1", "log1p", "log2", "log10", "sin", "cos", "tan", "tanh", "erf", "erfc")


def _correctly_rounded(real: reals.RealFunction, estimate: float, *arguments: float) -> float:
    value = reals.correctly_rounded(real, tuple(map(float, arguments)), reals.FLOAT64)
    return estimate if value is None else value


def power(base: Any, exponent: Any) -> Any:
    estimate = base**exponent
    if not isinstance(estimate, float):
        # Integers are exact, and tensors have their rule.
        return estimate
    return _correctly_rounded(reals.power, estimate, base, exponent)


def _function(name: str) -> Callable[[float], float]:
    return lambda x: _correctly_rounded(getattr(reals, name), getattr(math, name)(x), x)


def _logarithm(x: float, base: float | None = None) -> float:
    natural = _function("log")
    return natural(x) if base is None else natural(x) / natural(base)


EXACT_MATH = SimpleNamespace(
    **{
        **vars(math),
        **{name: _function(name) for name in _FUNCTIONS},
        "log": _logarithm,
        "pow": lambda base, exponent: _correctly_rounded(
            reals.power, math.pow(base, exponent), base, exponent
        ),
    }
)


def install(patches: Patches) -> None:
    for name, module in list(sys.modules.items()):
        if name.startswith(_OF_TORCH):
            _rewrite(module, patches)
    patches.after_import(_OF_TRANSFORMERS, lambda: _rewrite(sys.modules[_OF_TRANSFORMERS], patches))


class _PowerAsCall(ast.NodeTransformer):
    def visit_BinOp(self, node: ast.BinOp) -> ast.expr:
        self.generic_visit(node)
        if not isinstance(node.op, ast.Pow):
            return node
        return ast.copy_location(ast.Call(ast.Name(_POWER, ast.Load()), [node.left, node.right], []), node)


def _rewrite(module: ModuleType, patches: Patches) -> None:
    """No hook sees a `**` of floats. So the module is compiled again, and its functions get the new code."""
    if getattr(module, "math", None) is math:
        patches.replace(module, "math", EXACT_MATH)
    source = inspect.getsource(module)
    if "**" not in source.replace("**kwargs", ""):
        return
    tree = ast.fix_missing_locations(_PowerAsCall().visit(ast.parse(source)))
    compiled = compile(tree, inspect.getfile(module), "exec", dont_inherit=True)
    rewritten = {(code.co_name, code.co_firstlineno): code for code in _code_within(compiled)}
    patches.replace(module, _POWER, power)
    for function in _functions_of(module):
        code = rewritten.get((function.__code__.co_name, function.__code__.co_firstlineno))
        is_own = function.__globals__ is vars(module)
        if is_own and code and any(_POWER in inner.co_names for inner in _code_within(code)):
            patches.replace(function, "__code__", code)


def _code_within(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _code_within(constant)


def _functions_of(module: ModuleType) -> Iterator[FunctionType]:
    classes = [
        value
        for value in vars(module).values()
        if isinstance(value, type) and value.__module__ == module.__name__
    ]
    for owner in [module, *classes]:
        for value in list(vars(owner).values()):
            while isinstance(value, FunctionType | staticmethod | classmethod):
                if isinstance(value, FunctionType):
                    yield value
                value = getattr(value, "__wrapped__", None)

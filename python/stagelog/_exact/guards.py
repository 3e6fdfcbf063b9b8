"""Refuses what would compute on tensors without passing the dispatch mode."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
from collections.abc import Callable
from importlib.machinery import ExtensionFileLoader
from types import BuiltinFunctionType, ModuleType
from typing import Any

import torch

from .mode import is_beside_arithmetic, is_under_mode
from .patches import Patches
from .refusal import refuse

#: A library that is linked with libtorch can find this function of its stable interface.
_SYMBOL_OF_LIBTORCH = "aoti_torch_dtype_float32"
#: The mode sees the operators of these.
_NAMESPACES_OF_TORCH = ("aten::", "c10d::", "prim::", "profiler::")
_internals: Any = torch._C


def install(patches: Patches) -> None:
    _refuse_compiled_graphs(patches)
    _refuse_torchscript(patches)
    _refuse_custom_operators(patches)
    _refuse_extensions(patches)
    _refuse_data_parallel(patches)
    patches.after_import("triton", lambda: _refuse_triton(patches))


def _refusing(what: str) -> Callable[..., Any]:
    return lambda *_, **__: refuse(what)


def _refuse_compiled_graphs(patches: Patches) -> None:
    what = "a graph of torch.compile"
    compile_for_real = torch.compile

    def compile_model(model: Any = None, **options: Any) -> Any:
        if model is None:
            return functools.partial(compile_model, **options)
        if options.get("disable"):
            return model
        if isinstance(model, torch.nn.Module):
            refuse(what)
        # Libraries compile functions when they are imported, and may never call them.
        compiled = functools.cache(lambda: compile_for_real(model, **options))

        @functools.wraps(model)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return refuse(what) if is_under_mode() else compiled()(*arguments, **keywords)

        return call

    def refuse_earlier_graphs() -> None:
        eval_frame = sys.modules["torch._dynamo.eval_frame"]
        # A compiled function calls this when it starts, and so does one that switches compiling off.
        set_callback = eval_frame._maybe_set_eval_frame

        def check_callback(callback: Any) -> Any:
            return refuse(what) if callable(callback) else set_callback(callback)

        patches.replace(eval_frame, "_maybe_set_eval_frame", check_callback)

    patches.replace(torch, "compile", compile_model)
    patches.after_import("torch._dynamo.eval_frame", refuse_earlier_graphs)
    for name in ("run", "boxed_run"):
        patches.replace(_internals._aoti.AOTIModelPackageLoader, name, _refusing("a graph of AOTInductor"))
    for name in ("capture_begin", "replay"):
        patches.replace(torch.cuda.CUDAGraph, name, _refusing("a CUDA graph"))


def _refuse_torchscript(patches: Patches) -> None:
    what = "a graph of TorchScript"
    call_method = _internals.ScriptMethod.__call__

    def call_unless_graph(method: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # The methods of torch's C++ classes, such as those of a process group, have the same type.
        if not str(method.schema.arguments[0].type).startswith("__torch__.torch.classes."):
            refuse(what)
        return call_method(method, *arguments, **keywords)

    patches.replace(_internals.ScriptFunction, "__call__", _refusing(what))
    patches.replace(_internals.ScriptMethod, "__call__", call_unless_graph)


def _refuse_triton(patches: Patches) -> None:
    triton = sys.modules["triton"]
    if not hasattr(triton, "JITFunction"):
        return
    run = triton.JITFunction.run

    def run_below_mode(kernel: Any, /, *arguments: Any, **keywords: Any) -> Any:
        # Some of torch's own kernels, which the rules call, are written in Triton.
        if is_under_mode():
            refuse(f"the Triton kernel {kernel.__name__}")
        return run(kernel, *arguments, **keywords)

    patches.replace(triton.JITFunction, "run", run_below_mode)


def _refuse_custom_operators(patches: Patches) -> None:
    """The mode never sees an operator whose kernel was registered above it, so it is refused when called."""

    def guard(kind: Any, schemas_of: Callable[[Any], Any]) -> None:
        call = kind.__call__

        @functools.cache
        def name_if_custom(operator: Any) -> str | None:
            for schema in schemas_of(operator):
                if not schema.name.startswith(_NAMESPACES_OF_TORCH) and not is_beside_arithmetic(schema):
                    return str(schema.name.replace("::", "."))
            return None

        def call_unless_custom(operator: Any, /, *arguments: Any, **keywords: Any) -> Any:
            name = name_if_custom(operator)
            if name is not None and is_under_mode():
                refuse(f"the custom operator {name}")
            return call(operator, *arguments, **keywords)

        patches.replace(kind, "__call__", call_unless_custom)

    guard(torch._ops.OpOverload, lambda overload: [overload._schema])
    guard(torch._ops.OpOverloadPacket, lambda packet: packet._schemas.values())


def _refuse_data_parallel(patches: Patches) -> None:
    """It adds its cards' gradients outside the dispatcher, and a CPU would not split the batch alike."""
    what = "DataParallel on several GPUs; choose one with CUDA_VISIBLE_DEVICES, or use torchrun"
    patches.replace(torch.nn.DataParallel, "replicate", _refusing(what))


def _refuse_extensions(patches: Patches) -> None:
    """An extension may have plain functions besides its operators."""
    execute = ExtensionFileLoader.exec_module

    def execute_and_guard(loader: ExtensionFileLoader, module: ModuleType) -> None:
        execute(loader, module)
        _guard_functions(module, loader.path, patches)

    patches.replace(ExtensionFileLoader, "exec_module", execute_and_guard)
    for module in list(sys.modules.values()):
        loader = vars(module).get("__loader__") if isinstance(module, ModuleType) else None
        if isinstance(loader, ExtensionFileLoader):
            _guard_functions(module, loader.path, patches)


def _guard_functions(module: ModuleType, file: str, patches: Patches) -> None:
    is_of_torch = file.startswith(os.path.dirname(torch.__file__) + os.sep)
    if is_of_torch or not hasattr(ctypes.CDLL(file), _SYMBOL_OF_LIBTORCH):
        return
    for name, function in list(vars(module).items()):
        if isinstance(function, BuiltinFunctionType):
            patches.replace(
                module, name, functools.partial(_call_without_tensors, f"{module.__name__}.{name}", function)
            )


def _call_without_tensors(name: str, function: Any, /, *arguments: Any, **keywords: Any) -> Any:
    leaves = torch.utils._pytree.tree_leaves([arguments, keywords])
    if is_under_mode() and any(isinstance(leaf, torch.Tensor) for leaf in leaves):
        refuse(f"the custom kernel {name}")
    return function(*arguments, **keywords)

"""Runs a program on another device than it names.

All its tensors then live on the CPU, also those that it sends to "cuda". The rules compute there too, or on
a GPU, to which each operator's tensors are copied.
"""

from __future__ import annotations

import functools
import inspect
import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map

from .patches import Patches

_CPU = torch.device("cpu")
#: These operators take or leave memory as it is, and compute nothing.
_STAYING = ("empty", "new_empty", "resize", "copy", "_to_copy")
#: `native_batch_norm` writes to these arguments, although its schema does not say so.
_RUNNING_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Placement:
    #: What `torch.cuda.is_available` tells the program, so that it takes the path that it took when recorded.
    sees_gpu: bool
    #: The device of the rules.
    computes_on: str


def _on_cpu(device: Any) -> Any:
    """A bare number names a GPU too."""
    is_gpu = (
        (isinstance(device, str) and device.partition(":")[0] == "cuda")
        or (isinstance(device, torch.device) and device.type == "cuda")
        or type(device) is int
    )
    if not is_gpu:
        return device
    return "cpu" if isinstance(device, str) else _CPU


class TensorsOnCpu(TorchFunctionMode):
    """torch starts CUDA before it calls its dispatcher, so a dispatch mode would come too late."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func is Tensor.cuda:
            return args[0].to(_CPU, memory_format=kwargs.get("memory_format", torch.preserve_format))
        if func is Tensor.pin_memory:
            return args[0].clone()
        if func is Tensor.to and len(args) > 1:
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        return func(*args, **kwargs)


def install(placement: Placement, patches: Patches) -> None:
    if placement.computes_on != "cpu":
        # CUDA's start calls some of the functions that are about to be replaced.
        torch.empty(1, device=placement.computes_on)
    _answer_for_cuda(placement.sees_gpu, patches)
    _rename_argument(patches, torch.autocast, "__init__", "device_type", _on_cpu)
    _rename_argument(patches, torch.GradScaler, "__init__", "device", _on_cpu)
    _rename_argument(patches, torch.serialization, "default_restore_location", "location", _on_cpu)
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        ask = getattr(torch, name)
        patches.replace(torch, name, lambda device_type="cuda", ask=ask: ask(_on_cpu(device_type)))
    if torch.distributed.is_available():
        _rename_argument(patches, torch.distributed, "init_process_group", "backend", lambda _: "gloo")
        _rename_argument(patches, torch.distributed, "init_process_group", "device_id", lambda _: None)
        _rename_argument(patches, torch.distributed, "barrier", "device_ids", lambda _: None)
        for name in ("device_ids", "output_device"):
            _rename_argument(
                patches, torch.nn.parallel.DistributedDataParallel, "__init__", name, lambda _: None
            )


def _rename_argument(
    patches: Patches, owner: Any, function_name: str, name: str, rename: Callable[[Any], Any]
) -> None:
    function = getattr(owner, function_name)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def renamed(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.arguments[name] = rename(bound.arguments.get(name, signature.parameters[name].default))
        return function(*bound.args, **bound.kwargs)

    patches.replace(owner, function_name, renamed)


def _answer_for_cuda(sees_gpu: bool, patches: Patches) -> None:
    """Stands in for the calls that programs make to select, wait for, measure and seed their GPU."""
    answers: dict[str, Any] = {
        "is_available": sees_gpu,
        "is_bf16_supported": sees_gpu,
        "is_initialized": False,
        "is_current_stream_capturing": False,
        "device_count": int(os.environ.get("LOCAL_WORLD_SIZE", "1")) if sees_gpu else 0,
        "current_device": 0,
        "get_device_name": "the CPU, in place of a GPU",
        "get_device_capability": (8, 0),
        "mem_get_info": (0, 0),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "get_rng_state_all": [],
        **dict.fromkeys(
            ["memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"], 0
        ),
        **dict.fromkeys(["init", "set_device", "synchronize", "empty_cache", "reset_peak_memory_stats"]),
        **dict.fromkeys(["set_rng_state", "set_rng_state_all"]),
    }
    for name, answer in answers.items():
        for module in (torch.cuda, torch.cuda.random):
            if hasattr(module, name):
                patches.replace(module, name, lambda *_, answer=answer, **__: answer)
    patches.replace(torch.cuda.device, "__enter__", lambda _: None)
    patches.replace(torch.cuda.device, "__exit__", lambda *_: False)
    patches.replace(torch.accelerator, "is_available", lambda: False)


def compute_on(
    device: torch.device, compute: Callable[..., Any], operator: Any, args: Any, kwargs: Any
) -> Any:
    """Runs a rule on copies of its tensors on `device`, and brings back all that it has made or changed."""
    if operator.namespace != "aten" or operator.overloadpacket.__name__.startswith(_STAYING):
        return compute(*args, **kwargs)
    originals: dict[int, Tensor] = {}

    def send(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        copy = _copy_with_strides(value, device)
        originals[id(copy)] = value
        return copy

    def fetch(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return originals[id(value)] if id(value) in originals else value.to(_CPU)

    with torch._C.DisableTorchFunction():
        sent_args, sent_kwargs = tree_map(send, (args, kwargs))
        results = compute(*sent_args, **sent_kwargs)
        for position, declared in enumerate(operator._schema.arguments):
            is_written = declared.alias_info is not None and declared.alias_info.is_write
            if is_written or declared.name in _RUNNING_STATISTICS:
                sent = sent_args[position] if position < len(sent_args) else sent_kwargs.get(declared.name)
                for copy in [leaf for leaf in tree_leaves(sent) if isinstance(leaf, Tensor)]:
                    original = originals[id(copy)]
                    (original if original.shape == copy.shape else original.resize_(copy.shape)).copy_(copy)
        return tree_map(fetch, results)


def _copy_with_strides(tensor: Tensor, device: torch.device) -> Tensor:
    """The layout of a result follows that of the operands, so that must not change on the way."""
    if tensor.numel() == 0:
        return tensor.to(device, copy=True)
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.as_strided([extent], [1]).to(device, copy=True).as_strided(tensor.shape, tensor.stride())

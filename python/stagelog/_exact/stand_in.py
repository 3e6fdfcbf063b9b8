"""Keeps on the CPU the tensors that a program sends to a GPU.

To send a tensor to a GPU or back copies it, and programs rely on that. So the memory of each tensor that
would be on the GPU is marked, and such a tensor gives its device as `cpu:0`.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .mode import tensors_in
from .patches import Patches

_STAND_IN = torch.device("cpu", 0)
_MARK = "_stagelog_on_gpu"
_GET_DEVICE: Any = Tensor.device.__get__


def _is_gpu(device: Any) -> bool:
    """A bare number names a GPU too."""
    if isinstance(device, Tensor):
        return _is_marked(device)
    if isinstance(device, str | torch.device):
        return str(device).partition(":")[0] == "cuda" or str(device) == str(_STAND_IN)
    return type(device) is int


def _on_cpu(device: Any) -> Any:
    return "cpu" if _is_gpu(device) else device


def _has_memory(tensor: Tensor) -> bool:
    return bool(torch._C._has_storage(tensor))


def _is_marked(tensor: Tensor) -> bool:
    return _has_memory(tensor) and getattr(tensor.untyped_storage(), _MARK, False)


def _mark(results: Any, arguments: list[Tensor]) -> None:
    """Marks the new tensors among the results. An operator in place leaves its tensor where it was."""
    given = [tensor.untyped_storage() for tensor in arguments if _has_memory(tensor)]
    for tensor in tensors_in([results]):
        if _has_memory(tensor) and not any(tensor.untyped_storage() is memory for memory in given):
            setattr(tensor.untyped_storage(), _MARK, True)


class TensorsOnCpu(TorchFunctionMode):
    """torch starts CUDA before it calls its dispatcher, so a dispatch mode would come too late."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if func == _GET_DEVICE and _is_marked(args[0]):
            return _STAND_IN
        if func is Tensor.pin_memory:
            return args[0].clone()
        if func is torch.device or func is torch._C._nn._parse_to:
            return func(*args, **kwargs)
        if func is Tensor.cuda or func is Tensor.cpu:
            return _sent(args[0], to_gpu=func is Tensor.cuda)

        tensors = list(tensors_in([args, list(kwargs.values())]))
        device = kwargs.get("device")
        if func is Tensor.to and len(args) > 1 and not isinstance(args[1], torch.dtype):
            device = args[1]
            args = (args[0], device if isinstance(device, Tensor) else _on_cpu(device), *args[2:])
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if kwargs.get("pin_memory"):
            kwargs["pin_memory"] = False
        results = func(*args, **kwargs)

        if device is not None and tensors and results is tensors[0]:
            return _sent(results, _is_gpu(device))
        is_on_gpu = any(map(_is_marked, tensors)) if device is None else _is_gpu(device)
        if is_on_gpu:
            _mark(results, tensors)
        return results


def _sent(tensor: Tensor, to_gpu: bool) -> Tensor:
    if _is_marked(tensor) == to_gpu:
        return tensor
    copy = tensor.clone()
    if to_gpu:
        _mark(copy, [])
    return copy


def install(patches: Patches) -> None:
    _change_arguments(patches, torch.autocast, "__init__", _autocast_on_cpu)
    _change_arguments(patches, torch.GradScaler, "__init__", _renaming("device", _on_cpu))
    _change_arguments(patches, torch, "set_default_device", _renaming("device", _on_cpu))
    for name in ("is_autocast_enabled", "get_autocast_dtype"):
        ask = getattr(torch, name)
        patches.replace(torch, name, lambda device_type="cuda", ask=ask: ask(_on_cpu(device_type)))
    _load_onto_cpu(patches)

    # With no GPU, `DataParallel` only calls its module, as it does with one.
    patches.answer(sys.modules["torch.nn.parallel.data_parallel"], "_get_available_device_type", None)
    patches.answer_in_optimizers("_get_capturable_supported_devices", ["cpu"])
    if torch.distributed.is_available():
        patch = functools.partial(_change_arguments, patches)
        patch(
            torch.distributed,
            "init_process_group",
            lambda given: given.update(backend="gloo", device_id=None),
        )
        patch(torch.distributed, "barrier", lambda given: given.update(device_ids=None))
        parallel = torch.nn.parallel.DistributedDataParallel
        patch(parallel, "__init__", lambda given: given.update(device_ids=None, output_device=None))


def _autocast_on_cpu(given: dict[str, Any]) -> None:
    if _is_gpu(given["device_type"]) and given["dtype"] is None and not torch.is_autocast_enabled("cpu"):
        # This is CUDA's default, and the CPU has another.
        given["dtype"] = torch.float16
    given["device_type"] = _on_cpu(given["device_type"])


def _load_onto_cpu(patches: Patches) -> None:
    restore: Any = torch.serialization.default_restore_location

    def restore_on_cpu(memory: Any, location: str) -> Any:
        restored = restore(memory, _on_cpu(location))
        setattr(restored, _MARK, _is_gpu(location))
        return restored

    patches.replace(torch.serialization, "default_restore_location", restore_on_cpu)


def _renaming(name: str, rename: Callable[[Any], Any]) -> Callable[[dict[str, Any]], None]:
    return lambda given: given.update({name: rename(given[name])})


def _change_arguments(
    patches: Patches, owner: Any, name: str, change: Callable[[dict[str, Any]], None]
) -> None:
    """`change` is given all arguments of a call by their names, and may edit them."""
    function = getattr(owner, name)
    signature = inspect.signature(function)

    @functools.wraps(function)
    def changed(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        bound.apply_defaults()
        change(bound.arguments)
        return function(*bound.args, **bound.kwargs)

    patches.replace(owner, name, changed)

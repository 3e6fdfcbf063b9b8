"""Switches exact arithmetic on and off.

A dispatch mode belongs to one thread. All else that is changed here belongs to the process, and stays for as
long as any thread is inside.
"""

from __future__ import annotations

import contextlib
import os
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from . import autocast, composites, guards, host_math, placement, recurrent
from .mode import ExactMode, Handler
from .patches import Patches
from .placement import Placement

#: Each of these is told the device on which the rules compute, when they first do.
listeners: list[Callable[[torch.device], None]] = []


class _Process:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.threads_inside = 0
        self.patches = Patches()
        self.placement: Placement | None = None
        self.gpu_of_rules: torch.device | None = None
        self.used_devices: set[torch.device] = set()

    def leave_gpu_to_parent(self) -> None:
        """CUDA does not work in a forked process, which is most often a data loader's worker."""
        self.lock = threading.Lock()
        self.gpu_of_rules = None


_process = _Process()
_thread = threading.local()
os.register_at_fork(after_in_child=_process.leave_gpu_to_parent)


@contextlib.contextmanager
def entered(moved: Placement | None = None) -> Iterator[None]:
    if getattr(_thread, "is_inside", False):
        yield
        return
    with contextlib.ExitStack() as stack:
        with _process.lock:
            if _process.threads_inside == 0:
                _change_process(moved)
            _process.threads_inside += 1
        stack.callback(_leave)
        if _process.placement is not None:
            stack.enter_context(placement.TensorsOnCpu())
        stack.enter_context(ExactMode(_run_rule))
        _thread.is_inside = True
        yield


def _leave() -> None:
    _thread.is_inside = False
    with _process.lock:
        _process.threads_inside -= 1
        if _process.threads_inside == 0:
            _process.patches.close()


def _run_rule(compute: Handler, operator: Any, args: Any, kwargs: Any) -> Any:
    device = _process.gpu_of_rules
    if device is None:
        result = compute(*args, **kwargs)
        device = result.device if isinstance(result, torch.Tensor) else None
    else:
        result = placement.compute_on(device, compute, operator, args, kwargs)
    if device is not None and device not in _process.used_devices:
        _process.used_devices.add(device)
        for listener in listeners:
            listener(device)
    return result


def _change_process(moved: Placement | None) -> None:
    with Patches() as patches, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        patches.replace_kernels("CompositeImplicitAutograd", {**composites.KERNELS, **recurrent.KERNELS})
        patches.replace_kernels(
            "Autograd", {"binary_cross_entropy_with_logits": composites.binary_cross_entropy_of_logits}
        )
        autocast.install(patches)
        host_math.install(patches)
        guards.install(patches)
        _avoid_paths_of_one_device(patches)
        _make_generators_on_cpu(patches)
        _follow_into_threads(patches)
        if moved is not None:
            placement.install(moved, patches)
        _process.placement = moved
        _process.gpu_of_rules = (
            None if moved is None or moved.computes_on == "cpu" else torch.device(moved.computes_on)
        )
        _process.patches = patches.pop_all()


def _avoid_paths_of_one_device(patches: Patches) -> None:
    patches.callback(torch._C._set_cudnn_enabled, torch._C._get_cudnn_enabled())
    torch._C._set_cudnn_enabled(False)
    patches.replace(torch.backends.mha, "_is_fastpath_enabled", False)
    # Left to themselves, the optimizers take their `foreach` form on a GPU, and not on the CPU.
    patches.replace(sys.modules["torch.optim.optimizer"], "_get_foreach_kernels_supported_devices", list)


def _make_generators_on_cpu(patches: Patches) -> None:
    """A generator only gives the keys of `core.words`, so one on the CPU serves any device."""
    original: Any = torch.Generator

    class AnyGenerator(type(original)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return original()

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    patches.replace(torch, "Generator", AnyGenerator("Generator", (original,), {}))


def _follow_into_threads(patches: Patches) -> None:
    start = threading.Thread.start

    def start_inside(thread: threading.Thread) -> None:
        if getattr(_thread, "is_inside", False):
            run = thread.run

            def run_inside() -> None:
                with entered():
                    run()

            thread.run = run_inside  # type: ignore[method-assign]
        start(thread)

    patches.replace(threading.Thread, "start", start_inside)

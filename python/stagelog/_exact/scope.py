"""Switches exact arithmetic on and off.

A dispatch mode belongs to one thread. All else that is changed here belongs to the process, and stays for as
long as any block is open.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from . import autocast, composites, guards, host_math, offload, placement, recurrent, stand_in, switches
from .mode import ExactMode, Handler, is_under_mode
from .patches import Patches
from .placement import Placement
from .rules.table import computes

#: Each of these is told the name of a GPU, or None for the CPU, when the rules first compute there.
listeners: list[Callable[[str | None], None]] = []


class _Process:
    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.open_blocks = 0
        self.patches = Patches()
        self.stands_in = False
        self.gpu_of_rules: torch.device | None = None
        self.used_devices: set[torch.device] = set()

    def leave_gpu_to_parent(self) -> None:
        """CUDA does not work in a forked process, which is most often a data loader's worker."""
        self.lock = threading.Lock()
        self.gpu_of_rules = None


_process = _Process()
os.register_at_fork(after_in_child=_process.leave_gpu_to_parent)


@contextlib.contextmanager
def entered(moved: Placement | None = None) -> Iterator[None]:
    with _process.lock:
        if _process.open_blocks == 0:
            _change_process(moved)
        _process.open_blocks += 1
    try:
        with _modes_of_thread():
            yield
    finally:
        with _process.lock:
            _process.open_blocks -= 1
            if _process.open_blocks == 0:
                _process.patches.close()


@contextlib.contextmanager
def _modes_of_thread() -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        if not is_under_mode():
            if _process.stands_in:
                stack.enter_context(stand_in.TensorsOnCpu())
            stack.enter_context(ExactMode(_run_rule))
        yield


def _run_rule(compute: Handler, operator: Any, args: Any, kwargs: Any) -> Any:
    device = _process.gpu_of_rules
    if device is None:
        result = compute(*args, **kwargs)
        device = result.device if isinstance(result, torch.Tensor) else None
    else:
        result = offload.compute_on(device, compute, operator, args, kwargs)
    if device is not None and device not in _process.used_devices and computes(operator):
        _process.used_devices.add(device)
        for listener in listeners:
            listener(_name_of_gpu(device))
    return result


def _name_of_gpu(device: torch.device) -> str | None:
    """This asks below `get_device_properties`, which `placement` may have replaced."""
    cuda: Any = torch.cuda
    return str(cuda._get_device_properties(device.index).name) if device.type == "cuda" else None


def _change_process(moved: Placement | None) -> None:
    with Patches() as patches, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        patches.replace_kernels("CompositeImplicitAutograd", {**composites.KERNELS, **recurrent.KERNELS})
        patches.replace_kernels("Autograd", composites.KERNELS_OF_AUTOGRAD)
        patches.replace(torch.nn.init, "_no_grad_trunc_normal_", composites.truncated_normal)
        autocast.install(patches)
        host_math.install(patches)
        guards.install(patches)
        switches.install(patches)
        _follow_into_threads(patches)
        _follow_into_processes(patches)

        _process.stands_in = moved is not None and moved.stands_in
        _process.gpu_of_rules = None
        if moved is not None:
            if moved.computes_on != "cpu":
                _process.gpu_of_rules = torch.device(moved.computes_on)
                # CUDA's start calls some of the functions that are about to be replaced.
                torch.empty(1, device=_process.gpu_of_rules)
            placement.answer_for_cuda(moved.sees_gpu, patches)
        if _process.stands_in:
            stand_in.install(patches)
        _process.patches = patches.pop_all()


def _follow_into_threads(patches: Patches) -> None:
    start = threading.Thread.start

    def start_inside(thread: threading.Thread) -> None:
        if is_under_mode():
            run = thread.run

            def run_inside() -> None:
                with _modes_of_thread():
                    run()

            thread.run = run_inside  # type: ignore[method-assign]
        start(thread)

    patches.replace(threading.Thread, "start", start_inside)


def _follow_into_processes(patches: Patches) -> None:
    """A process that is not forked starts with nothing of this one, except its pickled `Process`."""
    start = BaseProcess.start

    def start_inside(process: BaseProcess) -> None:
        if is_under_mode():
            process.run = functools.partial(_run_inside, process)  # type: ignore[method-assign]
        start(process)

    patches.replace(BaseProcess, "start", start_inside)


def _run_inside(process: BaseProcess) -> None:
    with entered():
        type(process).run(process)

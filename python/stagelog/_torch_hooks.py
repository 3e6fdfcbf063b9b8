"""Hooks into torch, once the program has imported it."""

from __future__ import annotations

import functools
import sys
from types import FrameType
from typing import TYPE_CHECKING, Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import _tensors
from ._weights import Weights

if TYPE_CHECKING:
    from ._watcher import Watcher


def install(watcher: Watcher) -> None:
    watcher.generators.watch_torch()
    if watcher.order.deterministic:
        _make_deterministic()
    if not watcher.order.takes_digests:
        return
    _tensors.names_devices = watcher.order.exact is None
    watcher.torch_facts = facts
    _watch_optimizers(watcher)
    _watch_losses(watcher)
    _yield_to_compiler(watcher)
    watcher.watch_first_operators()


def _make_deterministic() -> None:
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.deterministic = True
    torch.backends.cudnn.benchmark = False
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False


def _watch_optimizers(watcher: Watcher) -> None:
    weights = Weights()

    def before_step(*_: Any) -> None:
        if watcher.operators is not None:
            watcher.operators.is_in_optimizer = True

    def after_step(optimizer: Any, *_: Any) -> None:
        if watcher.operators is not None:
            watcher.operators.is_in_optimizer = False
        if not watcher.is_in_loop and not _is_inside_another_step():
            watcher.end_step(lambda: (weights.of_optimizer(optimizer), {}))

    register_optimizer_step_pre_hook(before_step)
    register_optimizer_step_post_hook(after_step)


def _is_inside_another_step() -> bool:
    """Says whether the optimizer that calls our hook was called by another, which then takes the step."""
    caller_of_hook = sys._getframe(2)
    frame: FrameType | None = caller_of_hook.f_back
    while frame is not None:
        if frame.f_code is caller_of_hook.f_code:
            return True
        frame = frame.f_back
    return False


def _watch_losses(watcher: Watcher) -> None:
    """A step's loss is the sum of the numbers on which `backward` was called."""
    backward = torch.autograd.backward

    @functools.wraps(backward)
    def note_and_backward(tensors: Any, *arguments: Any, **keywords: Any) -> None:
        if type(tensors) is torch.Tensor and tensors.numel() == 1 and tensors.is_floating_point():
            watcher.losses.append(tensors.detach())
        backward(tensors, *arguments, **keywords)

    torch.autograd.backward = note_and_backward


def _yield_to_compiler(watcher: Watcher) -> None:
    """A compiled graph calls no operators one by one, and the compiler must not meet our key."""
    compile_model = torch.compile

    @functools.wraps(compile_model)
    def stop_and_compile(*arguments: Any, **keywords: Any) -> Any:
        watcher.give_up_operators()
        return compile_model(*arguments, **keywords)

    torch.compile = stop_and_compile


def facts() -> dict[str, str]:
    """Returns the settings that shape torch's results, and that only this process knows."""
    backends: Any = torch.backends
    cuda: Any = torch.cuda
    found = {
        "torch": torch.__version__,
        "threads": torch.get_num_threads(),
        "cpu kernels": backends.cpu.get_cpu_capability(),
        "deterministic algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn deterministic": backends.cudnn.deterministic,
        "cudnn benchmark": backends.cudnn.benchmark,
        "tf32 in products": _allows_tf32(backends.cuda.matmul, backends.cuda.matmul),
        "tf32 in convolutions": _allows_tf32(backends.cudnn, getattr(backends.cudnn, "conv", None)),
        "device": cuda.get_device_name() if cuda.is_initialized() else "cpu",
    }
    return {name: str(value) for name, value in found.items()}


def _allows_tf32(older_switch: Any, newer_switch: Any) -> bool:
    try:
        return bool(older_switch.allow_tf32)
    except RuntimeError:
        # torch refuses that question once the program has used the newer switch.
        return bool(newer_switch.fp32_precision == "tf32")

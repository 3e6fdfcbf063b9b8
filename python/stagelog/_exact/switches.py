"""Holds those of torch's switches still that would send a GPU down another path than the CPU."""

from __future__ import annotations

from typing import Any

import torch

from .patches import Patches

_internals: Any = torch._C


def install(patches: Patches) -> None:
    _keep_cudnn_off(patches)
    _keep_deterministic_algorithms_off(patches)
    patches.replace(torch.backends.mha, "_is_fastpath_enabled", False)
    # Left to themselves, optimizers and averaged models take their `foreach` form on a GPU alone.
    patches.answer_in_optimizers("_get_foreach_kernels_supported_devices", [])
    _use_generators_of_cpu(patches)


def _keep_cudnn_off(patches: Patches) -> None:
    patches.callback(_internals._set_cudnn_enabled, _internals._get_cudnn_enabled())
    _internals._set_cudnn_enabled(False)
    patches.answer(_internals, "_set_cudnn_enabled", None)
    patches.answer(vars(type(torch.backends.cudnn))["enabled"], "setter", None)


def _keep_deterministic_algorithms_off(patches: Patches) -> None:
    """All rules are deterministic anyway. With this switch on, a GPU composes resizing and padding anew."""
    is_on, only_warns = (
        _internals._get_deterministic_algorithms(),
        _internals._get_deterministic_algorithms_warn_only(),
    )
    patches.callback(_internals._set_deterministic_algorithms, is_on, warn_only=only_warns)
    _internals._set_deterministic_algorithms(False)
    patches.answer(_internals, "_set_deterministic_algorithms", None)


def _use_generators_of_cpu(patches: Patches) -> None:
    """A generator only gives the keys of `core.words`, so one on the CPU serves any device."""
    original: Any = torch.Generator

    class AnyGenerator(type(original)):  # type: ignore[misc]
        def __call__(cls, device: Any = "cpu") -> Any:
            return original()

        def __instancecheck__(cls, instance: Any) -> bool:
            return isinstance(instance, original)

    patches.replace(torch, "Generator", AnyGenerator("Generator", (original,), {}))

    # A checkpoint may hold the state of CUDA's generators, and must be the same where there is none.
    def unused_state(*_: Any, **__: Any) -> torch.Tensor:
        return torch.zeros(16, dtype=torch.uint8, device="cpu")

    for module in (torch.cuda, torch.cuda.random):
        patches.replace(module, "get_rng_state", unused_state)
        patches.replace(module, "get_rng_state_all", lambda: [unused_state()])
        patches.answer(module, "set_rng_state", None)
        patches.answer(module, "set_rng_state_all", None)

"""Changes to other modules, which can all be taken back."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import torch

from .._imports import AfterImport

_ABSENT = object()


class Patches(contextlib.ExitStack):  # type: ignore[type-arg, unused-ignore]
    def replace(self, owner: Any, name: str, value: Any) -> None:
        original = getattr(owner, name, _ABSENT)
        is_inherited = isinstance(owner, type) and name not in vars(owner)
        setattr(owner, name, value)
        if original is _ABSENT or is_inherited:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, original)

    def after_import(self, name: str, action: Callable[[], None]) -> None:
        finder = AfterImport({name: action})
        finder.start()
        self.callback(finder.stop)

    def replace_kernels(self, key: str, kernels: dict[str, Callable[..., Any]]) -> None:
        """Puts kernels in place of torch's own, for one key of its dispatcher."""
        library: Any = torch.library.Library("aten", "IMPL")
        self.callback(library._destroy)
        for name, kernel in kernels.items():
            library.impl(name, kernel, key)

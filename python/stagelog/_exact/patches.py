"""Changes to other modules, which can all be taken back."""

from __future__ import annotations

import contextlib
import sys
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

    def answer(self, owner: Any, name: str, answer: Any) -> None:
        """Replaces a function by one that only returns `answer`."""
        self.replace(owner, name, lambda *_, **__: answer)

    def answer_in_optimizers(self, name: str, answer: Any) -> None:
        """Each module of `torch.optim` that uses a helper has its own name for it."""
        for module_name, module in list(sys.modules.items()):
            if module_name.startswith("torch.optim.") and hasattr(module, name):
                self.answer(module, name, answer)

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

"""Sets up the watch when Python starts, and extends it to NumPy and torch once the program imports them."""

from __future__ import annotations

import atexit
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any, NoReturn

from . import _channel

if TYPE_CHECKING:
    from ._watcher import Watcher

#: The watch of this process, or None if its steps are not watched.
watcher: Watcher | None = None


def install() -> None:
    global watcher
    channel = _channel.folder()
    if channel is None or watcher is not None:
        return
    order = _channel.Order.read(channel)
    if order is None:
        return
    from ._watcher import Watcher

    watcher = Watcher(channel, order)
    watcher.generators.watch_python()
    sys.meta_path.insert(
        0, _AfterImport({"numpy.random": watcher.generators.watch_numpy, "torch": _watch_torch})
    )
    os.register_at_fork(after_in_child=watcher.forget_parent)
    _finish_at_exit(watcher)


def _watch_torch() -> None:
    from . import _torch_hooks

    assert watcher is not None
    _torch_hooks.install(watcher)


def _finish_at_exit(watcher: Watcher) -> None:
    atexit.register(watcher.finish)
    # A process of `multiprocessing` ends by this call, which runs no exit handler.
    exit_at_once = os._exit

    def finish_and_exit(status: int) -> NoReturn:
        try:
            watcher.finish()
        finally:
            exit_at_once(status)

    os._exit = finish_and_exit


class _AfterImport:
    """Calls a function when a module has been imported. The other finders still find and load it."""

    def __init__(self, actions: dict[str, Callable[[], None]]) -> None:
        self._actions = actions

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name not in self._actions:
            return None
        later_finders = sys.meta_path[sys.meta_path.index(self) + 1 :]
        for finder in later_finders:
            spec = finder.find_spec(name, path, target)
            if spec is not None and spec.loader is not None:
                self._extend(spec.loader, name)
                return spec
        return None

    def _extend(self, loader: Any, name: str) -> None:
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == name and name in self._actions:
                self._actions.pop(name)()

        loader.exec_module = execute_and_act

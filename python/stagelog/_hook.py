"""Sets up the watch when Python starts, and extends it to NumPy and torch once the program imports them."""

from __future__ import annotations

import atexit
import os
from typing import TYPE_CHECKING, NoReturn

from . import _channel
from ._imports import AfterImport

if TYPE_CHECKING:
    from ._exact_stage import ExactStage
    from ._watcher import Watcher

#: The watch of this process, or None if its stage has neither steps nor exact arithmetic.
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
    exact_stage = None
    if order.exact is not None:
        from ._exact_stage import ExactStage

        exact_stage = ExactStage(channel, order.exact)
    AfterImport(
        {"numpy.random": watcher.generators.watch_numpy, "torch": lambda: _watch_torch(exact_stage)}
    ).start()
    os.register_at_fork(after_in_child=watcher.forget_parent)
    _finish_at_exit(watcher)


def _watch_torch(exact_stage: ExactStage | None) -> None:
    from . import _torch_hooks

    assert watcher is not None
    if exact_stage is not None:
        exact_stage.begin()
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

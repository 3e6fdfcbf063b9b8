"""Keeps a process of an `exact` stage under exact arithmetic, and tells stagelog what has happened there."""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import importlib.util
import json
import mmap
import sys
import threading
from pathlib import Path
from typing import Any

from . import _exact
from ._channel import ExactOrder
from ._exact import refusal


class ExactStage:
    def __init__(self, channel: Path, order: ExactOrder) -> None:
        self._reports = channel / "exact.jsonl"
        self._order = order
        self._scope = contextlib.ExitStack()
        # Exit handlers run in reverse, so the program's own still run inside.
        atexit.register(self._scope.close)
        refusal.listeners.append(lambda message: self._report("refused", message))
        _import_torch_before_any_thread()
        _mark_as_hooked(channel)

    def begin(self) -> None:
        """Call this as soon as torch has been imported."""
        from ._exact import placement, scope

        if self._order.version != _exact.VERSION:
            refusal.refuse(f"version {self._order.version} of itself")
        moved = self._order.placement
        scope.listeners.append(self._report_device)
        try:
            self._scope.enter_context(scope.entered(None if moved is None else placement.Placement(**moved)))
        except Exception as error:
            refusal.refuse(f"this torch or its device: {type(error).__name__}: {error}")

    def _report_device(self, gpu: str | None) -> None:
        # Unlike `is_available`, this leaves CUDA usable in a process that is forked later.
        sees_gpu = sys.modules["torch"].cuda.device_count() > 0
        self._report("computed", {"gpu": gpu, "sees_gpu": sees_gpu})

    def _report(self, kind: str, record: Any) -> None:
        with contextlib.suppress(FileNotFoundError), open(self._reports, "a") as reports:
            reports.write(json.dumps({kind: record}) + "\n")


def _mark_as_hooked(channel: Path) -> None:
    """`src/stage/steps/unhooked.rs` looks for this mapping in each process that has loaded torch."""
    with open(channel / "order.json", "rb") as order:
        mark = mmap.mmap(order.fileno(), 0, access=mmap.ACCESS_READ)
    # The mark must outlast the interpreter's own end, as torch's libraries do.
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(mark))


def _import_torch_before_any_thread() -> None:
    """A thread comes under the mode only when it starts, and so torch must be there by then."""
    start = threading.Thread.start

    def import_and_start(thread: threading.Thread) -> None:
        if "torch" in sys.modules or importlib.util.find_spec("torch") is None:
            start(thread)
            return
        importlib.import_module("torch")
        threading.Thread.start(thread)

    threading.Thread.start = import_and_start  # type: ignore[method-assign, assignment]

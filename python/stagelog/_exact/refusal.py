"""Refuses what exact arithmetic does not cover."""

from __future__ import annotations

import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from types import FrameType
from typing import NoReturn

_LIBRARY_FOLDERS = (sysconfig.get_path("stdlib"), os.path.dirname(os.path.dirname(__file__)))

#: Each of these is told of a refusal. A program can catch the error, and its stage must fail all the same.
listeners: list[Callable[[str], None]] = []


class NotExactError(RuntimeError):
    """The program has asked for something whose bits would depend on the device."""


def refuse(what: str) -> NoReturn:
    line = _users_line(sys._getframe())
    if line is None:
        # A GPU's backward pass has a thread of its own, while the program waits in the main one.
        line = _users_line(sys._current_frames().get(threading.main_thread().ident or 0))
    message = f"exact arithmetic does not cover {what}" + (f" (at {line})" if line else "")
    for listener in listeners:
        listener(message)
    raise NotExactError(message)


def _users_line(frame: FrameType | None) -> str | None:
    while frame is not None:
        file = frame.f_code.co_filename
        if not file.startswith(("<frozen", *_LIBRARY_FOLDERS)) and "-packages/" not in file:
            relative = os.path.relpath(file)
            return f"{os.path.basename(file) if relative.startswith('..') else relative}:{frame.f_lineno}"
        frame = frame.f_back
    return None

"""Finds the `stagelog` binary, and calls it."""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
from collections.abc import Sequence


class StagelogError(Exception):
    """The binary has refused a call, or a recorded command has failed."""

    def __init__(self, message: str, exit_code: int | None = None) -> None:
        super().__init__(message)
        #: The binary's exit code, or None if it was not started.
        self.exit_code = exit_code


def find() -> str:
    """Returns the binary that was installed with this package, or else the one on PATH."""
    folders = [
        sysconfig.get_path("scripts"),
        sysconfig.get_path("scripts", "posix_user"),
        os.environ.get("PATH", os.defpath),
    ]
    program = shutil.which("stagelog", path=os.pathsep.join(folders))
    if program is None:
        raise StagelogError("the stagelog binary is not on PATH; install it with `pip install stagelog`")
    return program


def ask(arguments: Sequence[str], stdin: str = "") -> str:
    """Runs the binary to its end, and returns what it has printed."""
    ended = subprocess.run([find(), *arguments], input=stdin, capture_output=True, encoding="utf-8")
    if ended.returncode != 0:
        raise StagelogError(ended.stderr.strip(), ended.returncode)
    return ended.stdout

"""Keeps what stands at the stage's outputs with each state, so that a log or a checkpoint resumes too."""

from __future__ import annotations

import contextlib
import filecmp
import gc
import io
import os
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

#: A file's device and inode.
_FileId = tuple[int, int]


class Outputs:
    def __init__(self, places: list[str]) -> None:
        self._places = [Path(place) for place in places]
        #: The program's file objects that write to an output.
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._writers_found = 0
        #: The descriptors whose objects have been sought, each with its file.
        self._sought: set[tuple[int, _FileId]] = set()

    def flush(self) -> None:
        """Brings the files up to date with what this process has written to them."""
        for writer in self._open_writers():
            writer.flush()

    def copy_to(self, folder: Path) -> None:
        """Copies each output into `folder`, under its position among the stage's outputs."""
        for position, place in enumerate(self._places):
            if place.exists():
                _copy(place, folder / str(position))

    def restore_from(self, folder: Path) -> None:
        for position, place in enumerate(self._places):
            if (folder / str(position)).exists():
                place.parent.mkdir(parents=True, exist_ok=True)
                _copy(folder / str(position), place)

    def seek_ends(self) -> None:
        """Has the program go on writing after what was restored."""
        for writer in self._open_writers():
            writer.seek(0, os.SEEK_END)

    def _open_writers(self) -> list[Any]:
        files = {_id_of(os.stat(file)) for file in self._files()}
        open_outputs = {(descriptor, file) for descriptor, file in _open_files() if file in files}
        was_one_closed = sum(not writer.closed for writer in self._writers) < self._writers_found
        # To look through all objects takes a tenth of a second, so that is done only after a change.
        if open_outputs and (open_outputs != self._sought or was_one_closed):
            self._writers = weakref.WeakSet(_writers_of({descriptor for descriptor, _ in open_outputs}))
            self._writers_found = len(self._writers)
        self._sought = open_outputs
        return [writer for writer in self._writers if not writer.closed]

    def _files(self) -> Iterator[Path]:
        for place in self._places:
            yield from filter(Path.is_file, [place, *place.rglob("*")])


def _id_of(status: os.stat_result) -> _FileId:
    return (status.st_dev, status.st_ino)


def _open_files() -> Iterator[tuple[int, _FileId]]:
    for name in os.listdir("/proc/self/fd"):
        # The descriptor of the listing itself is closed by now.
        with contextlib.suppress(OSError):
            yield int(name), _id_of(os.fstat(int(name)))


def _writers_of(descriptors: set[int]) -> Iterator[Any]:
    """Finds the ordinary file objects on some descriptors. To flush a compressor would change its bytes."""
    for candidate in gc.get_objects():
        if type(candidate) not in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            continue
        # An object that is closed, or has lost its file, refuses these questions.
        with contextlib.suppress(ValueError, OSError):
            buffer = getattr(candidate, "buffer", candidate)
            is_ordinary = type(buffer) in (io.BufferedWriter, io.BufferedRandom, io.FileIO)
            if is_ordinary and candidate.writable() and candidate.fileno() in descriptors:
                yield candidate


def _copy(source: Path, target: Path) -> None:
    """Copies a file or folder. A file at `target` is written in place, since the program may have it open."""
    if source.is_file():
        if not (target.is_file() and filecmp.cmp(source, target, shallow=False)):
            shutil.copy(source, target)
    elif source.is_dir():
        target.mkdir(exist_ok=True)
        for entry in source.iterdir():
            if entry.is_symlink():
                (target / entry.name).unlink(missing_ok=True)
                (target / entry.name).symlink_to(entry.readlink())
            else:
                _copy(entry, target / entry.name)

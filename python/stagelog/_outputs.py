"""Keeps what stands at the stage's outputs with each state, so that a log or a checkpoint resumes too."""

from __future__ import annotations

import contextlib
import fcntl
import filecmp
import gc
import io
import os
import shutil
import sys
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import Any

#: A file's device and inode.
_FileId = tuple[int, int]
_PLAIN_FILES = (io.BufferedWriter, io.BufferedRandom, io.FileIO)
#: The module and class of each writer that keeps a state of its own, with the attribute that has its file.
_ENCODERS = [
    ("gzip", "GzipFile", "fileobj"),
    ("bz2", "BZ2File", "_fp"),
    ("lzma", "LZMAFile", "_fp"),
    ("zipfile", "ZipFile", "fp"),
    ("tarfile", "TarFile", "fileobj"),
]


class Outputs:
    def __init__(self, places: list[str]) -> None:
        self._places = [Path(place) for place in places]
        #: The program's file objects that write to an output.
        self._writers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._writers_found = 0
        #: The descriptors whose objects have been sought, each with its file.
        self._sought: set[tuple[int, _FileId]] = set()
        self._first_files = list(self._files())

    def removed(self) -> list[tuple[int, str]]:
        """Names the files that the loop began with and has removed, each by its output's position."""
        gone = [file for file in self._first_files if not file.exists()]
        return sorted(
            (position, str(file.relative_to(place)))
            for file in gone
            for position, place in enumerate(self._places)
            if file.is_relative_to(place)
        )

    def flush(self) -> None:
        """Brings the files up to date with what this process has written to them."""
        for writer in self._open_writers():
            writer.flush()

    def copy_to(self, folder: Path) -> None:
        """Copies each output into `folder`, under its position among the stage's outputs."""
        for position, place in enumerate(self._places):
            if place.exists():
                _copy(place, folder / str(position))

    def check_restorable(self, folder: Path) -> None:
        """Fails if a file would be changed below a writer that cannot go on at its end."""
        plain = {writer.fileno() for writer in self._open_writers()}
        if plain:
            plain -= _descriptors_of_encoders()
        held = {file for descriptor, file in _files_open_to_write() if descriptor not in plain}
        for position, place in enumerate(self._places):
            for file in _files_at(place):
                kept = folder / str(position) / file.relative_to(place)
                if (
                    _id_of(file.stat()) in held
                    and kept.exists()
                    and not filecmp.cmp(kept, file, shallow=False)
                ):
                    raise RuntimeError(
                        f"stagelog cannot continue {file.name}, which is open for a compressor or a library; "
                        "open it anew in each step, or keep it out of the outputs"
                    )

    def restore_from(self, folder: Path, removed: list[tuple[int, str]]) -> None:
        for file in self._first_files:
            position, place = next(pair for pair in enumerate(self._places) if file.is_relative_to(pair[1]))
            if (position, str(file.relative_to(place))) in removed:
                file.unlink()
                _remove_empty_folders(file.parent, place)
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
        open_outputs = {(descriptor, file) for descriptor, file in _files_open_to_write() if file in files}
        was_one_closed = sum(not writer.closed for writer in self._writers) < self._writers_found
        # To look through all objects takes a tenth of a second, so that is done only after a change.
        if open_outputs and (open_outputs != self._sought or was_one_closed):
            self._writers = weakref.WeakSet(_writers_of({descriptor for descriptor, _ in open_outputs}))
            self._writers_found = len(self._writers)
        self._sought = open_outputs
        return [writer for writer in self._writers if not writer.closed]

    def _files(self) -> Iterator[Path]:
        for place in self._places:
            yield from _files_at(place)


def _files_at(place: Path) -> Iterator[Path]:
    return filter(Path.is_file, [place, *place.rglob("*")])


def _remove_empty_folders(folder: Path, output: Path) -> None:
    while folder != output and folder.is_relative_to(output) and not any(folder.iterdir()):
        folder.rmdir()
        folder = folder.parent


def _id_of(status: os.stat_result) -> _FileId:
    return (status.st_dev, status.st_ino)


def _files_open_to_write() -> Iterator[tuple[int, _FileId]]:
    for name in os.listdir("/proc/self/fd"):
        # The descriptor of the listing itself is closed by now.
        with contextlib.suppress(OSError):
            if fcntl.fcntl(int(name), fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                yield int(name), _id_of(os.fstat(int(name)))


def _writers_of(descriptors: set[int]) -> Iterator[Any]:
    """Finds the ordinary file objects on some descriptors. To flush a compressor would change its bytes."""
    for candidate in gc.get_objects():
        if type(candidate) not in (io.TextIOWrapper, *_PLAIN_FILES):
            continue
        # An object that is closed, or has lost its file, refuses these questions.
        with contextlib.suppress(ValueError, OSError):
            buffer = getattr(candidate, "buffer", candidate)
            is_ordinary = type(buffer) in _PLAIN_FILES
            if is_ordinary and candidate.writable() and candidate.fileno() in descriptors:
                yield candidate


def _descriptors_of_encoders() -> set[int]:
    attributes = {
        getattr(sys.modules[module], name): file for module, name, file in _ENCODERS if module in sys.modules
    }
    descriptors = set()
    for candidate in gc.get_objects():
        if type(candidate) in attributes:
            # An encoder that is closed, or that writes to memory, has no descriptor.
            with contextlib.suppress(AttributeError, ValueError, OSError):
                descriptors.add(getattr(candidate, attributes[type(candidate)]).fileno())
    return descriptors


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

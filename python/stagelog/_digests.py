"""Works out the record of each step, on a thread of its own where that pays."""

from __future__ import annotations

import hashlib
import queue
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ._channel import Series
from ._packing import PackedState, is_of

if TYPE_CHECKING:
    from ._snapshots import Snapshot
    from ._weights import WatchedTensors

#: To hand fewer bytes to another thread takes longer than to hash them.
_LEAST_HANDED_OVER_BYTES = 256 << 10
#: Each part of the state gets this much of its digest as a tag. Tags only name what differs.
_TAG_BYTES = 2
#: Optimizers that take turns each have their own room for copies, up to this many.
_MOST_SNAPSHOTS = 4


class StepDigests:
    """Writes the records of one series in their order."""

    def __init__(self, series: Series) -> None:
        self._series = series
        self._snapshots: list[Snapshot] = []
        self._latest_names: dict[str, list[str]] = {}
        self._helper = _Helper()

    def wait(self) -> None:
        """Returns once all records so far are written."""
        self._helper.wait()

    def add(
        self,
        number: int,
        weights: WatchedTensors | None,
        values: dict[str, Any],
        generators: dict[str, Any],
        loss: float | None,
    ) -> None:
        """Records the state after a step. `values` are the parts of it that are no `weights`."""
        value_digests = [PackedState({name: value}).digest() for name, value in values.items()]
        generator_digests = [_digest_of_generator(state) for state in generators.values()]
        names = {"parts": [*(weights.names if weights else []), *values], "generators": list(generators)}

        # The last step's copies are about to be overwritten.
        self._helper.wait()
        snapshot = self._snapshot_of(weights) if weights else None

        def write() -> None:
            description = snapshot.description if snapshot else b""
            digests = (snapshot.digests() if snapshot else []) + value_digests
            if names != self._latest_names:
                self._series.write("names", names)
                self._latest_names = names
            record = {
                "number": number,
                "state": hashlib.sha256(description + b"".join(digests)).hexdigest(),
                "generators": hashlib.sha256(b"".join(generator_digests)).hexdigest(),
                "tags": b"".join([digest[:_TAG_BYTES] for digest in digests + generator_digests]).hex(),
                "loss": loss,
            }
            self._series.write("step", record)

        if snapshot and snapshot.size >= _LEAST_HANDED_OVER_BYTES:
            self._helper.start(write)
        else:
            write()

    def _snapshot_of(self, weights: WatchedTensors) -> Snapshot:
        for snapshot in self._snapshots:
            if snapshot.fits(weights.tensors):
                break
        else:
            from ._snapshots import Snapshot

            snapshot = Snapshot(weights.tensors)
            self._snapshots = [snapshot, *self._snapshots][:_MOST_SNAPSHOTS]
        snapshot.take(weights.tensors)
        return snapshot


def _digest_of_generator(state: Any) -> bytes:
    """This is called at each step, and is several times as quick as to pack the state."""
    if is_of(state, "torch", "Tensor"):
        from . import _tensors

        return _tensors.digest(state)
    if not isinstance(state, tuple):
        return PackedState({"generator": state}).digest()
    hasher = hashlib.sha256()
    for item in state:
        is_array = isinstance(item, bytes) or is_of(item, "numpy", "ndarray")
        hasher.update(item if is_array else repr(item).encode())
    return hasher.digest()


class _Helper:
    """A thread that does one piece of work at a time. An error in that is raised by the next `wait`."""

    def __init__(self) -> None:
        self._work: queue.SimpleQueue[Callable[[], None]] = queue.SimpleQueue()
        self._endings: queue.SimpleQueue[Exception | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._is_busy = False

    def start(self, work: Callable[[], None]) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="stagelog", daemon=True)
            self._thread.start()
        self._is_busy = True
        self._work.put(work)

    def wait(self) -> None:
        if not self._is_busy:
            return
        error = self._endings.get()
        self._is_busy = False
        if error is not None:
            raise error

    def _serve(self) -> None:
        while True:
            try:
                self._work.get()()
                self._endings.put(None)
            except Exception as error:
                self._endings.put(error)

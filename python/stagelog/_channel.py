"""The folder through which a stage's processes talk to the stagelog that runs them.

`src/stage/steps/channel.rs` is the other end, and lists the files.
"""

from __future__ import annotations

import fcntl
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def folder() -> Path | None:
    """Returns the channel, or None outside a stage. A service may outlive its stage, and so the channel."""
    place = os.environ.get("STAGELOG_CHANNEL")
    if not place or not os.path.isdir(place):
        return None
    return Path(place)


@dataclass(frozen=True)
class ExactOrder:
    """The arithmetic that the program is to run under."""

    version: int
    #: The fields of `_exact.placement.Placement`, or None if the program's own devices are used.
    placement: dict[str, Any] | None


@dataclass(frozen=True)
class Order:
    """What stagelog asks of the hook. `HookOrder` in `src/stage/steps/channel.rs` explains each field."""

    every: int
    deterministic: bool
    takes_digests: bool
    keeps_states: bool
    keeps_first_state: bool
    operators_of: int | None
    start_at: int | None
    stop_at_state: int | None
    stop_after: int | None
    outputs: list[str]
    exact: ExactOrder | None

    @staticmethod
    def read(channel: Path) -> Order | None:
        """Returns None if the stage needs no hook."""
        file = channel / "order.json"
        if not file.exists():
            return None
        fields = json.loads(file.read_bytes())
        exact = fields.pop("exact", None)
        return Order(**fields, exact=None if exact is None else ExactOrder(**exact))


class Series:
    """The records of one rank. Processes that run one after another continue each other's series."""

    def __init__(self, channel: Path, rank: int) -> None:
        self.rank = rank
        self._channel = channel
        self._records = os.open(self._file("jsonl"), os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o666)
        self._is_ours = True
        try:
            # A forked data loader does not inherit a lock of this sort.
            fcntl.lockf(self._records, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            # Another process steps at the same time, so chance decides whose steps come first.
            (channel / "unordered").touch()
            self._is_ours = False

    def _file(self, ending: str) -> Path:
        return self._channel / f"rank-{self.rank}.{ending}"

    def earlier_steps(self) -> int:
        """Returns how many steps the processes before this one have taken."""
        file = self._file("count")
        return int(file.read_text()) if self._is_ours and file.exists() else 0

    def may_keep_states(self) -> bool:
        """Only the first loop of a series keeps states."""
        return self._is_ours and not self._file("loop").exists()

    def claim_states(self) -> None:
        self._file("loop").touch()

    def write(self, kind: str, record: Any) -> None:
        line = json.dumps({kind: record}).encode() + b"\n"
        while self._is_ours and line:
            line = line[os.write(self._records, line) :]

    def write_operators(self, operators: list[Any]) -> None:
        if self._is_ours:
            self._file("operators").write_text(json.dumps(operators))
            self.write("operators", {})

    def write_count(self, steps: int) -> None:
        if self._is_ours:
            self._file("count").write_text(str(steps))

    def state_folder(self, step: int) -> Path:
        """Returns where the state before `step` is to be written."""
        return self._file(f"state-{step}")

    def start_folder(self) -> Path:
        """Returns where stagelog has put the state to start from."""
        return self._file("start")

    def is_told_to_stop(self) -> bool:
        return (self._channel / "stop").exists()

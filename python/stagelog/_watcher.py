"""Counts the steps of this process, and does at each what stagelog has ordered."""

from __future__ import annotations

import collections
import contextlib
import math
import os
import platform
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from ._channel import Order, Series
from ._digests import StepDigests
from ._generators import Generators

if TYPE_CHECKING:
    from ._operators import OperatorWatch
    from ._weights import WatchedTensors

#: A rerun that has done its part exits with this code, so that the rest of a script does not run.
_EXIT_STOPPED = 75
_LOOK_FOR_STOP_EVERY_S = 0.1
#: Of a program that calls `backward` and never steps, no more losses than this are held.
_MOST_LOSSES = 4096


class Watcher:
    def __init__(self, channel: Path, order: Order) -> None:
        self.order = order
        self._channel = channel
        # Ranks that are not seeded draw different numbers, and should go on doing so.
        self.generators = Generators(_rank() if order.deterministic else None, order.exact is not None)
        self.torch_facts: Callable[[], dict[str, str]] = dict
        self.operators: OperatorWatch | None = None
        self._may_watch_operators = True
        self._reset()

    def _reset(self) -> None:
        #: The number of the step that is under way.
        self.step = 0
        #: Inside a loop of `stagelog.steps`, a turn is a step, and a call of an optimizer is not.
        self.is_in_loop = False
        self.losses: collections.deque[Any] = collections.deque(maxlen=_MOST_LOSSES)
        self._opened: tuple[Series, StepDigests] | None = None
        self._has_told_facts = False
        self._next_look_for_stop = 0.0

    def forget_parent(self) -> None:
        """A forked process has no part in its parent's series. Most often it is a data loader's worker."""
        self._stop_operators()
        self._reset()

    def _open(self) -> tuple[Series, StepDigests]:
        # A process has no series until it steps, because only then is its rank known.
        if self._opened is None:
            series = Series(self._channel, _rank())
            self.step = series.earlier_steps()
            self._opened = (series, StepDigests(series))
        return self._opened

    def flushed_series(self) -> Series:
        """Returns the series, once the records of all steps so far are in it."""
        series, digests = self._open()
        digests.wait()
        return series

    def end_step(self, gather: Callable[[], tuple[WatchedTensors | None, dict[str, Any]]]) -> None:
        """Ends the present step. If its digest is due, `gather` is asked for the weights and other values."""
        series, digests = self._open()
        number = self.step
        operators = self._stop_operators()
        if operators is not None and number == self.order.operators_of:
            self.flushed_series().write_operators(operators)
        if not self._has_told_facts:
            self._tell_facts()

        is_last = number == self.order.stop_after
        if number == 0 or (number + 1) % self.order.every == 0 or is_last:
            weights, values = gather()
            digests.add(number, weights, values, self.generators.states(), self._loss())
        self.losses.clear()
        self.go_to(number + 1)

        if is_last:
            self.stop_with_all_ranks()
        now = time.monotonic()
        if now >= self._next_look_for_stop:
            self._next_look_for_stop = now + _LOOK_FOR_STOP_EVERY_S
            if series.is_told_to_stop():
                self._stop()

    def go_to(self, step: int) -> None:
        self.step = step
        if step == self.order.operators_of:
            self._start_operators()

    def _loss(self) -> float | None:
        total = sum(loss.item() for loss in self.losses)
        return float(total) if self.losses and math.isfinite(total) else None

    def _tell_facts(self) -> None:
        seeds = {f"{name} seed": seed for name, seed in self.generators.seeds().items()}
        self.flushed_series().write(
            "facts", {"python": platform.python_version(), **seeds, **self.torch_facts()}
        )
        self._has_told_facts = True

    def watch_first_operators(self) -> None:
        """The first step begins with the import of torch, so that it has the making of the weights too."""
        has_stepped_before = (self._channel / f"rank-{_rank()}.count").exists()
        if self.order.operators_of == 0 and not has_stepped_before:
            self._start_operators()

    def _start_operators(self) -> None:
        if self.operators is None and self._may_watch_operators and "torch" in sys.modules:
            from ._operators import OperatorWatch

            self.operators = OperatorWatch()
            self.operators.begin()

    def _stop_operators(self) -> list[dict[str, Any]] | None:
        operators = self.operators
        self.operators = None
        return operators.end() if operators is not None else None

    def give_up_operators(self) -> None:
        self._may_watch_operators = False
        self._stop_operators()

    @contextlib.contextmanager
    def unwatched(self) -> Iterator[None]:
        """Keeps stagelog's own operators out of the list."""
        operators = self.operators
        if operators is None or operators.is_paused:
            yield
            return
        operators.is_paused = True
        try:
            yield
        finally:
            operators.is_paused = False

    def finish(self) -> None:
        self._stop_operators()
        if self._opened is not None:
            self.flushed_series().write_count(self.step)

    def await_all_ranks(self) -> None:
        if _is_distributed():
            sys.modules["torch.distributed"].barrier()

    def stop_with_all_ranks(self) -> NoReturn:
        """The launcher kills all ranks when one exits, so each must have written its records by then."""
        self.finish()
        self.await_all_ranks()
        self._stop()

    def _stop(self) -> NoReturn:
        # An exception could be caught, and the program would go on training.
        sys.stdout.flush()
        os._exit(_EXIT_STOPPED)


def _is_distributed() -> bool:
    distributed = sys.modules.get("torch.distributed")
    return bool(distributed and distributed.is_available() and distributed.is_initialized())


def _rank() -> int:
    if _is_distributed():
        return int(sys.modules["torch.distributed"].get_rank())
    given = os.environ.get("RANK", "")
    return int(given) if given.isdecimal() else 0

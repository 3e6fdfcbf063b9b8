"""`stagelog.steps`: a loop that keeps its whole state now and then, and can start from a kept one."""

from __future__ import annotations

import operator
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

from . import _hook, _parts
from ._batches import Batches
from ._outputs import Outputs
from ._packing import PackedState, StateFile, is_of

if TYPE_CHECKING:
    from ._watcher import Watcher
    from ._weights import LoopWeights, WatchedTensors

_STATE_FILE = "state.safetensors"
_OUTPUTS_FOLDER = "outputs"
#: These parts are in every kept state, beside those that the program names.
_TURN = "stagelog.turn"
_GENERATORS = "stagelog.generators"
_REMOVED = "stagelog.removed"


class Steps(Protocol):
    """The numbers of a loop's steps."""

    def __iter__(self) -> Iterator[int]: ...
    def __len__(self) -> int: ...


def steps(count: int, state: Mapping[str, Any], keep_every: int = 100) -> Steps:
    """Counts from 0 like `range(count)`, and is just that unless stagelog watches the stage's steps.

    Under `record --steps`, each turn of the loop is a step, and the whole state is kept before every
    `keep_every`th. A run that was killed, and a spot check, start from such a state.

    `state` must name all that one turn hands to the next, or to the code after the loop: objects with
    `state_dict` and `load_state_dict`, tensors, arrays, generators, lists and dicts. The global generators
    and the stage's outputs are kept without being named.
    """
    if operator.index(keep_every) < 1:
        raise ValueError(f"keep_every is {keep_every}, and must be at least 1")
    watcher = _hook.watcher
    if watcher is None or not watcher.order.takes_digests:
        return range(count)
    return _WatchedSteps(KeptLoop(watcher, state, keep_every), len(range(count)))


class _WatchedSteps:
    def __init__(self, loop: KeptLoop, count: int) -> None:
        self._loop = loop
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[int]:
        loop = self._loop
        if self._count == 0:
            return
        if loop.is_nested():
            yield from range(self._count)
            return
        try:
            for turn in range(loop.begin(), self._count):
                loop.before_turn(turn, self._count)
                yield turn
                loop.after_turn()
            loop.after_last_turn(self._count)
        finally:
            loop.leave()


class KeptLoop:
    """One training loop. Its turns count from 0, while its steps continue those of the process."""

    def __init__(self, watcher: Watcher, state: Mapping[str, Any], keep_every: int) -> None:
        self._watcher = watcher
        self._state = state
        self._keep_every = keep_every
        self._outputs = Outputs(watcher.order.outputs)
        self._keeps_states = False
        #: The step before which the latest state was kept or loaded.
        self._latest_kept: int | None = None
        self._weights: LoopWeights | None = None
        self._other_values: dict[str, Any] = {}

    def is_nested(self) -> bool:
        return self._watcher.is_in_loop

    def begin(self) -> int:
        """Keeps the first state, and loads a later one if stagelog has given one. Returns the first turn."""
        watcher = self._watcher
        watcher.is_in_loop = True
        self._sort_state()
        if not watcher.order.keeps_states:
            return 0
        self._keeps_states = watcher.flushed_series().may_keep_states()
        if not self._keeps_states:
            print("warning: only the first loop of a stage keeps states, and this is not it", file=sys.stderr)
            return 0
        watcher.flushed_series().claim_states()
        if watcher.order.keeps_first_state:
            self._keep(0, "boundary")
        if watcher.order.start_at is None:
            return 0
        with watcher.unwatched():
            turn = self._load(watcher.flushed_series().start_folder())
        self._latest_kept = watcher.order.start_at
        watcher.losses.clear()
        watcher.go_to(watcher.order.start_at)
        return turn

    def before_turn(self, turn: int, count: int) -> None:
        if turn % self._keep_every == 0:
            self._keep(turn, "boundary")
        elif turn == count - 1:
            # The code after a loop often uses its last turn's variables, so no run may skip that turn.
            self._keep(turn, "before-last-step")

    def after_turn(self) -> None:
        self._watcher.end_step(self._gather)

    def after_last_turn(self, count: int) -> None:
        self._keep(count, "after-loop")

    def leave(self) -> None:
        self._watcher.is_in_loop = False

    def _sort_state(self) -> None:
        """Decides what the digest of each step covers. Lists and dicts may grow, and are left out."""
        models = {}
        optimizers = []
        for name, value in self._state.items():
            if is_of(value, "torch.nn", "Module"):
                models[name] = value
            elif is_of(value, "torch.optim", "Optimizer"):
                optimizers.append(value)
            elif not isinstance(value, (*_parts.CONTAINERS, Batches)) and not name.startswith("stagelog."):
                self._other_values[name] = value
        if models or optimizers:
            from ._weights import LoopWeights

            self._weights = LoopWeights(models, optimizers)

    def _gather(self) -> tuple[WatchedTensors | None, dict[str, Any]]:
        values = {name: _parts.take(name, value) for name, value in self._other_values.items()}
        return (self._weights.gather() if self._weights else None), values

    def _pack(self, turn: int) -> PackedState:
        parts = {name: _parts.take(name, value) for name, value in self._state.items()}
        parts[_TURN] = turn
        parts[_GENERATORS] = self._watcher.generators.states()
        parts[_REMOVED] = self._outputs.removed() if self._watcher.flushed_series().rank == 0 else []
        return PackedState(parts)

    def _keep(self, turn: int, place: str) -> None:
        watcher = self._watcher
        if not self._keeps_states or self._latest_kept == watcher.step:
            return
        series = watcher.flushed_series()
        folder = series.state_folder(watcher.step)
        (folder / _OUTPUTS_FOLDER).mkdir(parents=True)
        with watcher.unwatched():
            self._outputs.flush()
            # The outputs are those of all ranks, and must stand still while the first rank copies them.
            watcher.await_all_ranks()
            self._pack(turn).write(folder / _STATE_FILE)
            if series.rank == 0:
                self._outputs.copy_to(folder / _OUTPUTS_FOLDER)
            watcher.await_all_ranks()
        series.write("kept", {"step": watcher.step, "place": place})
        self._latest_kept = watcher.step
        if watcher.step == watcher.order.stop_at_state:
            watcher.stop_with_all_ranks()

    def _load(self, folder: Path) -> int:
        watcher = self._watcher
        with open(folder / _STATE_FILE, "rb") as stream:
            file = StateFile(stream)
            turn = operator.index(file.part(_TURN))
            self._restore_outputs(folder / _OUTPUTS_FOLDER, file.part(_REMOVED))
            for name, value in self._state.items():
                _parts.put(value, file.part(name))
            # The generators come last, since to find a position in the data may draw from them.
            watcher.generators.restore(file.part(_GENERATORS))
        if not self._pack(turn).is_content_of(folder / _STATE_FILE):
            raise RuntimeError(
                f"the state before step {watcher.order.start_at} is not the same once it is loaded; "
                "each `load_state_dict` must restore just what `state_dict` gave"
            )
        return turn

    def _restore_outputs(self, folder: Path, removed: list[tuple[int, str]]) -> None:
        self._outputs.flush()
        self._outputs.check_restorable(folder)
        self._watcher.await_all_ranks()
        if self._watcher.flushed_series().rank == 0:
            self._outputs.restore_from(folder, removed)
        self._watcher.await_all_ranks()
        self._outputs.seek_ends()


def turn_to_start_at(watcher: Watcher) -> int:
    """Returns the turn at which the next loop will start."""
    series = watcher.flushed_series()
    if watcher.order.start_at is None or not series.may_keep_states():
        return 0
    with open(series.start_folder() / _STATE_FILE, "rb") as stream:
        return operator.index(StateFile(stream).part(_TURN))

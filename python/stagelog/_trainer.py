"""`stagelog.TrainerCallback`: what `stagelog.steps` does, for a `Trainer` of Hugging Face.

A callback can neither skip steps nor see the fetching of batches. So this one also wraps two methods of
its `Trainer`. The `Trainer` is told only at which step to resume, and reads no checkpoint.
"""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
import tempfile
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import transformers

from . import _hook
from ._loop import KeptLoop, turn_to_start_at

if TYPE_CHECKING:
    from ._watcher import Watcher

#: These methods of a `Trainer` read a checkpoint. A kept state has all that they would load.
_CHECKPOINT_READERS = (
    "_load_from_checkpoint",
    "_load_optimizer_and_scheduler",
    "_load_scaler",
    "_load_callback_state",
    "_load_rng_state",
)
#: A `Trainer` counts these besides its `state`.
_COUNTERS = ("_total_loss_scalar", "_globalstep_last_logged", "current_flos")
#: Logged values whose names end so come from the clock.
_TIMINGS = ("runtime", "_per_second", "_time")


class TrainerCallback(transformers.TrainerCallback):
    """Keeps the whole state of a `Trainer` before every `keep_every`th step, if stagelog watches the stage.

    `state` names anything else that one step hands to the next, as for `stagelog.steps`.
    """

    def __init__(self, keep_every: int = 100, state: dict[str, Any] | None = None) -> None:
        if keep_every < 1:
            raise ValueError(f"keep_every is {keep_every}, and must be at least 1")
        self.keep_every = keep_every
        self.state = state or {}
        self._training: _Training | None = None
        if _hook.watcher is not None and _hook.watcher.order.takes_digests:
            _wrap_train(_hook.watcher)

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if self._training is not None:
            self._training.end_step()

    def on_train_end(self, *_: Any, **__: Any) -> None:
        if self._training is not None:
            self._training.end()


@functools.cache
def _wrap_train(watcher: Watcher) -> None:
    train: Any = transformers.Trainer.train
    if not hasattr(transformers.Trainer, "get_batch_samples"):
        raise RuntimeError("stagelog.TrainerCallback needs a newer transformers; install 4.57 or later")

    @functools.wraps(train)
    def train_watched(trainer: Any, resume_from_checkpoint: Any = None, *others: Any, **keywords: Any) -> Any:
        callbacks = [one for one in trainer.callback_handler.callbacks if isinstance(one, TrainerCallback)]
        if not callbacks or watcher.is_in_loop:
            return train(trainer, resume_from_checkpoint, *others, **keywords)
        if resume_from_checkpoint:
            raise ValueError("stagelog.TrainerCallback resumes by itself; leave out resume_from_checkpoint")

        training = callbacks[0]._training = _Training(watcher, trainer, callbacks[0])
        try:
            with tempfile.TemporaryDirectory() as folder:
                return train(trainer, training.prepare(folder), *others, **keywords)
        finally:
            training.leave()
            callbacks[0]._training = None

    transformers.Trainer.train = train_watched  # type: ignore[method-assign, assignment]


class _Training:
    """One call of `Trainer.train`. A turn of its loop begins when the batches of a step are to be fetched."""

    def __init__(self, watcher: Watcher, trainer: Any, callback: TrainerCallback) -> None:
        self._watcher = watcher
        self._trainer = trainer
        self._callback = callback
        self._progress = _Progress(trainer)
        self._position = _DataPosition(watcher, trainer)
        self._loop: KeptLoop | None = None
        self._get_batch_samples = trainer.get_batch_samples
        #: A `Trainer` resumes by the step's number alone, which misleads it after a short epoch.
        self._can_resume = True

    def prepare(self, folder: str) -> str | None:
        """Returns the checkpoint that makes the `Trainer` start at the right step, if it needs one."""
        trainer = self._trainer
        trainer.get_batch_samples = self._begin_step
        turn = turn_to_start_at(self._watcher)
        if turn == 0:
            return None
        for reader in _CHECKPOINT_READERS:
            setattr(trainer, reader, lambda *_, **__: None)
        state: Any = transformers.TrainerState(global_step=turn, train_batch_size=trainer._train_batch_size)
        for name in ("logging_steps", "eval_steps", "save_steps"):
            setattr(state, name, getattr(trainer.args, name))
        state.save_to_json(os.path.join(folder, "trainer_state.json"))
        return folder

    def _begin_step(self, iterator: Iterator[Any], count: int, *others: Any, **keywords: Any) -> Any:
        state = self._trainer.state
        # Before version 5, the sum of the losses since the last log is a variable of the caller.
        self._progress.losses = getattr(self._trainer, "_tr_loss", sys._getframe(1).f_locals.get("tr_loss"))
        self._position.follow(iterator)
        if self._loop is None:
            self._loop = KeptLoop(self._watcher, self._parts(), self._callback.keep_every)
            self._loop.begin()
        elif self._can_resume:
            self._loop.before_turn(state.global_step, state.max_steps)

        self._position.note_fetch(count)
        samples = self._get_batch_samples(self._position.iterator, count, *others, **keywords)
        if len(samples[0]) < count:
            self._can_resume = False
        return samples

    def _parts(self) -> dict[str, Any]:
        trainer = self._trainer
        parts = {"model": trainer.model, "optimizer": trainer.optimizer, "scheduler": trainer.lr_scheduler}
        if trainer.accelerator.scaler is not None:
            parts["scaler"] = trainer.accelerator.scaler
        return {
            **parts,
            **self._callback.state,
            "stagelog.trainer": self._progress,
            "stagelog.data": self._position,
        }

    def end_step(self) -> None:
        self._progress.has_begun = True
        if self._trainer.control.should_epoch_stop:
            self._can_resume = False
        if self._loop is not None:
            self._loop.after_turn()

    def end(self) -> None:
        if self._loop is not None:
            self._loop.after_last_turn(self._trainer.state.global_step)

    def leave(self) -> None:
        if self._loop is not None:
            self._loop.leave()
        for name in ("get_batch_samples", *_CHECKPOINT_READERS):
            vars(self._trainer).pop(name, None)


class _Progress:
    """What a `Trainer` and its callbacks have counted and logged."""

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer
        self.losses: Any = None
        #: Until then the state is empty, because a `Trainer` that resumes starts with other counts.
        self.has_begun = False

    def _stateful_callbacks(self) -> list[Any]:
        callbacks = self._trainer.callback_handler.callbacks
        return [one for one in callbacks if isinstance(one, transformers.trainer_callback.ExportableState)]

    def state_dict(self) -> dict[str, Any]:
        if not self.has_begun:
            return {}
        trainer = self._trainer
        state = dataclasses.asdict(trainer.state)
        state["log_history"] = [
            {name: value for name, value in entry.items() if not name.endswith(_TIMINGS)}
            for entry in state["log_history"]
        ]
        return {
            "state": state,
            "counters": {name: getattr(trainer, name) for name in _COUNTERS},
            "losses": self.losses,
            "callbacks": [callback.state()["attributes"] for callback in self._stateful_callbacks()],
        }

    def load_state_dict(self, kept: dict[str, Any]) -> None:
        if not kept:
            return
        trainer = self._trainer
        self.has_begun = True
        for field in dataclasses.fields(trainer.state):
            setattr(trainer.state, field.name, kept["state"][field.name])
        for name in _COUNTERS:
            setattr(trainer, name, kept["counters"][name])
        # The mean loss that is logged at the end is then that of the whole training.
        trainer._initial_global_step = 0
        self.losses.copy_(kept["losses"])
        for callback, attributes in zip(self._stateful_callbacks(), kept["callbacks"], strict=True):
            for name in callback.state()["attributes"]:
                setattr(callback, name, attributes[name])


class _DataPosition:
    """Where a `Trainer` is in its epoch. That is found again by loading the epoch once more.

    The generators are noted twice: when the epoch began, for its order and its workers' seeds, and before
    the latest fetch, which has loaded one batch ahead.
    """

    def __init__(self, watcher: Watcher, trainer: Any) -> None:
        self._generators = watcher.generators
        self._trainer = trainer
        self._trainers_iterator: Iterator[Any] | None = None
        #: The iterator that gives the batches. It is the `Trainer`'s own, except in a resumed epoch.
        self.iterator: Iterator[Any] = iter(())
        self._position: dict[str, Any] = {"epoch": -1}

    def follow(self, iterator: Iterator[Any]) -> None:
        if iterator is not self._trainers_iterator:
            self._trainers_iterator = self.iterator = iterator
            self._position = {"epoch": self._position["epoch"] + 1, "taken": 0}

    def note_fetch(self, count: int) -> None:
        generators = self._generators.states()
        self._position.setdefault("generators_at_start", generators)
        self._position["generators_before_latest"] = generators
        self._position["latest"] = count
        self._position["taken"] += count

    def state_dict(self) -> dict[str, Any]:
        return self._position

    def load_state_dict(self, kept: dict[str, Any]) -> None:
        self._position = kept
        if kept["taken"] == 0:
            return
        loader = self._trainer.callback_handler.train_dataloader
        loader.set_epoch(kept["epoch"])
        self.iterator = iter(loader)
        self._generators.restore(kept["generators_at_start"])
        for _ in range(kept["taken"] - kept["latest"]):
            next(self.iterator)
        self._generators.restore(kept["generators_before_latest"])
        for _ in range(kept["latest"]):
            next(self.iterator)

"""`stagelog.batches`: the batches of a data loader, epoch after epoch, with a position that can be kept."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Generic, TypeVar

from . import _hook

Batch = TypeVar("Batch")


def batches(loader: Iterable[Batch]) -> Batches[Batch]:
    """Returns an endless iterator over a loader's batches. Name it in the `state` of `stagelog.steps`."""
    return Batches(loader)


class Batches(Generic[Batch]):
    """A position is found again by loading its epoch once more, from the same random numbers."""

    def __init__(self, loader: Iterable[Batch]) -> None:
        self._loader = loader
        #: The epoch of the latest batch, counted from 0.
        self.epoch = 0
        self._taken = 0
        self._iterator: Iterator[Batch] | None = None
        self._generators_at_start: dict[str, Any] = {}

    def __iter__(self) -> Batches[Batch]:
        return self

    def __next__(self) -> Batch:
        if self._iterator is not None:
            for batch in self._iterator:
                self._taken += 1
                return batch
            self.epoch += 1
        for batch in self._begin_epoch():
            self._taken = 1
            return batch
        raise ValueError(f"the loader has no batch in epoch {self.epoch}")

    def _begin_epoch(self) -> Iterator[Batch]:
        self._generators_at_start = self._generators()
        sampler = getattr(self._loader, "sampler", None)
        if sampler is not None and hasattr(sampler, "set_epoch"):
            sampler.set_epoch(self.epoch)
        self._iterator = iter(self._loader)
        return self._iterator

    def _own_generators(self) -> list[Any]:
        owners = [self._loader, getattr(self._loader, "sampler", None)]
        generators = [getattr(owner, "generator", None) for owner in owners]
        return [generator for generator in generators if hasattr(generator, "get_state")]

    def _generators(self) -> dict[str, Any]:
        return {
            "global": _hook.watcher.generators.states() if _hook.watcher else {},
            "own": [generator.get_state() for generator in self._own_generators()],
        }

    def _restore(self, generators: dict[str, Any]) -> None:
        if _hook.watcher:
            _hook.watcher.generators.restore(generators["global"])
        for generator, state in zip(self._own_generators(), generators["own"], strict=True):
            generator.set_state(state)

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "taken": self._taken,
            "generators_at_start": self._generators_at_start,
            "generators": self._generators(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.epoch = state["epoch"]
        self._taken = state["taken"]
        self._iterator = None
        if self._taken > 0:
            self._restore(state["generators_at_start"])
            iterator = self._begin_epoch()
            for _ in range(self._taken):
                next(iterator)
        self._restore(state["generators"])

"""Lists the tensors that the digest of a step covers, and gives them the names that the user knows."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch

#: To find an optimizer's modules takes a tenth of a second. A program that keeps making new optimizers
#: gets numbers for names after this many searches.
_MOST_SEARCHES = 16


class WatchedTensors:
    """Some tensors and their names, in the same order."""

    def __init__(self) -> None:
        self.names: list[str] = []
        self.tensors: list[torch.Tensor] = []

    def add(self, name: str, tensor: torch.Tensor) -> None:
        self.names.append(name)
        self.tensors.append(tensor)


class Weights:
    """Finds, after each step, the weights that it may have changed."""

    def __init__(self) -> None:
        self._surroundings: weakref.WeakKeyDictionary[Any, _Surroundings] = weakref.WeakKeyDictionary()
        self._searches = 0

    def of_optimizer(self, optimizer: Any) -> WatchedTensors:
        """Returns an optimizer's parameters and state, and the buffers of the modules that it trains."""
        parameters = _parameters_of(optimizer)
        surroundings = self._surroundings.get(optimizer)
        if surroundings is None or surroundings.parameter_count != len(parameters):
            self._searches += 1
            models = _models_around(parameters) if self._searches <= _MOST_SEARCHES else {}
            surroundings = self._surroundings[optimizer] = _Surroundings(models, len(parameters))
        return surroundings.gather([optimizer], parameters)


class LoopWeights:
    """Finds the weights among the values that a loop names as its state."""

    def __init__(self, models: dict[str, torch.nn.Module], optimizers: list[Any]) -> None:
        self._optimizers = optimizers
        self._surroundings = _Surroundings(models, 0)
        self._parameters: list[torch.Tensor] = [
            parameter for model in models.values() for parameter in model.parameters()
        ]

    def gather(self) -> WatchedTensors:
        # Frozen weights may be most of a model. They are hashed only with each kept state.
        changing = {id(parameter): parameter for parameter in self._parameters if parameter.requires_grad}
        for optimizer in self._optimizers:
            changing.update((id(parameter), parameter) for parameter in _parameters_of(optimizer))
        return self._surroundings.gather(self._optimizers, changing.values())


class _Surroundings:
    """What some models say of the parameters in them: their names, and the buffers beside them."""

    def __init__(self, models: dict[str, torch.nn.Module], parameter_count: int) -> None:
        self.parameter_count = parameter_count
        self._names: dict[int, str] = {}
        #: A module may replace a buffer, so each is looked up anew in its owner's table.
        self._buffer_tables: list[tuple[str, dict[str, torch.Tensor | None]]] = []
        for prefix, model in models.items():
            for name, parameter in model.named_parameters(prefix):
                self._names.setdefault(id(parameter), name)
            for name, module in model.named_modules(prefix=prefix):
                if module._buffers:
                    self._buffer_tables.append((f"{name}." if name else "", module._buffers))

    def gather(self, optimizers: list[Any], parameters: Iterable[torch.Tensor]) -> WatchedTensors:
        watched = WatchedTensors()
        states = [optimizer.state for optimizer in optimizers]
        for position, parameter in enumerate(parameters):
            name = self._names.get(id(parameter)) or f"parameter {position}"
            watched.add(name, parameter)
            for state in states:
                for key, value in state.get(parameter, {}).items():
                    if isinstance(value, torch.Tensor):
                        watched.add(f"{name}:{key}", value)
        for prefix, table in self._buffer_tables:
            for key, buffer in table.items():
                if buffer is not None:
                    watched.add(prefix + key, buffer)
        return watched


def _parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _models_around(parameters: list[torch.Tensor]) -> dict[str, torch.nn.Module]:
    """Finds the outermost modules that hold some of the parameters, each by the prefix of its names.

    An optimizer does not know its modules, so they are sought among all objects.
    """
    positions = {id(parameter): position for position, parameter in enumerate(parameters)}
    # `isinstance` would wake lazy objects, some of which then warn or import.
    modules = [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module)]
    modules = [module for module in modules if "_modules" in vars(module)]
    inner = {id(child) for module in modules for child in module.children()}

    candidates = []
    for module in modules:
        if id(module) not in inner:
            held = {positions[id(own)] for own in module.parameters() if id(own) in positions}
            if held:
                candidates.append((held, module))
    # The order of objects in memory must not decide anything.
    candidates.sort(key=lambda pair: (-len(pair[0]), min(pair[0]), type(pair[1]).__name__))
    models = []
    covered: set[int] = set()
    for held, module in candidates:
        if not held <= covered:
            covered |= held
            models.append(module)
    if len(models) == 1:
        return {"": models[0]}
    return {f"{type(model).__name__}#{number}": model for number, model in enumerate(models)}

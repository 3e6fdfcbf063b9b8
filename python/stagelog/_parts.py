"""Takes the state of each value that a loop names, and puts it back into that same object."""

from __future__ import annotations

import collections
import random
from typing import Any

from ._packing import is_of

#: These are refilled in place, since the program holds on to them.
CONTAINERS = (list, dict, collections.deque)
_OF_OBJECT = "stagelog.object"


def take(name: str, value: Any) -> Any:
    if is_of(value, "torch.nn", "Module"):
        return _take_module(value)
    if is_of(value, "torch", "Tensor"):
        return {"value": value, "grad": value.grad if value.is_leaf else None}
    if hasattr(value, "state_dict") and hasattr(value, "load_state_dict"):
        return value.state_dict()
    if is_of(value, "torch", "Generator") or is_of(value, "numpy.random", "RandomState"):
        return value.get_state()
    if is_of(value, "numpy.random", "Generator"):
        return value.bit_generator.state
    if isinstance(value, random.Random):
        return value.getstate()
    if isinstance(value, dict):
        return {key: _take_item(f"{name}.{key}", item) for key, item in value.items()}
    if isinstance(value, list | collections.deque):
        return [_take_item(f"{name}.{position}", item) for position, item in enumerate(value)]
    if is_of(value, "numpy", "ndarray"):
        return value
    if is_of(value, "torch.utils.data", "DataLoader"):
        cure = "take its batches from `stagelog.batches(loader)`, and name that"
    else:
        cure = "give it `state_dict` and `load_state_dict`, or put it into a dict and name that"
    raise TypeError(f"stagelog cannot restore state[{name!r}], which is a {type(value).__name__}; {cure}")


def put(value: Any, kept: Any) -> None:
    if is_of(value, "torch.nn", "Module"):
        _put_module(value, kept)
    elif is_of(value, "torch", "Tensor"):
        value.detach().copy_(kept["value"])
        if value.is_leaf:
            value.grad = _beside(value, kept["grad"])
    elif hasattr(value, "load_state_dict"):
        value.load_state_dict(kept)
    elif hasattr(value, "set_state"):
        value.set_state(kept)
    elif hasattr(value, "bit_generator"):
        value.bit_generator.state = kept
    elif isinstance(value, random.Random):
        value.setstate(kept)
    elif isinstance(value, dict):
        items = {key: _put_item(value.get(key), item) for key, item in kept.items()}
        value.clear()
        # A counter's `update` would add to its counts.
        for key, item in items.items():
            value[key] = item
    elif isinstance(value, list | collections.deque):
        present = dict(enumerate(value))
        value.clear()
        value.extend(_put_item(present.get(position), item) for position, item in enumerate(kept))
    else:
        value[...] = kept


def _take_item(name: str, item: Any) -> Any:
    """Takes one item of a list or dict. An object's state is marked, because only that object can load it."""
    is_parameter = is_of(item, "torch", "Tensor") and item.is_leaf and item.requires_grad
    is_generator = (
        isinstance(item, random.Random) or hasattr(item, "get_state") or hasattr(item, "bit_generator")
    )
    if is_parameter or is_generator or hasattr(item, "load_state_dict"):
        return (_OF_OBJECT, take(name, item))
    return take(name, item) if isinstance(item, CONTAINERS) else item


def _put_item(present: Any, kept: Any) -> Any:
    """Returns what is to stand in a list or dict. That is the present object if it can take the kept state,
    since the program may hold it under another name too."""
    if isinstance(kept, tuple) and len(kept) == 2 and isinstance(kept[0], str) and kept[0] == _OF_OBJECT:
        if present is None:
            raise TypeError("stagelog cannot restore an object that the loop has added to a list or dict")
        put(present, kept[1])
        return present
    if isinstance(kept, dict | list):
        is_alike = isinstance(present, CONTAINERS) and isinstance(present, dict) == isinstance(kept, dict)
        container = present if is_alike else type(kept)()
        put(container, kept)
        return container
    are_tensors = is_of(kept, "torch", "Tensor") and is_of(present, "torch", "Tensor")
    are_arrays = is_of(kept, "numpy", "ndarray") and is_of(present, "numpy", "ndarray")
    if (are_tensors or are_arrays) and (present.shape, present.dtype) == (kept.shape, kept.dtype):
        (present.detach() if are_tensors else present)[...] = kept
        return present
    return _beside(present, kept)


def _beside(present: Any, kept: Any) -> Any:
    """Moves a kept tensor to the device of a present one, since a state need not name devices."""
    are_tensors = is_of(kept, "torch", "Tensor") and is_of(present, "torch", "Tensor")
    return kept.to(present.device) if are_tensors else kept


def _take_module(module: Any) -> dict[str, Any]:
    """A module's `state_dict` leaves out some of what the next step depends on."""
    weights = module.state_dict()
    parameters = dict(module.named_parameters())
    return {
        "weights": weights,
        "buffers": {name: buffer for name, buffer in module.named_buffers() if name not in weights},
        "grads": {name: parameter.grad for name, parameter in parameters.items()},
        "frozen": [name for name, parameter in parameters.items() if not parameter.requires_grad],
        "training": [inner.training for inner in module.modules()],
    }


def _put_module(module: Any, kept: dict[str, Any]) -> None:
    # The module's own dict also says which version of each layer it is for.
    weights = module.state_dict()
    weights.update(kept["weights"])
    module.load_state_dict(weights)
    for name, buffer in kept["buffers"].items():
        owner, _, attribute = name.rpartition(".")
        inner = module.get_submodule(owner)
        setattr(inner, attribute, _beside(getattr(inner, attribute, None), buffer))
    frozen = set(kept["frozen"])
    for name, parameter in module.named_parameters():
        parameter.requires_grad_(name not in frozen)
        parameter.grad = _beside(parameter, kept["grads"][name])
    for inner, is_training in zip(module.modules(), kept["training"], strict=True):
        inner.training = is_training

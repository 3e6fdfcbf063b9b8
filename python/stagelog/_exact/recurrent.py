"""Recurrent layers, for which each device has fused kernels of its own. Like `composites`, they run above
autograd."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .composites import dropout

#: The hidden state, and for an LSTM also the cell's.
State = Sequence[Tensor]
#: Is given what the input and the hidden state add to the gates, and the state. Returns the next state.
Cell = Callable[[Tensor, Tensor, State], State]


def _lstm(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    input_gate, forget_gate, candidate, output_gate = (of_input + of_hidden).chunk(4, -1)
    cell = forget_gate.sigmoid() * state[1] + input_gate.sigmoid() * candidate.tanh()
    return output_gate.sigmoid() * cell.tanh(), cell


def _gru(of_input: Tensor, of_hidden: Tensor, state: State) -> State:
    inputs, hiddens = of_input.chunk(3, -1), of_hidden.chunk(3, -1)
    reset_gate = (inputs[0] + hiddens[0]).sigmoid()
    update_gate = (inputs[1] + hiddens[1]).sigmoid()
    candidate = (inputs[2] + reset_gate * hiddens[2]).tanh()
    return [(state[0] - candidate) * update_gate + candidate]


_CELLS: dict[str, Cell] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda of_input, of_hidden, _: [(of_input + of_hidden).tanh()],
    "rnn_relu": lambda of_input, of_hidden, _: [(of_input + of_hidden).relu()],
}


def _as_state(given: Tensor | State) -> State:
    return [given] if isinstance(given, Tensor) else given


def _one_step(
    cell: Cell,
    x: Tensor,
    given: Tensor | State,
    input_weight: Tensor,
    hidden_weight: Tensor,
    input_bias: Tensor | None = None,
    hidden_bias: Tensor | None = None,
) -> Any:
    state = _as_state(given)
    state = cell(linear(x, input_weight, input_bias), linear(state[0], hidden_weight, hidden_bias), state)
    return state[0] if isinstance(given, Tensor) else tuple(state)


def _one_direction(
    cell: Cell,
    data: Tensor,
    batch_sizes: list[int],
    state: State,
    weights: State,
    has_biases: bool,
    is_reversed: bool,
) -> tuple[Tensor, State]:
    """Takes and returns packed sequences: all first steps, then all second steps, the longest first."""
    input_bias, hidden_bias = weights[2:4] if has_biases else (None, None)
    projection = weights[-1] if len(weights) % 2 else None
    steps = list(linear(data, weights[0], input_bias).split(batch_sizes))
    outputs = []
    for of_input in reversed(steps) if is_reversed else steps:
        # The sequences that do not have this step keep their state.
        count = len(of_input)
        active = state if count == len(state[0]) else [part[:count] for part in state]
        active = cell(of_input, linear(active[0], weights[1], hidden_bias), active)
        if projection is not None:
            active = [linear(active[0], projection), active[1]]
        outputs.append(active[0])
        if count == len(state[0]):
            state = active
        else:
            state = [torch.cat([new, old[count:]]) for new, old in zip(active, state, strict=True)]
    return torch.cat(outputs[::-1] if is_reversed else outputs), state


def _packed(
    cell: Cell,
    data: Tensor,
    batch_sizes: Tensor | list[int],
    given: Tensor | State,
    weights: State,
    has_biases: bool,
    layers: int,
    dropout_chance: float,
    is_training: bool,
    is_bidirectional: bool,
) -> tuple[Tensor, ...]:
    sizes = batch_sizes.tolist() if isinstance(batch_sizes, Tensor) else batch_sizes
    directions = 2 if is_bidirectional else 1
    share = len(weights) // (layers * directions)
    last_states = []
    for layer in range(layers):
        if layer > 0:
            data = dropout(data, dropout_chance, is_training)
        outputs = []
        for direction in range(directions):
            number = layer * directions + direction
            state = [part[number] for part in _as_state(given)]
            own_weights = weights[number * share : (number + 1) * share]
            output, last_state = _one_direction(
                cell, data, sizes, state, own_weights, has_biases, direction == 1
            )
            outputs.append(output)
            last_states.append(last_state)
        data = torch.cat(outputs, -1)
    return (data, *[torch.stack(parts) for parts in zip(*last_states, strict=True)])


def _padded(cell: Cell, x: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    *others, is_batch_first = settings
    if is_batch_first:
        x = x.transpose(0, 1)
    data, *state = _packed(cell, x.flatten(0, 1), [x.shape[1]] * len(x), *others)
    output = data.reshape(*x.shape[:2], data.shape[-1])
    return (output.transpose(0, 1) if is_batch_first else output, *state)


_FORMS: dict[str, Callable[..., Any]] = {"_cell": _one_step, ".data": _packed, ".input": _padded}
KERNELS: dict[str, Callable[..., Any]] = {
    f"{name}{form}": functools.partial(kernel, cell)
    for name, cell in _CELLS.items()
    for form, kernel in _FORMS.items()
}

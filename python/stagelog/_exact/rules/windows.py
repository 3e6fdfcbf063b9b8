"""Pooling and resizing. Both work on one axis after another, from the last to the first.

Along an axis, each place of the result has its taps: the places of the input that it draws on, with their
weights. Those are worked out on the host, with the basic operations of Python's floats.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core import order
from ..core.blocks import block_elements, fill_in_blocks
from ..core.rounding import divide, scalar
from ..refusal import refuse
from .indexing import add_at, gather
from .operands import at_most_32_bits, for_each_axis
from .table import rule

#: For each place of the result, its taps.
Taps = tuple[tuple[tuple[int, float], ...], ...]

#: The `a` of Keys's cubic kernel, as torch has it without antialiasing and with.
_CUBIC_SHARPNESS = -0.75
_SMOOTHED_CUBIC_SHARPNESS = -0.5


@functools.lru_cache(maxsize=256)
def _as_tensors(taps: Taps, input_size: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Returns places and weights by tap. A shorter list is filled up with a place just past the input."""
    most = max([1, *map(len, taps)])
    filled = [[*of_place, *[(input_size, 1.0)] * (most - len(of_place))] for of_place in taps]
    table = torch.tensor(filled, dtype=torch.float64, device=device).reshape(len(taps), most, 2)
    return table[..., 0].T.long().contiguous(), table[..., 1].T.contiguous()


def _tapped(values: Tensor, axis: int, taps: Taps, spare: float) -> list[tuple[Tensor, Tensor]]:
    """Returns the first tap of each place, then the second, and so on, with their weights."""
    places, weights = _as_tensors(taps, values.shape[axis], values.device)
    values = torch.cat([values, torch.full_like(values.narrow(axis, 0, 1), spare)], axis)
    weights = weights.reshape(*weights.shape, *[1] * (-axis - 1))
    return [(values.index_select(axis, place), weight) for place, weight in zip(places, weights, strict=True)]


def _weighted_sums(x: Tensor, taps_by_axis: Sequence[Taps], divisor: int | None = None) -> Tensor:
    """Adds up each place's taps in their order, in float64."""
    plane_axes = x.dim() - len(taps_by_axis)
    if not x.is_floating_point() and x.dtype != torch.uint8:
        refuse(f"pooling or resizing in {x.dtype}")

    def formula(planes: Tensor) -> Tensor:
        for axis, taps in enumerate(reversed(taps_by_axis), start=1):
            terms = [tap.mul_(weight) for tap, weight in _tapped(planes, -axis, taps, -0.0)]
            planes = functools.reduce(Tensor.add_, terms)
        if divisor is not None:
            planes = divide(planes, divisor)
        return planes.round().clamp(0, 255) if x.dtype == torch.uint8 else planes

    result = x.new_empty([*x.shape[:plane_axes], *map(len, taps_by_axis)])
    fill_in_blocks([result], formula, [x if x.is_floating_point() else x.double()], plane_axes)
    return result


def _gradient(
    grad: Tensor, sizes: Sequence[int], taps_by_axis: Sequence[Taps], divisor: int | None = None
) -> Tensor:
    reversed_taps = [_reversed(taps, size) for taps, size in zip(taps_by_axis, sizes, strict=True)]
    return _weighted_sums(grad, reversed_taps, divisor)


@functools.lru_cache(maxsize=256)
def _reversed(taps: Taps, input_size: int) -> Taps:
    users: list[list[tuple[int, float]]] = [[] for _ in range(input_size)]
    for place, of_place in enumerate(taps):
        for source, weight in of_place:
            users[source].append((place, weight))
    # A place that nothing draws on gets +0, as the negative of the spare place.
    return tuple(tuple(of_source) or ((len(taps), -1.0),) for of_source in users)


def _largest(x: Tensor, taps_by_axis: Sequence[Taps]) -> tuple[Tensor, Tensor]:
    """Returns each window's first maximum, and its place in the plane."""
    at_most_32_bits("max pooling", x)
    sizes = x.shape[-len(taps_by_axis) :]
    planes = x.reshape(-1, *sizes)
    last_place = math.prod(sizes) - 1
    from_the_end = torch.arange(last_place, -1, -1, device=x.device).view(sizes)
    found = []
    for block in planes.split(max(block_elements(x.device) // math.prod(sizes), 1)):
        # With the place in its lower half, no two keys are equal.
        keys = order.tied_keys_of(block).long() * (1 << 32) + from_the_end
        for axis, taps in enumerate(reversed(taps_by_axis), start=1):
            keys = functools.reduce(torch.maximum, [tap for tap, _ in _tapped(keys, -axis, taps, -(2**63))])
        found.append(last_place - (keys & 0xFFFFFFFF))
    places = torch.cat(found).flatten(1)
    shape = [*x.shape[: -len(sizes)], *map(len, taps_by_axis)]
    return gather(planes.flatten(1), 1, places).view(shape), places.view(shape)


def _largest_backward(grad: Tensor, x: Tensor, places: Tensor, axes: int) -> Tensor:
    result = x.new_zeros(x.shape)
    plane_size = math.prod(x.shape[-axes:])
    planes_at_once = max(block_elements(x.device) // plane_size, 1)
    planes = (
        tensor.reshape(-1, math.prod(tensor.shape[-axes:])).split(planes_at_once)
        for tensor in (result, grad, places)
    )
    for of_input, grads, their_places in zip(*planes, strict=True):
        starts = torch.arange(len(grads), device=x.device)[:, None] * plane_size
        add_at(of_input.view(-1, 1), (their_places + starts).flatten(), grads.reshape(-1, 1))
    return result


def _sliding_windows(
    x: Tensor, axes: int, kernel: Any, stride: Any, padding: Any, dilation: Any, rounds_up: bool
) -> list[list[range]]:
    """Returns the windows along each axis. They may reach into the padding, and no further."""
    by_axis = []
    settings = [for_each_axis(axes, given) for given in (kernel, stride or kernel, padding, dilation)]
    for size, taps, step, pad, gap in zip(x.shape[-axes:], *settings, strict=True):
        reach = (taps - 1) * gap + 1
        count = (size + 2 * pad - reach + (step - 1 if rounds_up else 0)) // step + 1
        if rounds_up and (count - 1) * step >= size + pad:
            count -= 1
        if count < 1 or pad > reach // 2:
            raise RuntimeError(f"a window of {reach} with a padding of {pad} does not fit an input of {size}")
        starts = range(-pad, count * step - pad, step)
        by_axis.append([range(start, min(start + reach, size + pad), gap) for start in starts])
    return by_axis


def _adaptive_windows(sizes: Sequence[int], counts: Sequence[int]) -> list[list[range]]:
    return [
        [range(place * size // count, -(-(place + 1) * size // count)) for place in range(count)]
        for size, count in zip(sizes, counts, strict=True)
    ]


def _window_taps(x: Tensor, windows: list[list[range]], weight: Callable[[range, int], float]) -> list[Taps]:
    """`weight` is given a window, and how many of its places lie in the input."""
    by_axis = []
    for size, of_axis in zip(x.shape[-len(windows) :], windows, strict=True):
        inside = [[place for place in window if 0 <= place < size] for window in of_axis]
        pairs = zip(of_axis, inside, strict=True)
        by_axis.append(
            tuple(tuple((place, weight(window, len(places))) for place in places) for window, places in pairs)
        )
    return by_axis


def _add_pooling_rules(axes: int) -> None:
    def average_taps(
        x: Tensor,
        kernel: Any,
        stride: Any = (),
        padding: Any = 0,
        rounds_up: bool = False,
        counts_padding: bool = True,
        divisor: int | None = None,
    ) -> tuple[list[Taps], int | None]:
        def weight(window: range, inside: int) -> float:
            return 1.0 if divisor is not None else 1 / (len(window) if counts_padding else inside)

        return _window_taps(
            x, _sliding_windows(x, axes, kernel, stride, padding, 1, rounds_up), weight
        ), divisor

    def adaptive_taps(x: Tensor, counts: Sequence[int]) -> list[Taps]:
        return _window_taps(x, _adaptive_windows(x.shape[-axes:], counts), lambda _, inside: 1 / inside)

    @rule(f"avg_pool{axes}d")
    def average(x: Tensor, *settings: Any) -> Tensor:
        return _weighted_sums(x, *average_taps(x, *settings))

    @rule(f"avg_pool{axes}d_backward")
    def average_backward(grad: Tensor, x: Tensor, *settings: Any) -> Tensor:
        return _gradient(grad, x.shape[-axes:], *average_taps(x, *settings))

    @rule(f"_adaptive_avg_pool{axes}d")
    def adaptive_average(x: Tensor, counts: list[int]) -> Tensor:
        return _weighted_sums(x, adaptive_taps(x, counts))

    @rule(f"_adaptive_avg_pool{axes}d_backward")
    def adaptive_average_backward(grad: Tensor, x: Tensor) -> Tensor:
        return _gradient(grad, x.shape[-axes:], adaptive_taps(x, grad.shape[-axes:]))

    @rule(f"max_pool{axes}d_with_indices")
    def largest(
        x: Tensor, kernel: Any, stride: Any = (), padding: Any = 0, dilation: Any = 1, rounds_up: bool = False
    ) -> tuple[Tensor, Tensor]:
        windows = _sliding_windows(x, axes, kernel, stride, padding, dilation, rounds_up)
        return _largest(x, _window_taps(x, windows, lambda *_: 1.0))

    @rule(f"adaptive_max_pool{axes}d")
    def adaptive_largest(x: Tensor, counts: list[int]) -> tuple[Tensor, Tensor]:
        return _largest(x, adaptive_taps(x, counts))

    @rule(f"max_pool{axes}d_with_indices_backward", f"adaptive_max_pool{axes}d_backward")
    def largest_backward(grad: Tensor, x: Tensor, *settings_and_places: Any) -> Tensor:
        return _largest_backward(grad, x, settings_and_places[-1], axes)


_add_pooling_rules(2)
_add_pooling_rules(3)


def _nearest_taps(size: int, count: int, scale: float | None, shift: float) -> Taps:
    """Stock torch finds the source in float32, and another rounding would pick other pixels."""
    if count in (size, 2 * size):
        scale = None
    step = scalar(1 / scale if scale else size / count, torch.float32)
    sources = [math.floor(scalar((place + shift) * step, torch.float32)) for place in range(count)]
    return tuple(((min(source, size - 1), 1.0),) for source in sources)


def _sources(size: int, count: int, scale: float | None, aligns_corners: bool) -> list[float]:
    if aligns_corners:
        return [place * (size - 1) / max(count - 1, 1) for place in range(count)]
    step = 1 / scale if scale else size / count
    return [(place + 0.5) * step - 0.5 for place in range(count)]


def _linear_taps(size: int, count: int, scale: float | None, aligns_corners: bool) -> Taps:
    taps = []
    for source in _sources(size, count, None if size == count else scale, aligns_corners):
        below = min(math.floor(max(source, 0)), size - 1)
        share = min(max(source, 0) - below, 1.0)
        taps.append(((below, 1 - share), (min(below + 1, size - 1), share)))
    return tuple(taps)


def _cubic_weight(distance: float, a: float = _CUBIC_SHARPNESS) -> float:
    if distance <= 1:
        return ((a + 2) * distance - (a + 3)) * distance * distance + 1
    return ((a * distance - 5 * a) * distance + 8 * a) * distance - 4 * a


def _cubic_taps(size: int, count: int, scale: float | None, aligns_corners: bool) -> Taps:
    taps = []
    for source in _sources(size, count, scale, aligns_corners):
        around = range(math.floor(source) - 1, math.floor(source) + 3)
        taps.append(
            tuple((min(max(place, 0), size - 1), _cubic_weight(abs(source - place))) for place in around)
        )
    return tuple(taps)


def _smoothed_taps(reach: int, size: int, count: int, scale: float | None, aligns_corners: bool) -> Taps:
    """With antialiasing, the kernel is stretched by as much as the image shrinks. A cubic one reaches 2."""
    step = (size - 1) / max(count - 1, 1) if aligns_corners else 1 / scale if scale else size / count
    stretch = max(step, 1.0)
    taps = []
    for place in range(count):
        centre = step * (place + 0.5)
        around = range(
            max(int(centre - reach * stretch + 0.5), 0), min(int(centre + reach * stretch + 0.5), size)
        )
        distances = [min(abs(source + 0.5 - centre) / stretch, reach) for source in around]
        weights = [
            1 - far if reach == 1 else _cubic_weight(far, _SMOOTHED_CUBIC_SHARPNESS) for far in distances
        ]
        all_weight = math.fsum(weights) or 1.0
        taps.append(
            tuple((source, weight / all_weight) for source, weight in zip(around, weights, strict=True))
        )
    return tuple(taps)


def _add_resizing_rules(name: str, taps_along_axis: Callable[..., Taps], shift: float | None = None) -> None:
    """A nearest neighbour has a `shift`. The others are told whether to align the corners."""

    def all_taps(sizes: Sequence[int], counts: Sequence[int], settings: tuple[Any, ...]) -> list[Taps]:
        manner, *scales = settings if shift is None else (shift, *settings)
        scales += [None] * (len(counts) - len(scales))
        by_axis = [taps_along_axis(*of_axis, manner) for of_axis in zip(sizes, counts, scales, strict=True)]
        # A tap with no weight would spread an infinity as NaN.
        return [tuple(tuple(tap for tap in of_place if tap[1] != 0) for of_place in taps) for taps in by_axis]

    @rule(f"{name}.default")
    def resize(x: Tensor, counts: list[int], *settings: Any) -> Tensor:
        return _weighted_sums(x, all_taps(x.shape[2:], counts, settings))

    @rule(f"{name}_backward")
    def resize_backward(grad: Tensor, counts: list[int], shape: list[int], *settings: Any) -> Tensor:
        return _gradient(grad, shape[2:], all_taps(shape[2:], counts, settings))


for _axes, _linear in [(1, "linear"), (2, "bilinear"), (3, "trilinear")]:
    _add_resizing_rules(f"upsample_nearest{_axes}d", _nearest_taps, shift=0.0)
    _add_resizing_rules(f"_upsample_nearest_exact{_axes}d", _nearest_taps, shift=0.5)
    _add_resizing_rules(f"upsample_{_linear}{_axes}d", _linear_taps)
_add_resizing_rules("upsample_bicubic2d", _cubic_taps)
_add_resizing_rules("_upsample_bilinear2d_aa", functools.partial(_smoothed_taps, 1))
_add_resizing_rules("_upsample_bicubic2d_aa", functools.partial(_smoothed_taps, 2))

"""Convolutions of any number of axes. Each element of a result or a gradient is an exact sum, rounded once.

Inside this module, images have their channels last, and their groups first: (group, image, *place, channel).
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ..core.products import Factor, product
from ..core.rounding import canonical
from .operands import at_most_32_bits, for_each_axis
from .reductions import total
from .table import rule

_NARROWEST_ROWS_TO_KEEP = 16


@dataclass(frozen=True)
class _Geometry:
    """How a plain convolution slides over its input. A transposed one is the gradient of such."""

    kernel: Sequence[int]
    stride: Sequence[int]
    padding: Sequence[int]
    dilation: Sequence[int]
    groups: int

    @staticmethod
    def of(
        weight: Tensor, stride: list[int], padding: list[int], dilation: list[int], groups: int
    ) -> _Geometry:
        axes = weight.dim() - 2
        return _Geometry(
            weight.shape[2:],
            for_each_axis(axes, stride),
            for_each_axis(axes, padding),
            for_each_axis(axes, dilation),
            groups,
        )

    def reach(self, axis: int) -> int:
        return (self.kernel[axis] - 1) * self.dilation[axis] + 1


def _by_group(images: Tensor, groups: int) -> Tensor:
    return torch.unflatten(images, 1, (groups, -1)).movedim(2, -1).transpose(0, 1)


def _from_groups(images: Tensor) -> Tensor:
    return images.transpose(0, 1).movedim(-1, 2).flatten(1, 2).contiguous()


def _padded(images: Tensor, before: Sequence[int], after: Sequence[int]) -> Tensor:
    """Returns a dense copy with zeros around it. A negative amount cuts."""
    sizes = images.shape[2:-1]
    padded_sizes = [size + first + last for size, first, last in zip(sizes, before, after, strict=True)]
    padded = images.new_zeros([*images.shape[:2], *padded_sizes, images.shape[-1]])
    target = padded
    for axis, (size, first, last) in enumerate(zip(sizes, before, after, strict=True), start=2):
        length = size + min(first, 0) + min(last, 0)
        if length <= 0:
            return padded
        images = images.narrow(axis, max(-first, 0), length)
        target = target.narrow(axis, max(first, 0), length)
    target.copy_(images)
    return padded


def _patches(images: Tensor, kernel: Sequence[int], stride: Sequence[int], dilation: Sequence[int]) -> Tensor:
    """Returns a view by group, image, *place of the patch, *place in the kernel, and channel."""
    axes = len(kernel)
    for axis in range(axes):
        reach = (kernel[axis] - 1) * dilation[axis] + 1
        images = images.unfold(2 + axis, reach, stride[axis])[..., :: dilation[axis]]
    return images.movedim(2 + axes, -1)


def _input_patches(x: Tensor, geometry: _Geometry) -> Tensor:
    padded = _padded(_by_group(x, geometry.groups), geometry.padding, geometry.padding)
    return _patches(padded, geometry.kernel, geometry.stride, geometry.dilation)


def _slide(patches: Tensor, kernels: Tensor, bias: Tensor | None) -> Tensor:
    """Takes kernels by group, output channel, *place and channel."""
    place_axes = kernels.dim() - 2
    addend = None if bias is None else bias.reshape(len(kernels), 1, -1)
    sums = product(Factor(patches, place_axes), Factor(kernels.contiguous()), patches.dtype, addend)
    return torch.unflatten(sums, 1, patches.shape[1 : 1 + place_axes])


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: _Geometry) -> Tensor:
    kernels = weight.unflatten(0, (geometry.groups, -1)).movedim(2, -1)
    return _from_groups(_slide(_input_patches(x, geometry), kernels, bias))


@dataclass(frozen=True)
class _Phase:
    """The places along one axis of an input that leave one remainder by the stride.

    They are all reached by the same taps of the kernel, so their gradient is a convolution with stride 1.
    """

    #: The taps, from the last to the first.
    taps: list[int]
    dilation: int
    #: The zeros around the output's gradient.
    before: int
    after: int

    @staticmethod
    def of(remainder: int, axis: int, input_size: int, output_size: int, geometry: _Geometry) -> _Phase:
        stride, dilation = geometry.stride[axis], geometry.dilation[axis]
        start = remainder + geometry.padding[axis]
        taps = [
            tap for tap in reversed(range(geometry.kernel[axis])) if (start - tap * dilation) % stride == 0
        ]
        if not taps:
            return _Phase([], 1, 0, 0)
        first, last = ((start - tap * dilation) // stride for tap in (taps[0], taps[-1]))
        places = len(range(remainder, input_size, stride))
        return _Phase(taps, dilation // math.gcd(stride, dilation), -first, places + last - output_size)


def _to_input(
    grad: Tensor, weight: Tensor, bias: Tensor | None, sizes: Sequence[int], geometry: _Geometry
) -> Tensor:
    """Returns the gradient of an input of these sizes, which is also a transposed convolution."""
    grad = _by_group(grad, geometry.groups)
    all_kernels = weight.unflatten(0, (geometry.groups, -1)).movedim(1, -1)
    result = grad.new_zeros([grad.shape[1], weight.shape[1] * geometry.groups, *sizes])
    target = _by_group(result, geometry.groups)
    for remainders in itertools.product(*map(range, map(min, geometry.stride, sizes))):
        phases = [
            _Phase.of(rest, axis, sizes[axis], grad.shape[2 + axis], geometry)
            for axis, rest in enumerate(remainders)
        ]
        places = target[(slice(None), slice(None), *map(slice, remainders, sizes, geometry.stride))]
        if not all(phase.taps for phase in phases):
            if bias is not None:
                places.copy_(canonical(bias + 0.0).reshape(geometry.groups, *[1] * (len(sizes) + 1), -1))
            continue
        kernels = all_kernels
        for axis, phase in enumerate(phases, start=2):
            kernels = kernels.index_select(axis, torch.tensor(phase.taps, device=weight.device))
        padded = _padded(grad, [phase.before for phase in phases], [phase.after for phase in phases])
        patches = _patches(
            padded, kernels.shape[2:-1], [1] * len(sizes), [phase.dilation for phase in phases]
        )
        places.copy_(_slide(patches, kernels, bias))
    return result


def _to_weight(grad: Tensor, x: Tensor, geometry: _Geometry) -> Tensor:
    axes = len(geometry.kernel)
    grads = _by_group(grad, geometry.groups)
    if x.shape[-1] >= _NARROWEST_ROWS_TO_KEEP:
        # Each sum runs along the rows of one channel, so those stay together in memory.
        margins = [amount for amount in reversed(geometry.padding) for _ in range(2)]
        padded = _by_group(torch.constant_pad_nd(x, margins).contiguous(), geometry.groups)
        patches = _patches(padded, geometry.kernel, geometry.stride, geometry.dilation)
    else:
        patches = _input_patches(x, geometry)
    patches = patches[tuple(map(slice, grads.shape[:-1]))]
    in_kernel = range(2 + axes, patches.dim())
    by_tap = patches.permute(0, *in_kernel, *range(1, 2 + axes))
    sums = product(Factor(grads.movedim(-1, 1)), Factor(by_tap, axes + 1), grad.dtype)
    return torch.unflatten(sums, 2, by_tap.shape[1 : 2 + axes]).movedim(-1, 2).flatten(0, 1).contiguous()


@rule("convolution")
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    output_padding: list[int],
    groups: int,
) -> Tensor:
    at_most_32_bits("a convolution", x, weight, *([] if bias is None else [bias]))
    channels = len(weight) if is_transposed else weight.shape[1] * groups
    if x.dim() != weight.dim() or x.shape[1] != channels:
        raise RuntimeError(
            f"a weight of size {list(weight.shape)} needs {channels} channels, but got {list(x.shape)}"
        )
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    if not is_transposed:
        return _forward(x, weight, bias, geometry)
    sizes = [
        (x.shape[2 + axis] - 1) * geometry.stride[axis]
        - 2 * geometry.padding[axis]
        + geometry.reach(axis)
        + extra
        for axis, extra in enumerate(for_each_axis(x.dim() - 2, output_padding))
    ]
    return _to_input(x, weight, bias, sizes, geometry)


@rule("convolution_backward")
def convolution_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    _bias_sizes: list[int] | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    is_transposed: bool,
    _output_padding: list[int],
    groups: int,
    is_wanted: list[bool],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    at_most_32_bits("a convolution", grad, x, weight)
    geometry = _Geometry.of(weight, stride, padding, dilation, groups)
    of_input = of_weight = of_bias = None
    if is_wanted[0] and is_transposed:
        of_input = _forward(grad, weight, None, geometry)[tuple(map(slice, x.shape))].contiguous()
    elif is_wanted[0]:
        of_input = _to_input(grad, weight, None, x.shape[2:], geometry)
    if is_wanted[1]:
        of_weight = _to_weight(x, grad, geometry) if is_transposed else _to_weight(grad, x, geometry)
    if is_wanted[2]:
        of_bias = total(grad, [0, *range(2, grad.dim())])
    return of_input, of_weight, of_bias

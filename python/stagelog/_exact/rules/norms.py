"""Layer, group and batch normalisation. Each views its input as rows, which it centres and scales."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ..core import functions
from ..core.blocks import fill_in_blocks
from ..core.rounding import divide, rounded, scalar, wide, working_type
from ..core.sums import fold
from .operands import elementwise
from .reductions import total_as
from .table import rule

Gradients = tuple[Tensor | None, Tensor | None, Tensor | None]


def _row_means(block: Tensor, row_axes: int) -> Tensor:
    return divide(fold(block, row_axes), math.prod(block.shape[row_axes:]))


def _one_for_each_row(rows: Tensor, row_axes: int, dtype: torch.dtype) -> Tensor:
    return rows.new_empty([*rows.shape[:row_axes], *[1] * (rows.dim() - row_axes)], dtype=dtype)


def _scaled(centred: Tensor, inverse_deviation: Tensor, weight: Tensor | None, bias: Tensor | None) -> Tensor:
    result = centred * inverse_deviation
    if weight is not None:
        result.mul_(weight)
    return result if bias is None else result.add_(bias)


def _normalise(
    result: Tensor, rows: Tensor, row_axes: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """Fills `result`. Returns each row's mean and variance in float64, and its inverse deviation."""
    dtype = rows.dtype

    def formula(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> tuple[Tensor, ...]:
        mean = _row_means(x, row_axes)
        centred = x - mean
        variance = _row_means(centred * centred, row_axes)
        inverse_deviation = functions.rsqrt(dtype, variance + scalar(eps, dtype))
        return _scaled(centred, inverse_deviation, weight, bias), mean, variance, inverse_deviation

    mean, variance = (_one_for_each_row(rows, row_axes, torch.float64) for _ in range(2))
    inverse_deviation = _one_for_each_row(rows, row_axes, working_type(dtype))
    fill_in_blocks([result, mean, variance, inverse_deviation], formula, [rows, weight, bias], row_axes)
    return mean, variance, inverse_deviation


def _backward(
    result: Tensor,
    row_axes: int,
    grad: Tensor,
    rows: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
) -> Tensor:
    """Fills `result` with the input's gradient. Returns the terms of the weight's, in the working type."""

    def formula(
        grad: Tensor, x: Tensor, mean: Tensor, inverse: Tensor, weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        normal = (x - mean).mul_(inverse)
        weighted = grad if weight is None else grad * weight
        along_normal = _row_means(weighted * normal, row_axes)
        of_input = (weighted - _row_means(weighted, row_axes)).sub_(normal * along_normal).mul_(inverse)
        return of_input, grad * normal

    terms = rows.new_empty(rows.shape, dtype=working_type(rows.dtype))
    fill_in_blocks([result, terms], formula, [grad, rows, mean, inverse_deviation, weight], row_axes)
    return terms


def _gradients(
    of_input: Tensor,
    grad: Tensor,
    terms: Tensor,
    summed: list[int],
    like: Tensor | None,
    is_wanted: list[bool],
) -> Gradients:
    """Adds the gradients of the weight and the bias, which take the type and shape of `like`."""

    def summed_up(values: Tensor) -> Tensor:
        sums = total_as(values, summed, grad.dtype if like is None else like.dtype)
        return sums.flatten() if like is None else sums.reshape(like.shape)

    return (
        of_input if is_wanted[0] else None,
        summed_up(terms) if is_wanted[1] else None,
        summed_up(grad) if is_wanted[2] else None,
    )


def _shaped(parameter: Tensor | None, *shape: int) -> Tensor | None:
    return None if parameter is None else parameter.reshape(shape)


def _dense_like(x: Tensor) -> Tensor:
    return torch.empty_like(x, memory_format=torch.contiguous_format)


@rule("native_layer_norm")
def layer_norm(
    x: Tensor, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, ...]:
    row_axes = x.dim() - len(shape)
    if not shape or list(x.shape[row_axes:]) != list(shape):
        raise RuntimeError(f"an input of size {list(x.shape)} does not end in the normalized_shape {shape}")
    flat = (math.prod(x.shape[:row_axes]), math.prod(shape))
    result = _dense_like(x)
    weight, bias = _shaped(weight, 1, flat[1]), _shaped(bias, 1, flat[1])
    mean, _, inverse_deviation = _normalise(result.view(flat), x.reshape(flat), 1, weight, bias, eps)
    kept = [*x.shape[:row_axes], *[1] * len(shape)]
    return result, rounded(mean, working_type(x.dtype)).reshape(kept), inverse_deviation.reshape(kept)


@rule("native_layer_norm_backward")
def layer_norm_backward(
    grad: Tensor,
    x: Tensor,
    shape: list[int],
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    is_wanted: list[bool],
) -> Gradients:
    flat = (mean.numel(), math.prod(shape))
    of_input = _dense_like(x)
    grad = grad.reshape(flat)
    statistics = (mean.reshape(flat[0], 1), inverse_deviation.reshape(flat[0], 1))
    terms = _backward(of_input.view(flat), 1, grad, x.reshape(flat), *statistics, _shaped(weight, 1, flat[1]))
    return _gradients(of_input, grad, terms, [0], bias if weight is None else weight, is_wanted)


@rule("native_group_norm")
def group_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    images: int,
    channels: int,
    places: int,
    groups: int,
    eps: float,
) -> tuple[Tensor, ...]:
    grouped = (images, groups, channels // groups, places)
    result = _dense_like(x)
    weight, bias = (_shaped(parameter, 1, *grouped[1:3], 1) for parameter in (weight, bias))
    mean, _, inverse_deviation = _normalise(result.view(grouped), x.reshape(grouped), 2, weight, bias, eps)
    return (
        result,
        rounded(mean, working_type(x.dtype)).reshape(images, groups),
        inverse_deviation.reshape(images, groups),
    )


@rule("native_group_norm_backward")
def group_norm_backward(
    grad: Tensor,
    x: Tensor,
    mean: Tensor,
    inverse_deviation: Tensor,
    weight: Tensor | None,
    images: int,
    channels: int,
    places: int,
    groups: int,
    is_wanted: list[bool],
) -> Gradients:
    grouped = (images, groups, channels // groups, places)
    of_input = _dense_like(x)
    grad = grad.reshape(grouped)
    statistics = (mean.reshape(images, groups, 1, 1), inverse_deviation.reshape(images, groups, 1, 1))
    by_channel = _shaped(weight, 1, *grouped[1:3], 1)
    terms = _backward(of_input.view(grouped), 2, grad, x.reshape(grouped), *statistics, by_channel)
    return _gradients(of_input, grad, terms, [0, 3], weight, is_wanted)


def _by_channel(images: Tensor) -> Tensor:
    return images.reshape(*images.shape[:2], math.prod(images.shape[2:])).transpose(0, 1)


def _running_statistics(x: Tensor, mean: Tensor, variance: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    inverse_deviation = functions.rsqrt(x.dtype, wide(variance) + scalar(eps, x.dtype))
    return mean.reshape(x.shape[1], 1, 1), inverse_deviation.reshape(x.shape[1], 1, 1)


@rule("native_batch_norm", "_native_batch_norm_legit.default")
def batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_variance: Tensor | None,
    is_training: bool,
    momentum: float,
    eps: float,
) -> tuple[Tensor, ...]:
    result = _dense_like(x)
    rows = _by_channel(x)
    weight, bias = (_shaped(parameter, len(rows), 1, 1) for parameter in (weight, bias))
    if not is_training:
        assert running_mean is not None and running_variance is not None
        operands = [rows, *_running_statistics(x, running_mean, running_variance, eps), weight, bias]
        fill_in_blocks([_by_channel(result)], lambda x, mean, *rest: _scaled(x - mean, *rest), operands, 3)
        return result, x.new_empty(0), x.new_empty(0)

    mean, variance, inverse_deviation = _normalise(_by_channel(result), rows, 1, weight, bias, eps)
    count = math.prod(rows.shape[1:])
    share = scalar(momentum, x.dtype)
    for running, latest in [(running_mean, mean), (running_variance, divide(variance * count, count - 1))]:
        if running is not None:
            running.copy_(rounded(wide(running) * (1 - share) + latest.flatten() * share, running.dtype))
    return result, rounded(mean, working_type(x.dtype)).flatten(), inverse_deviation.flatten()


@rule("native_batch_norm_backward")
def batch_norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor | None,
    running_mean: Tensor,
    running_variance: Tensor,
    saved_mean: Tensor,
    saved_inverse_deviation: Tensor,
    is_training: bool,
    eps: float,
    is_wanted: list[bool],
) -> Gradients:
    of_input = _dense_like(x)
    grad, rows = _by_channel(grad), _by_channel(x)
    by_channel = _shaped(weight, len(rows), 1, 1)
    if is_training:
        statistics = (saved_mean.reshape(-1, 1, 1), saved_inverse_deviation.reshape(-1, 1, 1))
        terms = _backward(_by_channel(of_input), 1, grad, rows, *statistics, by_channel)
    else:
        mean, inverse = _running_statistics(x, running_mean, running_variance, eps)
        fill_in_blocks([_by_channel(of_input)], _scaled, [grad, inverse, by_channel, None], 3)
        formula = lambda grad, x, mean, inverse: grad * ((x - mean) * inverse)  # noqa: E731
        terms = elementwise(formula, working_type(x.dtype), grad, rows, mean, inverse)
    return _gradients(of_input, grad, terms, [1, 2], weight, is_wanted)

"""Random numbers. Each operator draws one key, and element i, in row-major order, is made from word i."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..core import functions, words
from ..core.blocks import block_elements
from ..core.rounding import convert, divide, wide
from ..core.sums import fold
from .elementwise import add, add_product, multiply
from .operands import elementwise
from .reductions import running_sum
from .sorting import top
from .table import rule

aten: Any = torch.ops.aten
Generator = torch.Generator | None

_SIGNIFICAND_BITS = {torch.bfloat16: 8, torch.float16: 11, torch.float32: 24, torch.float64: 53}


def _drawn(
    like: Tensor, dtype: torch.dtype, generator: Generator, formula: Callable[[Tensor], Tensor]
) -> Tensor:
    """Returns a tensor of the shape of `like`, whose elements `formula` makes from their words."""
    key = words.draw_key(generator)
    result = like.new_empty(like.numel(), dtype=dtype)
    length = block_elements(like.device)
    for number, block in enumerate(result.split(length)):
        block.copy_(convert(formula(words.words(key, number * length, len(block), like.device)), dtype))
    return result.view(like.shape)


@rule("uniform")
def uniform(x: Tensor, low: float = 0.0, high: float = 1.0, *, generator: Generator = None) -> Tensor:
    if low > high:
        raise RuntimeError(f"uniform_ expects to return a [from, to) range, but found from={low} > to={high}")
    first, end = (convert(torch.tensor(limit, dtype=torch.float64), x.dtype).item() for limit in (low, high))

    def formula(drawn: Tensor) -> Tensor:
        values = convert(words.fractions(drawn, _SIGNIFICAND_BITS[x.dtype]) * (end - first) + first, x.dtype)
        return values.masked_fill_(values == end, first)

    return _drawn(x, x.dtype, generator, formula)


def _standard_normal(drawn: Tensor) -> Tensor:
    """This is the method of Box and Muller, with one half of the word for each of its two numbers."""
    radial = words.fractions(drawn, 32) + 2.0**-33
    angle = ((drawn & 0xFFFFFFFF).double() + 0.5) * (2.0**-31 * math.pi)
    radius = functions.sqrt(torch.float32, functions.log(torch.float32, radial) * -2)
    return radius * functions.cos(torch.float32, angle)


def normal(x: Tensor, mean: float = 0.0, deviation: float = 1.0, *, generator: Generator = None) -> Tensor:
    if deviation < 0:
        raise RuntimeError(f"normal expects std >= 0.0, but found std {deviation}")
    return _drawn(x, x.dtype, generator, lambda drawn: _standard_normal(drawn) * deviation + mean)


@rule("normal_")
def normal_in_place(x: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    return x.copy_(normal(x, *arguments, **keywords))


@rule("normal")
def normal_around(
    mean: Any, deviation: Any = 1.0, shape: Any = None, *, generator: Generator = None, **options: Any
) -> Tensor:
    if shape is not None:
        return normal(_blank(shape, options), mean, deviation, generator=generator)
    like = torch.broadcast_tensors(*[given for given in (mean, deviation) if isinstance(given, Tensor)])[0]
    noise = normal(like, generator=generator)
    return (
        add_product(mean, noise, deviation) if isinstance(deviation, Tensor) else add(mean, noise, deviation)
    )


def _standard_exponential(drawn: Tensor) -> Tensor:
    return -functions.log(torch.float32, words.inner_fractions(drawn))


@rule("exponential")
def exponential(x: Tensor, rate: float = 1.0, *, generator: Generator = None) -> Tensor:
    return _drawn(x, x.dtype, generator, lambda drawn: divide(_standard_exponential(drawn), rate))


@rule("log_normal")
def log_normal(
    x: Tensor, mean: float = 1.0, deviation: float = 2.0, *, generator: Generator = None
) -> Tensor:
    def formula(drawn: Tensor) -> Tensor:
        return functions.exp(torch.float32, _standard_normal(drawn) * deviation + mean)

    return _drawn(x, x.dtype, generator, formula)


@rule("cauchy")
def cauchy(x: Tensor, median: float = 0.0, scale: float = 1.0, *, generator: Generator = None) -> Tensor:
    def formula(drawn: Tensor) -> Tensor:
        return functions.tan(torch.float32, (words.inner_fractions(drawn) - 0.5) * math.pi) * scale + median

    return _drawn(x, x.dtype, generator, formula)


def _gamma(shape: Tensor, generator: Generator) -> Tensor:
    """This is the method of Marsaglia and Tsang. Each round draws for all elements, until each has one."""
    if not (shape.isfinite() & (shape > 0)).all():
        raise RuntimeError("the concentration of a gamma distribution must be positive and finite")

    def draw(formula: Callable[[Tensor], Tensor]) -> Tensor:
        return _drawn(shape, torch.float64, generator, formula)

    # A shape below 1 is raised by 1, and this factor makes up for that.
    factor = functions.power(torch.float32, draw(words.inner_fractions), divide(1.0, shape))
    factor = torch.where(shape < 1, factor, 1.0)
    centre = torch.where(shape < 1, shape + 1, shape) - 1 / 3
    spread = functions.rsqrt(torch.float32, centre * 9)
    samples = torch.full_like(shape, math.nan)
    while samples.isnan().any():
        noise = draw(_standard_normal)
        root = noise * spread + 1
        cube = root * root * root
        slack = noise * noise * 0.5 + centre * (1 - cube + functions.log(torch.float32, cube))
        is_taken = (draw(_standard_exponential) > -slack) & samples.isnan()
        samples = torch.where(is_taken, centre * cube * factor, samples)
    return samples


@rule("_standard_gamma")
def gamma(shape: Tensor, generator: Generator = None) -> Tensor:
    return convert(_gamma(wide(shape), generator).clamp_min(torch.finfo(shape.dtype).tiny), shape.dtype)


@rule("_sample_dirichlet")
def dirichlet(concentration: Tensor, generator: Generator = None) -> Tensor:
    limits = torch.finfo(concentration.dtype)
    samples = _gamma(wide(concentration), generator).clamp_min(limits.tiny)
    shares = divide(samples, fold(samples, samples.dim() - 1))
    return convert(shares.clamp(limits.tiny, 1 - limits.eps / 2), concentration.dtype)


def _happens(like: Tensor, chance: Tensor | float, generator: Generator) -> Tensor:
    chances = torch.as_tensor(chance, dtype=torch.float64)
    if not ((chances >= 0) & (chances <= 1)).all():
        raise RuntimeError("a probability must be between 0 and 1")
    if isinstance(chance, Tensor):
        return _drawn(like, torch.float64, generator, lambda drawn: words.fractions(drawn, 53)) < chances.to(
            like.device
        )
    return _drawn(
        like, torch.bool, generator, lambda drawn: words.top_bits(drawn, 53) < math.ceil(chance * 2**53)
    )


@rule("bernoulli")
def bernoulli(x: Tensor, chance: Tensor | float | None = None, *, generator: Generator = None) -> Tensor:
    return _happens(x, x if chance is None else chance, generator).to(x.dtype)


@rule("bernoulli_")
def bernoulli_in_place(x: Tensor, chance: Tensor | float = 0.5, *, generator: Generator = None) -> Tensor:
    return x.copy_(bernoulli(x, chance, generator=generator))


@rule("native_dropout")
def dropout(x: Tensor, chance: float, is_training: bool | None) -> tuple[Tensor, Tensor]:
    if is_training is False:
        return x.clone(), torch.ones_like(x, dtype=torch.bool)
    is_kept = _happens(x, 1 - chance, None)
    return dropout_backward(x, is_kept, 0.0 if chance == 1 else 1 / (1 - chance)), is_kept


@rule("native_dropout_backward")
def dropout_backward(grad: Tensor, is_kept: Tensor, scale: float) -> Tensor:
    return (
        multiply(grad, is_kept)
        if scale == 1
        else elementwise(
            lambda grad, kept, scale: grad * (kept * scale), grad.dtype, grad, is_kept, scale, is_wide=False
        )
    )


@rule("random")
def integers(x: Tensor, *limits: int | None, generator: Generator = None) -> Tensor:
    """`limits` are the lowest value and the one past the highest, or only the latter, or neither."""
    low = (limits[0] or 0) if len(limits) == 2 else 0
    high = limits[-1] if limits else None
    if high is None and x.is_floating_point():
        high = 2 ** _SIGNIFICAND_BITS[x.dtype] + 1
    elif high is None:
        high = 2 if x.dtype == torch.bool else torch.iinfo(x.dtype).max + 1
    count = high - low
    if count <= 0:
        raise RuntimeError(f"random_ expects 'from' to be less than 'to', but got from={low} >= to={high}")

    def formula(drawn: Tensor) -> Tensor:
        offsets = words.top_bits(drawn, 63)
        return (offsets % count if count < 2**63 else offsets) + low

    return _drawn(x, x.dtype, generator, formula)


def _blank(shape: list[int], options: dict[str, Any], dtype: torch.dtype | None = None) -> Tensor:
    return torch.empty(shape, dtype=options.get("dtype") or dtype, device=options.get("device") or "cpu")


@rule("rand")
def new_uniform(shape: list[int], *, generator: Generator = None, **options: Any) -> Tensor:
    return uniform(_blank(shape, options), generator=generator)


@rule("randn")
def new_normal(shape: list[int], *, generator: Generator = None, **options: Any) -> Tensor:
    return normal(_blank(shape, options), generator=generator)


@rule("randint")
def new_integers(*limits_and_shape: Any, generator: Generator = None, **options: Any) -> Tensor:
    *limits, shape = limits_and_shape
    return integers(_blank(shape, options, torch.int64), *limits, generator=generator)


def _add_like_rule(name: str, draw: Callable[..., Tensor]) -> None:
    @rule(name)
    def like(x: Tensor, *limits: Any, generator: Generator = None, **options: Any) -> Any:
        result = aten.empty_like.default(x, **options)
        return result.copy_(draw(result, *map(int, limits), generator=generator))


_add_like_rule("rand_like", uniform)
_add_like_rule("randn_like", normal)
_add_like_rule("randint_like", integers)


@rule("randperm")
def permutation(count: int, *, generator: Generator = None, **options: Any) -> Tensor:
    result = _blank([count], options, torch.int64)
    places = _drawn(result, torch.int64, generator, lambda drawn: drawn).argsort(stable=True)
    return convert(places, result.dtype)


@rule("multinomial")
def multinomial(
    weights: Tensor, count: int, replaces: bool = False, *, generator: Generator = None
) -> Tensor:
    if not (weights.isfinite() & (weights >= 0)).all() or not (weights > 0).any(-1).all():
        raise RuntimeError("probability tensor contains either `inf`, `nan` or element < 0, or sums to 0")
    if not replaces and count > 1:
        # Each class runs a race, at a speed of its weight.
        times = _drawn(weights, torch.float64, generator, _standard_exponential)
        return top(divide(wide(weights), times), count)[1]
    limits = running_sum(wide(weights), -1)
    samples = weights.new_empty([*weights.shape[:-1], count])
    points = _drawn(samples, torch.float64, generator, words.inner_fractions) * limits[..., -1:]
    return torch.searchsorted(limits, points)

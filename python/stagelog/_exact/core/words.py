"""Random words, from a counter.

An operator draws one key from torch's CPU generator, which is a Mersenne Twister on every host. So seeds,
saved generator states and `fork_rng` work as ever. Word i is then output i of SplitMix64 with that key as its
seed (Steele, Lea and Flood, Fast Splittable Pseudorandom Number Generators). That takes only integer
operations, and no word depends on another.
"""

from __future__ import annotations

import torch
from torch import Tensor

from ..refusal import refuse


def _signed(word: int) -> int:
    return word - (1 << 64) if word >> 63 else word


_INCREMENT = _signed(0x9E3779B97F4A7C15)
_FIRST_MULTIPLIER = _signed(0xBF58476D1CE4E5B9)
_SECOND_MULTIPLIER = _signed(0x94D049BB133111EB)


def draw_key(generator: torch.Generator | None) -> int:
    if generator is not None and generator.device.type != "cpu":
        refuse("a generator that was made on a GPU before exact arithmetic began")
    return int(torch.empty((), dtype=torch.int64, device="cpu").random_(generator=generator))


def words(key: int, first: int, count: int, device: torch.device) -> Tensor:
    """Returns words of 64 bits, as int64. Its products wrap around."""
    state = torch.arange(first + 1, first + count + 1, dtype=torch.int64, device=device)
    state.mul_(_INCREMENT).add_(key)
    state.bitwise_xor_(top_bits(state, 34)).mul_(_FIRST_MULTIPLIER)
    state.bitwise_xor_(top_bits(state, 37)).mul_(_SECOND_MULTIPLIER)
    return state.bitwise_xor_(top_bits(state, 33))


def top_bits(words: Tensor, count: int) -> Tensor:
    """Returns the number that the first `count` bits of each word make."""
    return (words >> (64 - count)).bitwise_and_((1 << count) - 1)


def fractions(words: Tensor, bits: int) -> Tensor:
    """Returns float64 multiples of 2^-bits, from 0 up to and without 1."""
    return top_bits(words, bits).double().mul_(2.0**-bits)


def inner_fractions(words: Tensor) -> Tensor:
    """Returns fractions that are never 0, so that each has a logarithm."""
    return fractions(words, 52).add_(2.0**-53)

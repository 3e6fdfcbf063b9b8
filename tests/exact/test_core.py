"""Holds the core against arithmetic that shares nothing with it: Python's fractions, and mpmath."""

import math
import os
import random
import struct
import unittest
import unittest.mock
from fractions import Fraction

import mpmath
import torch

import stagelog
from stagelog._exact import host_math
from stagelog._exact.core import functions, reals, words

SEED = int(os.environ.get("STAGELOG_TEST_SEED", "1"))
mpmath.mp.prec = 1200

REFERENCES = {
    **{
        name: getattr(mpmath, name, None)
        for name, value in vars(functions).items()
        if isinstance(value, functions.Function)
    },
    "exp2": lambda x: 2**x,
    "log2": lambda x: mpmath.log(x, 2),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
}


def nearest_float32(exact):
    """Picks the nearest among the neighbours of a first guess, and of two the even one."""
    if abs(exact) >= 2**128 - 2**103:
        return math.inf if exact > 0 else -math.inf
    bits = struct.unpack("I", struct.pack("f", min(abs(exact), 2**128 - 2**104)))[0]
    candidates = [near for near in (bits - 1, bits, bits + 1) if 0 <= near < 0x7F800000]
    value_of = lambda near: struct.unpack("f", struct.pack("I", near))[0]  # noqa: E731
    best = min(candidates, key=lambda near: (abs(Fraction(value_of(near)) - abs(exact)), near % 2))
    return -value_of(best) if exact < 0 else value_of(best)


def as_fraction(value):
    sign, significand, exponent, _ = mpmath.mpf(value)._mpf_
    return (-1) ** sign * int(significand) * Fraction(2) ** max(min(int(exponent), 5000), -5000)


def spelled(values):
    """Tells the two zeros apart."""
    return [value.hex() for value in values]


def awkward_values(source, count):
    """Returns values with few bits and far exponents, so that their sums tie, cancel and underflow."""
    centre, spread = source.choice([(0, 3), (0, 30), (-70, 10), (0, 60), (58, 4)])
    values = [source.choice([0, 1, -1, 3, -5, 2**23 + 1, -(2**24 - 1)]) for _ in range(count)]
    return [
        value * 2.0 ** (centre + source.randint(-spread, spread) - (20 if abs(value) > 9 else 0))
        for value in values
    ]


class Core(unittest.TestCase):
    def setUp(self):
        self.source = random.Random(SEED)
        self.enterContext(stagelog.exact())

    def test_a_product_is_the_exact_sum_rounded_once(self):
        for terms in [0, 1, 2, 3, 7, 40, 1000] * 6:
            left, right = (
                torch.tensor([awkward_values(self.source, terms) for _ in range(4)]) for _ in range(2)
            )
            addend = torch.tensor(awkward_values(self.source, 4))
            expected = [
                nearest_float32(
                    sum(Fraction(a) * Fraction(b) for a, b in zip(row, column, strict=True)) + Fraction(extra)
                )
                for row in left.tolist()
                for column, extra in zip(right.tolist(), addend.tolist(), strict=True)
            ]
            self.assertEqual(spelled(addend.addmm(left, right.T).flatten().tolist()), spelled(expected), SEED)

    def test_a_tie_is_broken_by_a_term_that_float64_would_lose(self):
        for length in (3, 100, 5000):
            for last, expected in [(2.0**-140, 1 + 2.0**-23), (0.0, 1.0), (-(2.0**-140), 1.0)]:
                terms = torch.tensor([1.0, 2.0**-24, last] + [0.0] * (length - 3))
                self.assertEqual(terms.sum().item(), expected)
                self.assertEqual((terms @ torch.ones(length)).item(), expected)

    def test_sparse_lines_that_do_not_meet_give_plus_zero(self):
        result = torch.eye(100) @ -torch.eye(100)
        self.assertEqual(result.view(torch.int32).count_nonzero().item(), 100)

    def test_sums_scans_and_scatters_are_exact_in_any_order(self):
        for length in [1, 2, 5, 33, 700] * 8:
            values = awkward_values(self.source, length)
            self.source.shuffle(values)
            x = torch.tensor(values)
            partial_sums = [Fraction(0)]
            for value in x.tolist():
                partial_sums.append(partial_sums[-1] + Fraction(value))
            expected = spelled(map(nearest_float32, partial_sums[1:]))
            self.assertEqual(spelled(x.cumsum(0).tolist()), expected, SEED)
            scattered = torch.zeros(1).index_add(0, torch.zeros(length, dtype=torch.int64), x)
            self.assertEqual(spelled([x.flip(0).sum().item(), scattered.item()]), expected[-1:] * 2, SEED)
            doubles = [value * self.source.choice([1, 1 + 2.0**-29, 2.0**-900]) for value in values]
            self.assertEqual(
                torch.tensor(doubles, dtype=torch.float64).sum().item(), math.fsum(doubles), SEED
            )

    def test_infinities_in_a_product_follow_ieee(self):
        rows = torch.tensor([[math.inf, 1], [math.inf, -math.inf], [math.nan, 0], [2, 3]])
        columns = torch.tensor([[1.0, 1], [0, 1], [-1, 1]])
        expected = [
            sum(a * b for a, b in zip(row, column, strict=True))
            for row in rows.tolist()
            for column in columns.tolist()
        ]
        self.assertEqual(spelled((rows @ columns.T).flatten().tolist()), spelled(expected))

    def arguments_for(self, name):
        count = 2 if name in ("power", "atan2", "hypot") else 1
        exponents = [self.source.choice([0, 0, 1, 3, 6, -3, -20, -60]) for _ in range(count)]
        return [
            nearest_float32(Fraction(math.ldexp(self.source.uniform(-1, 1), exponent)))
            for exponent in exponents
        ]

    def test_each_function_is_correctly_rounded_by_both_of_its_ways(self):
        for name, reference in REFERENCES.items():
            function = getattr(functions, name)
            compared = 0
            while compared < 12:
                arguments = self.arguments_for(name)
                tensors = [torch.tensor([argument]) for argument in arguments]
                result = getattr(torch, name.replace("power", "pow"))(*tensors).item()
                if not math.isfinite(result) or result == 0:
                    continue
                exact = as_fraction(reference(*map(mpmath.mpf, arguments)))
                with self.subTest(name, arguments=arguments):
                    self.assertEqual(result, nearest_float32(exact))
                    self.assertEqual(
                        reals.correctly_rounded(function.real, tuple(arguments), reals.FLOAT32), result
                    )
                    self.assertEqual(
                        reals.correctly_rounded(function.real, tuple(arguments), reals.FLOAT64), float(exact)
                    )
                compared += 1

    def test_each_estimate_keeps_well_within_its_margin(self):
        points = [
            *(self.source.uniform(0.01, 1) for _ in range(20)),
            0.99999,
            1 - 2.0**-24,
            1e-9,
            1.5,
            9.0,
            80.0,
        ]
        for name, reference in REFERENCES.items():
            for point in points:
                arguments = [point, 1.7] if name in ("power", "atan2", "hypot") else [point]
                with torch.utils._python_dispatch._disable_current_modes(), mpmath.workprec(100):
                    tensors = [torch.full([16], argument, dtype=torch.float64) for argument in arguments]
                    estimate = getattr(functions, name).estimate(*tensors)[0].item()
                    if math.isfinite(estimate) and estimate != 0:
                        error = abs(estimate / reference(*map(mpmath.mpf, arguments)) - 1)
                        self.assertLess(error, functions.MARGIN / 16, (name, point))

    def test_values_between_two_floats_are_left_to_the_slow_way(self):
        # The first lies just beyond a half-way point, and the second exactly on one.
        self.assertEqual(torch.tensor(2.0**-24).exp().item(), 1 + 2.0**-23)
        self.assertEqual(torch.tensor(4097.0).pow(torch.tensor(2.0)).item(), 4097.0**2 - 1)
        self.assertEqual(
            torch.tensor([1e22], dtype=torch.float64).sin().item(), float(mpmath.sin(mpmath.mpf(1e22)))
        )

    def test_the_words_are_those_of_splitmix64(self):
        # These are the first outputs of the reference implementation for the seed 1234567.
        expected = [6457827717110365317, 3203168211198807973, 9817491932198370423]
        self.assertEqual(
            [word % 2**64 for word in words.words(1234567, 0, 3, torch.device("cpu")).tolist()], expected
        )

    def test_random_numbers_have_their_distributions(self):
        torch.manual_seed(SEED)
        count = 40_000
        weights = torch.tensor([0.1, 0.0, 0.9]).expand(count, 3)
        samples = {
            "uniform": (torch.rand(count), lambda x: x),
            "normal": (torch.randn(count), lambda x: (1 + (x * 0.5**0.5).erf()) / 2),
            "exponential": (torch.empty(count).exponential_(2), lambda x: 1 - (-2 * x).exp()),
            "gamma": (torch._standard_gamma(torch.full([count], 2.0)), lambda x: 1 - (1 + x) * (-x).exp()),
            "small gamma": (torch._standard_gamma(torch.full([count], 0.5)), lambda x: x.sqrt().erf()),
            "beta": (torch.distributions.Beta(2.0, 1.0).sample([count]), lambda x: x * x),
            "cauchy": (torch.empty(count).cauchy_(), lambda x: x.atan() / math.pi + 0.5),
            "truncated": (
                torch.nn.init.trunc_normal_(torch.empty(count), a=0, b=9),
                lambda x: (x * 0.5**0.5).erf(),
            ),
            "integers": (torch.randint(10**6, [count]), lambda x: x / 10**6),
            "permutation": (torch.randperm(2 * count)[:count], lambda x: x / (2 * count)),
        }
        for name, (sample, share_below) in samples.items():
            distance = (share_below(sample.sort().values) - torch.arange(count) / count).abs().max()
            # By the law of Kolmogorov, this is passed once in ten million times.
            self.assertLess(distance.item() * count**0.5, 2.9, name)
        shares = {
            "dropout": (torch.dropout(torch.ones(count), 0.1, True) == 0),
            "one class": weights.multinomial(1) == 0,
            "first of two classes": weights.multinomial(2)[:, 0] == 0,
        }
        for name, happened in shares.items():
            self.assertAlmostEqual(happened.float().mean().item(), 0.1, delta=0.008, msg=name)
        self.assertFalse((weights.multinomial(5, True) == 1).any())

    def test_schedules_take_nothing_from_the_c_library(self):
        asked = []
        correctly_rounded = host_math._correctly_rounded

        def note(real, *others):
            asked.append(real.__name__)
            return correctly_rounded(real, *others)

        self.enterContext(unittest.mock.patch.object(host_math, "_correctly_rounded", note))
        weight = torch.ones(1)
        weight.grad = torch.ones(1)
        optimizer = torch.optim.Adam([weight])
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 9)
        asked.clear()
        optimizer.step()
        self.assertEqual(asked, ["power"] * 3)
        schedule.step()
        self.assertIn("cos", asked)
        self.assertEqual(host_math.power(0.999, 737), float(Fraction(0.999) ** 737))


if __name__ == "__main__":
    unittest.main()

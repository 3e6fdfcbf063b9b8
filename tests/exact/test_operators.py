"""Tests each rule: that nothing but its inputs decides its bits, and that those are close to the truth."""

import contextlib
import os
import random
import unittest
import warnings
from unittest import mock

import torch
from cases import CASES, ON_ANY_VALUE, OPTIMIZERS, WITHOUT_REFERENCE, inputs_of, results_of
from vectors import digest, digests_of

import stagelog
from stagelog._exact import mode, placement, scope
from stagelog._exact.core import blocks, functions, products
from stagelog._exact.rules.table import RULES

SEED = int(os.environ.get("STAGELOG_TEST_SEED", "1"))
NAN_BITS = 0x7FC00000
#: IEEE 754 fixes the signed zeros and the subnormal results of these.
CORRECTLY_ROUNDED = {
    *ON_ANY_VALUE.split(),
    "add",
    "sub",
    "mul",
    "div",
    "sqrt",
    "log1p",
    "atan2",
    "copysign",
    "fmod",
}
warnings.simplefilter("ignore")


@contextlib.contextmanager
def on_another_device(noise_of_functions=0.9 * functions.MARGIN):
    """Stands in for hardware with all the freedom that the core leaves it."""
    source = torch.Generator().manual_seed(SEED)

    def in_shuffled_order(left, right):
        order = torch.randperm(left.shape[2], generator=source)
        return (left[:, :, None, order] * right[:, None, :, order]).cumsum(3)[..., -1]

    call = functions.Function.__call__

    def with_another_library(function, dtype, *arguments):
        def estimate(*values):
            value = function.estimate(*values)
            noise = (
                torch.rand(value.shape, generator=source, dtype=value.dtype) * 2 - 1
            ) * noise_of_functions
            return value * (1 + noise) if dtype != torch.float64 else value

        return call(functions.Function(estimate, function.real), dtype, *arguments)

    with (
        mock.patch.object(products, "estimate_product", in_shuffled_order),
        mock.patch.object(functions.Function, "__call__", with_another_library),
        mock.patch.dict(blocks.BLOCK_ELEMENTS, cpu=700),
    ):
        yield


def with_other_strides(tensor, source):
    order = source.sample(range(tensor.dim()), tensor.dim())
    spread = tensor.new_zeros([tensor.shape[axis] * 2 for axis in order])
    view = (
        spread[(slice(1, None, 2),) * tensor.dim()]
        if source.random() < 0.5
        else spread[tuple(slice(tensor.shape[axis]) for axis in order)].contiguous()
    )
    return view.permute([order.index(axis) for axis in range(tensor.dim())]).copy_(tensor)


def tamed(tensor):
    """Takes out the huge values, whose sums stock torch gets wrong, and the negative NaN."""
    tensor = torch.where(tensor.isfinite() & (tensor.abs() > 1e38), 2.0, tensor)
    return tensor.nan_to_num(torch.nan, torch.inf, -torch.inf)


def errors_in_last_places(results, references):
    """Returns the error of each element. A few results that have cancelled must not outweigh all others."""
    errors = []
    for result, reference in zip(results, references, strict=True):
        reference = reference.double()
        unit = torch.ldexp(torch.ones_like(reference), (reference.frexp().exponent - 24).clamp_min(-149))
        error = ((result.double() - reference).abs() / unit).nan_to_num(100, 100).clamp_max(100)
        errors.append(error[reference.float().isfinite()])
    return torch.cat(errors)


class Operators(unittest.TestCase):
    def test_the_vectors_reach_every_rule(self):
        reached = set()
        written_rule = mode._written_rule

        def note(name, overload):
            reached.add(getattr(written_rule(name, overload), "compute", None))
            return written_rule(name, overload)

        mode._rule_for.cache_clear()
        with mock.patch.object(mode, "_written_rule", note), stagelog.exact():
            for name in CASES:
                results_of(name, inputs_of(name, 0, "ordinary", torch.float32))
        missed = [name for name, rule in RULES.items() if rule.compute not in reached]
        # `ranks.py` tests the collective.
        self.assertEqual(missed, ["c10d::allreduce_"])

    def test_order_strides_blocks_and_math_library_change_no_bit(self):
        source = random.Random(SEED)
        with stagelog.exact():
            for name in CASES:
                for values, dtype in [("heavy-tailed", torch.float32), ("special", torch.bfloat16)]:
                    with self.subTest(name, seed=SEED, values=values):
                        inputs = inputs_of(name, SEED, values, dtype)
                        expected = digest(results_of(name, inputs))
                        inputs = [with_other_strides(tensor, source) for tensor in inputs]
                        with on_another_device():
                            self.assertEqual(digest(results_of(name, inputs)), expected)

    def test_threads_change_no_bit_of_tensors_that_are_large_enough_to_be_shared_out(self):
        def compute(threads):
            self.addCleanup(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
            torch.manual_seed(SEED)
            x = torch.randn(300, 1100, requires_grad=True)
            images = torch.conv2d(x.view(3, 10, 100, 110), x[:4, :90].view(4, 10, 3, 3))
            results = [x.sum(), x.T @ x, x.softmax(0), x.norm(), torch.layer_norm(x, [1100]), images]
            results.append(x[torch.randint(3, [200])])
            gradient = torch.autograd.grad([result.square().mean() for result in results], x)
            return digest([result.detach() for result in [*results, *gradient]])

        self.assertNotEqual(compute(1), compute(4))
        with stagelog.exact():
            self.assertEqual(compute(1), compute(4))

    def test_a_library_beyond_the_margin_would_be_noticed(self):
        with stagelog.exact():
            expected = digests_of("exp")
            with on_another_device(noise_of_functions=2.0**-26):
                self.assertNotEqual(digests_of("exp"), expected)

    def test_rules_that_compute_on_copies_give_the_same_bits(self):
        """A CPU's program is rerun on a GPU in this way. Here, the copies stay on the CPU."""
        for name in CASES:
            inputs = inputs_of(name, SEED, "ordinary", torch.float32)
            with self.subTest(name), scope.entered(placement.Placement(False, "cpu:0")):
                on_copies = digest(results_of(name, inputs))
                with mock.patch.object(scope._process, "gpu_of_rules", None):
                    self.assertEqual(on_copies, digest(results_of(name, inputs)))

    def test_all_forms_of_an_optimizer_give_the_same_bits(self):
        for name in OPTIMIZERS:
            inputs = inputs_of(f"{name} plain", SEED, "heavy-tailed", torch.float32)
            with self.subTest(name), stagelog.exact():
                forms = {
                    digest(results_of(f"{name} {form}", inputs)) for form in ("plain", "foreach", "fused")
                }
                self.assertEqual(len(forms), 1)

    def test_results_are_as_accurate_as_stock_float32(self):
        # Clipping scales all by one number, whose one rounding may be lucky. "norms" tests how that is found.
        names = [name for name in CASES if name not in {*WITHOUT_REFERENCE, "clipping"}]
        for values in ("ordinary", "heavy-tailed"):
            inputs = {
                (name, seed): inputs_of(name, SEED + seed, values, torch.float32)
                for name in names
                for seed in range(3)
            }
            with stagelog.exact():
                exact = {case: results_of(case[0], tensors) for case, tensors in inputs.items()}
            for name in names:
                ours, stock = [], []
                for seed in range(3):
                    tensors = inputs[name, seed]
                    reference = results_of(name, [tensor.double() for tensor in tensors])
                    ours.append(errors_in_last_places(exact[name, seed], reference))
                    stock.append(errors_in_last_places(results_of(name, tensors), reference))
                excess = torch.cat(ours) - torch.cat(stock)
                # Where both round as often, chance decides which is ahead.
                chance = 4 * excess.std() / len(excess) ** 0.5
                with self.subTest(name, seed=SEED, values=values, stock=torch.cat(stock).mean().item()):
                    self.assertLessEqual(excess.mean().item(), chance.item() + 0.01)

    def test_special_values_come_out_as_in_stock_torch_with_one_nan(self):
        # Stock torch has other formulas for these, which take an infinity to NaN in other places.
        others = {
            "cholesky",
            "qr",
            "unique",
            "batch_norm in use",
            "transposed conv2d",
            "with logits",
            "logits in inference",
            "antialiased bicubic",
        }
        names = [name for name in CASES if name not in WITHOUT_REFERENCE | others and "resize" not in name]
        inputs = {
            name: [tamed(tensor) for tensor in inputs_of(name, SEED, "special", torch.float32)]
            for name in names
        }
        with stagelog.exact():
            exact = {name: results_of(name, tensors)[0] for name, tensors in inputs.items()}
        for name in [name for name in names if exact[name].dtype == torch.float32]:
            ours = exact[name]
            wider = results_of(name, [tensor.double() for tensor in inputs[name]])[0].float()
            with self.subTest(name, seed=SEED):
                self.assertLessEqual(set(ours[ours.isnan()].view(torch.int32).tolist()), {NAN_BITS})
                agrees = ours.isclose(wider, 1e-3, 1e-4, equal_nan=True)
                agrees |= ours.isclose(results_of(name, inputs[name])[0], 1e-3, 1e-4, equal_nan=True)
                self.assertEqual(ours[~agrees].tolist(), [])
                if name in CORRECTLY_ROUNDED:
                    is_tiny = wider.abs() < 1e-38
                    self.assertEqual(
                        ours[is_tiny].view(torch.int32).tolist(), wider[is_tiny].view(torch.int32).tolist()
                    )


if __name__ == "__main__":
    unittest.main()

"""Trains the programs of `examples/exact` in this process, or compares such runs.

`test_programs.py hashes` prints each program's hash with stock torch and with exact arithmetic.
"""

import contextlib
import hashlib
import io
import json
import os
import runpy
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path
from unittest import mock

import torch
import transformers

import stagelog
from stagelog._exact import placement, scope

EXAMPLES = Path(__file__).parents[2] / "examples/exact"
PROGRAMS = ["mlp.py", "resnet.py", "lstm.py", "gpt2.py", "llama.py"]
OLDEST_KERNELS = dict(
    line.split("=", 1) for line in Path(__file__).with_name("oldest-x86.env").read_text().split()
)


def train(program, steps, arithmetic):
    """Returns the hash of the program's output, and its losses."""
    name, *options = program.split()
    sys.modules.pop("common", None)
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        contextlib.redirect_stdout(io.StringIO()),
        mock.patch.multiple(sys, argv=[name, str(steps), *options], path=[str(EXAMPLES), *sys.path]),
    ):
        with arithmetic:
            runpy.run_path(str(EXAMPLES / name))
        return hashlib.sha256(Path("model.pt").read_bytes()).hexdigest(), torch.load("model.pt")["losses"]


def hashes():
    stock = {program: train(program, 3, contextlib.nullcontext())[0] for program in PROGRAMS}
    # `accelerate` remembers that autocast is on, so that run comes last.
    exact = {program: train(program, 3, stagelog.exact())[0] for program in [*PROGRAMS, "llama.py bf16"]}
    return {"stock": stock, "exact": exact}


@contextlib.contextmanager
def stock_with_exact_draws():
    """Has stock kernels compute all but the random numbers, so that two trainings start and go on alike."""

    def run_rule(compute, operator, args, kwargs):
        is_random = torch.Tag.nondeterministic_seeded in operator.tags
        return compute(*args, **kwargs) if is_random else operator(*args, **kwargs)

    with mock.patch.object(scope, "_run_rule", run_rule), stagelog.exact():
        yield


class Programs(unittest.TestCase):
    def test_each_loss_curve_follows_that_of_stock_kernels(self):
        for program in PROGRAMS:
            with self.subTest(program):
                exact_hash, exact = train(program, 12, stagelog.exact())
                stock_hash, stock = train(program, 12, stock_with_exact_draws())
                self.assertNotEqual(exact_hash, stock_hash)
                self.assertLess(exact[-1], 0.8 * exact[0])
                self.assertLess(
                    max(abs(ours - theirs) for ours, theirs in zip(exact, stock, strict=True)), 1e-3
                )

    def test_a_trainer_that_believes_in_a_gpu_gives_the_same_weights(self):
        on_cpu = train("llama.py", 3, stagelog.exact())
        transformers.training_args.AcceleratorState._reset_state(reset_partial_state=True)
        self.addCleanup(transformers.training_args.AcceleratorState._reset_state, reset_partial_state=True)
        with scope.entered(placement.Placement(sees_gpu=True, computes_on="cpu", stands_in=True)):
            moved = train("llama.py", 3, contextlib.nullcontext())
            self.assertEqual(transformers.TrainingArguments("unused").device.type, "cuda")
        self.assertEqual(moved, on_cpu)

    def test_threads_and_kernels_change_stock_torch_and_not_exact(self):
        variables = {**os.environ, **OLDEST_KERNELS, "OMP_NUM_THREADS": "4", "OMP_WAIT_POLICY": "passive"}
        elsewhere = json.loads(subprocess.check_output([sys.executable, __file__, "hashes"], env=variables))
        here = hashes()
        self.assertEqual(here["exact"], elsewhere["exact"])
        for program in PROGRAMS:
            self.assertNotEqual(here["stock"][program], elsewhere["stock"][program], program)


if __name__ == "__main__":
    if sys.argv[1:] == ["hashes"]:
        print(json.dumps(hashes()))
    else:
        unittest.main()

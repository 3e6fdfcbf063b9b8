"""Tests what exact arithmetic refuses, how far it reaches, and that it leaves nothing behind."""

import inspect
import subprocess
import sys
import sysconfig
import tempfile
import threading
import types
import unittest
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import torch
import torch.utils.checkpoint
from torch.nn import functional as F

import stagelog
from stagelog._exact import placement, scope

warnings.simplefilter("ignore")

#: An extension whose one function takes anything. Only its link with libtorch matters.
EXTENSION = """
#include <Python.h>
static PyObject *kernel(PyObject *module, PyObject *argument) { return PyLong_FromLong(1); }
static PyMethodDef functions[] = {{"kernel", kernel, METH_O, 0}, {0}};
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "fast", 0, -1, functions};
PyMODINIT_FUNC PyInit_fast(void) { return PyModule_Create(&module); }
"""


def is_exact():
    """Stock torch loses the small term."""
    return torch.tensor([1e30, 1.0, -1e30]).sum().item() == 1


def collate_and_ask(rows):
    return torch.utils.data.default_collate(rows)[0], is_exact()


def double(x):
    return x * 2


class Refusals(unittest.TestCase):
    def refuses(self, what, action):
        line = inspect.currentframe().f_back.f_lineno
        with stagelog.exact(), self.assertRaises(stagelog.NotExactError) as caught:
            action()
        self.assertIn(what, str(caught.exception))
        self.assertIn(f"test_limits.py:{line})", str(caught.exception))

    def test_an_operator_without_a_rule_is_named_with_its_line(self):
        x = torch.ones(2, 2)
        self.refuses("aten.lgamma", lambda: x.lgamma())
        self.refuses("aten.lgamma_", lambda: x.lgamma_())
        self.refuses("aten.lgamma", lambda: torch.lgamma(x, out=x))
        self.refuses("aten.lgamma", lambda: torch._foreach_lgamma([x]))
        self.refuses("aten.lgamma", lambda: x.long().lgamma())
        self.refuses("aten._linalg_svd", lambda: torch.linalg.svd(x))
        with torch.inference_mode():
            self.refuses("aten._linalg_svd", lambda: torch.linalg.svd(x))

    def test_types_and_layouts_without_a_rule_are_refused(self):
        x = torch.ones(2, 2)
        sparse = x.to_sparse()
        self.refuses("a matrix product in float64", lambda: x.double() @ x.double())
        self.refuses("complex64", lambda: torch.complex(x, x).exp())
        self.refuses("float8", lambda: x.to(torch.float8_e4m3fn))
        self.refuses("beyond 1e280", lambda: torch.tensor([1e308], dtype=torch.float64).sum())
        self.refuses("DataParallel", lambda: torch.nn.DataParallel.replicate(None, None, [0, 1]))
        self.refuses("sparse", lambda: sparse @ x)

    def test_a_processor_that_flushes_subnormals_is_refused(self):
        self.assertTrue(torch.set_flush_denormal(True))
        self.addCleanup(torch.set_flush_denormal, False)
        self.refuses("subnormal", lambda: torch.ones(1) * 2)

    def test_compiled_graphs_are_refused(self):
        x = torch.ones(2)
        compiled_earlier = torch.compile(double, backend="eager")
        self.refuses("torch.compile", lambda: torch.compile(torch.nn.ReLU()))
        self.refuses("torch.compile", lambda: torch.compile(double)(x))
        self.refuses("torch.compile", lambda: compiled_earlier(x))
        self.refuses("CUDA graph", lambda: torch.cuda.CUDAGraph.replay(None))

    @unittest.skipUnless(hasattr(torch.jit, "trace"), "this torch has no TorchScript")
    def test_torchscript_is_refused(self):
        x = torch.ones(2)
        function, module = torch.jit.trace(double, x), torch.jit.trace(torch.nn.ReLU(), x)
        self.refuses("TorchScript", lambda: function(x))
        self.refuses("TorchScript", lambda: module(x))

    def test_custom_kernels_are_refused(self):
        x = torch.ones(2)
        library = torch.library.Library("custom", "DEF")
        library.define("double(Tensor x) -> Tensor")
        library.impl("double", double, "CPU")
        self.refuses("custom.double", lambda: torch.ops.custom.double(x))
        library.define("above(Tensor x) -> Tensor")
        library.impl("above", lambda x: torch.from_numpy(x.numpy().cumsum()), "CompositeImplicitAutograd")
        self.refuses("custom.above", lambda: torch.ops.custom.above(x))
        self.refuses("custom.above", lambda: torch.ops.custom.above.default(x))
        # Libraries ask such questions when they are imported.
        library.define("version() -> int")
        library.impl("version", lambda: 7, "CompositeExplicitAutograd")
        with stagelog.exact():
            self.assertEqual(torch.ops.custom.version(), 7)

        # A build of torch for CPUs brings no Triton.
        triton = types.SimpleNamespace(JITFunction=type("JITFunction", (), {"run": None}))
        kernel = triton.JITFunction()
        kernel.__name__ = "add"
        with mock.patch.dict(sys.modules, triton=triton):
            self.refuses("the Triton kernel add", lambda: kernel.run(x))

    def test_an_extension_is_refused_once_it_is_given_a_tensor(self):
        folder = self.enterContext(tempfile.TemporaryDirectory())
        libtorch = next(
            line.split()[-1]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "libtorch_cpu" in line
        )
        flags = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", "-Wl,--no-as-needed", libtorch]
        subprocess.run(
            ["cc", *flags, "-o", f"{folder}/fast.so", "-xc", "-"], input=EXTENSION.encode(), check=True
        )
        self.enterContext(mock.patch.object(sys, "path", [folder, *sys.path]))
        with stagelog.exact():
            import fast

            self.assertEqual(fast.kernel("a question"), 1)
            self.refuses("the custom kernel fast.kernel", lambda: fast.kernel([torch.ones(1)]))
        self.refuses("the custom kernel fast.kernel", lambda: fast.kernel(torch.ones(1)))
        self.assertEqual(fast.kernel(torch.ones(1)), 1)

    def test_another_version_is_refused(self):
        with self.assertRaisesRegex(ValueError, "not version 2"), stagelog.exact(version=2):
            pass

    def test_mistakes_of_the_program_are_errors_as_ever(self):
        x = torch.ones(2, 3)
        mistakes = [
            lambda: x @ x,
            lambda: x @ x.T.bfloat16(),
            lambda: x + x.T,
            lambda: x[0].add_(x),
            lambda: x.long().mul_(0.5),
            lambda: x.long() // 0,
            lambda: x.sum(2),
            lambda: x.index_add(0, torch.tensor([2]), x[:1]),
            lambda: F.cross_entropy(x, torch.tensor([0, 3])),
            lambda: F.conv1d(x[None], torch.ones(1, 3, 1)),
        ]
        for number, mistake in enumerate(mistakes):
            with self.subTest(number), stagelog.exact(), self.assertRaises((RuntimeError, IndexError)):
                mistake()


class Reach(unittest.TestCase):
    def test_it_holds_in_threads_workers_and_without_autograd(self):
        with stagelog.exact():
            with ThreadPoolExecutor() as pool:
                self.assertTrue(pool.submit(is_exact).result())
            for start in ("fork", "spawn"):
                rows = torch.utils.data.TensorDataset(torch.ones(2, 3))
                options = {"num_workers": 1, "multiprocessing_context": start, "collate_fn": collate_and_ask}
                [(batch, was_exact)] = torch.utils.data.DataLoader(rows, 2, **options)
                self.assertTrue(was_exact and torch.equal(batch, torch.ones(2, 3)), start)
            layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
            x = torch.randn(2, 5, 8)
            with torch.inference_mode():
                inferred = layer(x)
            self.assertTrue(torch.equal(inferred, layer(x)))

    def test_recomputed_activations_draw_the_same_dropout(self):
        gradients = []
        for call in (
            lambda f, x: f(x),
            lambda f, x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False),
        ):
            with stagelog.exact():
                torch.manual_seed(0)
                x = torch.randn(99, requires_grad=True)
                call(lambda x: F.dropout(x).exp(), x).sum().backward()
                gradients.append(x.grad.tolist())
        self.assertEqual(*gradients)

    def test_stock_torch_is_back_afterwards(self):
        def observe():
            torch.manual_seed(0)
            x = torch.randn(2, 3, 8)
            with torch.autocast("cpu"):
                dtype = x.bfloat16().softmax(0).dtype
            outputs = [F.dropout(x), torch.nn.LSTM(8, 8)(x)[0], F.scaled_dot_product_attention(x, x, x)]
            code = torch.optim.lr_scheduler.StepLR._get_closed_form_lr.__code__
            return (
                [output.tolist() for output in outputs],
                dtype,
                code,
                torch.Generator,
                threading.Thread.start,
            )

        before = observe()
        with self.assertRaises(KeyError), stagelog.exact(), stagelog.exact():
            for outside, inside in zip(before, observe(), strict=True):
                self.assertNotEqual(outside, inside)
            raise KeyError
        self.assertEqual(observe(), before)
        self.assertFalse(is_exact())

    def test_a_thread_that_outlives_the_block_keeps_nothing_changed(self):
        may_end = threading.Event()
        self.addCleanup(may_end.set)
        with stagelog.exact():
            threading.Thread(target=may_end.wait).start()
        self.assertTrue(torch.backends.cudnn.enabled)

    def test_switches_that_would_part_the_devices_stay_off(self):
        with stagelog.exact():
            torch.backends.cudnn.enabled = True
            torch.use_deterministic_algorithms(True)
            self.assertFalse(torch.backends.cudnn.enabled or torch.are_deterministic_algorithms_enabled())
            self.assertEqual(torch.optim.swa_utils._get_foreach_kernels_supported_devices(), [])


def in_place_of_gpu():
    return scope.entered(placement.Placement(sees_gpu=True, computes_on="cpu", stands_in=True))


class StandIn(unittest.TestCase):
    def test_a_program_for_a_gpu_gives_the_bits_of_one_for_the_cpu(self):
        def train(device):
            torch.manual_seed(0)
            model = torch.nn.Linear(8, 8).to(device)
            optimizer = torch.optim.AdamW(model.parameters(), fused=True)
            scaler = torch.amp.GradScaler(device, init_scale=2.0**18)
            source = torch.Generator(device).manual_seed(1)
            for _ in range(6):
                x = torch.randn(4, 8, device=torch.device(device), generator=source)
                with torch.autocast(device, None if device == "cuda" else torch.float16):
                    loss = F.mse_loss(model(x), x.cuda() if device == "cuda" else x)
                optimizer.zero_grad()
                scaler.scale(loss).backward()
                scaler.step(optimizer)
                scaler.update()
            return model.weight.tolist(), scaler.get_scale()

        with in_place_of_gpu():
            self.assertTrue(torch.cuda.is_available())
            torch.cuda.synchronize()
            moved = train("cuda")
        with stagelog.exact():
            self.assertEqual(moved, train("cpu"))
        # The scale has fallen after an overflow, and has then let steps through.
        self.assertTrue(2.0**12 < moved[1] < 2.0**18, moved[1])

    def test_a_tensor_is_copied_just_when_it_would_cross_to_the_gpu_or_back(self):
        def is_shared(one, other):
            return one.data_ptr() == other.data_ptr()

        with in_place_of_gpu():
            data = torch.ones(4)
            model = torch.nn.Linear(4, 4).cuda()
            for sent in (
                data.to("cuda"),
                data.cuda(),
                data.to(0),
                data.to(model.weight.device),
                data.to(model.bias),
            ):
                self.assertFalse(is_shared(sent, data))
                self.assertIs(sent.to("cuda:0"), sent)
            model(data.cuda()).sum().backward()
            for on_gpu in (
                model.weight.detach(),
                model.bias.grad,
                model.bias * 2,
                torch.ones(1, device="cuda"),
            ):
                self.assertFalse(is_shared(on_gpu.cpu(), on_gpu) or is_shared(on_gpu.to("cpu"), on_gpu))
            self.assertIs(data.copy_(model.bias).cpu(), data)

    def test_calls_that_need_a_gpu_have_answers(self):
        with in_place_of_gpu():
            self.assertEqual(torch.cuda.get_device_properties(0).major, 8)
            model = torch.nn.DataParallel(torch.nn.Linear(2, 2).cuda())
            optimizer = torch.optim.Adam(model.parameters(), capturable=True)
            model(torch.ones(2, device="cuda")).sum().backward()
            optimizer.step()
            self.assertEqual(optimizer.state[model.module.bias]["step"].item(), 1)

    def test_a_program_that_ran_on_the_cpu_keeps_its_autocast_for_cuda_off(self):
        with scope.entered(placement.Placement(sees_gpu=False, computes_on="cpu")), torch.autocast("cuda"):
            self.assertEqual((torch.ones(2, 2) @ torch.ones(2, 2)).dtype, torch.float32)


if __name__ == "__main__":
    unittest.main()

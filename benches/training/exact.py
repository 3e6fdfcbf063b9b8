"""Measures exact arithmetic beside stock PyTorch: `exact.py [transformer] [cnn] [products] [cuda]`.

It runs in a Python that has torch, with the package `stagelog` on its path.
"""

import contextlib
import resource
import subprocess
import sys
import time
from collections.abc import Callable

import torch
from torch import nn

import stagelog

ROUNDS = 3
DEVICE = "cuda" if "cuda" in sys.argv else "cpu"
Training = tuple[nn.Module, torch.Tensor, torch.Tensor]


def transformer() -> Training:
    """It has 21 million parameters, and a batch has 2,048 tokens."""
    layers = [
        nn.TransformerEncoderLayer(768, 12, 3072, activation="gelu", batch_first=True) for _ in range(3)
    ]
    model = nn.Sequential(nn.Embedding(256, 768), *layers, nn.Linear(768, 256), nn.Flatten(0, 1))
    tokens = torch.randint(256, (16, 129))
    return model, tokens[:, :-1], tokens[:, 1:].flatten()


def cnn() -> Training:
    """It has the widths of ResNet-18, 4.7 million parameters, and a batch of 64 images of 32 by 32."""
    layers: list[nn.Module] = []
    channels = 3
    for width in (64, 128, 256, 512):
        for stride in (1 if width == 64 else 2, 1):
            layers += [nn.Conv2d(channels, width, 3, stride, 1, bias=False), nn.BatchNorm2d(width), nn.ReLU()]
            channels = width
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))
    return model, torch.randn(64, 3, 32, 32), torch.randint(10, (64,))


MODELS = {"transformer": transformer, "cnn": cnn}


def quickest(work: Callable[[], object], times: int) -> float:
    """Returns seconds. The first call warms up, and is left out."""
    moments = []
    for _ in range(times + 1):
        work()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        moments.append(time.perf_counter())
    return min(after - before for before, after in zip(moments, moments[1:], strict=False))


def train(name: str, arithmetic: str) -> None:
    """Prints the seconds of a step, and the peak memory in MB beyond that of the imports."""
    torch.optim.AdamW([torch.zeros(1)])
    imported_kb = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    with stagelog.exact() if arithmetic == "exact" else contextlib.nullcontext():
        torch.manual_seed(0)
        model, inputs, targets = MODELS[name]()
        model, inputs, targets = model.to(DEVICE), inputs.to(DEVICE), targets.to(DEVICE)
        optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

        def step() -> None:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()

        seconds = quickest(step, 2)
    peak_bytes = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - imported_kb) * 1024
    print(seconds, (torch.cuda.max_memory_allocated() if DEVICE == "cuda" else peak_bytes) / 1e6)


def compare(name: str) -> None:
    """The two arithmetics take turns, each in a process of its own."""
    results: dict[str, list[list[float]]] = {"stock": [], "exact": []}
    for _ in range(ROUNDS):
        for arithmetic, runs in results.items():
            printed = subprocess.check_output([sys.executable, __file__, "train", name, arithmetic, DEVICE])
            runs.append([float(word) for word in printed.split()])
    stock, exact = ([min(figures) for figures in zip(*runs, strict=True)] for runs in results.values())
    print(
        f"{name}: a step takes {stock[0]:.3f} s and {exact[0]:.3f} s ({exact[0] / stock[0]:.2f}x); "
        f"peak memory {stock[1]:.0f} MB and {exact[1]:.0f} MB ({exact[1] / stock[1]:.2f}x)"
    )


def sliced_product(a: torch.Tensor, b: torch.Tensor, count: int, dtype: torch.dtype) -> torch.Tensor:
    """Cuts each line into `count` slices of integers, and adds up the products of the pairs that matter."""
    bits = 7 if dtype == torch.int8 else (53 - a.shape[1].bit_length()) // 2

    def slices(lines: torch.Tensor) -> tuple[list[torch.Tensor], torch.Tensor]:
        unit = lines.abs().amax(1, keepdim=True).double().log2().floor().exp2() * 2.0 ** (1 - bits)
        rest = lines.double() / unit
        parts = []
        for _ in range(count):
            parts.append(rest.to(torch.int32).to(dtype))
            rest = (rest - parts[-1]) * 2.0**bits
        return parts, unit

    (left, left_unit), (right, right_unit) = slices(a), slices(b.T.contiguous())
    multiply = torch._int_mm if dtype == torch.int8 else torch.mm
    total = a.new_zeros(len(a), b.shape[1], dtype=torch.float64)
    for level in range(count):
        products = [multiply(left[first], right[level - first].T) for first in range(level + 1)]
        total.add_(sum(products[1:], products[0]), alpha=2.0 ** (-bits * level))
    return (total * left_unit * right_unit.T).float()


def products() -> None:
    """Compares ways to multiply two matrices of 1,024 by 1,024, with normal and heavy-tailed values."""
    torch.manual_seed(0)
    normal = torch.randn(2, 1024, 1024, device=DEVICE)
    heavy = normal * (3 * torch.randn_like(normal)).exp()
    ways: dict[str, Callable[..., torch.Tensor]] = {
        "stock float32": torch.mm,
        "exact": torch.mm,
        **{
            f"{count} float64 slices": lambda a, b, count=count: sliced_product(a, b, count, torch.float64)
            for count in (1, 2)
        },
        **{
            f"{count} int8 slices": lambda a, b, count=count: sliced_product(a, b, count, torch.int8)
            for count in (4, 6, 8)
        },
    }
    stock_seconds = 0.0
    for name, multiply in ways.items():
        with stagelog.exact() if name == "exact" else contextlib.nullcontext():
            seconds = quickest(lambda multiply=multiply: multiply(*normal), 5)  # type: ignore[misc]
            results = [multiply(*pair) for pair in (normal, heavy)]
        stock_seconds = stock_seconds or seconds
        errors = []
        for (a, b), result in zip((normal.double(), heavy.double()), results, strict=True):
            errors.append(((result - a @ b).abs() / (a.abs() @ b.abs())).max().item() * 2**24)
        print(
            f"{name}: {seconds / stock_seconds:.1f}x; errors {errors[0]:.2f} and {errors[1]:.2f} times 2^-24"
        )


if sys.argv[1:2] == ["train"]:
    train(*sys.argv[2:4])
else:
    hardware = torch.cuda.get_device_name() if DEVICE == "cuda" else f"{torch.get_num_threads()} threads"
    print(f"torch {torch.__version__} on {hardware}")
    for chosen in [word for word in sys.argv[1:] if word != "cuda"] or [*MODELS, "products"]:
        products() if chosen == "products" else compare(chosen)

"""Measures the cost of watching a training, and of a spot check: `steps.py [mlp] [transformer] [audit]`.

It runs in a Python that has torch, with `stagelog` on PATH. It also is the training that it measures.
"""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterable
from pathlib import Path

import torch

ROUNDS = 3
STEPS = {"mlp": 302, "transformer": 5}
#: Steps are timed in blocks of this many, so that each block has a digest under `--steps=10` too.
STEPS_PER_BLOCK = {"mlp": 10, "transformer": 1}
#: glibc returns less memory to the kernel once a large block has been freed, as the watch does.
#: That alone can make a watched training the quicker one, so no training returns any.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}
#: The run that is audited has this many spans, so one of them has 2% of its steps.
SPANS = 50
STEPS_PER_SPAN = 100


def model_and_batches(name: str) -> tuple[torch.nn.Module, Callable[[], tuple[torch.Tensor, torch.Tensor]]]:
    nn = torch.nn
    if name == "mlp":
        # 270,000 parameters, and batches of 256.
        mlp = nn.Sequential(
            nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10)
        )
        images, digits = torch.rand(4096, 784), torch.randint(10, (4096,))

        def some_images() -> tuple[torch.Tensor, torch.Tensor]:
            rows = torch.randint(len(images), (256,))
            return images[rows], digits[rows]

        return mlp, some_images

    def some_tokens() -> tuple[torch.Tensor, torch.Tensor]:
        tokens = torch.randint(1024, (8, 129))
        return tokens[:, :-1], tokens[:, 1:].flatten()

    # 11 million parameters, and batches of 1,024 tokens.
    layers = [nn.TransformerEncoderLayer(384, 6, 1536, batch_first=True) for _ in range(6)]
    return nn.Sequential(
        nn.Embedding(1024, 384), *layers, nn.Linear(384, 1024), nn.Flatten(0, 1)
    ), some_tokens


def train(name: str, count: int, keep_every: int) -> None:
    """Prints the time of a step in the median block. The first two steps warm up, and are left out."""
    torch.manual_seed(0)
    model, next_batch = model_and_batches(name)
    optimizer = torch.optim.AdamW(model.parameters())
    steps: Iterable[int] = range(count)
    if keep_every:
        import stagelog

        steps = stagelog.steps(count, {"model": model, "optimizer": optimizer}, keep_every)
    block = STEPS_PER_BLOCK[name]
    moments = []
    for _ in steps:
        moments.append(time.perf_counter())
        inputs, targets = next_batch()
        torch.nn.functional.cross_entropy(model(inputs), targets).backward()
        optimizer.step()
        optimizer.zero_grad()
    moments.append(time.perf_counter())
    blocks = [end - start for start, end in itertools.pairwise(moments[2::block])]
    print(statistics.median(blocks) / block if blocks else 0)
    torch.save(model.state_dict(), "model.pt")


def run(command: list[str], threads: int) -> tuple[float, str]:
    """Returns a command's time, and what it printed."""
    start = time.perf_counter()
    variables = os.environ | ALLOCATOR | {"OMP_NUM_THREADS": str(threads)}
    ended = subprocess.run(command, capture_output=True, text=True, env=variables)
    if ended.returncode:
        sys.exit(ended.stdout + ended.stderr)
    return time.perf_counter() - start, ended.stdout


def training(name: str, count: int, keep_every: int = 0) -> list[str]:
    return [sys.executable, "steps.py", "train", name, str(count), str(keep_every)]


def recording(command: list[str], every: int = 1) -> list[str]:
    return ["stagelog", "record", "train", f"--steps={every}", "--out", "model.pt", "--", *command]


def watch(name: str, threads: int) -> None:
    """The runs take turns, so that a change in the host's speed meets them all."""
    count = STEPS[name]
    commands = [training(name, count), recording(training(name, count))]
    if name == "mlp":
        commands.append(recording(training(name, count), 10))
    step_times: list[list[float]] = [[] for _ in commands]
    fixed_times: list[list[float]] = [[] for _ in commands]
    for _ in range(ROUNDS):
        for position, command in enumerate(commands):
            seconds, printed = run(command, threads)
            step_times[position].append(float(printed))
            fixed_times[position].append(seconds - count * float(printed))
    # Other work on the host only ever slows a run, so the quickest of each kind counts.
    plain, *watched = [min(times) for times in step_times]
    once = statistics.median(fixed_times[1]) - statistics.median(fixed_times[0])
    more = " | ".join(f"{seconds / plain - 1:+.1%}" for seconds in watched)
    print(
        f"| {name}, {threads} of {os.cpu_count()} cores | {plain * 1000:,.1f} ms | {once:.1f} s | {more} |",
        flush=True,
    )


def audit() -> None:
    """The start-up is what the same check takes of a run with two steps."""
    check = ["stagelog", "replay", "--jobs", "1", "--sample", "1"]
    seconds = []
    for count, keep_every in [(2, 1), (SPANS * STEPS_PER_SPAN, STEPS_PER_SPAN)]:
        whole, _ = run(recording(training("mlp", count, keep_every)), 1)
        seconds.append((whole, statistics.median(run(check, 1)[0] for _ in range(ROUNDS))))
    (empty_run, start_up), (long_run, checked) = seconds
    share = (checked - start_up) / (long_run - empty_run)
    print(f"A run of {long_run:.1f} s: a check of 2% of its steps took {checked:.1f} s.")
    print(f"Beyond {start_up:.1f} s of start-up, that is {share:.1%} of the run.")


def main(works: list[str]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "steps.py").write_text(Path(__file__).read_text())
        os.chdir(folder)
        os.environ["STAGELOG_KEY"] = "key.pem"
        # This run makes the ledger, and takes the first lock of the environment.
        run(recording(training("mlp", 1)), 1)
        print("| Training | A step, unwatched | Once | Each step | With --steps=10 |\n|---|---|---|---|---|")
        for work in works:
            if work == "audit":
                audit()
                continue
            for threads in sorted({1, os.cpu_count() or 1}):
                watch(work, threads)


if __name__ == "__main__":
    if sys.argv[1:2] == ["train"]:
        train(sys.argv[2], int(sys.argv[3]), int(sys.argv[4]))
    else:
        main(sys.argv[1:] or ["mlp", "transformer", "audit"])

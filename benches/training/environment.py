"""Measures what the lock of a Python environment and the watch on a rerun add to a command.

It runs in a Python that has torch, with `stagelog` on PATH. That Python's environment is locked.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

ROUNDS = 7


def seconds_of(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def compare(work: str, plain: list[str], ours: list[str]) -> None:
    """The commands take turns, so that a change in the host's speed meets both."""
    pairs = [(seconds_of(plain), seconds_of(ours)) for _ in range(ROUNDS)]
    alone = statistics.median(pair[0] for pair in pairs)
    with_stagelog = statistics.median(pair[1] for pair in pairs)
    print(f"| {work} | {alone:.2f} s | {with_stagelog:.2f} s | {with_stagelog / alone:.2f}× |", flush=True)


def main() -> None:
    training = [sys.executable, "-c", "import torch; torch.save(torch.ones(1), 'model.pt')"]
    recording = ["stagelog", "record", "train", "--out", "model.pt", "--", *training]
    seconds_of(training)
    print(f"The first record, which hashes the environment, took {seconds_of(recording):.1f} s.")
    print("| Work | The command alone | With stagelog | Ratio |\n|---|---|---|---|")
    compare("record", training, recording)
    compare("replay", training, ["stagelog", "replay"])


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as project, tempfile.TemporaryDirectory() as cache:
        os.chdir(project)
        os.environ |= {"STAGELOG_KEY": "key.pem", "STAGELOG_CACHE": cache}
        main()

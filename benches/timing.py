"""Times commands, and words the results."""

import json
import os
import shlex
import statistics
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass
class Cost:
    seconds: float
    megabytes: float


def shell(script: str) -> str:
    """Runs what is not timed. `python` is this one, and `$BENCHES` this folder."""
    variables = {
        "BENCHES": str(Path(__file__).parent),
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    }
    ended = subprocess.run(["sh", "-ec", script], capture_output=True, text=True, env=os.environ | variables)
    if ended.returncode:
        sys.exit(f"{script}\n{ended.stderr}")
    return ended.stdout


def seconds_of(command: str, code: int) -> float:
    """With no shell. What it printed is left in `printed`, beside the project."""
    words = [sys.executable if word == "python" else word for word in shlex.split(command)]
    with open("../printed", "w") as output, open("../errors", "w") as errors:
        start = time.perf_counter()
        ended = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=output, stderr=errors)
        seconds = time.perf_counter() - start
    if ended.returncode != code:
        sys.exit(f"{command} ended with {ended.returncode}\n{Path('../errors').read_text()}")
    return seconds


def once(command: str, code: int = 0) -> Cost:
    """With the memory of its largest process. A child of ours would count our own, so GNU time starts it."""
    seconds = seconds_of(f"time --quiet --format %M --output ../kibibytes {command}", code)
    return Cost(seconds, int(Path("../kibibytes").read_text()) * 1024 / 1e6)


def timed(command: str, runs: int = 3, before: str = "", code: int = 0) -> Cost:
    """The median time, after a run that warms the caches and gives the memory.

    Each starts with nothing waiting for the disk, so that none pays for the writes of another.
    """
    shell(before)
    megabytes, times = once(command, code).megabytes, []
    for _ in range(runs):
        shell(f"{before}\nsync -f .")
        times.append(seconds_of(command, code))
    return Cost(statistics.median(times), megabytes)


def printed() -> Any:
    return json.loads(Path("../printed").read_text())


LIMITS: dict[str, float] = {}


def measure_limits() -> None:
    """Keeps the best of each so far: a limit that noise has lowered would flatter us."""
    for _ in range(2):
        for name, rate in json.loads(shell("sync -f .; gauge limits")).items():
            LIMITS[name] = max(rate, LIMITS.get(name, 0))


def duration(seconds: float) -> str:
    return f"{seconds * 1000:.3g} ms" if seconds < 0.9995 else f"{seconds:.3g} s"


def row(
    work: str, ours: Cost, peer: str, seconds: float, target: float, limit: tuple[str, float] | None = None
) -> None:
    """`seconds` is the peer's time, and `limit` the least that the work could take, with its name."""
    ratio = seconds / ours.seconds
    verdict = "holds" if ratio >= target else "**misses**"
    share = f"{limit[1] / ours.seconds:.0%} of {limit[0]}" if limit else ""
    figures = f"{duration(ours.seconds)}, {ours.megabytes:.0f} MB | {peer}: {duration(seconds)}"
    print(f"| {work} | {figures} | {ratio:.3g}× | {target:.2g}×, {verdict} | {share} |", flush=True)

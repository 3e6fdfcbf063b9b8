"""Compares two large safetensors files with stagelog and with NumPy, and prints time and memory.

Usage: python benches/diff.py STAGELOG FOLDER [GIB]
"""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

TENSOR_ELEMENTS = 1 << 24


def write(folder: Path, gib: int) -> None:
    """`one` differs from `a` in a single weight, and `all` in every one."""
    values = np.random.default_rng(0).random(TENSOR_ELEMENTS, dtype=np.float32)
    nudged, shifted = values.copy(), np.nextafter(values, np.float32(2))
    nudged[12345] = shifted[12345]
    tensors = {f"layer.{number}": values for number in range(16 * gib)}
    save_file(tensors, folder / "a")
    save_file(tensors | {"layer.9": nudged}, folder / "one")
    save_file(dict.fromkeys(tensors, shifted), folder / "all")


def peer(first: str, second: str) -> None:
    differing = 0
    with safe_open(first, "numpy") as left, safe_open(second, "numpy") as right:
        for name in left.keys():  # noqa: SIM118
            a, b = left.get_tensor(name), right.get_tensor(name)
            if (where := a != b).any():
                a, b = a[where], b[where]
                distance = np.abs(a - b)
                steps = np.abs(a.view(np.int32) - b.view(np.int32))
                print(
                    name,
                    where.argmax(),
                    distance.max(),
                    (distance / np.maximum(abs(a), abs(b))).max(),
                    steps.max(),
                    file=sys.stderr,
                )
                differing += a.size
    print(json.dumps({"distance": {"differing": differing}}))


def measure(*command: str | Path) -> tuple[float, int, int]:
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as child:
        assert child.stdout
        report = json.loads(child.stdout.read())
        usage = os.wait4(child.pid, 0)[2]
    return time.perf_counter() - start, usage.ru_maxrss // 1000, report["distance"]["differing"]


def main(stagelog: str, folder: Path, gib: str = "4") -> None:
    # In a child, whose memory is not counted against later ones.
    subprocess.run([sys.executable, __file__, "--write", folder, gib], check=True)
    for other in ["one", "all"]:
        pair = folder / "a", folder / other
        ours, theirs = (
            measure(stagelog, "diff", "--json", *pair),
            measure(sys.executable, __file__, "--peer", *pair),
        )
        assert ours[2] == theirs[2], (ours, theirs)
        figures = f"stagelog {ours[0]:.2f} s, {ours[1]} MB; NumPy {theirs[0]:.2f} s, {theirs[1]} MB"
        print(f"{ours[2]} differ: {figures}; {theirs[0] / ours[0]:.1f}× NumPy's speed")
    for name in ["a", "one", "all"]:
        (folder / name).unlink()


if sys.argv[1] == "--write":
    write(Path(sys.argv[2]), int(sys.argv[3]))
elif sys.argv[1] == "--peer":
    peer(*sys.argv[2:])
else:
    main(sys.argv[1], Path(sys.argv[2]), *sys.argv[3:])

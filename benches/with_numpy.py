"""What a user would write with NumPy instead of stagelog, and a judge of both."""

import io
import json
import math
import sys
import zipfile

import numpy as np
from safetensors import safe_open
from safetensors.numpy import load_file, save_file


def features() -> None:
    with zipfile.ZipFile("rig.zip") as archive:
        tables = (
            np.loadtxt(io.TextIOWrapper(archive.open(f"P{number}.txt")), delimiter="\t")
            for number in range(8)
        )
        save_file(
            {"x": np.hstack([table.reshape(len(table), 4, -1).mean(2) for table in tables])},
            "numpy.safetensors",
        )


def count_inexact() -> None:
    """Of the first sensor's means, in each side's result."""
    with zipfile.ZipFile("rig.zip") as archive:
        table = np.loadtxt(io.TextIOWrapper(archive.open("P0.txt")))
    exact = np.array([math.fsum(window) / len(window) for window in table.reshape(-1, 1500).tolist()])
    sides = {side: load_file(f"{side}.safetensors")["x"][:, :4].ravel() for side in ["ours", "numpy"]}
    print(
        json.dumps({side: int((means != exact).sum()) for side, means in sides.items()} | {"all": len(exact)})
    )


def diff(first: str, second: str) -> None:
    differing = 0
    with safe_open(first, "numpy") as left, safe_open(second, "numpy") as right:
        for name in left.keys():  # noqa: SIM118
            a, b = left.get_tensor(name), right.get_tensor(name)
            if (where := a != b).any():
                a, b = a[where], b[where]
                distance = np.abs(a - b)
                relative = distance / np.maximum(abs(a), abs(b))
                steps = np.abs(a.view(np.int32) - b.view(np.int32))
                print(name, where.argmax(), distance.max(), relative.max(), steps.max(), file=sys.stderr)
                differing += a.size
    print(json.dumps({"distance": {"differing": differing}}))


match sys.argv[1:]:
    case ["diff", first, second]:
        diff(first, second)
    case [work]:
        {"features": features, "count-inexact": count_inexact}[work]()

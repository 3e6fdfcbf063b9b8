"""Holds `bench compare` against the repeat check as Python would write it, on seeded rows."""

import json
import random
import subprocess
from pathlib import Path
from typing import Any

SPECS = ["q2k", "8q1s1k", "Z", "é", "😀", "\uffee", 'a"\\\n\x7f\x01', 128, 1.5, 1e22]


def expected(first: list[Any], second: list[Any], threshold: float) -> dict[str, Any]:
    def times(rows: list[Any]) -> dict[tuple[int, str], float]:
        return {
            (int(row["tensor_parallel_size"]), str(row["config"]["batch_spec"])): float(row["mean_time"])
            for row in rows
        }

    comparisons: list[dict[str, Any]] = []
    for (tp, spec), a in sorted(times(first).items()):
        b = times(second)[tp, spec]
        difference = abs(a - b) / ((a + b) / 2)
        pair = {"tp": tp, "batch_spec": spec, "first_mean_s": a, "second_mean_s": b}
        comparisons.append(pair | {"relative_difference": difference, "pass": difference <= threshold})
    return {
        "schema": "frontier-code-longctx-repeat-check-v1",
        "threshold": threshold,
        "maximum_relative_difference": max(pair["relative_difference"] for pair in comparisons),
        "status": "PASS" if all(pair["pass"] for pair in comparisons) else "FAIL",
        "comparisons": comparisons,
    }


def check(generator: random.Random) -> str:
    def row(tp: int, spec: object, time: float) -> dict[str, Any]:
        return {
            "tensor_parallel_size": generator.choice([tp, str(tp), float(tp)]),
            "config": {"batch_spec": spec},
            "mean_time": generator.choice([time, repr(time)]),
            "std_time": float("nan"),
            "error": generator.choice([None, "", 0, 0.0, False, [], {}]),
        }

    drift = generator.choice([0, 1e-7, 0.04, 0.2])
    keys = [(tp, spec) for tp in (10, 2, 1) for spec in generator.sample(SPECS, 6)]
    means = [generator.choice([1, 7, generator.random()]) * 10.0 ** generator.randint(-8, 18) for _ in keys]
    first, second = (
        [row(*key, mean * (1 + generator.random() * scale)) for key, mean in zip(keys, means, strict=True)]
        for scale in (0, drift)
    )
    generator.shuffle(second)
    for name, rows in {"a": first[:5], "b": first[5:], "c": second}.items():
        Path(name).write_text(json.dumps({"rows": rows}))

    # One threshold is exactly the largest difference.
    threshold = generator.choice([0.05, 0.0, 1.0, expected(first, second, 0)["maximum_relative_difference"]])
    flags = [] if threshold == 0.05 else ["--max-relative-difference", repr(threshold)]
    command = [
        "stagelog",
        "bench",
        "compare",
        "--first",
        "a",
        "b",
        "--second",
        "c",
        "--output",
        "new/deep/out.json",
    ]
    ended, report = (
        subprocess.run(command + flags, capture_output=True, text=True),
        expected(first, second, threshold),
    )
    assert Path("new/deep/out.json").read_text() == json.dumps(report, indent=2, sort_keys=True) + "\n"
    assert (
        ended.stdout
        == json.dumps({"status": report["status"], "max": report["maximum_relative_difference"]}) + "\n"
    )
    assert ended.returncode == (report["status"] == "FAIL")
    return str(report["status"])


print(*sorted({check(random.Random(seed)) for seed in range(40)}))

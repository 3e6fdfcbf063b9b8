"""Reads each real result file in a folder by itself, and holds `bench show` against that and SciPy."""

import csv
import json
import math
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from scipy import stats  # type: ignore[import-untyped]

# The key, the metric, the value, and the deviation and number of its samples.
Reading = tuple[str, str, float, tuple[float, int] | None]


def of_samples(key: str, metric: str, samples: list[float]) -> Reading:
    spread = (statistics.stdev(samples), len(samples)) if len(samples) > 1 else None
    return key, metric, statistics.fmean(samples), spread


def read(path: Path) -> Iterator[Reading]:
    if path.suffix == ".csv":
        for row in csv.DictReader(path.open()):
            key = f"concurrency={row['Concurrency']}"
            yield key, "Inferences/Second", float(row["Inferences/Second"]), None
            yield from (
                (key, f"p{at} latency", int(row[f"p{at} latency"]) / 1e6, None) for at in (50, 90, 95, 99)
            )
        return
    data = json.loads(path.read_text())
    match path.parent.name:
        case "vllm_attention":
            for row in data:
                key = "{backend} {batch_spec}".format(**row["config"])
                yield key, "mean_time", row["mean_time"], (row["std_time"], row["config"]["repeats"])
        case "vllm_serving":
            key = f"{data['model_id']} request_rate={float(data['request_rate']):g}"
            yield key, "output_throughput", data["output_throughput"], None
            for name in ("ttft_ms", "tpot_ms"):
                yield (
                    key,
                    f"mean_{name}",
                    data[f"mean_{name}"] / 1e3,
                    (data[f"std_{name}"] / 1e3, data["completed"]),
                )
        case "google_benchmark":
            rows = [row for row in data["benchmarks"] if row["run_type"] == "iteration"]
            for name in {row["name"] for row in rows}:
                key = name.replace("/repeats:100", "").replace("/repeats:2", "")
                yield of_samples(
                    key, "real_time", [row["real_time"] / 1e9 for row in rows if row["name"] == name]
                )
        case "hyperfine":
            yield from (of_samples(row["command"], "mean", row["times"]) for row in data["results"])
        case "pytest_benchmark":
            for name, summary in ((row["fullname"], row["stats"]) for row in data["benchmarks"]):
                yield name, "mean", summary["mean"], (summary["stddev"], summary["rounds"])
        case "trtexec":
            yield of_samples("inference", "latencyMs", [row["latencyMs"] / 1e3 for row in data])
        case "run1" | "run2":
            sample = json.loads(path.with_name("sample.json").read_text())
            times = [time / count / 1e9 for time, count in zip(sample["times"], sample["iters"], strict=True)]
            yield of_samples("Batching/crossbeam/1024", "mean", times)
        case "criterion":
            yield "all", "mean", data["mean"]["point_estimate"], None


def bench(*arguments: object) -> str:
    return subprocess.run(
        ["stagelog", "bench", *map(str, arguments)], stdout=subprocess.PIPE, text=True
    ).stdout


def check_file(path: Path) -> None:
    found: dict[tuple[str, str], Any] = {
        (one["key"], one["metric"]): one for one in json.loads(bench("show", "--json", path))["measurements"]
    }
    readings = list(read(path))
    assert sorted(found) == sorted(reading[:2] for reading in readings), path
    for key, metric, value, spread in readings:
        one = found[key, metric]
        assert math.isclose(one["value"], value, rel_tol=1e-12), (path, key, metric)
        assert one.get("samples") == (spread and spread[1]), (path, key, metric)
        if spread:
            margin = stats.t.ppf(0.975, spread[1] - 1) * spread[0] / math.sqrt(spread[1])
            assert math.isclose(one["interval"][1] - value, margin, rel_tol=1e-4), (path, key, metric)


def check_welch() -> None:
    """Every line of the table of Student's t is used, and the series past it."""
    sides = [
        {count: [base + at * at % 7 * step for at in range(count + more)] for count in range(2, 45)}
        for base, step, more in [(50, 1, 0), (52, 0.1, 9)]
    ]
    for name, side in zip("ab", sides, strict=True):
        Path(name).write_text(json.dumps([{"n": count, "t": samples} for count, samples in side.items()]))
    bench(
        "compare",
        "--first=a",
        "--second=b",
        "--output=out",
        "--regression",
        "--key-field=n",
        "--value-field=t",
        "--unit=s",
    )
    for pair in json.loads(Path("out").read_text())["comparisons"]:
        first, second = (side[int(pair["key"])] for side in sides)
        test, base = stats.ttest_ind(second, first, equal_var=False), statistics.fmean(first)
        error = (statistics.fmean(second) - base) / test.statistic
        margin = stats.t.ppf(0.975, math.floor(test.df)) * error / base
        assert math.isclose(pair["interval"][1] - pair["relative_difference"], margin, rel_tol=1e-4), pair


files = [path for path in Path(sys.argv[1]).rglob("*") if path.suffix in (".json", ".csv")]
for file in files:
    check_file(file)
check_welch()
print(len(files), "files agree")

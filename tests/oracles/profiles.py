"""Holds a merge against its nodes' files, and its extracts against h5py: `profiles.py NODES MERGED`."""

import csv
import subprocess
import sys
from pathlib import Path
from typing import Any

import h5py  # type: ignore[import-untyped]

# The step, the node, the task if there is one, and the values of each column.
Table = tuple[str, str, list[str], dict[str, list[Any]]]


def tables_of(step: str, node: str, series: Any) -> list[Table]:
    datasets = (
        [([], series)]
        if isinstance(series, h5py.Dataset)
        else [([task], it) for task, it in sorted(series.items())]
    )
    return [
        (step, node, task, {name: it[name].tolist() for name in it.dtype.names})
        for task, it in datasets
        if len(it)
    ]


def content(group: Any) -> object:
    tables = {name: tables_of("", "", series) for name, series in group.items()}
    return repr(
        [
            sorted((name, value.dtype.str, value.tolist()) for name, value in group.attrs.items()),
            sorted(tables.items()),
        ]
    )


def spell(value: object) -> str:
    return f"{value:.6f}" if isinstance(value, float) else str(value)


def added(values: list[Any]) -> Any:
    total = type(values[0])()
    for value in values:
        total += value
    return total


def extract(*flags: str) -> list[list[str]]:
    subprocess.run(
        ["stagelog", "profile", "-i", sys.argv[2], "-o", "out.csv", *flags], check=True, capture_output=True
    )
    return list(csv.reader(Path("out.csv").open()))


def check(expected: list[list[Any]], found: list[list[str]]) -> None:
    for ours, theirs in zip(expected, found[1:], strict=True):
        assert [spell(value) for value in ours] == theirs, (ours, theirs)
        assert len(theirs) == len(found[0]) == len(set(found[0]))


def check_series(series: str, tables: list[Table]) -> None:
    names = [name for name in tables[0][3] if all(name in table[3] for table in tables)]
    samples, totals = [], []
    for step, node, task, columns in tables:
        samples += [[step, node, *task, *row] for row in zip(*map(columns.__getitem__, names), strict=True)]
        sums = (
            (min(it), max(it), added(it), float(added(it)) / len(it))
            for it in map(columns.__getitem__, names[1:])
        )
        totals.append(
            [step, node, *task, columns["ElapsedTime"][-1], *(value for four in sums for value in four)]
        )
    check(samples, extract("-E", "-s", series, "-l", "Node:TimeSeries"))
    check(totals, extract("-E", "-s", series))

    slots = sorted({(node, *task) for _, node, task, _ in tables})
    for name in names[2:]:
        rows = []
        for step in sorted({table[0] for table in tables}):
            own = [table for table in tables if table[0] == step]
            for at in range(max(len(table[3][name]) for table in own)):
                live = [table for table in own if at < len(table[3][name])]
                cells = {(node, *task): columns[name][at] for _, node, task, columns in live}
                ends = [
                    (" ".join(reversed(slot)), cells[slot])
                    for slot in (min(cells, key=cells.__getitem__), max(cells, key=cells.__getitem__))
                ]
                total = added(list(cells.values()))
                row = [
                    step,
                    live[-1][3]["ElapsedTime"][at],
                    *ends[0],
                    *ends[1],
                    total,
                    float(total) / len(live),
                    len(live),
                ]
                rows.append(row + [cells.get(slot, type(total)()) for slot in slots])
        check(rows, extract("-I", "-s", series, "-d", name))


merged, by_series = h5py.File(sys.argv[2]), dict[str, list[Table]]()
files = sorted((*path.stem.split("_", 2)[1:], path) for path in Path(sys.argv[1]).glob("*.h5"))
assert merged.attrs["Number of Steps"].tolist() == [len({file[0] for file in files})]
for step, node, path in files:
    assert merged[f"Steps/{step}"].attrs["Number of Nodes"].tolist() == [
        sum(file[0] == step for file in files)
    ]
    group = h5py.File(path)[node]
    assert content(merged[f"Steps/{step}/Nodes/{node}"]) == content(group), path
    for series in group:
        by_series.setdefault(series, []).extend(tables_of(str(step), str(node), group[series]))
for series, tables in by_series.items():
    check_series(series, tables)
print("agreed on", *sorted(by_series))

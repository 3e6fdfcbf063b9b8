"""Writes the nodes' files of a made-up job 7, with what the real ones lack: `node_files.py FOLDER`.

It has every series, a big-endian node with an underscore in its name, tables with no rows or other
columns, negative floats, ties at the sixth decimal, and integers whose sums pass 2^64.
"""

import sys
from pathlib import Path
from typing import Any

import h5py  # type: ignore[import-untyped]
import numpy as np

SERIES = {
    "Energy": {"Power": "u8"},
    "Filesystem": {"Reads": "u8", "ReadMB": "f8", "Writes": "u8", "WriteMB": "f8"},
    "Network": {"PacketsIn": "u8", "InMB": "f8"},
}
TASK = {"CPUTime": "f8", "RSS": "u8", "ReadMB": "f8", "WriteMB": "f8"}


def add(group: Any, name: str, columns: dict[str, str], rows: int, order: str) -> None:
    columns = {"ElapsedTime": "u8", "EpochTime": "u8"} | columns
    table = np.zeros(rows, [(column, order + kind) for column, kind in columns.items()])
    for column, kind in columns.items():
        table[column] = np.arange(1, rows + 1) / (1 if kind == "u8" else -128 if column == "InMB" else 128)
    if "Writes" in columns:
        table["Writes"] = 2**63 + 1
    group.create_dataset(
        name, data=table, maxshape=(None,), chunks=(10,), compression="gzip", compression_opts=0
    )


folder = Path(sys.argv[1])
folder.mkdir(parents=True, exist_ok=True)
for step, node, order, tasks in [
    ("0", "a", "<", [0, 1]),
    ("0", "gpu_b", ">", [2, 10]),
    ("10", "gpu_b", ">", [0]),
    ("2", "a", "<", [0]),
]:
    with h5py.File(folder / f"7_{step}_{node}.h5", "w") as file:
        group = file.create_group(node)
        group.attrs["Node Name"] = np.array([node], "S")
        group.attrs["Number of Tasks"] = np.array([len(tasks)], "i4")
        for series, columns in SERIES.items():
            add(
                group,
                series,
                columns | ({"Extra": "u8"} if node == "a" else {}),
                0 if step == "2" else 12 + len(node),
                order,
            )
        for task in tasks:
            add(group.require_group("Tasks"), str(task), TASK, 3 + task, order)

"""Writes the benchmarks' large inputs into the working folder: `inputs.py KIND [NUMBER]`."""

import io
import sys
import zipfile
from pathlib import Path

import h5py  # type: ignore[import-untyped]
import numpy as np
import pyarrow as pa  # type: ignore[import-untyped]
import pyarrow.parquet as pq  # type: ignore[import-untyped]
from safetensors.numpy import save_file

RANDOM = np.random.default_rng(0)


def events(count: int) -> None:
    """As entries, they have about 700 bytes."""
    with open("events", "w") as file:
        file.writelines(
            f'{{"kind":"x.measured","body":{{"step":{n},"note":"{"." * 100}"}}}}\n' for n in range(count)
        )


def small_files() -> None:
    for number in range(20_000):
        path = Path(f"small/{number // 200}/{number}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(RANDOM.bytes(4096))


def tables() -> None:
    """Shaped like a test rig's: 8 sensors, with 6,000 readings for each of 1,500 cycles."""
    names = [f"P{number}" for number in range(8)]
    with zipfile.ZipFile("rig.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("profile.txt", "0\n1\n" * 750)
        text = io.StringIO()
        np.savetxt(text, 150 + RANDOM.normal(0, 0.02, (150, 6000)).cumsum(axis=1), "%.2f", "\t")
        rows = text.getvalue().splitlines(keepends=True)
        for name in names:
            archive.writestr(f"{name}.txt", "".join(rows[at] for at in RANDOM.integers(0, 150, 1500)))
    sensors = ", ".join(f'{{ name = "{name}", rate = 100 }}' for name in names)
    Path("stagelog.toml").write_text(f"""[stage.features]
kind = "window-features"
source = "rig.zip"
labels = "profile.txt"
factors = [{{ name = "valve", levels = [0, 1] }}]
seconds = 60
windows = 4
sensors = [{sensors}]
out = "ours.safetensors"
""")


def weights() -> None:
    """Of 2 GiB each. `one` differs from `base` in a single weight, and `all` in every one."""
    values = RANDOM.random(1 << 24, dtype=np.float32)
    nudged, shifted = values.copy(), np.nextafter(values, np.float32(2))
    nudged[12345] = shifted[12345]
    tensors = {f"layer.{number}": values for number in range(32)}
    save_file(tensors, "base")
    save_file(tensors | {"layer.9": nudged}, "one")
    save_file(dict.fromkeys(tensors, shifted), "all")


def parquet() -> None:
    """Of 2 GiB each. `one` differs from `base` in its last row, in its row groups and in its codec."""
    rows = 1 << 20
    groups = 29
    with (
        pq.ParquetWriter("base", (schema := measurements(0, 1).schema), compression="snappy") as base,
        pq.ParquetWriter("one", schema, compression="zstd") as one,
    ):
        for group in range(groups):
            table = measurements(group * rows, rows)
            base.write_table(table)
            if group == groups - 1:
                scores = table["x0"].to_numpy().copy()
                scores[-1] += 1
                table = table.set_column(schema.get_field_index("x0"), "x0", [scores])
            one.write_table(table, row_group_size=300_000)


def measurements(first: int, rows: int) -> pa.Table:
    """It has an id, a label, a count and eight floats."""
    labels = pa.array([f"station {number}" for number in range(500)]).take(RANDOM.integers(0, 500, rows))
    columns = {
        "id": np.arange(first, first + rows),
        "label": labels,
        "count": RANDOM.integers(0, 1 << 30, rows),
    }
    return pa.table(columns | {f"x{number}": RANDOM.normal(size=rows) for number in range(8)})


def profile(user: str) -> None:
    """Job 7, laid out as Slurm does it: 1,000 nodes of 4 tasks, with a sample every 30 s for an hour."""
    floats = ["CPUTime", "CPUUtilization", "ReadMB", "WriteMB"]
    names = ["ElapsedTime", "EpochTime", "CPUFrequency", *floats[:2], "RSS", "VMSize", "Pages", *floats[2:]]
    table = np.zeros(120, [(name, "f8" if name in floats else "u8") for name in names])
    Path(f"nodes/{user}").mkdir(parents=True)
    for number in range(1000):
        with h5py.File(f"nodes/{user}/7_0_n{number}.h5", "w") as file:
            node = file.create_group(f"n{number}")
            node.attrs["Node Index"] = np.array([number], "i4")
            node.attrs["Node Name"] = np.array([f"n{number}"], "S")
            node.attrs["Number of Tasks"] = np.array([4], "i4")
            for task in range(4 * number, 4 * number + 4):
                for name in names:
                    table[name] = 30 * np.arange(120) if name.endswith("dTime") else RANDOM.random(120) * 1e4
                layout = {"maxshape": (None,), "chunks": (10,), "compression": "gzip", "compression_opts": 0}
                node.require_group("Tasks").create_dataset(str(task), data=table, **layout)


match sys.argv[1:]:
    case ["events", count]:
        events(int(count))
    case ["profile", user]:
        profile(user)
    case [kind]:
        {"small-files": small_files, "tables": tables, "weights": weights, "parquet": parquet}[kind]()

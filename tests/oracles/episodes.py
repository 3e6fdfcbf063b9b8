"""Holds the stage `features` of stagelog.toml against docs/reference/data.md, for a zip with one table."""

import io
import itertools
import json
import math
import tomllib
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import safe_open


def thresholds(factor: dict[str, Any]) -> list[float]:
    if "maximum" in factor:
        return [factor["maximum"] * part for part in factor.get("fractions", [0, 0.25, 0.5])]
    return list(factor.get("thresholds", [0, 5, 10]))


def main() -> None:
    spec = tomllib.loads(Path("stagelog.toml").read_text())["stage"]["features"]
    least, first_seconds = spec.get("min_seconds", 75), spec.get("early_seconds", 20)
    last_seconds, limits = spec.get("late_seconds", 20), [thresholds(factor) for factor in spec["factors"]]
    archive = zipfile.ZipFile(spec["source"])
    lines = itertools.islice(io.TextIOWrapper(archive.open(archive.namelist()[0])), 1, None)
    numbered = enumerate([float(cell) for cell in line.split()] for line in lines)

    tensors, excluded = defaultdict[str, list[Any]](list), []
    for number, (points, group) in enumerate(itertools.groupby(numbered, lambda row: row[1][1:3])):
        rows = dict(group)
        start, end = min(rows), max(rows) + 1
        first, last = rows[start][0], rows[end - 1][0]
        if last - first < least:
            listed = {"episode": number, "start_row": start, "end_row": end, "duration_seconds": last - first}
            excluded.append(listed | {"reason": f"duration_less_than_{least}"})
            continue
        early = [at for at, row in rows.items() if row[0] < first + first_seconds]
        late = [at for at, row in rows.items() if row[0] >= last - last_seconds]
        x = []
        for column in range(3, 19):
            before, after = (
                math.fsum(rows[at][column] for at in window) / len(window) for window in (early, late)
            )
            x += [after, after - before]
        record = {
            "x": x,
            "h": [sum(point > limit for limit in own) for point, own in zip(points, limits, strict=True)],
            "groups": number,
            "set_points": points,
            "times": [first, last],
            "rows": [start, end],
            "early_rows": [early[0], early[-1] + 1],
            "late_rows": [late[0], late[-1] + 1],
        }
        for name, value in record.items():
            tensors[name].append(value)

    with safe_open(spec["out"], framework="numpy") as file:
        assert sorted(file.keys()) == sorted(tensors)
        for name, values in tensors.items():
            found, expected = file.get_tensor(name), np.array(values)
            assert (found.dtype, found.shape) == (expected.dtype, expected.shape), name
            assert found.tobytes() == expected.tobytes(), name
        assert json.loads(file.metadata()["excluded"]) == excluded
    print(len(tensors["x"]), "records and", len(excluded), "exclusions agree")


if __name__ == "__main__":
    main()

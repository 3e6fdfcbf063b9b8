"""Writes pickles, joblib files and NumPy's records with the real libraries, for `diff` to compare."""

import os
import pickle
from pathlib import Path
from typing import Any

import joblib  # type: ignore[import-untyped]
import numpy as np
from numpy.typing import NDArray
from sklearn.ensemble import RandomForestClassifier  # type: ignore[import-untyped]


def with_padding(array: NDArray[Any], padding: slice, filler: int) -> NDArray[Any]:
    """Fills the same bytes of each element, as leftovers in memory do."""
    array.view(np.uint8).reshape(len(array), -1)[:, padding] = filler
    return array


def records(last: float, filler: int) -> NDArray[Any]:
    aligned = np.dtype([("größe", "u1"), ("score", "<f8")], align=True)
    return with_padding(np.array([(1, 0.5), (2, last)], aligned), slice(1, 8), filler)


def values(last: float) -> dict[str, Any]:
    weights = np.arange(600, dtype=np.float64).reshape(20, 30)
    weights[19, 29] = last
    return {
        "weights": weights,
        "columns": np.asfortranarray(np.arange(6, dtype=">i4").reshape(2, 3)),
        "names": np.array(["a", "bc"]),
        "objects": np.array(["x", None], dtype=object),
        "days": np.array(["2024-01-01"], dtype="M8[D]"),
        "empty": np.zeros(0),
        "scalar": np.float32(0.5),
        "plain": [True, None, -7, 2**70, 1e-300, "é\n\\😀", b"\xff" * 300, {"x", "y"}, frozenset("ab")],
    }


class Trap:
    def __reduce__(self) -> tuple[Any, ...]:
        return os.system, ("touch ran",)


NEXT = float(np.nextafter(0.25, 1))

for protocol in range(6):
    for name, last in [("a", 0.25), ("b", NEXT)]:
        Path(f"{name}{protocol}.pkl").write_bytes(pickle.dumps(values(last), protocol))
    Path(f"trap{protocol}.pkl").write_bytes(pickle.dumps(Trap(), protocol))

joblib.dump(values(0.25), "a.joblib")
for method in ["zlib", "gzip", "bz2", "xz", "lzma", "lz4"]:
    joblib.dump(values(0.25), f"a-{method}.joblib", compress=(method, 3))
    joblib.dump(values(NEXT), f"b-{method}.joblib", compress=(method, 3))

x = np.random.default_rng(0).normal(size=(40, 3))
for name, shift in [("forest", 0), ("forest-again", 0), ("forest-moved", 0.5)]:
    forest = RandomForestClassifier(2, max_depth=1, random_state=0).fit(x, x[:, 0] > 0)
    forest.estimators_[1].tree_.threshold[0] += shift
    joblib.dump(forest, f"{name}.joblib", compress=0 if name == "forest" else 3)
    Path(f"{name}.pkl").write_bytes(pickle.dumps(forest, 4 if name == "forest" else 5))

for name, last, filler in [("a", 0.25, 0), ("same", 0.25, 0xAA), ("b", NEXT, 0)]:
    np.save(f"records-{name}.npy", records(last, filler))
    joblib.dump(records(last, filler), f"records-{name}.joblib")
    np.save(f"objects-{name}.npy", np.array({"loss": last}))
    long = np.array([0, 1, last], np.longdouble)
    # Only an x86 leaves six of the sixteen bytes unused.
    np.save(
        f"long-{name}.npy",
        with_padding(long, slice(10, 16), filler) if np.finfo(long.dtype).nmant == 63 else long,
    )

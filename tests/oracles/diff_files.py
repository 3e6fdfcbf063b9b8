"""Writes pairs of files with the real libraries, and what NumPy says of each pair as expected.json."""

import json
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from safetensors.numpy import save_file

Array = np.ndarray[Any, Any]
TYPES = {
    "f64": np.float64,
    "f32": np.float32,
    "f16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "i64": np.int64,
    "i8": np.int8,
    "u16": np.uint16,
}


def steps(values: Array) -> list[int]:
    """Each float's place in the row of all floats of its type."""
    sign = 1 << (8 * values.itemsize - 1)
    return [-(bits - sign) if bits & sign else bits for bits in values.view(f"u{values.itemsize}").tolist()]


def describe(a: Array, b: Array) -> dict[str, Any]:
    where = a != b
    left, right = a[where].astype(np.float64), b[where].astype(np.float64)
    distance = {
        "differing": int(where.sum()),
        "total": a.size,
        "max_absolute": np.abs(left - right).max(),
        "max_relative": (np.abs(left - right) / np.maximum(np.abs(left), np.abs(right))).max(),
    }
    if a.dtype.kind not in "iu":
        distance["max_ulp"] = float(
            max(abs(x - y) for x, y in zip(steps(a[where]), steps(b[where]), strict=True))
        )
    return {"index": np.argwhere(where)[0].tolist(), "distance": distance}


def model(weights: dict[str, Array], operation: str = "Relu", raw: bool = True) -> onnx.ModelProto:
    def listed(name: str, values: Array) -> TensorProto:
        return helper.make_tensor(
            name, helper.np_dtype_to_tensor_dtype(values.dtype), values.shape, values.flatten()
        )

    tensors = [
        numpy_helper.from_array(values, name) if raw else listed(name, values)
        for name, values in weights.items()
    ]
    ports = [[helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 3])] for name in "xy"]
    nodes = [
        helper.make_node("LeakyRelu", ["x"], ["h"], alpha=0.1),
        helper.make_node(operation, ["h"], ["y"]),
    ]
    return helper.make_model(helper.make_graph(nodes, "toy", ports[0], ports[1], tensors))


def main() -> None:
    generator = np.random.default_rng(1)
    first: dict[str, Array] = {}
    second: dict[str, Array] = {}
    for name, dtype in TYPES.items():
        values = generator.uniform(0 if name[0] == "u" else -100, 100, (40, 50, 60))
        first[name] = values.astype(dtype)
        values[
            generator.integers(1, 40, 30), generator.integers(0, 50, 30), generator.integers(0, 60, 30)
        ] *= 0.5
        values[39, 49, 59] = 0 if name[0] == "u" else -values[39, 49, 59]
        second[name] = values.astype(dtype)
    Path("expected.json").write_text(
        json.dumps({name: describe(first[name], second[name]) for name in TYPES})
    )

    for stem, tensors in [("a", first), ("b", second)]:
        plain: dict[str, Any] = {name: values for name, values in tensors.items() if name != "bf16"}
        save_file(tensors, f"{stem}.safetensors", {"saved": stem})
        np.savez(f"{stem}.npz", **plain)
        np.save(f"{stem}.npy", tensors["f32"])
        onnx.save(model(tensors), f"{stem}.onnx")
        Path(stem).mkdir()
        onnx.save(model(tensors), f"{stem}/m.onnx", save_as_external_data=True, location="m.data")

    # The content of `a`, packed in other ways.
    save_file(first, "same.safetensors", {"saved": "later"})
    turned: dict[str, Any] = {
        name: np.asfortranarray(values) for name, values in reversed(first.items()) if name != "bf16"
    }
    np.savez_compressed("same.npz", **turned)
    np.save("same.npy", np.asfortranarray(first["f32"].astype(">f4")))
    same = model(first, raw=False)
    same.producer_name = "another exporter"
    onnx.save(same, "same.onnx")
    onnx.save(model(first, "Sigmoid"), "sigmoid.onnx")
    labelled = model(first)
    helper.set_model_props(labelled, {"labels": "cat,dog"})
    onnx.save(labelled, "labelled.onnx")
    Path("scattered").mkdir()
    many = model({f"w{number}": first["f32"][0] for number in range(100)})
    onnx.save(many, "scattered/m.onnx", save_as_external_data=True, all_tensors_to_one_file=False)

    other_nan = np.array([0xFFC00001], np.uint32).view(np.float32)[0]
    for name, value in [
        ("nan", np.nan),
        ("other-nan", other_nan),
        ("zero", 0.0),
        ("minus-zero", -0.0),
        ("inf", np.inf),
    ]:
        np.save(f"{name}.npy", np.array([1, value], np.float32))
    np.save("double.npy", np.array([1, 0], np.float64))
    np.save("row.npy", np.array([[1, 0]], np.float32))
    for name, number in [("big", 2**62), ("bigger", 2**62 + 1)]:
        np.save(f"{name}.npy", np.array([number]))


main()

# mypy: disable-error-code="import-untyped, no-untyped-call, attr-defined"
"""Writes models with h5py, XGBoost and gguf, for `diff` to compare.

Of each format, `a` and `same` have the same content, and `b` has one float moved by one step.
"""

import json
from typing import Any

import gguf
import h5py
import joblib
import numpy as np
import xgboost
from numpy.typing import NDArray


def weights(is_changed: bool) -> NDArray[np.float32]:
    values = (np.arange(128).reshape(4, 32) / 8).astype(np.float32)
    if is_changed:
        values[2, 5] = np.nextafter(values[2, 5], np.float32(99))
    return values


def write_hdf5(name: str, is_changed: bool = False, is_repacked: bool = False, **attributes: Any) -> None:
    packing = (
        {"chunks": (3, 5), "compression": "gzip", "shuffle": True, "dtype": ">f4"} if is_repacked else {}
    )
    with h5py.File(name, "w", libver=("v114", "v114") if is_repacked else "earliest") as file:
        file.attrs.update({"made": "2024-05-01 12:00:00", "rate": 0.5, "shuffled": True, **attributes})
        file.create_dataset("layer/weights", data=weights(is_changed), **packing)
        file["names"] = ["a", "é"]
        file["mask"] = np.array([True, False])
        file["scalar"] = 7
        file["empty"] = np.zeros((0, 3))
        file["records"] = np.array([(1, 0.5)], np.dtype([("id", "u1"), ("score", "f8")], align=is_repacked))
        file["records"].attrs["units"] = ["m", "s"]


def write_gguf(name: str, is_changed: bool, is_repacked: bool) -> None:
    writer = gguf.GGUFWriter(name, "llama")
    if is_repacked:
        writer.add_custom_alignment(64)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_token_list([b"a", b"\xff"])
    writer.add_token_scores([0.0, -1.0])
    quantized = gguf.GGMLQuantizationType.Q8_0
    tensors = [
        ("dense", weights(is_changed), None),
        ("packed", gguf.quantize(weights(False), quantized), quantized),
    ]
    for tensor, values, sort in reversed(tensors) if is_repacked else tensors:
        writer.add_tensor(tensor, values, raw_dtype=sort)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_booster(stem: str, is_changed: bool) -> None:
    x = np.random.default_rng(0).normal(size=(40, 3))
    trained = xgboost.train({"max_depth": 2, "nthread": 1}, xgboost.DMatrix(x, x[:, 0]), 2)
    model = json.loads(trained.save_raw("json"))
    if is_changed:
        splits = model["learner"]["gradient_booster"]["model"]["trees"][1]["split_conditions"]
        splits[2] = float(np.nextafter(np.float32(splits[2]), np.float32(99)))
    booster = xgboost.Booster(model_file=bytearray(json.dumps(model).encode()))
    booster.save_model(f"{stem}.ubj")
    joblib.dump(booster, f"{stem}.joblib")


for stem in ["a", "same", "b"]:
    write_hdf5(f"{stem}.h5", stem == "b", stem == "same")
    write_gguf(f"{stem}.gguf", stem == "b", stem == "same")
    write_booster(stem, stem == "b")
write_hdf5("later.h5", made="2024-05-01 12:00:07")

# Each of these pairs differs only in something that the library of HDF5 does not list.
for number in [1, 2]:
    hidden = {
        "soft": h5py.SoftLink(f"/target{number}"),
        "external": h5py.ExternalLink(f"other{number}.h5", "/x"),
        "bytes": np.array([bytes([0xF0 + number])], h5py.string_dtype("ascii")),
    }
    for sort, value in hidden.items():
        for version, neighbours in [("earliest", 0), ("latest", 0), ("latest", 40)]:
            with h5py.File(f"hidden-{sort}-{version}{neighbours}-{number}.h5", "w", libver=version) as file:
                file.update({f"group/{neighbour}": 0 for neighbour in range(neighbours)})
                file["group/x"] = value
    with h5py.File(f"hidden-record-{number}.h5", "w") as file:
        file.attrs["x"] = np.array((number,), [("field", "i4")])
    with h5py.File(f"hidden-type-{number}.h5", "w") as file:
        file["x"] = np.dtype("f4")
        file["x"].attrs["x"] = number
    with h5py.File(f"hidden-outside-{number}.h5", "w") as file:
        file.create_dataset("x", (2,), "f4", external=[(f"raw{number}", 0, 8)])
    with h5py.File(f"hidden-virtual-{number}.h5", "w") as file:
        layout = h5py.VirtualLayout((2,), "f4")
        layout[:] = h5py.VirtualSource(f"other{number}.h5", "x", (2,))
        file.create_virtual_dataset("x", layout)

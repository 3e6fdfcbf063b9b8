"""Prints what the reference library finds in a safetensors file, as JSON."""

import hashlib
import json
import sys

from safetensors import safe_open

DTYPES = {"float64": "F64", "int64": "I64"}


def main(path: str) -> None:
    with safe_open(path, framework="numpy") as file:
        arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        metadata = {key: json.loads(text) for key, text in file.metadata().items()}
    tensors = {
        name: {
            "dtype": DTYPES[array.dtype.name],
            "shape": array.shape,
            "sha256": hashlib.sha256(array.tobytes()).hexdigest(),
        }
        for name, array in arrays.items()
    }
    json.dump({"tensors": tensors, "metadata": metadata}, sys.stdout)


if __name__ == "__main__":
    main(sys.argv[1])

"""Writes a state as a safetensors file, and reads it back as data. Nothing is ever pickled.

Each array is a tensor of the file. All else is JSON in its metadata, with one entry for each part of the
state. Equal states give equal bytes.
"""

from __future__ import annotations

import collections
import hashlib
import json
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, BinaryIO

#: The names that safetensors has for the types of torch and NumPy. Any other type is stored as its bytes.
_STORED_TYPES = {
    "bool": "BOOL",
    "uint8": "U8",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "uint32": "U32",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
}
_LENGTH_BYTES = 8


def is_of(value: Any, module: str, name: str) -> bool:
    """Says whether a value is of a library's class, without importing that library."""
    library = sys.modules.get(module)
    return library is not None and isinstance(value, getattr(library, name))


class PackedState:
    """A state that is ready to be hashed or written. It refers to the live arrays, and copies none."""

    def __init__(self, parts: Mapping[str, Any]) -> None:
        self._header: dict[str, Any] = {"__metadata__": {}}
        self._arrays: list[Any] = []
        self._end = 0
        for name, value in parts.items():
            self._header["__metadata__"][name] = json.dumps(self._pack(value, name))

    def _pack(self, value: Any, path: str) -> Any:
        if is_of(value, "torch", "Tensor"):
            from . import _tensors

            description = _tensors.describe(value)
            dense = _tensors.plain(value)
            name = self._add(path, dense, dense.nbytes, description["dtype"], description["shape"])
            return {"tensor": [name, description]}
        if is_of(value, "numpy", "ndarray") and value.dtype.kind in "biufc":
            name = self._add(path, value.tobytes(), value.nbytes, value.dtype.name, list(value.shape))
            return {"array": [name, value.dtype.str, list(value.shape)]}
        if is_of(value, "numpy", "generic") and value.dtype.kind in "biufc":
            return {"scalar": [value.tobytes().hex(), value.dtype.str]}
        if value is None or isinstance(value, bool | int | str):
            return value
        if isinstance(value, float):
            return {"float": value.hex()}
        if isinstance(value, bytes):
            return {"bytes": self._add(path, value, len(value), "uint8", [len(value)])}
        if isinstance(value, Mapping):
            pairs = [
                [self._pack(key, path), self._pack(item, f"{path}.{key}")] for key, item in value.items()
            ]
            return {"counter" if isinstance(value, collections.Counter) else "dict": pairs}
        if isinstance(value, list | tuple | collections.deque):
            items = [self._pack(item, f"{path}.{position}") for position, item in enumerate(value)]
            if isinstance(value, collections.deque):
                return {"deque": [items, value.maxlen]}
            return {"list" if isinstance(value, list) else "tuple": items}
        raise TypeError(
            f"stagelog cannot keep {path}, which is a {type(value).__name__}; "
            "a state may hold tensors, arrays, numbers, strings, bytes, and lists and dicts of those"
        )

    def _add(self, name: str, array: Any, size: int, dtype: str, shape: list[int]) -> str:
        """Adds an array to the file, and returns the name that it has there."""
        while name in self._header:
            name += "'"
        self._header[name] = {
            "dtype": _STORED_TYPES.get(dtype, "U8"),
            "shape": shape if dtype in _STORED_TYPES else [size],
            "data_offsets": [self._end, self._end + size],
        }
        self._arrays.append(array)
        self._end += size
        return name

    def _pieces(self) -> Iterator[bytes | memoryview]:
        header = json.dumps(self._header).encode()
        yield len(header).to_bytes(_LENGTH_BYTES, "little") + header
        for array in self._arrays:
            if isinstance(array, bytes):
                yield array
            else:
                from . import _tensors

                yield _tensors.bytes_of(array)

    def digest(self) -> bytes:
        hasher = hashlib.sha256()
        for piece in self._pieces():
            hasher.update(piece)
        return hasher.digest()

    def write(self, file: Path) -> None:
        with open(file, "wb") as stream:
            stream.writelines(self._pieces())

    def is_content_of(self, file: Path) -> bool:
        with open(file, "rb") as stream:
            return all(
                stream.read(len(piece)) == bytes(piece) for piece in self._pieces()
            ) and not stream.read(1)


class StateFile:
    """Reads the parts of a state. The file may be a stranger's, so only the types above can come of it."""

    def __init__(self, stream: BinaryIO) -> None:
        self._stream = stream
        length = int.from_bytes(stream.read(_LENGTH_BYTES), "little")
        self._header = json.loads(stream.read(length))
        self._data_start = _LENGTH_BYTES + length

    def part(self, name: str) -> Any:
        parts = self._header["__metadata__"]
        if name not in parts:
            raise ValueError(f"the kept state has no part {name!r}")
        return self._unpack(json.loads(parts[name]))

    def _unpack(self, packed: Any) -> Any:
        if not isinstance(packed, dict):
            return packed
        ((kind, content),) = packed.items()
        match kind:
            case "tensor":
                from . import _tensors

                return _tensors.from_bytes(self._bytes(content[0]), content[1])
            case "array":
                import numpy

                return numpy.frombuffer(self._bytes(content[0]), content[1]).reshape(content[2]).copy()
            case "scalar":
                import numpy

                return numpy.frombuffer(bytes.fromhex(content[0]), content[1])[0]
            case "float":
                return float.fromhex(content)
            case "bytes":
                return self._bytes(content)
            case "dict" | "counter":
                mapping = {self._unpack(key): self._unpack(item) for key, item in content}
                return collections.Counter(mapping) if kind == "counter" else mapping
            case "list":
                return [self._unpack(item) for item in content]
            case "tuple":
                return tuple(self._unpack(item) for item in content)
            case "deque":
                return collections.deque((self._unpack(item) for item in content[0]), content[1])
        raise ValueError(f"the kept state has a value of the unknown kind {kind!r}")

    def _bytes(self, name: str) -> bytes:
        start, end = self._header[name]["data_offsets"]
        self._stream.seek(self._data_start + start)
        return self._stream.read(end - start)

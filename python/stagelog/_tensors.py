"""Reads the bytes of tensors, and makes tensors from bytes. Neither needs NumPy."""

from __future__ import annotations

import ctypes
import hashlib
from typing import Any

import torch

#: A state that is kept under exact arithmetic must have the same bytes on every device.
names_devices = True


def plain(tensor: Any) -> torch.Tensor:
    """Returns an ordinary dense tensor with the values that this process holds of `tensor`."""
    tensor = tensor.detach()
    if hasattr(tensor, "to_local"):
        tensor = tensor.to_local()
    if tensor.is_quantized:
        tensor = tensor.int_repr()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    dense: torch.Tensor = tensor.resolve_conj().resolve_neg()
    return dense


def bytes_of(tensor: torch.Tensor) -> memoryview:
    """Returns a tensor's elements in row-major order. They are copied only if they lie otherwise."""
    if tensor.numel() == 0 or tensor.is_meta:
        return memoryview(b"")
    dense = plain(tensor).cpu().contiguous()
    elements: Any = (ctypes.c_ubyte * dense.nbytes).from_address(dense.data_ptr())
    # The view keeps this object alive, which must keep the memory alive in turn.
    elements.owner = dense
    return memoryview(elements).cast("B")


def digest(tensor: torch.Tensor) -> bytes:
    return hashlib.sha256(bytes_of(tensor)).digest()


def describe(tensor: torch.Tensor) -> dict[str, Any]:
    """Returns all that `from_bytes` needs besides the bytes."""
    dense = plain(tensor)
    description: dict[str, Any] = {
        "dtype": str(dense.dtype).removeprefix("torch."),
        "shape": list(dense.shape),
    }
    if not dense.is_contiguous():
        # Another layout in memory can select another kernel, and so give other bits.
        order = sorted(range(dense.dim()), key=lambda axis: -dense.stride()[axis])
        if order != sorted(order):
            description["order"] = order
    if names_devices and dense.device.type != "cpu":
        description["device"] = dense.device.type
    return description


def from_bytes(elements: bytes, description: dict[str, Any]) -> torch.Tensor:
    dtype = vars(torch).get(description["dtype"])
    if not isinstance(dtype, torch.dtype):
        raise ValueError(f"torch has no type {description['dtype']!r}")
    if elements:
        # The clone has the alignment that torch gives its own memory, on which some kernels' sums depend.
        tensor = torch.frombuffer(bytearray(elements), dtype=dtype).reshape(description["shape"]).clone()
    else:
        tensor = torch.empty(0, dtype=dtype).reshape(description["shape"])
    order = description.get("order")
    if order is not None:
        tensor = tensor.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])
    return tensor.to(description.get("device", "cpu"))

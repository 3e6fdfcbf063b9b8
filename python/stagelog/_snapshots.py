"""Copies the weights after a step, so that they can be hashed while the next step runs."""

from __future__ import annotations

import hashlib
from typing import Any

import torch

from . import _tensors

#: A larger state is hashed where it lies, while the training waits. A copy would take too much memory.
_MOST_COPIED_BYTES = 1 << 30
_ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)


class Snapshot:
    """Room for the copies of some tensors. It is used again for as long as their shapes stay the same."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._layout = _layout_of(tensors)
        self._are_ordinary = all(
            type(one) in _ORDINARY_TYPES and one.layout == torch.strided for one in tensors
        )
        dense = [_tensors.plain(tensor) for tensor in tensors]
        self.size = sum(tensor.nbytes for tensor in dense)
        #: The types and shapes, which the digest of a step covers too.
        self.description = repr([(str(tensor.dtype), list(tensor.shape)) for tensor in dense]).encode()

        self._copies: list[torch.Tensor] = []
        if self.size <= _MOST_COPIED_BYTES:
            self._copies = [torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu") for tensor in dense]
        self._copied_bytes = [_tensors.bytes_of(copy) for copy in self._copies]
        self._digests: list[bytes] = []

    def fits(self, tensors: list[torch.Tensor]) -> bool:
        return _layout_of(tensors) == self._layout

    def take(self, tensors: list[torch.Tensor]) -> None:
        if not self._copies:
            self._digests = [_tensors.digest(tensor) for tensor in tensors]
            return
        if not self._are_ordinary:
            tensors = [_tensors.plain(tensor) for tensor in tensors]
        with torch.no_grad():
            torch._foreach_copy_(self._copies, tensors)

    def digests(self) -> list[bytes]:
        """Returns the SHA-256 of each tensor as it was taken. This calls no torch, so any thread may ask."""
        if not self._copies:
            return self._digests
        return [hashlib.sha256(elements).digest() for elements in self._copied_bytes]


def _layout_of(tensors: list[torch.Tensor]) -> list[Any]:
    return [(tensor.dtype, tensor.shape) for tensor in tensors]

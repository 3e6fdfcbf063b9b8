"""Prints what PyTorch finds in a split's .pt file, as JSON: each tensor's digest, and each mask's rows."""

import hashlib
import json
import sys

import torch

DTYPES = {torch.float64: "F64", torch.int64: "I64"}

data = torch.load(sys.argv[1], weights_only=True)
mapped = torch.load(sys.argv[1], weights_only=True, mmap=True)
assert type(data) is dict and torch.equal(data["x"], mapped["x"])
masks = data.pop("masks")
assert all((mask.dtype, len(mask)) == (torch.bool, len(data["x"])) for mask in masks.values())
tensors = {
    name: {
        "dtype": DTYPES[tensor.dtype],
        "shape": list(tensor.shape),
        "sha256": hashlib.sha256(tensor.numpy().tobytes()).hexdigest(),
    }
    for name, tensor in data.items()
}
rows = {part: mask.nonzero().flatten().tolist() for part, mask in masks.items()}
json.dump({"tensors": tensors, "rows": rows}, sys.stdout)

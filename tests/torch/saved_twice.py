"""Saves equal tensors under several names, as a script and as a bare pickle, into the named folder."""

import pickle
import sys
from pathlib import Path

import torch

folder = Path(sys.argv[1])
folder.mkdir()
for length in [1, 20, 21, 22]:
    torch.save({"w": torch.ones(3)}, folder / f"{'n' * length}.pt")

for name, eps in [("script", 1e-5), ("script-changed", 1e-4)]:
    (folder / name).mkdir()
    torch.jit.script(torch.nn.BatchNorm1d(2, eps=eps)).save(str(folder / name / "m.pt"))
for name, last in [("bare", 5.0), ("bare-changed", 6.0)]:
    weights = torch.tensor([[1.0, 2.0], [3.0, last]])
    (folder / f"{name}.pkl").write_bytes(pickle.dumps({"w": weights.T}))

"""Writes PyTorch checkpoints for `diff`."""

import os
from collections import OrderedDict
from typing import Any

import numpy as np
import torch


class Trap:
    """Makes a file when it is unpickled."""

    def __reduce__(self) -> tuple[Any, ...]:
        return os.system, ("touch sprung",)


def checkpoint(packed: bool) -> dict[str, Any]:
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3))
    base = torch.rand(300, 400)
    views = {"base": base, "turned": base.T, "part": base[5:50:3, 7:], "spread": base[0].expand(5, 400)}
    views |= {
        str(dtype): (base * 9).to(dtype)
        for dtype in [torch.bfloat16, torch.float16, torch.uint16, torch.complex64]
    }
    if packed:
        views = {name: view.contiguous().clone() for name, view in reversed(views.items())}
    return {
        "model": model.state_dict(),
        "views": views,
        "epoch": 3,
        "best": np.float64(0.5),
        "tags": {"a", "b", "c"},
        "trap": Trap(),
    }


torch.save(checkpoint(False), "a.pt")
torch.save(checkpoint(False), "renamed.pt")
torch.save(checkpoint(True), "packed.pt", pickle_protocol=4)
torch.save(checkpoint(False), "legacy.pt", _use_new_zipfile_serialization=False)
changed = checkpoint(False)
base = changed["views"]["base"]
base[8, 9] = torch.nextafter(base[8, 9], torch.tensor(2.0))
torch.save(changed, "nudged.pt")
torch.save(checkpoint(False) | {"epoch": 4, "best": np.float64(0.75)}, "later.pt")
for name, layer in [("script", torch.nn.ReLU()), ("other-script", torch.nn.Tanh())]:
    torch.jit.save(torch.jit.script(torch.nn.Sequential(layer)), f"{name}.pt")
layers: list[tuple[str, torch.nn.Module]] = [("relu", torch.nn.ReLU()), ("tanh", torch.nn.Tanh())]
torch.save(torch.nn.Sequential(OrderedDict(layers)), "layers.pt")
torch.save(torch.nn.Sequential(OrderedDict(reversed(layers))), "swapped.pt")
torch.save({1: 0}, "number-key.pt")
torch.save({"[1]": 0}, "text-key.pt")
torch.save({(1, 2): 0, (3, 4): 1}, "tuples.pt")
torch.save({(3, 4): 1, (1, 2): 0}, "turned-tuples.pt")

"""Trains programs of `examples/exact` exactly, on a device and on the CPU: `on_device.py DEVICE`.

Both must give the same bits. It needs torch and the package `stagelog`, but no binary.
"""

import contextlib
import runpy
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

import stagelog

EXAMPLES = Path(__file__).parents[2] / "examples/exact"
STEPS = 5


def train(program, device):
    """Returns the bytes of each weight and of the losses."""
    import common

    common.DEVICE, common.STEPS = device, STEPS
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        with stagelog.exact():
            runpy.run_path(str(EXAMPLES / program))
        saved = torch.load("model.pt")
    places = {weight.device.type for weight in saved["weights"].values()}
    if places != {torch.device(device).type}:
        sys.exit(f"{program} was to train on {device}, and its weights are on {', '.join(places)}")
    tensors = {**saved["weights"], "the losses": torch.tensor(saved["losses"], dtype=torch.float64)}
    return {name: tensor.cpu().numpy().tobytes() for name, tensor in tensors.items()}


def main(device):
    for program in ["mlp.py", "resnet.py", "lstm.py"]:
        with mock.patch.multiple(sys, argv=[program], path=[str(EXAMPLES), *sys.path]):
            there, here = train(program, device), train(program, "cpu")
        differing = [name for name in here if there[name] != here[name]]
        if differing:
            sys.exit(f"{program} gives other bits on {device} than on the CPU, in {', '.join(differing)}")
        print(f"{program} gives the same {len(here)} tensors on {device} as on the CPU")


if __name__ == "__main__":
    main(sys.argv[1])

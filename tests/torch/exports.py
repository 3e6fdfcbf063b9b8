"""Saves exported programs and Keras models, for `diff` to compare.

Of each format, `a` and `same` have the same content, and `b` has one weight moved by one step.
"""

import os

import torch

os.environ["KERAS_BACKEND"] = "torch"

import keras  # type: ignore[import-untyped]

SOURCE = """
class Scaled(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(3, 2)
        self.scale = torch.tensor([1.5, 2.5])

    def forward(self, x):
        return self.layer(x) * self.scale + SHIFT
"""


def nudge(weights: torch.Tensor) -> None:
    weights.data[1, 0] = torch.nextafter(weights.data[1, 0], torch.tensor(99.0))


for stem in ["a", "same", "b", "shifted"]:
    # The graph names the file of its source, which lies elsewhere in each run.
    names = {"torch": torch, "__name__": "__main__", "SHIFT": 2.0 if stem == "shifted" else 1.0}
    exec(compile(SOURCE, f"/{stem}/model.py", "exec"), names)
    torch.manual_seed(0)
    module = eval("Scaled()", names)
    if stem == "b":
        nudge(module.layer.weight)
    torch.export.save(torch.export.export(module, (torch.ones(2, 3),)), f"{stem}.pt2")

models = []
for stem in ["a", "same", "b"]:
    keras.utils.clear_session()
    keras.utils.set_random_seed(0)
    models.append(keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(1)]))
    if stem == "b":
        nudge(models[-1].layers[0].kernel.value)
    models[-1].save(f"{stem}.keras")

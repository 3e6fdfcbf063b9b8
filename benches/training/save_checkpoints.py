"""Trains a small network, and saves 16 checkpoints in the folder `data`: `save_checkpoints.py DTYPE`."""

import sys
from pathlib import Path

import torch

STEPS_BETWEEN = 5

torch.manual_seed(0)
width = 2048
layers = [layer for _ in range(3) for layer in (torch.nn.Linear(width, width), torch.nn.GELU())]
model = torch.nn.Sequential(*layers[:-1])
teacher = torch.randn(width, width) / width**0.5
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)
precision = getattr(torch, sys.argv[1])

Path("data").mkdir()
for step in range(1, 16 * STEPS_BETWEEN + 1):
    batch = torch.randn(32, width)
    optimizer.zero_grad()
    torch.nn.functional.mse_loss(model(batch), batch @ teacher).backward()
    optimizer.step()
    if step % STEPS_BETWEEN == 0:
        weights = {name: tensor.to(precision) for name, tensor in model.state_dict().items()}
        torch.save(weights, f"data/step-{step}.pt")

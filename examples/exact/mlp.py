"""Trains an MLP with dropout to tell which of ten random directions a point lies nearest to."""

import torch
from common import DEVICE, train
from torch import nn

torch.manual_seed(0)
directions = torch.randn(64, 10)
model = nn.Sequential(
    nn.Linear(64, 128), nn.GELU(), nn.Dropout(0.1), nn.Linear(128, 128), nn.Tanh(), nn.Linear(128, 10)
).to(DEVICE)


def next_loss() -> torch.Tensor:
    points = torch.randn(256, 64)
    nearest = (points @ directions).argmax(1)
    return nn.functional.cross_entropy(model(points.to(DEVICE)), nearest.to(DEVICE))


train(model, torch.optim.Adam(model.parameters(), 0.01), next_loss)

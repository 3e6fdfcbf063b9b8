"""A sum whose rounding depends on how many threads share it."""

import torch

scattered = torch.arange(2_000_000) * 7919 % 2001 - 1000
torch.save({"total": (scattered.float() / 7 + 0.1).sum()}, "sum.pt")

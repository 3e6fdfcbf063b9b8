"""A sum whose rounding depends on how many threads share it."""

import torch

values = torch.sin(torch.arange(2_000_000, dtype=torch.float64)).float().round(decimals=3)
torch.save({"total": (values * 1000 + 0.1).sum()}, "sum.pt")

"""What the programs in this folder share. None of them knows of stagelog."""

import sys
from collections.abc import Callable
from typing import Any

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
#: The first argument of each program is its number of steps.
STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 20


def train(
    model: torch.nn.Module, optimizer: torch.optim.Optimizer, next_loss: Callable[[], torch.Tensor]
) -> None:
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, STEPS)
    losses = []
    for _ in range(STEPS):
        loss: Any = next_loss()
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        losses.append(loss.item())
    save(model, losses)


def save(model: torch.nn.Module, losses: list[float]) -> None:
    print("losses", *[f"{loss:.4f}" for loss in losses])
    torch.save({"weights": model.state_dict(), "losses": losses}, "model.pt")


def counting_sequences(count: int, length: int, symbols: int) -> torch.Tensor:
    """Returns rows that count on from a random symbol, in steps of 1, 2 or 3."""
    starts = torch.randint(symbols, (count, 1))
    return (starts + torch.randint(1, 4, (count, 1)) * torch.arange(length)) % symbols

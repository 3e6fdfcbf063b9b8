"""Trains a small ResNet with batch norm to tell which of four textures is hidden in noise."""

import torch
from common import DEVICE, train
from torch import nn


def convolution(inputs: int, outputs: int, size: int, stride: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)
    )


class Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.path = nn.Sequential(
            convolution(inputs, outputs, 3, stride), nn.ReLU(), convolution(outputs, outputs, 3, 1)
        )
        self.shortcut = nn.Identity() if stride == 1 else convolution(inputs, outputs, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch.relu(self.path(x) + self.shortcut(x))


torch.manual_seed(0)
textures = torch.randn(4, 3, 2, 2).repeat(1, 1, 8, 8)
stem = [convolution(3, 8, 3, 1), nn.ReLU(), nn.MaxPool2d(3, 2, 1)]
head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(16, 4)]
model = nn.Sequential(*stem, Block(8, 8, 1), Block(8, 16, 2), *head).to(DEVICE)


def next_loss() -> torch.Tensor:
    hidden = torch.randint(4, (16,))
    images = textures[hidden] + torch.randn(16, 3, 16, 16)
    return nn.functional.cross_entropy(model(images.to(DEVICE)), hidden.to(DEVICE))


train(
    model, torch.optim.SGD(model.parameters(), 0.2, momentum=0.9, weight_decay=5e-4, nesterov=True), next_loss
)

"""A small residual image classifier, with random weights.

Usage: python samples/residual_cnn.py residual_cnn.pt
"""

import sys

import torch
from torch import Tensor, nn


class Block(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.norm2 = nn.BatchNorm2d(channels)

    def forward(self, x: Tensor) -> Tensor:
        out = torch.relu(self.norm1(self.conv1(x)))
        return torch.relu(self.norm2(self.conv2(out)) + x)


class ResidualCNN(nn.Module):
    def __init__(self, classes: int = 10) -> None:
        super().__init__()
        self.stem = nn.Sequential(nn.ReflectionPad2d(1), nn.Conv2d(3, 8, 3), nn.ReLU())
        self.fine = nn.Sequential(Block(8), Block(8))
        self.down = nn.Conv2d(8, 16, 3, stride=2, padding=1)
        self.coarse = nn.Sequential(Block(16), Block(16))
        self.head = nn.Linear(16, classes)

    def forward(self, image: Tensor) -> Tensor:
        features = self.coarse(self.down(self.fine(self.stem(image))))
        return self.head(features.mean((2, 3)))


def traced() -> torch.jit.ScriptModule:
    torch.manual_seed(0)
    model = ResidualCNN()
    for _ in range(10):  # so that the batch norms have statistics of their own
        model(torch.randn(8, 3, 32, 32))
    return torch.jit.trace(model.eval(), torch.randn(1, 3, 32, 32))


if __name__ == "__main__":
    torch.jit.save(traced(), sys.argv[1])

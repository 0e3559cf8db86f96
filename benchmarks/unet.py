"""A small U-Net whose convolutions pad by reflection, and whose skip connections are cropped."""

from __future__ import annotations

import torch
from torch import Tensor, nn


def block(inputs: int, outputs: int) -> nn.Sequential:
    """Only its first convolution pads, so it takes one pixel off each border."""
    first = nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
    return nn.Sequential(first, nn.BatchNorm2d(outputs), nn.ReLU(), nn.Conv2d(outputs, outputs, 3), nn.ReLU())


def joined(skip: Tensor, x: Tensor) -> Tensor:
    top, left = (skip.size(2) - x.size(2)) // 2, (skip.size(3) - x.size(3)) // 2
    return torch.cat([skip[:, :, top : top + x.size(2), left : left + x.size(3)], x], 1)


class UNet(nn.Module):
    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.down1, self.down2, self.bottom = block(3, width), block(width, 2 * width), block(2 * width, 4 * width)
        self.pool = nn.MaxPool2d(2)
        self.grow2, self.up2 = nn.ConvTranspose2d(4 * width, 2 * width, 2, 2), block(4 * width, 2 * width)
        self.grow1, self.up1 = nn.Upsample(scale_factor=2, mode="bilinear"), block(3 * width, width)
        self.head = nn.Conv2d(width, 2, 1)

    def forward(self, x: Tensor) -> Tensor:
        first = self.down1(x)
        second = self.down2(self.pool(first))
        x = self.up2(joined(second, self.grow2(self.bottom(self.pool(second)))))
        return self.head(self.up1(joined(first, self.grow1(x))))

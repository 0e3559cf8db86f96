"""An upscaler in the style of ESRGAN: dense blocks in residuals, then two doublings. It unshuffles its input first."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class DenseBlock(nn.Module):
    def __init__(self, width: int, growth: int) -> None:
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv2d(width + at * growth, growth, 3, padding=1) for at in range(4))
        self.last = nn.Conv2d(width + 4 * growth, width, 3, padding=1)

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for conv in self.convs:
            features.append(F.leaky_relu(conv(torch.cat(features, 1)), 0.2))
        return self.last(torch.cat(features, 1)) * 0.2 + x


class Upscaler(nn.Module):
    """It doubles an image of any size."""

    def __init__(self, width: int = 32, blocks: int = 3) -> None:
        super().__init__()
        self.first, self.last = nn.Conv2d(12, width, 3, padding=1), nn.Conv2d(width, 3, 3, padding=1)
        self.body = nn.Sequential(*(DenseBlock(width, width // 2) for _ in range(blocks)))
        self.doublings = nn.ModuleList(nn.Conv2d(width, width, 3, padding=1) for _ in range(2))

    def forward(self, x: Tensor) -> Tensor:
        height, width = x.shape[2:]
        x = self.first(F.pixel_unshuffle(F.pad(x, (0, width % 2, 0, height % 2), "reflect"), 2))
        x = x + self.body(x) * 0.2
        for conv in self.doublings:
            x = F.leaky_relu(conv(F.interpolate(x, scale_factor=2)), 0.2)
        return self.last(x)[:, :, : 2 * height, : 2 * width]

"""Functions that `model.py` gets for the pools and paddings that ONNX has and torch lacks.

`pads` has all beginnings and then all ends.
"""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def same_pads(sizes: tuple[int, ...], spans: tuple[int, ...], strides: tuple[int, ...], more_before: bool) -> list[int]:
    """SAME padding: all beginnings and then all ends, such that each axis has ceil(size / stride) windows."""
    totals = [max(span - (size - 1) % stride - 1, 0) for size, span, stride in zip(sizes, spans, strides, strict=True)]
    starts = [(total + more_before) // 2 for total in totals]
    return [*starts, *(total - start for total, start in zip(totals, starts, strict=True))]


def pool_windows(
    x: Tensor,
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[int, ...],
    ceil_mode: bool,
    fill: float,
    beyond: float,
) -> Tensor:
    """Each window's elements, in a new last axis. Padding holds `fill`, and a last window's overhang holds `beyond`."""
    rank, sizes = len(kernel), x.shape[2:]
    x = F.pad(x, [pads[axis + side] for axis in reversed(range(rank)) for side in (0, rank)], value=fill)
    for axis, (length, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        span = (length - 1) * dilation + 1
        count = (x.size(axis + 2) - span + (stride - 1) * ceil_mode) // stride + 1
        count -= ceil_mode and (count - 1) * stride >= sizes[axis] + pads[axis]
        x = F.pad(x.movedim(axis + 2, -1), (0, (count - 1) * stride + span - x.size(axis + 2)), value=beyond)
        x = x.movedim(-1, axis + 2).unfold(axis + 2, span, stride)[..., ::dilation]
    return x.flatten(-len(kernel))


def max_pool(
    x: Tensor,
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[int, ...],
    ceil_mode: bool,
    by_column: bool,
) -> tuple[Tensor, Tensor]:
    """The maxima, and their positions in the flattened input."""
    places = torch.arange(x.numel(), device=x.device).view(
        *x.shape[:2], *(x.shape[:1:-1] if by_column else x.shape[2:])
    )
    places = places.permute(0, 1, *range(x.dim() - 1, 1, -1)) if by_column else places
    wide = x if x.is_floating_point() else x.float()
    values, best = pool_windows(wide, kernel, strides, dilations, pads, ceil_mode, -math.inf, -math.inf).max(-1)
    found = pool_windows(places, kernel, strides, dilations, pads, ceil_mode, -1, -1).gather(-1, best[..., None])
    return values.to(x.dtype), found[..., 0]


def average_pool(
    x: Tensor,
    kernel: tuple[int, ...],
    strides: tuple[int, ...],
    dilations: tuple[int, ...],
    pads: tuple[int, ...],
    ceil_mode: bool,
    count_pads: bool,
) -> Tensor:
    counts = pool_windows(x.new_ones(1, 1, *x.shape[2:]), kernel, strides, dilations, pads, ceil_mode, count_pads, 0)
    return pool_windows(x, kernel, strides, dilations, pads, ceil_mode, 0, 0).sum(-1) / counts.sum(-1)

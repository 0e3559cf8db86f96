"""Functions that `model.py` gets where ONNX rearranges a tensor in a way that no one torch op does."""

from __future__ import annotations

import torch
from torch import Tensor


def reshape_keeping(x: Tensor, shape: list[int]) -> Tensor:
    """Reshape, where 0 keeps the size that the axis has."""
    return x.reshape([size or x.size(axis) for axis, size in enumerate(shape)])


def unsqueeze_all(x: Tensor, axes: list[int]) -> Tensor:
    """Insert axes of size 1. `axes` are positions in the result."""
    for axis in sorted([axis % (x.dim() + len(axes)) for axis in axes]):
        x = x.unsqueeze(axis)
    return x


def broadcast(x: Tensor, shape: list[int]) -> Tensor:
    """Expand, where a 1 in the shape keeps the size that the axis has."""
    return x.expand(torch.broadcast_shapes(x.shape, tuple(shape)))


def slice_axes(
    x: Tensor, starts: list[int], ends: list[int], axes: list[int] | None, steps: list[int] | None
) -> Tensor:
    """Slice several axes, forwards or backwards."""
    for start, end, axis, step in zip(
        starts, ends, axes or range(len(starts)), steps or [1] * len(starts), strict=True
    ):
        size = x.size(axis)
        kept = range(size)[max(start, -size) : end : step]
        x = x.index_select(axis, torch.tensor(kept, dtype=torch.int64, device=x.device))
    return x


def pad_axes(x: Tensor, pads: list[int], mode: str, value: float, axes: list[int] | None) -> Tensor:
    """Pad any axes by any amount. `pads` has all beginnings and then all ends. Negative ones crop first."""
    half = len(pads) // 2
    for axis, before, after in zip(axes or range(half), pads[:half], pads[half:], strict=True):
        if mode != "constant":
            x = x.narrow(axis, max(-before, 0), x.size(axis) + min(before, 0) + min(after, 0))
            before, after = max(before, 0), max(after, 0)
        size = x.size(axis)
        index = torch.arange(-before, size + after, device=x.device)
        if mode == "constant":
            shape = list(x.shape)
            shape[axis] = 1
            x = torch.cat([x, x.new_full(shape, value)], axis)
            index = index.masked_fill((index < 0) | (index >= size), size)
        elif mode == "reflect":
            index = size - 1 - (index % max(2 * size - 2, 1) - (size - 1)).abs()
        else:
            index = index.clamp(0, size - 1) if mode == "edge" else index % size
        x = x.index_select(axis, index)
    return x


def stack_steps(steps: list[Tensor], shape_if_none: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Stack the results of a loop's iterations, or return an empty tensor if there were none."""
    return torch.stack(steps) if steps else torch.empty(shape_if_none, dtype=dtype)


def flatten_at(x: Tensor, axis: int) -> Tensor:
    """Flatten to a matrix. The axes before `axis` become its rows."""
    return x.reshape(x.shape[:axis].numel(), x.shape[axis:].numel())


def reverse_axes(x: Tensor) -> Tensor:
    return x.permute(tuple(reversed(range(x.dim()))))


def gather_along(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    return x[(slice(None),) * (axis % x.dim()) + (indices,)]


def pool_whole(x: Tensor, *, takes_most: bool) -> Tensor:
    """The mean or the maximum of each channel, with as many axes as before."""
    cells = x.reshape(*x.shape[:2], -1)
    return (cells.amax(2) if takes_most else cells.mean(2)).view(*x.shape[:2], *[1] * (x.dim() - 2))

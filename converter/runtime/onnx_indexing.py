"""Functions that `model.py` gets for ONNX's ops on positions."""

from __future__ import annotations

import math

import torch
from torch import Tensor


def steps_between(start: float, end: float, step: float, dtype: torch.dtype) -> Tensor:
    """Like `torch.arange`, but empty if the step leads away from the end."""
    count = math.ceil((end - start) / step) if dtype.is_floating_point else -((start - end) // step)
    return (torch.arange(max(count, 0), dtype=torch.float64 if dtype.is_floating_point else None) * step + start).to(
        dtype
    )


def one_hot(index: Tensor, depth: float, values: Tensor, axis: int) -> Tensor:
    """`values` holds the off value and the on value. An index out of range gives only off values."""
    index = index.long()
    index = torch.where(index < 0, index + int(depth), index)
    is_on = index[..., None] == torch.arange(int(depth), device=index.device)
    return torch.where(is_on, values[1], values[0]).movedim(-1, axis)


def compress(x: Tensor, keep: Tensor, axis: int | None) -> Tensor:
    index = keep.nonzero()[:, 0]
    return x.flatten()[index] if axis is None else x.index_select(axis, index)


def gather_nd(x: Tensor, index: Tensor, batch_dims: int = 0) -> Tensor:
    """The last axis of `index` holds positions in the axes of `x` that follow those of the batch."""
    batch, depth = x.shape[:batch_dims], index.size(-1)
    rows = torch.arange(math.prod(batch), device=x.device).view(*batch, *[1] * (index.dim() - 1 - batch_dims), 1)
    rows = rows[..., 0].expand(index.shape[:-1])
    for axis, size in enumerate(x.shape[batch_dims : batch_dims + depth]):
        rows = rows * size + index[..., axis] % size
    return x[None].flatten(0, batch_dims + depth)[rows]


def scatter_nd(x: Tensor, index: Tensor, updates: Tensor, reduce: str | None = None) -> Tensor:
    """A copy of `x` with updates at the positions in the last axis of `index`."""
    depth = index.size(-1)
    rows = index.new_zeros(index.shape[:-1], dtype=torch.int64)
    for axis in range(depth):
        rows = rows * x.size(axis) + index[..., axis] % x.size(axis)
    table = x.reshape(math.prod(x.shape[:depth]), math.prod(x.shape[depth:]))
    updates = updates.reshape(rows.numel(), table.size(1))
    rows = rows.reshape(-1, 1).expand_as(updates)
    table = table.scatter_reduce(0, rows, updates, reduce) if reduce else table.scatter(0, rows, updates)
    return table.reshape(x.shape)


def top_k(x: Tensor, k: int, axis: int, largest: bool = True) -> tuple[Tensor, Tensor]:
    """Like `torch.topk`, but equal values keep their order."""
    values, indices = x.sort(dim=axis, descending=largest, stable=True)
    return values.narrow(axis, 0, k), indices.narrow(axis, 0, k)


def unique(x: Tensor, axis: int | None, by_value: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The unique values, where each first occurs, which of them each element is, and how often each occurs."""
    values, inverse, counts = torch.unique(
        x.flatten() if axis is None else x, return_inverse=True, return_counts=True, dim=axis
    )
    places = torch.arange(len(inverse), device=x.device)
    firsts = torch.zeros_like(counts).scatter_reduce(0, inverse, places, "amin", include_self=False)
    if by_value:
        return values, firsts, inverse, counts
    order = firsts.argsort()
    return values.index_select(axis or 0, order), firsts[order], order.argsort()[inverse], counts[order]


def non_max_suppression(
    boxes: Tensor, scores: Tensor, limit: int, most_overlap: float, least_score: float | None, centered: bool
) -> Tensor:
    """The (batch, class, box) indices of the boxes that do not overlap a better box of their class too much."""
    first, second = boxes.split(2, -1)
    low, high = (first - second / 2, first + second / 2) if centered else (first.minimum(second), first.maximum(second))
    areas = (high - low).prod(-1)
    kept = []
    for batch, classes in enumerate(scores):
        for label, row in enumerate(classes):
            left = row.argsort(descending=True, stable=True)
            left = left if least_score is None else left[row[left] > least_score]
            for _ in range(limit):
                if not len(left):
                    break
                best, left = int(left[0]), left[1:]
                kept.append((batch, label, best))
                sides = high[batch, left].minimum(high[batch, best]) - low[batch, left].maximum(low[batch, best])
                shared = sides.clamp(min=0).prod(-1)
                left = left[~(shared / (areas[batch, left] + areas[batch, best] - shared) > most_overlap)]
    return torch.tensor(kept, dtype=torch.int64, device=boxes.device).reshape(-1, 3)

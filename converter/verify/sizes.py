"""Guess other sizes at which a model might run. The free axes are unknown, so each guess is tried on the source."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from unjit.converter.values import Call, is_ordinary, map_tensors, tensors

# An axis of one input changes together with the equally long axes of the others, since they are
# usually the same batch or sequence. The second number tells equal axes of one input apart.
Group = tuple[int, int]
Resize = Callable[[int, int], int]


def other_parity(size: int, twin: int) -> int:
    """A nearby size. Large axes shrink, which keeps the run cheap.

    `twin` numbers the equally long axes of one input. They get different sizes, which exposes a swap of height and
    width.
    """
    step = 1 + 2 * twin
    return size + step if size < 32 else size - size // 8 * 2 + step


def same_divisors(size: int, _twin: int) -> int:
    """For patches, windows and U-Nets, which need multiples of a power of two, and often squares."""
    return size - 32 if size > 32 and size % 32 == 0 else size + (size & -size)


# The boldest guess comes first. Each says which axes stay as they are, and how the others change.
_GUESSES: tuple[tuple[Callable[[Tensor, int], bool], Resize], ...] = (
    (lambda tensor, axis: False, other_parity),
    (lambda tensor, axis: axis == 1 and tensor.dim() > 2, other_parity),  # channels
    (lambda tensor, axis: axis == tensor.dim() - 1 and tensor.is_floating_point(), other_parity),  # features
    (lambda tensor, axis: axis == 1 and tensor.dim() > 2, same_divisors),
    (lambda tensor, axis: axis > 0, other_parity),
    (lambda tensor, axis: axis == 0, other_parity),  # one image's channels, or a batch size that tracing fixed
    (lambda tensor, axis: axis < min(2, tensor.dim() - 1), other_parity),
    (lambda tensor, axis: axis != 1, other_parity),
)


def other_sizes(call: Call) -> Iterator[Call]:
    inputs = [tensor for tensor in tensors(call.args) if is_ordinary(tensor) and tensor.numel()]
    tried: list[dict[Group, int]] = [{}]
    for stays, resize in _GUESSES:
        axes = [(group, stays(tensor, axis)) for tensor in inputs for axis, group in enumerate(_groups(tensor))]
        fixed = {group for group, stay in axes if stay}
        # An axis of size 1, other than the first, is a channel or is meant to broadcast.
        sizes = {group: resize(*group) for group, _ in axes if group not in fixed and group != (1, 1)}
        if sizes not in tried:
            tried.append(sizes)
            stretched = map_tensors(lambda tensor: _stretched(tensor, tried[-1]), call.args)
            yield Call(call.method, with_fitting_lengths(stretched, call.args))


def with_fitting_lengths(new: Any, old: Any) -> Any:
    """Clamp length vectors to the new sizes.

    An integer vector counts as lengths if its maximum equals an old axis size.
    """
    pairs = zip(tensors(old), tensors(new), strict=True)
    sizes = {was: now for a, b in pairs if is_ordinary(a) for was, now in zip(a.shape[1:], b.shape[1:], strict=True)}

    def fitted(x: Tensor) -> Tensor:
        is_count = is_ordinary(x) and x.dtype in (torch.int32, torch.int64) and x.dim() == 1 and x.numel()
        return x.clamp(max=sizes[int(x.max())]) if is_count and int(x.max()) in sizes else x

    return map_tensors(fitted, new)


def _groups(tensor: Tensor) -> list[Group]:
    shape = list(tensor.shape)
    return [(size, min(axis, 1) if size == 1 else shape[:axis].count(size)) for axis, size in enumerate(shape)]


def _stretched(tensor: Tensor, sizes: dict[Group, int]) -> Tensor:
    if not is_ordinary(tensor) or not tensor.numel():
        return tensor
    return stretched_to(tensor, [sizes.get(group, group[0]) for group in _groups(tensor)])


def stretched_to(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    """Repeat or drop elements evenly, so that ids stay in range and masks keep their padding."""
    if not tensor.numel():
        return tensor.new_zeros(shape)
    for axis, (old, new) in enumerate(zip(tensor.shape, shape, strict=True)):
        if old != new:
            tensor = tensor.index_select(axis, torch.linspace(0, old - 1, new, dtype=torch.float64).round().long())
    return tensor

"""Copied into a model.py that pads several times over."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def pad_chain(x: Tensor, steps: tuple[tuple[tuple[int, ...], str | float], ...]) -> Tensor:
    """Pad several times over. A step is the amounts as F.pad takes them, and a mode or a fill value."""
    is_large = pads_faster_at_once(x)
    if is_large and not 0 < x.numel() < 4_000_000:  # beyond the cache, each copy costs more than all the borders
        return pad_at_once(x, steps)
    for index, (amounts, how) in enumerate(steps):
        if is_large and (result := pad_and_fill(x, amounts, how, steps[index + 1 :])) is not None:
            return result
        x = F.pad(x, amounts, how) if isinstance(how, str) else torch.constant_pad_nd(x, amounts, how)
    return x


def pad_and_fill(
    x: Tensor, amounts: tuple[int, ...], how: str | float, later: tuple[tuple[tuple[int, ...], str | float], ...]
) -> Tensor | None:
    """Pad once by the sum of all steps, then write the later fill values over the border. None if not possible."""
    totals, fills = list(amounts), []
    for more, value in reversed(later):
        if isinstance(value, str) or len(more) > len(totals):
            return None
        for i in range(0, len(more), 2):
            totals[i] += more[i]
            totals[i + 1] += more[i + 1]
            fills.append((-1 - i // 2, more[i], more[i + 1], value))
    if how == "circular" or (how == "reflect" and any(n >= x.size(-1 - i // 2) for i, n in enumerate(totals))):
        return None
    result = inner = F.pad(x, totals, how) if isinstance(how, str) else torch.constant_pad_nd(x, totals, how)
    for axis, before, after, value in fills:
        front, inner, back = inner.split_with_sizes((before, inner.size(axis) - before - after, after), axis)
        front.fill_(value)
        back.fill_(value)
    return result


def pad_and_crop(
    x: Tensor,
    steps: tuple[tuple[tuple[int, ...], str | float], ...],
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Pad any axis, and crop in between.

    A step is the amounts as F.pad takes them, and a mode or a fill value. The mode "symmetric" is a
    mirror that repeats the edge, and "crop" takes (axis, start, stop, step) in place of amounts.
    """
    first_of_last_pads = max([index + 1 for index, (_, how) in enumerate(steps) if how == "crop"], default=0)
    for index, (amounts, how) in enumerate(steps):
        if index == first_of_last_pads and pads_faster_at_once(x):
            return pad_at_once(x, steps[index:], memory_format)
        if how == "crop":
            axis, start, stop, step = amounts
            x = x.transpose(axis, -1)[..., start:stop:step].transpose(axis, -1)
        elif not isinstance(how, str):
            x = F.pad(x, amounts, value=how)
        else:
            for axis, before, after in padded_axes(amounts):
                front, back = borders(x, axis, before, after, how)
                times = (before, after) if how == "replicate" else (before > 0, after > 0)
                x = torch.cat([front] * times[0] + [x] + [back] * times[1], axis)
    return x if memory_format is None else x.contiguous(memory_format=memory_format)


def pads_faster_at_once(x: Tensor) -> bool:
    """Whether to use `pad_at_once`. F.pad suits compilers, tracers, autograd and small tensors, but not empty ones."""
    if torch.compiler.is_compiling() or not isinstance(size := x.numel(), int):
        return False
    return not 0 < size < 150_000 and not x.requires_grad and not x.is_quantized


def pad_at_once(
    x: Tensor,
    steps: tuple[tuple[tuple[int, ...], str | float], ...],
    memory_format: torch.memory_format | None = None,
) -> Tensor:
    """Allocate the result, copy x into its middle, and fill the borders from the inside out."""
    shape, pads = list(x.shape), []
    for amounts, how in steps:
        for axis, before, after in padded_axes(amounts):
            if how == "symmetric":
                before, after = min(before, shape[axis]), min(after, shape[axis])
            pads.append((axis, (before, shape[axis], after), how))
            shape[axis] += before + after
    if memory_format is None:  # as F.pad would choose it
        is_circular = any(how == "circular" for _, how in steps)
        memory_format = torch.contiguous_format if is_circular else torch._prims_common.suggest_memory_format(x)
    result = inner = torch.empty(shape, dtype=x.dtype, device=x.device, memory_format=memory_format)
    frames = []
    for axis, widths, how in reversed(pads):
        front, inner, back = inner.split_with_sizes(widths, axis)
        frames.append((front, inner, back, axis, how))
    inner.copy_(x)
    for front, inner, back, axis, how in reversed(frames):
        if isinstance(how, str):
            sources = borders(inner, axis, front.size(axis), back.size(axis), how)
            front.copy_(sources[0])
            back.copy_(sources[1])
        else:
            front.fill_(how)
            back.fill_(how)
    return result


def padded_axes(amounts: tuple[int, ...]) -> list[tuple[int, int, int]]:
    """F.pad's amounts as (axis, before, after)."""
    return [(-1 - i // 2, amounts[i], amounts[i + 1]) for i in range(0, len(amounts), 2) if any(amounts[i : i + 2])]


def borders(x: Tensor, axis: int, before: int, after: int, mode: str) -> tuple[Tensor, Tensor]:
    """What the mode puts before and after x along the axis. For "replicate", the edges to repeat."""
    size = x.size(axis)
    if mode == "circular":
        return x.narrow(axis, size - before, before), x.narrow(axis, 0, after)
    if mode == "replicate":
        return x.narrow(axis, 0, 1), x.narrow(axis, size - 1, 1)
    if mode == "symmetric":
        before, after = min(before, size), min(after, size)
    edge = int(mode == "reflect")
    return x.narrow(axis, edge, before).flip(axis), x.narrow(axis, size - edge - after, after).flip(axis)

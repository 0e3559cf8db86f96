"""Ops that copy elements to other places."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir import identity
from unjit.passes.ir.guards import pinned, require
from unjit.passes.ir.sizes import Dim, Symbolic, is_free, least, most, product_of
from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Reader,
    Result,
    Settings,
    Trait,
    axis_of,
    each,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _pad(out: Result, x: Node, amounts: Sequence[Dim], mode: str, value: Any = None) -> Node:
    sides = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode == "circular":  # the one mode that crops first
        x = make.pad(x, [(least(before, 0), least(after, 0)) for before, after in sides])
        sides = [(most(before, 0), most(after, 0)) for before, after in sides]
    for size, pair in zip(x.shape[x.rank - len(sides) :], sides, strict=True):
        require_room(size, pair, mode)
    return make.pad(x, sides, mode, pinned(value) or 0)


def require_room(size: Dim, amounts: tuple[Dim, Dim], mode: str) -> None:
    """Require that the axis is long enough for a pad of these amounts and this mode."""
    if not any(isinstance(amount, Symbolic) and amount.from_data for amount in amounts):
        require("ge", size + amounts[0] + amounts[1], int(mode in ("reflect", "replicate")))
    for amount in amounts if mode != "constant" else ():
        require("ge", size, {"reflect": amount + 1, "circular": amount}.get(mode, 1))


def _pad_settings(mode: str, axes: int, fill: str) -> Reader:
    def settings(a: Args) -> Settings | None:
        value = a["value"] if a["value"] is not None else 0.0
        if a["mode"] != mode or len(a["pad"]) != 2 * axes or (not fill and identity(float(value)) != identity(0.0)):
            return None
        return {fill: value} if fill else {}

    return settings


def _cat(out: Result, parts: Sequence[Node], dim: int) -> Node:
    return make.concat([make.cast(x, out.dtype) for x in parts if x.rank == len(out.shape)], axis_of(out, dim))


def _repeat(out: Result, x: Node, repeats: Sequence[Dim]) -> Node:
    x = make.with_rank(x, len(repeats))
    for axis, times in enumerate(repeats):
        shape, size = x.shape, x.shape[axis]
        if times != 1:
            apart = make.expand(
                make.reshape(x, make.with_size(shape, axis, 1, size)), make.with_size(shape, axis, times, size)
            )
            x = make.reshape(apart, make.with_size(shape, axis, times * size))
    return x


def _roll(out: Result, x: Node, shifts: Sequence[Dim], dims: Sequence[int]) -> Node:
    rolled = x if dims else make.reshape(x, [-1])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        axis = axis_of(rolled, dim)
        size = rolled.shape[axis]
        if is_free(size, shift):  # slice a doubled tensor, since a half could be empty at some sizes
            rolled = make.part(make.concat([rolled, rolled], axis), axis, -shift % size, size)
        else:
            halves = [make.narrow(rolled, axis, -shift % size, None), make.narrow(rolled, axis, 0, -shift % size)]
            rolled = make.concat(halves, axis)
    return make.reshape(rolled, x.shape)


def _pixel_shuffle(out: Result, x: Node, factor: int) -> Node:
    *batch, channels, height, width = x.shape
    shape = (product_of(batch), int(channels) // factor**2, height * factor, width * factor)
    images = make.reshape(x, (shape[0], channels, height, width))
    return make.reshape(make.like("pixel_shuffle", images, shape, factor=factor), (*batch, *shape[1:]))


def _pixel_unshuffle(x: Tensor, factor: int) -> Tensor:
    blocks = x.unflatten(-1, (-1, factor)).unflatten(-3, (-1, factor))
    return blocks.movedim((-3, -1), (-4, -3)).flatten(-5, -3)


def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def _triangle(test: str, out: Result, x: Node, offset: Dim) -> Node:
    rows, columns = (make.places_along(x, axis) for axis in (x.rank - 2, x.rank - 1))
    return make.where(make.binary(test, columns, make.add(rows, offset)), x, make.cast(0, x.dtype))


def _unfold(x: Tensor, kernel: Sequence[int], dilation: Any, padding: Any, stride: Any) -> Tensor:
    """`F.unfold` by slices: along each axis, one strided slice for each kernel position is stacked as channels."""
    x = F.pad(x, [amount for amount in reversed(padding) for _ in range(2)])
    for axis, taps, gap, step in zip((-2, -1), kernel, dilation, stride, strict=True):
        span = x.size(axis) - gap * (taps - 1)
        rows = [torch.ops.aten.slice(x.narrow(axis, tap * gap, span), axis, 0, None, step) for tap in range(taps)]
        x = torch.stack(rows, -3).flatten(-4, -3)
    return x.flatten(-2)


def _fold(x: Tensor, size: Any, kernel: Sequence[int], dilation: Any, padding: Any, stride: Any) -> Tensor:
    """`F.fold`: shift each kernel position's values to their place, and add up the overlaps."""
    geometry = list(zip(size, padding, make.reach_of(kernel, dilation), stride, strict=True))
    x = x.unflatten(-1, [(own + 2 * edge - reach) // step + 1 for own, edge, reach, step in geometry])
    for axis in (1, 0):  # the transpose below makes each axis the last in turn
        own, edge, _, step = geometry[axis]
        spread = (F.pad(x[..., None], (0, step - 1)).flatten(-2) if step > 1 else x).unflatten(-3, (-1, kernel[axis]))
        starts = [tap * dilation[axis] - edge for tap in range(kernel[axis])]
        taps = (F.pad(spread.select(-3, at), (start, own - start - spread.size(-1))) for at, start in enumerate(starts))
        x = functools.reduce(torch.add, taps).transpose(-1, -2)
    return x


_SAME = OP(rank=ranks.same, dtype=dtypes.kept)
_JOIN = OP(Trait.ORDER_BLIND, Trait.TAKES_INTEGERS_AS_DATA, dtype=dtypes.cat)
_PADS = [
    Layer(f"{name}Pad{axes}d", "padding=pad", _pad_settings(mode, axes, "value" * (name == "Constant")))
    for name, mode in {
        "Zero": "constant",
        "Constant": "constant",
        "Reflection": "reflect",
        "Replication": "replicate",
        "Circular": "circular",
    }.items()
    for axes in (1, 2, 3)
]

RECORDS = {
    "pad": _SAME(
        Trait.FRESH | Trait.ORDER_BLIND | Trait.DENSE | Trait.TAKES_INTEGERS_AS_DATA,
        *_PADS,
        rank=ranks.pad,
        sizes=shape_rules.padded,
        lower=_pad,
    ),
    "constant_pad_nd": OP(lower=lambda out, x, amounts, value: _pad(out, x, amounts, "constant", value)),
    **{f"reflection_pad{axes}d": OP(lower=partial(_pad, mode="reflect")) for axes in (1, 2, 3)},
    **{f"replication_pad{axes}d": OP(lower=partial(_pad, mode="replicate")) for axes in (1, 2, 3)},
    "cat": _JOIN(Trait.DENSE, Trait.FORGETS_ITS_RESULT, rank=ranks.cat, lower=_cat),
    "stack": _JOIN(rank=ranks.stack, decompose=lambda parts, dim: torch.cat([x.unsqueeze(dim) for x in parts], dim)),
    **each("concat concatenate tile", OP(Trait.FRESH)),
    "repeat": _SAME(Trait.TAKES_INTEGERS_AS_DATA, rank=ranks.sized, lower=_repeat),
    "flip": _SAME(
        Trait.ORDER_BLIND,
        sizes=shape_rules.same,
        lower=lambda out, x, dims: functools.reduce(make.flip, [axis_of(x, dim) for dim in dims if x.rank], x),
    ),
    "roll": _SAME(sizes=shape_rules.same, lower=_roll),
    "tril": _SAME(lower=partial(_triangle, "le")),
    "triu": _SAME(lower=partial(_triangle, "ge")),
    "pixel_shuffle": _SAME(Layer("PixelShuffle", "upscale_factor"), lower=_pixel_shuffle),
    "pixel_unshuffle": _SAME(Layer("PixelUnshuffle", "downscale_factor"), decompose=_pixel_unshuffle),
    "channel_shuffle": _SAME(Layer("ChannelShuffle", "groups"), decompose=_channel_shuffle),
    "im2col": OP(Layer("Unfold", "kernel_size dilation padding stride"), decompose=_unfold),
    "col2im": OP(Layer("Fold", "output_size kernel_size dilation padding stride"), decompose=_fold),
}

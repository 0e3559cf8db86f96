"""Merge a constant pad into the padding argument of the convolution or pooling that follows it.

    before:  F.conv2d(F.pad(x, (1, 1, 2, 2)), weight)
    after:   F.conv2d(x, weight, padding=(2, 1))

The amounts must be equal on both sides. A convolution needs a pad of zeros, and so does an average pool, which must
also count its own padding. A max pool ignores its padding, so it needs a pad of -inf, or of zeros after a ReLU.
"""

from __future__ import annotations

import math

from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Op, Value, is_literal, traits
from unjit.passes.layout.moves import is_move

_KINDS = tuple(f"aten::{name}{rank}d" for name in ("conv", "avg_pool", "max_pool") for rank in (1, 2, 3))


def fold_pads(method: Method, context: Context) -> int:
    folded = 0
    for op in method.walk(*_KINDS):
        while _fold(op, context):
            folded += 1
    return folded


def _fold(op: Op, context: Context) -> bool:
    name, padded = next(iter(op.args.items()))
    pad = padded.op if isinstance(padded, Value) and padded.only_user and padded.comes_from("aten::pad") else None
    if not is_move(pad) or pad.args["mode"] != "constant" or not is_literal(op.args["padding"]):
        return False
    rank, amounts = int(op.kind[-2]), pad.args["pad"]
    if amounts[::2] != amounts[1::2] or min(amounts, default=-1) < 0 or any(amounts[2 * rank :]):
        return False
    added = (*amounts[::2], *[0] * rank)[:rank][::-1]
    padding = tuple(own + more for own, more in zip(_per_axis(op.args["padding"], rank), added, strict=True))
    fill = pad.args["value"] or 0.0
    if not (fill == 0 if "conv" in op.kind else _pool_takes(op, padding, fill, pad, context)):
        return False
    if context.effects.is_written_between(pad.args["self"], pad, op):
        return False
    op.set(name, pad.args["self"])
    op.set("padding", padding)
    if "count_include_pad" in op.args:
        op.set("count_include_pad", True)
    pad.erase()
    return True


def _per_axis(arg: Arg, rank: int) -> tuple[int, ...]:
    sizes = arg if type(arg) is tuple else (arg,)
    return sizes * rank if len(sizes) == 1 else sizes


def _pool_takes(pool: Op, padding: tuple[int, ...], fill: float, pad: Op, context: Context) -> bool:
    args, rank = pool.args, len(padding)
    if not is_literal(tuple(args.values())[1:]) or args["ceil_mode"]:
        return False
    if any(2 * amount > size for amount, size in zip(padding, _per_axis(args["kernel_size"], rank), strict=True)):
        return False
    if pool.kind == "aten::avg_pool3d":
        return False  # it refuses an input that is smaller than its kernel, whatever the padding
    if "avg" in pool.kind:
        return fill == 0 and (args["count_include_pad"] or not any(_per_axis(args["padding"], rank)))
    if set(_per_axis(args["dilation"], rank)) != {1}:
        return False
    source = pad.args["self"]
    relu = (
        source.op
        if isinstance(source, Value) and source.op and traits.base_of(source.op.kind) in traits.names("relu relu_")
        else None
    )
    return fill == -math.inf or (
        fill == 0 and relu is not None and not context.effects.is_written_between(source, relu, pad)
    )

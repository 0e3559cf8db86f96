"""Packed sequences, which hold a batch's steps without the padding, as rows in time order."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, least, most, product_of
from unjit.passes.ops.record import OP, Result, Trait
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _pack(out: Sequence[Result], x: Node, lengths: Node, batch_first: bool) -> list[Node]:
    x = make.swap(x, 0, 1) if batch_first else x
    steps, count = x.shape[:2]
    require("eq", lengths.shape[0], count)
    lengths = make.bounded(make.cast(lengths, torch.int64), 1, steps)
    before = make.part(make.pad_axis(lengths, 0, (1, 0), "replicate"), 0, 0, count)
    lengths = make.sub(before, make.bounded(make.sub(before, lengths), 0, steps, "lengths that are not in order"))
    is_within = make.binary("lt", make.reshape(make.arange(steps), (steps, 1)), lengths)
    # The model reads its batch size from the first entry of `sizes`, so that entry must not depend on values.
    later = make.reshape(make.reduce("sum", make.cast(is_within, torch.int64), [1]), [steps])
    later = make.part(make.pad_axis(later, 0, (0, 1)), 0, 1, steps)
    sizes = make.concat([make.full([1], count, torch.int64), later], 0)
    longest = least(most(out[1].unknown(0, make.part(lengths, 0, 0, 1)), 1), steps)
    used = make.like("slice", sizes, [longest], spans=(make.Span(0, longest),))
    return [packed(x, is_within, out[0].unknown(0)), used]


def packed(x: Node, is_within: Node, rows: Dim) -> Node:
    flat = make.reshape(is_within, [product_of(is_within.shape)])
    places = make.reshape(Node("nonzero", (flat,), (1, rows), torch.int64), [rows])
    return make.take(make.reshape(x, (flat.shape[0], *x.shape[2:])), 0, places)


def steps_within(batch_sizes: Node) -> Node:
    """A (time, batch) mask of the steps that are within their sequence's length."""
    if batch_sizes.op != "slice" or (sizes := batch_sizes.inputs[0]).op != "concat":
        raise Limit("a sequence that the model has not packed itself")
    first = sizes.inputs[0]
    count = first.inputs[0]["value"] if first.data is None else int(first.data)
    steps = sizes.shape[0] - 1
    return make.binary("lt", make.arange(count), make.reshape(make.part(sizes, 0, 0, steps), (steps, 1)))


def unpacked(data: Node, is_within: Node, fill: float = 0) -> Node:
    seen = make.along("cumsum", make.reshape(make.cast(is_within, torch.int64), [product_of(is_within.shape)]), 0)
    places = make.reshape(make.binary("maximum", make.sub(seen, 1), 0), is_within.shape)
    is_there = make.reshape(is_within, (*is_within.shape, *[1] * (data.rank - 1)))
    return make.where(is_there, make.take(data, 0, places), make.cast(fill, data.dtype))


def _pad(
    out: Sequence[Result], data: Node, batch_sizes: Node, batch_first: bool, fill: float, length: Dim
) -> list[Node]:
    is_within = steps_within(batch_sizes)
    x, length = unpacked(data, is_within, fill), length or batch_sizes.shape[0]
    require("ge", length, batch_sizes.shape[0])
    x = make.part(make.pad_axis(x, 0, (0, most(length - x.shape[0], 0)), value=fill), 0, 0, length)
    lengths = make.reshape(make.reduce("sum", make.cast(is_within, torch.int64), [0]), is_within.shape[1:])
    return [make.swap(x, 0, 1) if batch_first else x, lengths]


RECORDS = {
    "_pack_padded_sequence": OP(Trait.UNEVEN, lower=_pack),
    "_pad_packed_sequence": OP(Trait.UNEVEN, lower=_pad),
}

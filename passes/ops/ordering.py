"""Ops that put elements in order."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.sizes import Dim, product_of
from unjit.passes.ops.record import (
    OP,
    Result,
    Trait,
    axis_of,
    each,
)
from unjit.passes.ops.reductions import reversed_order
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _top(out: Sequence[Result], x: Node, count: Dim, dim: int, largest: bool, *_: Any) -> list[Node]:
    axis, x = axis_of(x, dim), make.with_rank(x, max(x.rank, 1))
    keys = make.cast(x, torch.int32) if x.dtype == torch.bool else x
    places = make.top_k(keys if largest else reversed_order(keys), axis, count)
    return [make.gather(x, axis, places), places]


def _sort(out: Sequence[Result], x: Node, *settings: Any) -> list[Node]:
    dim, is_descending = settings[-2:]
    return _top(out, x, x.shape[dim] if x.rank else 1, dim, is_descending)


def _unique(out: Sequence[Result], x: Node, axis: int | None) -> list[Node]:
    """The unique values, the inverse indices and the counts."""
    count = out[0].unknown(axis or 0)
    shapes = (
        [(count,), (product_of(x.shape),)] if axis is None else [make.with_size(x.shape, axis, count), (x.shape[axis],)]
    )
    nodes = [
        Node("unique", (x,), shape, own.dtype, {"axis": axis, "part": part})
        for part, (own, shape) in enumerate(zip(out, [*shapes, (count,)], strict=False))
    ]
    nodes[1] = make.reshape(nodes[1], x.shape) if axis is None else nodes[1]
    # Torch returns an empty tensor for each result that was not requested.
    return [
        node if own.shape != (0,) or node is nodes[0] else make.full([0], 0, own.dtype)
        for node, own in zip(nodes, out, strict=True)
    ]


_ORDERED = OP(rank=ranks.same, dtype=dtypes.kept_with_indices)

RECORDS = {
    "topk": _ORDERED(lower=_top),
    "sort": _ORDERED(lower=_sort),
    "argsort": _ORDERED(Trait.FRESH, dtype=partial(dtypes.always, torch.int64)),
    **each("_unique _unique2", OP(Trait.UNEVEN, lower=lambda out, x, *_: _unique(out, x, None))),
    "unique_dim": OP(Trait.UNEVEN, lower=lambda out, x, dim, *_: _unique(out, x, axis_of(x, dim))),
    "unique_consecutive": OP(Trait.UNEVEN),
}

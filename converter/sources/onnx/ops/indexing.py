"""Ops that read or write a tensor at given positions, or find positions."""

from __future__ import annotations

import torch

from unjit.converter.runtime import onnx_indexing as support
from unjit.converter.runtime.onnx_movement import gather_along
from unjit.converter.sources.onnx.builder import Builder, Rule, known_number, require
from unjit.converter.sources.onnx.ops.elementwise import in_int64
from unjit.converter.sources.onnx.terms import Node, Term
from unjit.passes.ir import Arg
from unjit.passes.ir.types import TENSOR

_REDUCTIONS = {"add": "sum", "mul": "prod", "max": "amax", "min": "amin", "mean": "mean"}


def _gather(b: Builder, n: Node) -> Arg:
    x, index, axis = n.x, n[1], n.get("axis")
    if index.shape == () and (number := known_number(index)) is not None:
        return b.op("select.int", x, axis, number)
    # An embedding takes no index that counts from the end. So the table's name has to say that it was one, or, where it
    # has none, the model's own input has to be the index.
    is_matrix = x.const is not None and x.rank == 2 and x.dtype.is_floating_point and x.dtype.itemsize > 1
    is_ids = index.value in b.root.methods["forward"].body.params
    is_table = is_matrix and (x.name.endswith("weight") or "emb" in x.name.lower() if x.is_named else is_ids)
    if axis == 0 and is_table and not _has_negatives(index):
        return b.op("embedding", x, index)
    if axis < 0 and x.shape is None:
        return b.call(gather_along, x, index, axis)
    return b.op("index.Tensor", x, (*[None] * (axis if axis >= 0 else axis + x.rank), index))


def _gather_nd(b: Builder, n: Node) -> Arg:
    depth = (n[1].shape or (None,))[-1]
    if n.get("batch_dims") or not isinstance(depth, int) or not depth:
        return b.call(support.gather_nd, n.x, n[1], n.get("batch_dims", 0))
    return b.op("index.Tensor", n.x, tuple(b.op("select.int", n[1], -1, axis) for axis in range(depth)))


def _has_negatives(index: Term) -> bool:
    return index.const is not None and bool((index.const < 0).any())


def _positions(b: Builder, n: Node) -> Arg:
    """Torch's `gather` and `scatter` take no position that counts from the end."""
    index = b.cast(n[1], torch.int64)
    if n[1].const is not None and not _has_negatives(n[1]):
        return index
    return b.op("remainder.Scalar", index, b.size(n.x, n.get("axis")))


def _reduction(n: Node) -> str | None:
    name = n.get("reduction", "none")
    require(name == "none" or name in _REDUCTIONS, f"with the reduction {name}")
    return _REDUCTIONS.get(name)


def _scatter_elements(b: Builder, n: Node) -> Arg:
    args = n.x, n.get("axis"), _positions(b, n), n[2]
    reduction = _reduction(n)
    return b.op("scatter_reduce.two", *args, reduction) if reduction else b.op("scatter.src", *args)


def _non_max_suppression(b: Builder, n: Node) -> Arg:
    limit, overlap, least = (term and b.number(term) for term in map(n.optional, (2, 3, 4)))
    centered = bool(n.get("center_point_box"))
    return b.call(support.non_max_suppression, n[0], n[1], limit or 0, overlap or 0.0, least, centered)


def _non_zero(b: Builder, n: Node) -> Arg:
    require(n.x.shape != (), "of a scalar")
    n.refine([len(n.x.shape) if n.x.shape else None, None])
    return b.op("t", b.op("nonzero", n.x))


def _top_k(b: Builder, n: Node) -> Arg:
    count = n.given("K") or n.given("k")
    assert count
    return b.calls(support.top_k, [TENSOR] * 2, n.x, b.number(count), n.get("axis"), bool(n.get("largest", 1)))


RULES: dict[str, Rule] = {
    "Compress": lambda b, n: b.call(support.compress, n.x, n[1], n.get("axis")),
    "Gather": _gather,
    "GatherElements": lambda b, n: b.op("gather", n.x, n.get("axis"), _positions(b, n)),
    "GatherND": _gather_nd,
    "NonMaxSuppression": _non_max_suppression,
    "NonZero": _non_zero,
    "Scatter": _scatter_elements,
    "ScatterElements": _scatter_elements,
    "ScatterND": lambda b, n: b.call(support.scatter_nd, n.x, n[1], n[2], _reduction(n)),
    "TopK": in_int64(_top_k),
    "Unique": lambda b, n: b.calls(support.unique, [TENSOR] * 4, n.x, n.get("axis"), bool(n.get("sorted"))),
}

"""Attention masks that survive float16, in which their large fills are infinite. In float32 nothing changes."""

from __future__ import annotations

from dataclasses import replace

from unjit.converter.targets.lowering import ops
from unjit.converter.targets.lowering.float16 import is_beyond
from unjit.converter.targets.lowering.graph import Node, in_order

_ABSORBING = -1e30  # a fill from here down leaves nothing of the score that it is added to


def guarded_product(node: Node) -> Node | None:
    """The zeros of `(1 - mask) * lowest` would be NaN."""
    for x, factor in (node.inputs, node.inputs[::-1]):
        if factor.data is not None and is_beyond(factor.data) and not node.attrs:
            return ops.where(ops.binary("eq", x, 0), ops.cast(0, x.dtype), replace(node, attrs={"is_guarded": True}))
    return None


def has_large_fill(x: Node) -> bool:
    nodes = in_order([x], skip=lambda node: node.op in ("matmul", "linear", "conv"))
    return any(node.data is not None and is_beyond(node.data) and node.data.min() < 0 for node in nodes)


def with_uniform_rows(x: Node, axis: int) -> Node | None:
    """The scores for a softmax, with zeros in a row that is masked whole: in float32 it is uniform, in float16 NaN.

    The work is done on the mask, which is the smaller. None if the scores are not masked in one of the usual ways.
    """
    zero = ops.cast(0, x.dtype)
    if x.op not in ("add", "where") or sum(map(has_large_fill, x.inputs[-2:])) != 1:
        return None
    scores, fill = sorted(x.inputs[-2:], key=has_large_fill)
    if x.op == "add":
        top = ops.reduce("amax", fill, [axis])
        is_dead = ops.cast(ops.binary("le", top, _ABSORBING), x.dtype)
        is_lifted = ops.binary("gt", ops.mul(ops.cast(ops.binary("ge", fill, top), x.dtype), is_dead), 0)
        return ops.add(ops.mul(scores, ops.sub(1, is_dead)), ops.where(is_lifted, zero, fill))
    if fill.data is None or fill.data.numel() > 1:
        return None
    fills_where_true, truths = x.inputs[1] is fill, ops.cast(x.inputs[0], x.dtype)
    is_dead = ops.reduce("amin", truths if fills_where_true else ops.sub(1, truths), [axis])
    lifted = ops.where(ops.binary("gt", is_dead, 0), zero, fill)
    return ops.where(x.inputs[0], *((lifted, scores) if fills_where_true else (scores, lifted)))

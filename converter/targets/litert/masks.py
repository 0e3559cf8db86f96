"""Attention masks that survive float16, in which their large fills are infinite. In float32 nothing changes."""

from __future__ import annotations

from dataclasses import replace

from unjit.passes.fitting.float16 import is_beyond
from unjit.passes.small import make
from unjit.passes.small.graph import Node, in_order

_ABSORBING = -1e30  # adding a fill this low erases the score entirely


def guarded_product(node: Node) -> Node | None:
    """Keep the zeros of `(1 - mask) * lowest`, which would be NaN where float16 makes `lowest` infinite."""
    for x, factor in (node.inputs, node.inputs[::-1]):
        if factor.data is not None and is_beyond(factor.data) and not node.attrs:
            return make.where(make.binary("eq", x, 0), make.cast(0, x.dtype), replace(node, attrs={"is_guarded": True}))
    return None


def has_large_fill(x: Node) -> bool:
    nodes = in_order([x], skip=lambda node: node.op in ("matmul", "linear", "conv"))
    return any(node.data is not None and is_beyond(node.data) and node.data.min() < 0 for node in nodes)


def with_uniform_rows(x: Node, axis: int) -> Node | None:
    """The scores for a softmax, with zeros in each fully masked row.

    Such a row is uniform in float32, but would be NaN in float16.

    The work is done on the mask, which is the smaller. None if the scores are not masked in one of the usual ways.
    """
    zero = make.cast(0, x.dtype)
    if x.op not in ("add", "where") or sum(map(has_large_fill, x.inputs[-2:])) != 1:
        return None
    scores, fill = sorted(x.inputs[-2:], key=has_large_fill)
    if x.op == "add":
        top = make.reduce("amax", fill, [axis])
        is_dead = make.cast(make.binary("le", top, _ABSORBING), x.dtype)
        is_lifted = make.binary("gt", make.mul(make.cast(make.binary("ge", fill, top), x.dtype), is_dead), 0)
        return make.add(make.mul(scores, make.sub(1, is_dead)), make.where(is_lifted, zero, fill))
    if fill.data is None or fill.data.numel() > 1:
        return None
    fills_where_true, truths = x.inputs[1] is fill, make.cast(x.inputs[0], x.dtype)
    is_dead = make.reduce("amin", truths if fills_where_true else make.sub(1, truths), [axis])
    lifted = make.where(make.binary("gt", is_dead, 0), zero, fill)
    return make.where(x.inputs[0], *((lifted, scores) if fills_where_true else (scores, lifted)))

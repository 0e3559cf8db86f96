"""Compute a repeated expression only once.

    before:  (x - x.mean()) / (x - x.mean()).norm()
    after:   centered = x - x.mean();  centered / centered.norm()

Two ops are not merged if an input is written between them, if either result is written to, or if the caller would get
one tensor instead of two. Layers stay, since two dropouts differ in training. A repeated view or single arithmetic op
on numbers is free, and merging it would add a variable, so it is merged only as part of a larger expression. In a
scripted program, arithmetic on numbers stays as its author wrote it.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Hashable

from unjit.passes.analysis.effects import LAYOUT
from unjit.passes.context import Context
from unjit.passes.ir import Block, Method, Op, Value, identity, map_leaves, traits
from unjit.passes.ir.types import TENSOR


def merge_duplicates(method: Method, context: Context) -> int:
    return _merge_in(method.body, ChainMap(), {}, context)


def _merge_in(block: Block, seen: ChainMap[Hashable, Op], twins: dict[Value, Value], context: Context) -> int:
    """`twins` holds the duplicates that were left in place, each with its original."""
    merged = 0
    for op in block.ops:
        for inner in op.blocks:
            merged += _merge_in(inner, ChainMap() if op.kind == "prim::With" else seen.new_child(), twins, context)
        if not _is_repeatable(op) or not (context.program.traced or op.results[0].type == TENSOR):
            continue
        args = map_leaves(
            tuple(op.args.values()), lambda leaf: twins.get(leaf, leaf) if isinstance(leaf, Value) else leaf
        )
        key = op.kind, tuple(map(repr, args[1:])) if op.kind == LAYOUT else None, identity(args)
        first = seen.get(key)
        if first is None or not _gives_the_same(first, op, context):
            seen[key] = op
        elif _is_cheap(op) and not (op.results[0].type != TENSOR and any(value in twins for value in op.operands)):
            twins.update(zip(op.results, first.results, strict=True))
        elif _may_share(first, op, context):
            for pair in zip(first.results, op.results, strict=True):
                context.effects.join(*pair)
            op.replace_with(*first.results)
            merged += 1
    return merged


def _is_repeatable(op: Op) -> bool:
    if op.layer or not op.results or not op.args or "empty" in op.kind:
        return False
    return op.kind == LAYOUT or (traits.is_trusted(op.kind) and traits.base_of(op.kind) not in traits.DROPOUTS)


def _is_cheap(op: Op) -> bool:
    if op.kind == LAYOUT:
        return not op.args["layout"].copies
    if traits.is_size_query(op.kind):
        return False  # merged, since people do keep a size in a variable: `batch = x.size(0)`
    return not traits.is_dispatched(op.kind) or traits.is_view(op.kind)


def _gives_the_same(first: Op, second: Op, context: Context) -> bool:
    effects, operands = context.effects, tuple(second.operands)
    if effects.has_effect(second) or effects.is_reshaped(operands):
        return False
    if traits.is_size_query(second.kind):
        return not effects.is_written(tuple(first.results))
    if effects.is_written((*first.results, *second.results)):
        return False
    return not effects.is_written(operands) or not effects.is_written_between(operands, first, second)


def _may_share(first: Op, second: Op, context: Context) -> bool:
    effects = context.effects
    if effects.is_written((*first.results, *second.results)):
        return False
    return not (effects.is_exposed(tuple(first.results)) and effects.is_exposed(tuple(second.results)))

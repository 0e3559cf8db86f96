"""Several sizes of one tensor, read at once: `batch, channels, _, _ = x.shape`."""

from __future__ import annotations

import ast
from collections import defaultdict

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.expressions import Expressions
from unjit.passes.ir import Attribute, Op, Value


def find_shape_reads(ops: list[Op]) -> dict[Op, list[Op]]:
    """The groups of sizes that are worth unpacking together, by their first op."""
    reads: defaultdict[tuple[Value | Attribute, bool, int], list[Op]] = defaultdict(list)
    branches = 0  # a branch may return early when an axis is missing, so no read moves above one
    for op in ops:
        branches += bool(op.blocks)
        tensor, dim = op.args.get("self"), op.args.get("dim")
        if op.kind == "aten::size.int" and isinstance(tensor, (Value, Attribute)) and isinstance(dim, int):
            reads[tensor, dim < 0 and not _rank(tensor), 0 if _rank(tensor) else branches].append(op)
    return {
        group[0]: group
        for group in reads.values()
        if len({op.args["dim"] for op in group}) > 1 and any(op.result.name or not _is_read_at_once(op) for op in group)
    }


def _rank(tensor: Value | Attribute) -> int | None:
    return tensor.rank if isinstance(tensor, Value) else tensor.value.dim()


def _is_read_at_once(op: Op) -> bool:
    """Whether a size has one reader, which comes before any further work on tensors."""
    following = op.next
    while following and following is not op.result.only_user and not any(r.type.is_mutable for r in following.results):
        following = following.next
    return following is op.result.only_user


def unpack_shape(reads: list[Op], writer: Expressions) -> ast.stmt:
    tensor = reads[0].args["self"]
    rank = _rank(tensor)
    axes: dict[int, Value] = {}
    for op in reads:
        first = axes.setdefault(op.args["dim"] % rank if rank else op.args["dim"], op.result)
        writer.ids[op.result] = writer.variable(first).id
    shape = syntax.attribute(writer.express(tensor), "shape")
    low, high = (0, rank) if rank else (min(axes), max(axes) + 1)
    if not rank:
        shape = syntax.subscript(shape, ast.Slice(*(syntax.literal(bound) if bound else None for bound in (low, high))))
    targets = [writer.variable(axes[axis]) if axis in axes else ast.Name("_") for axis in range(low, high)]
    return syntax.assign(syntax.tuple_of(targets), shape)

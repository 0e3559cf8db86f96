"""A chain of slices, selections and new axes, as one index expression."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from unjit.converter.emitter import syntax
from unjit.converter.emitter.spelling.spell import Express
from unjit.passes.ir import Arg, Op, Value

STEPS = ("aten::slice.Tensor", "aten::select.int", "aten::unsqueeze")


@dataclass
class Index:
    """`base[items]`, where an item is the op that it stands for, or None for `:`."""

    base: Arg
    from_end: bool  # the items follow an ellipsis, and are listed last axis first
    items: list[Op | None] = field(default_factory=list)

    @property
    def ops(self) -> list[Op]:
        return [op for op in self.items if op]

    def take(self, op: Op) -> bool:
        """Add the op, if it acts on an axis that the items so far leave whole."""
        dim = op.args["dim"]
        if not isinstance(dim, int) or (dim < 0) != self.from_end:
            return False
        axis = -1 - dim if self.from_end else dim
        kept = [i for i, item in enumerate(self.items) if not item or item.kind != "aten::select.int"]
        if axis >= len(kept):
            self.items += [*[None] * (axis - len(kept)), op]
        elif self.items[kept[axis]] is None and op.kind != "aten::unsqueeze":
            self.items[kept[axis]] = op
        else:
            return False
        return True

    def express(self, express: Express) -> ast.expr:
        items = list(self.items)
        while len(items) > 1 and _is_whole(items[-1]):
            items.pop()
        nodes = [_item(op, express) for op in items]
        leading = next((count for count, op in enumerate(items) if not _is_whole(op)), 0)
        axes = sum(not op or op.kind != "aten::unsqueeze" for op in items)
        if self.from_end:
            nodes = [ast.Constant(...), *reversed(nodes)]
        elif leading >= 3 and isinstance(self.base, Value) and self.base.rank == axes:
            nodes[:leading] = [ast.Constant(...)]
        return syntax.subscript(express(self.base), syntax.one_or_tuple(nodes))


def find_indexes(ops: list[Op], barriers: set[Op]) -> dict[Op, Index]:
    """The index expressions in a block, by the op that ends each. `barriers` change a tensor's shape in place."""
    found: dict[Op, Index] = {}
    open_ended: set[Op] = set()
    for op in ops:
        if op in barriers:
            open_ended.clear()
        if op.kind not in STEPS or not isinstance(op.args["dim"], int):
            continue
        source = op.args["self"]
        before = source.op if isinstance(source, Value) and source.only_user is op else None
        if before and before in open_ended and found[before].take(op):
            found[op] = found.pop(before)
        else:
            found[op] = Index(source, from_end=op.args["dim"] < 0)
            found[op].take(op)
        open_ended.add(op)
    return {op: index for op, index in found.items() if len(index.ops) > 1 or op.kind != "aten::unsqueeze"}


def tensor_index(indices: Arg, express: Express) -> ast.expr:
    """The subscript for `aten::index` and `aten::index_put_`."""
    items: list[ast.expr] = [ast.Slice() if index is None else express(index) for index in indices]
    return syntax.one_or_tuple(items)


def _is_whole(op: Op | None) -> bool:
    return op is None or (
        op.kind == "aten::slice.Tensor" and (op.args["start"], op.args["end"], op.args["step"]) == (None, None, 1)
    )


def _item(op: Op | None, express: Express) -> ast.expr:
    if op is None:
        return ast.Slice()
    if op.kind == "aten::unsqueeze":
        return ast.Constant(None)
    if op.kind == "aten::select.int":
        return express(op.args["index"])
    bounds = op.args["start"], op.args["end"], None if op.args["step"] == 1 else op.args["step"]
    return ast.Slice(*(None if bound is None else express(bound) for bound in bounds))

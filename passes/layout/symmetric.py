"""Recognise symmetric padding (a mirror that repeats the edge) that is written as slices, flips and `cat`.

    before:  torch.cat([x[:2].flip(0), x, x[-1:].flip(0)])
    after:   one symmetric pad by (2, 1), which can join a chain

Torch has no pad mode for this. `x` must not change between the slices and the `cat`, and the borders must have no other
reader.
"""

from __future__ import annotations

from unjit.passes.analysis.effects import LAYOUT
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Op, Value, is_literal
from unjit.passes.layout.form import Layout
from unjit.passes.layout.steps import Pad


def recognize_symmetric_pads(method: Method, context: Context) -> int:
    found = 0
    for cat in method.walk("aten::cat", "aten::concat", "aten::concatenate"):
        parts, dim = cat.args["tensors"], cat.args["dim"]
        if type(parts) is not tuple or type(dim) is not int or len(parts) not in (2, 3):
            continue
        if any(isinstance(part, Value) and part.comes_from("aten::flip", "aten::slice.Tensor") for part in parts):
            found += any(_rewrite(cat, middle, context) for middle in ((1,) if len(parts) == 3 else (0, 1)))
    return found


def _rewrite(cat: Op, middle: int, context: Context) -> bool:
    parts = cat.args["tensors"]
    source = parts[middle]
    borders = {index < middle: _ops_between(source, part) for index, part in enumerate(parts) if index != middle}
    if not all(borders.values()) or not any(op.kind == "aten::flip" for ops in borders.values() for op in ops):
        return False
    rank = context.shapes.rank(source)
    axis = _from_end(cat.args["dim"], rank)
    widths = {at_front: _width(ops, axis, rank, at_front) for at_front, ops in borders.items()}
    if axis >= 0 or not all(widths.values()):
        return False
    if any(context.effects.is_written_between(source, ops[0], cat) for ops in borders.values()):
        return False
    pad = Pad(axis, widths.get(True, 0), widths.get(False, 0), "symmetric")
    cat.become(LAYOUT, {"self": source, "layout": Layout(rank, steps=(pad,), memory="pad")})
    for ops in borders.values():
        for op in reversed(ops):
            op.erase()
    return True


def _from_end(dim: int, rank: int | None) -> int:
    return dim - rank if rank is not None and dim >= 0 else dim


def _ops_between(source: Arg, part: Arg) -> list[Op]:
    """The slices and flips that make the part from the source, in order. Empty if there is anything else."""
    ops: list[Op] = []
    while part is not source:
        if not (isinstance(part, Value) and part.op and part.comes_from("aten::flip", "aten::slice.Tensor")):
            return []
        if part.use_count > 1 or not is_literal(tuple(part.op.args.values())[1:]):
            return []
        ops.insert(0, part.op)
        part = part.op.args["self"]
    return ops


def _width(ops: list[Op], axis: int, rank: int | None, at_front: bool) -> int:
    """The width of the border that the ops mirror at this end of the source, or 0 if they do something else."""
    width, flipped = 0, False
    for op in ops:
        if op.kind == "aten::flip":
            if [_from_end(dim, rank) for dim in op.args["dims"]] != [axis]:
                return 0
            flipped = not flipped
            continue
        start, stop, step = op.args["start"] or 0, op.args["end"], op.args["step"]
        if (start, stop, step) == (0, None, 1):
            continue
        if width or step != 1 or _from_end(op.args["dim"], rank) != axis:
            return 0
        width = (stop or 0) * (start == 0) if at_front != flipped else -start * (stop is None)
        if width <= 0:
            return 0
    return width if flipped or width == 1 else 0

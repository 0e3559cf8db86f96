"""Merge consecutive reshapes into one.

    before:  x.unsqueeze(1).view(b, 4, -1).reshape(b, -1),  x.unsqueeze(2).squeeze(2)
    after:   x.reshape(b, -1),                              x

If the first op is a `reshape` or `flatten`, it may copy. It is then merged only if its input is contiguous or no later
code can tell a copy from a view.
"""

from __future__ import annotations

from unjit.passes.analysis.strides import Demand, Demands, is_contiguous
from unjit.passes.context import Context
from unjit.passes.ir import Method, Op, Value
from unjit.passes.ir.schemas import bind

_VIEWS = ("aten::view", "aten::unsqueeze", "aten::squeeze", "aten::squeeze.dim", "aten::unflatten.int")
_MAY_COPY = ("aten::reshape", "aten::flatten.using_ints")


def merge_reshapes(method: Method, context: Context) -> int:
    demands = Demands(method, context)
    merged = 0
    for op in method.walk("aten::view", "aten::reshape", "aten::squeeze.dim", "aten::unsqueeze", "aten::select.int"):
        middle = op.args["self"]
        if not (isinstance(middle, Value) and middle.only_user and middle.op) or middle.op.layer or op.layer:
            continue
        if not middle.comes_from(*_VIEWS, *_MAY_COPY, "aten::select.int") or context.effects.is_reshaped(middle):
            continue
        first = middle.op
        if _undoes(op, first, context):
            op.replace_with(first.args["self"])
        elif kind := _merged_kind(op, first, demands, context):
            op.become(kind, bind(kind, first.args["self"], list(op.args.values())[1]))
        else:
            continue
        first.erase()
        merged += 1
    return merged


def _undoes(second: Op, first: Op, context: Context) -> bool:
    """Whether one op adds an axis of size 1 and the other removes that axis."""
    added, removed = (first, second) if first.kind == "aten::unsqueeze" else (second, first)
    if added.kind != "aten::unsqueeze" or removed.kind not in ("aten::squeeze.dim", "aten::select.int"):
        return False
    dim = added.args["dim"]
    if type(dim) is not int or dim != removed.args["dim"] or removed.args.get("index", 0) not in (0, -1):
        return False
    if added is first:
        return True
    # Removing an axis and adding it back changes its stride, and torch infers an image's memory format from strides.
    sizes = context.shapes.sizes(first.args["self"]) or ()
    return -len(sizes) <= dim < len(sizes) and sizes[dim] == 1 and (dim == 0 or len(sizes) not in (4, 5))


def _merged_kind(second: Op, first: Op, demands: Demands, context: Context) -> str | None:
    if second.kind not in ("aten::view", "aten::reshape") or first.kind == "aten::select.int":
        return None
    if first.kind in _VIEWS or is_contiguous(first.args["self"]):
        return second.kind
    is_hidden = context.effects.is_private(second.result) and demands.of(second.result) is Demand.NONE
    flattens = type(sizes := list(second.args.values())[1]) is tuple and len(sizes) == 1
    return "aten::reshape" if is_hidden or (flattens and second.kind == "aten::reshape") else None

"""Sequences, which are lists that nothing changes, and optional values."""

from __future__ import annotations

import torch

from unjit.converter.sources.onnx.builder import Builder, Rule, literals, require
from unjit.converter.sources.onnx.sizes import whole_numbers
from unjit.converter.sources.onnx.terms import Node, Term, innermost, reshaped
from unjit.passes.ir import Arg
from unjit.passes.ir.types import BOOL, INT, TENSOR, list_of

_LIST = list_of(TENSOR)


def _at(b: Builder, n: Node) -> Arg:
    position = b.number(n[1])
    if n.x.parts and isinstance(position, int) and -len(n.x.parts) <= position < len(n.x.parts):
        return n.x.parts[position]
    return b.op("__getitem__.t", n.x, position)


def _length(b: Builder, n: Node) -> Term:
    return whole_numbers((b.op("len.t", n.x, type=INT) if n.x.parts is None else len(n.x.parts),), ())


def _insert(b: Builder, n: Node) -> Arg:
    if n.x.parts == ():  # inference knows no shape for the items of an empty sequence
        n.types[0] = reshaped(n.types[0], n[1].shape)
    added = Term(n.types[0], parts=(n[1],))
    if not n.optional(2):
        is_known = n.x.parts is not None
        return Term(n.types[0], parts=(*(n.x.parts or ()), n[1])) if is_known else b.op("add.t", n.x, added, type=_LIST)
    position = b.number(n[2])
    before, after = b.op("slice.t", n.x, None, position, type=_LIST), b.op("slice.t", n.x, position, type=_LIST)
    return b.op("add.t", b.op("add.t", before, added, type=_LIST), after, type=_LIST)


def _erase(b: Builder, n: Node) -> Arg:
    position = b.number(n[1]) if n.optional(1) else -1
    after = b.op("slice.t", b.op("slice.t", n.x, position, type=_LIST), 1, type=_LIST)
    return b.op("add.t", b.op("slice.t", n.x, None, position, type=_LIST), after, type=_LIST)


def _split(b: Builder, n: Node) -> Arg:
    axis, given = n.get("axis"), n.optional(1)
    if given and given.rank:
        parts = b.op("split_with_sizes", n.x, b.listed(given), axis, type=_LIST)
    elif given or n.get("keepdims"):
        parts = b.op("split.Tensor", n.x, b.number(given) if given else 1, axis, type=_LIST)
    else:
        parts = b.op("unbind.int", n.x, axis, type=_LIST)
    if not (given and given.rank and (sizes := literals(given))):
        return parts
    pieces = b.prim("Unpack", [TENSOR] * len(sizes), self=parts)
    return Term(n.types[0], parts=tuple(Term(innermost(n.types[0]), piece) for piece in pieces))


def _concat(b: Builder, n: Node) -> Arg:
    return b.op("stack" if n.get("new_axis") else "cat", n.x.parts or n.x, n.get("axis"))


def _has_element(b: Builder, n: Node) -> Term:
    is_optional = n.operands and n.x.type.HasField("optional_type")
    answer = b.op("__isnot__", n.x, None, type=BOOL) if is_optional else bool(n.operands)
    return whole_numbers((answer,), (), torch.bool)


def _optional(b: Builder, n: Node) -> Arg:
    require(n.operands, "that is empty")
    return b.owned(n.x)


RULES: dict[str, Rule] = {
    "ConcatFromSequence": _concat,
    "Optional": _optional,
    "OptionalGetElement": lambda b, n: b.owned(n.x),
    "OptionalHasElement": _has_element,
    "SequenceAt": _at,
    "SequenceConstruct": lambda _, n: Term(n.types[0], parts=tuple(n.operands)),
    "SequenceEmpty": lambda _, n: Term(n.types[0], parts=()),
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
    "SplitToSequence": _split,
}

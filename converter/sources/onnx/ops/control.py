"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable

import torch
from onnx import TypeProto

from unjit.converter.runtime.onnx_movement import stack_steps
from unjit.converter.sources.onnx.builder import Builder, Rule, require
from unjit.converter.sources.onnx.sizes import whole_numbers
from unjit.converter.sources.onnx.terms import Node, Term, innermost, ir_type, reshaped, shape_of
from unjit.passes.ir import Arg, Op, Value
from unjit.passes.ir.types import INT, TENSOR, list_of

_ENDLESS = 2**63 - 1  # the trips of a `while`
_Turn = Callable[[Value, list[Term]], list[Term]]  # gives whether to go on, the carried values, and its other results


def _either(first: TypeProto, second: TypeProto) -> TypeProto:
    """What holds for a value that has one of the two types."""
    ours, theirs = shape_of(innermost(first)), shape_of(innermost(second))
    if ours is None or theirs is None or len(ours) != len(theirs):
        return reshaped(first, None)
    return reshaped(first, [size if size == other else None for size, other in zip(ours, theirs, strict=True)])


def _if(b: Builder, n: Node) -> list[Term]:
    condition, branches = b.number(n.x), [n.get("then_branch"), n.get("else_branch")]
    if not isinstance(condition, Value):
        return branches[not condition].run([])
    op = b.add(Op("prim::If", {"condition": condition}, []))
    results = []
    for branch in branches:
        with b.inside(block := op.add_block()):
            results.append(branch.run([]))
            block.results = [b.owned(term) for term in results[-1]]
    require(len(results[0]) == len(results[1]) == len(n.types), "whose branches give different numbers of results")
    types = [_either(first.type, second.type) for first, second in zip(*results, strict=True)]
    op.results = [Value(op, ir_type(type)) for type in types]
    return list(map(Term, types, op.results))


def _loop(b: Builder, n: Node) -> list[Term]:
    limit, start, initial = n.optional(0), n.optional(1), [n[index] for index in range(2, len(n.inputs))]
    trips, count = limit and b.number(limit), len(n.get("body").proto.output) - 1 - len(initial)

    def turn(index: Value, carried: list[Term]) -> list[Term]:
        return n.get("body").run([whole_numbers((index,), ()), Term.of(torch.tensor(True)), *carried])

    return _repeated(b, None if trips == _ENDLESS else trips, b.number(start) if start else True, initial, count, turn)


def _scan(b: Builder, n: Node) -> list[Term]:
    require(n.version > 8, "of opset 8")
    first = len(n.operands) - n.required("num_scan_inputs")
    initial, scanned, count = n.operands[:first], n.operands[first:], len(n.types) - first
    axes, backwards = (n.get(f"scan_input_{name}") or [0] * len(scanned) for name in ("axes", "directions"))

    def item(x: Term, axis: int, is_backwards: int, index: Value) -> Term:
        shape = x.shape and [size for at, size in enumerate(x.dims) if at != axis % x.rank]
        place = b.op("sub.int", -1, index, type=INT) if is_backwards else index
        return Term(reshaped(x.type, shape), b.op("select.int", x, axis, place))

    def turn(index: Value, carried: list[Term]) -> list[Term]:
        items = [item(*each, index) for each in zip(scanned, axes, backwards, strict=True)]
        return [Term.of(torch.tensor(True)), *n.get("body").run([*carried, *items])]

    results = _repeated(b, b.size(scanned[0], axes[0]), True, initial, count, turn)
    layouts = (n.get(f"scan_output_{name}") or [0] * count for name in ("axes", "directions"))
    for at, (axis, is_backwards) in enumerate(zip(*layouts, strict=True), first):
        steps, shape = results[at], list(results[at].shape or ())
        value = b.op("flip", steps, (0,)) if is_backwards else b.arg(steps)
        if axis and shape:
            shape.insert(axis % len(shape), shape.pop(0))
        results[at] = Term(reshaped(steps.type, shape or None), b.op("movedim.int", value, 0, axis) if axis else value)
    return results


def _repeated(b: Builder, trips: Arg, condition: Arg, initial: list[Term], count: int, turn: _Turn) -> list[Term]:
    """The last carried values, and then the stacks of the `count` further results that each turn gives."""
    args = {"trips": trips, "condition": condition, "carried": tuple(map(b.owned, initial))}
    lists = [b.prim("ListConstruct", [list_of(TENSOR)], items=())[0] for _ in range(count)]
    op = b.add(Op("prim::Loop", args, []))
    types = [term.type for term in initial]
    if any(term.parts == () for term in initial):  # only a trip shows what an empty sequence will hold
        results = _body(b, turn, op, initial, lists)
        types = [(first if term.parts == () else term).type for term, first in zip(initial, results, strict=False)]
        op.blocks.pop().clear()
    while True:  # until nothing is assumed of a carried value that a trip may change
        results = _body(b, turn, op, [Term(type) for type in types], lists)
        widened = [_either(type, term.type) for type, term in zip(types, results, strict=False)]
        if widened == types:
            break
        types = widened
        op.blocks.pop().clear()
    op.results = [Value(op, ir_type(type)) for type in types]
    stacked = [_stacked(b, steps, step) for steps, step in zip(lists, results[len(types) :], strict=True)]
    return [*map(Term, types, op.results), *stacked]


def _body(b: Builder, turn: _Turn, op: Op, before: list[Term], lists: list[Value]) -> list[Term]:
    block = op.add_block()
    b.non_negative.add(index := block.add_param(INT))
    params = [Term(term.type, block.add_param(ir_type(term.type))) for term in before]
    carried = [term if term.parts == () else param for term, param in zip(before, params, strict=True)]
    with b.inside(block):
        again, *results = turn(index, carried)
        for steps, step in zip(lists, results[len(before) :], strict=True):
            b.op("append.t", steps, step, type=steps.type)
        block.results = [b.number(again), *map(b.owned, results[: len(before)])]
    return results


def _stacked(b: Builder, steps: Value, step: Term) -> Term:
    fixed = [size if isinstance(size, int) else None for size in step.shape or ()]
    stacked = b.call(stack_steps, steps, (0, *(size or 0 for size in fixed)), step.dtype)
    return Term(reshaped(step.type, None if step.shape is None else [None, *fixed]), stacked)


RULES: dict[str, Rule] = {"If": _if, "Loop": _loop, "Scan": _scan}

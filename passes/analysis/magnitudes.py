"""How large a program's numbers can get, and so which of its ops on ints can overflow.

An int that a caller passes or a tensor holds can be anything. Sizes, lengths and loop trip counts are assumed to be
below 2**31. So are a product of different sizes of one tensor, and a running sum of such counts.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

import torch

from unjit.passes.analysis.effects import SMALL
from unjit.passes.analysis.forms.network import COMPLEX, FLOATING, UNUSUAL
from unjit.passes.analysis.intervals import INT64, Interval, around, result_of
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Value, builtins, leaves, traits
from unjit.passes.ir.types import Instance, Type

COUNT = Interval(0, 2**31)
_ANY_FLOAT = Interval(-(2**80), 2**80)
_FROM_FLOAT = Interval(INT64.low + 1024, INT64.high - 1023)  # float64 values near 2**63 are 1024 apart
_MOST_CHANGES = 6
_KEEP = ("Float", "Int", "floor", "ceil", "round", "sorted", "Size")
_KEYS = ("idx", "i", "n", "start", "end", "step")

_Node: TypeAlias = Value | Attribute


class _Flow(NamedTuple):
    """How a number is computed: by the arithmetic op `name` on the sources, or without a name as any one of them."""

    sources: tuple[Any, ...]  # nodes and intervals
    name: str = ""


def name_of(op: Op) -> str:
    return traits.base_of(op.kind).partition("::")[2]


class Magnitudes:
    """The bounds of each number in a program. A container's bounds cover all the numbers in it."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._flows: dict[_Node, _Flow] = {}
        self._bounds: dict[_Node, Interval] = {}

    def of(self, arg: Arg) -> Interval:
        if not isinstance(arg, (Value, Attribute)):
            return around(*(map(self.of, arg) if type(arg) is tuple and arg else list(_stored(arg)) or [COUNT]))
        if arg not in self._flows:
            self._settle(self._unsettled(arg))
        return self._bounds.get(arg, Interval(0, 0))

    def overflows(self, op: Op) -> bool:
        """Whether an arithmetic op whose result is, or may be, an int can leave the range of int64."""
        if op.result.type.name == "number" and not all(map(self._may_be_whole, op.args.values())):
            return False
        bounds = _apply(_arithmetic_of(op), [self.of(arg) for arg in op.args.values()])
        return bounds is None or not INT64.holds(bounds)

    def _may_be_whole(self, arg: Arg) -> bool:
        op = arg.op if isinstance(arg, Value) and arg.type.name == "number" else None
        if op and name_of(op) in ("item", "ScalarImplicit"):
            return not self._context.shapes.dtypes(op.operands[0]) <= FLOATING | COMPLEX
        if op and builtins.is_builtin(op.kind) and name_of(op) in ("add", "sub", "mul", "neg", "abs", "div"):
            return name_of(op) != "div" and all(map(self._may_be_whole, op.args.values()))
        return not isinstance(arg, float) and getattr(arg, "type", None) != Type("float")

    def _unsettled(self, first: _Node) -> list[_Node]:
        """The new nodes that this one depends on, sources first."""
        order: list[_Node] = []
        stack: list[tuple[_Node, bool]] = [(first, False)]
        while stack:
            node, is_done = stack.pop()
            if is_done:
                order.append(node)
            elif node not in self._flows:
                self._flows[node] = self._flow(node)
                stack += [(node, True), *((source, False) for source in self._nodes_before(node))]
        return order

    def _nodes_before(self, node: _Node) -> list[_Node]:
        return [source for source in self._flows[node].sources if not isinstance(source, Interval)]

    def _settle(self, nodes: list[_Node]) -> None:
        changes: Counter[_Node] = Counter()
        is_changing = True
        while is_changing:
            is_changing = False
            for node in nodes:
                old, new = self._bounds.get(node), self._evaluate(node, is_repeated=changes[node] > 0)
                if new is not None and not (old and old.holds(new)):
                    changes[node] += 1
                    limit = _limit(node.type)
                    new = around(new, old or new)
                    is_known = limit.holds(new) and changes[node] <= _MOST_CHANGES
                    self._bounds[node] = new if is_known else limit
                    is_changing |= self._bounds[node] != old

    def _evaluate(self, node: _Node, *, is_repeated: bool) -> Interval | None:
        sources, name = self._flows[node]
        given = [source if isinstance(source, Interval) else self._bounds.get(source) for source in sources]
        known = [bounds for bounds in given if bounds is not None]
        if not known or (name and len(known) < len(given)):
            return None
        if not name:
            return around(*known)
        if name == "Int":
            return known[0] if _FROM_FLOAT.holds(known[0]) else _FROM_FLOAT
        if name in ("add", "sub") and is_repeated:
            for total, step in ((0, 1), (1, 0)) if name == "add" else ((0, 1),):
                is_tally = self._depends(sources[total], node) and not self._depends(sources[step], node)
                if is_tally and known[step].magnitude <= COUNT.high:
                    low, high = known[step] if name == "add" else (-known[step].high, -known[step].low)
                    reach = Interval(-COUNT.high * (low < 0), COUNT.high * (high > 0))
                    return around(known[total], reach)
        return _apply(name, known) or _ANY_FLOAT

    def _depends(self, source: Any, on: _Node) -> bool:
        seen, waiting = set(), [] if isinstance(source, Interval) else [source]
        while waiting:
            if (node := waiting.pop()) is on:
                return True
            if node not in seen:
                seen.add(node)
                waiting += self._nodes_before(node)
        return False

    def _flow(self, node: _Node) -> _Flow:
        if isinstance(node, Attribute):
            args, name = [*_stored(node.value), *self._assigned[node]], ""
        elif isinstance(node.origin, Block):
            args, name = self._given(node, node.origin), ""
        else:
            args, name = self._made(node, node.origin)
        if not name and node.type.is_mutable and self._context.effects.is_written(node):
            args += (
                op.args[key] for op, key in self._insertions if self._context.effects.may_alias(op.operands[0], node)
            )
        return _Flow(tuple(_sources(args)), name)

    def _given(self, param: Value, block: Block) -> list[Any]:
        owner, index = block.owner, block.params.index(param)
        if isinstance(owner, Method):
            name = owner.keywords[index]
            calls = self._context.calls_of(owner)
            return [_ANY_FLOAT] if owner in self._entries else [call.args.get(name, _ANY_FLOAT) for call in calls]
        if owner.kind != "prim::Loop":
            return [_ANY_FLOAT]
        return [owner.args["carried"][index - 1], block.results[index]] if index else [COUNT]

    def _made(self, value: Value, op: Op) -> tuple[list[Any], str]:
        index, name, args = op.results.index(value), name_of(op), list(op.args.values())
        if isinstance(op.callee, Method):
            return [op.callee.body.results[index]], ""
        if op.kind == "prim::Loop":
            return [op.blocks[0].params[index + 1]], ""
        if op.blocks:
            return [block.results[index] for block in op.blocks], ""
        if traits.is_size_query(op.kind) or name in ("len", "stride") or value.type.name == "bool":
            return [COUNT], ""
        if op.kind == "prim::Uninitialized":
            return [], ""
        if op.kind == SMALL:
            return args, ""
        if name in ("Int", "item", "IntImplicit", "ScalarImplicit") and not builtins.is_builtin(op.kind):
            return [self._held_by(args[0])], ""
        is_move = op.kind in ("prim::Unpack", "prim::GetAttr") or op.kind.endswith("Construct")
        if is_move or builtins.only_moves_items(op.kind):
            return [arg for key, arg in op.args.items() if key not in _KEYS], ""
        if not builtins.is_builtin(op.kind) or any(getattr(arg, "type", None) == Type("str") for arg in args):
            return [_ANY_FLOAT], ""
        if name in _KEEP or (name in ("min", "max") and len(args) == 1):
            return args[:1], "Int" if value.type.name == "int" and op.kind.endswith(".float") else ""
        if name == "__derive_index" and (ends := _ends_of_range(args[0])):
            return ends, ""
        is_plain = not any(type(arg) is tuple or isinstance(arg, (str, complex)) for arg in args)
        return (args, _arithmetic_of(op)) if is_plain or name == "sum" else ([_ANY_FLOAT], "")

    def _held_by(self, tensor: Arg) -> Interval:
        if isinstance(tensor, Value) and tensor.comes_from("aten::argmax", "aten::argmin"):
            return COUNT
        dtypes = self._context.shapes.dtypes(tensor)
        if dtypes & {torch.int64, UNUSUAL}:
            return _ANY_FLOAT
        return _FROM_FLOAT if dtypes & (FLOATING | COMPLEX) else Interval(-COUNT.high, COUNT.high)

    @cached_property
    def _entries(self) -> set[Method]:
        return set(self._context.program.entries())

    @cached_property
    def _assigned(self) -> defaultdict[Attribute, list[Arg]]:
        assigned = defaultdict(list)
        for op in (op for method in self._context.program.methods() for op in method.walk("prim::SetAttr")):
            assigned[op.args["attribute"]].append(op.args["value"])
        return assigned

    @cached_property
    def _insertions(self) -> list[tuple[Op, str]]:
        """The arguments that are put into a container."""
        ops = (op for method in self._context.program.methods() for op in method.walk())
        writers = [op for op in ops if builtins.is_builtin(op.kind) and traits.written_arguments(op.kind)]
        return [(op, key) for op in writers for key in list(op.args)[1:] if key not in _KEYS and op.operands]


def _limit(type: Type) -> Interval:
    return INT64 if type.name == "int" else _ANY_FLOAT


def _holds_numbers(type: Type) -> bool:
    return type.name in ("int", "float", "number", "bool", "Any") or bool(type.definition or type.items)


def _sources(args: Iterable[Any]) -> Iterator[Any]:
    for arg in args:
        for leaf in [arg] if isinstance(arg, Interval) else leaves(arg):
            if isinstance(leaf, (Value, Attribute)):
                yield from [leaf] * _holds_numbers(leaf.type)
            else:
                yield from [leaf] if isinstance(leaf, Interval) else _stored(leaf)


def _stored(value: Any) -> Iterator[Interval]:
    if isinstance(value, (int, float)):
        yield Interval(math.floor(value), math.ceil(value)) if math.isfinite(value) else _ANY_FLOAT
    elif isinstance(value, (list, tuple, dict, Instance)):
        items = value.fields if isinstance(value, Instance) else value
        for item in items.items() if isinstance(items, dict) else items:
            yield from _stored(item)


def _apply(name: str, bounds: list[Interval]) -> Interval | None:
    if name == "__derive_index":
        return _apply("add", [bounds[1], _apply("mul", [bounds[0], bounds[2]]) or INT64])
    if name == "product of sizes":
        return COUNT if COUNT.holds(around(*bounds)) else _apply("mul", bounds)
    if name == "sum":
        return COUNT if COUNT.holds(around(*bounds)) else None
    if name == "div":
        is_large = bounds[1].low >= 1 or bounds[1].high <= -1 or bounds[1] == COUNT
        return Interval(-bounds[0].magnitude, bounds[0].magnitude) if is_large else None
    return result_of(name, *bounds) if 1 <= len(bounds) <= 2 else None


def _arithmetic_of(op: Op) -> str:
    return "product of sizes" if op.kind == "aten::mul.int" and _distinct_axes(op.result) else name_of(op)


def _ends_of_range(index: Arg) -> list[Arg]:
    loop = index.origin.owner if isinstance(index, Value) and isinstance(index.origin, Block) else None
    trips = loop.args.get("trips") if isinstance(loop, Op) else None
    is_range = isinstance(trips, Value) and trips.comes_from("aten::__range_length")
    return list(trips.op.args.values())[:2] if is_range else []  # type: ignore[union-attr]


def _distinct_axes(product: Value) -> bool:
    """Whether the value multiplies distinct sizes of one tensor or items of one list, or quotients of them."""
    axes: list[tuple[Arg, int]] = []
    waiting: list[Arg] = [product]
    while waiting and len(axes) < 16:
        op = number.op if isinstance(number := waiting.pop(), Value) else None
        shape = op.args["self"] if op and op.kind == "prim::Unpack" else None
        if op and op.kind in ("aten::mul.int", "aten::floordiv.int"):
            waiting += [op.args["a"], *[op.args["b"]] * (op.kind == "aten::mul.int")]
        elif op and op.kind in ("aten::size.int", "aten::__getitem__.t"):
            owner, axis = op.args.values()
            is_shape = isinstance(owner, Value) and owner.op and traits.is_size_query(owner.op.kind)
            axes.append((owner.op.operands[0] if is_shape else owner, axis))
        elif op and isinstance(shape, Value) and shape.op and shape.only_user and traits.is_size_query(shape.op.kind):
            axes.append((shape.op.operands[0], op.results.index(number)))
        else:
            return False
    return not waiting and len(set(axes)) == len(axes) and len({tensor for tensor, _ in axes}) == 1

"""Append nodes to a graph, with the conversions and defaults that TorchScript would add."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from unjit.converter.sources.torchscript.reading import overloads
from unjit.converter.sources.torchscript.reading.graph import Graph, Node, Symbol
from unjit.converter.sources.torchscript.reading.syntax import CodeError
from unjit.converter.sources.torchscript.reading.types import (
    BOOL,
    FLOAT,
    NONE,
    ScriptType,
    is_subtype,
    list_of,
    type_of_scalar,
    unified,
)


def literal(value: Any) -> Symbol:
    return Symbol(type_of_scalar(value), value)


class Builder:
    def __init__(self) -> None:
        self.graph = Graph()  # the block that is being filled

    def node(self, kind: str, inputs: Sequence[Symbol], types: Sequence[ScriptType], detail: Any = None) -> Node:
        node = Node(kind, list(inputs), [], detail)
        node.outputs = [Symbol(type, ..., None, node) for type in types]
        for place, symbol in enumerate(inputs):
            symbol.uses.append((node, place))
        self.graph.nodes.append(node)
        return node

    def add(self, kind: str, inputs: Sequence[Symbol], type: ScriptType, detail: Any = None) -> Symbol:
        return self.node(kind, inputs, [type], detail).outputs[0]

    @contextmanager
    def inside(self, block: Graph) -> Iterator[Graph]:
        outer, self.graph = self.graph, block
        yield block
        self.graph = outer

    def either(self, condition: Symbol, then: Callable[[], Symbol], otherwise: Callable[[], Symbol]) -> Symbol:
        blocks = Graph(), Graph()
        for block, make in zip(blocks, (then, otherwise), strict=True):
            with self.inside(block):
                block.give([make()])
        node = self.node("prim::If", [condition], [unified(block.outputs[0].type for block in blocks)])
        node.blocks = blocks
        return node.outputs[0]

    def packed(self, items: Sequence[Symbol]) -> Symbol:
        return self.add("prim::TupleConstruct", items, ScriptType("Tuple", tuple(item.type for item in items)))

    def unpacked(self, whole: Symbol, count: int) -> list[Symbol]:
        types = whole.type.items * count if whole.type.name == "List" else whole.type.items
        if whole.type.name not in ("List", "Tuple") or len(types) != count:
            raise CodeError(f"a {whole.type} is unpacked into {count}")
        return self.node("prim::Unpack", [whole], types).outputs

    def converted(self, symbol: Symbol, wanted: ScriptType) -> Symbol:
        if is_subtype(symbol.type, wanted):
            return symbol
        wanted = overloads.wanted_part(symbol.type, wanted)
        if overloads.is_list_in_a_tuple(symbol.type, wanted):
            return self.add("prim::ListConstruct", self.unpacked(symbol, len(symbol.type.items)), wanted)
        if (symbol.type, wanted) not in overloads.CONVERSIONS:
            raise CodeError(f"a {symbol.type} stands where a {wanted} is needed")
        if symbol.type == BOOL and symbol.value is not ...:
            return literal(float(symbol.value) if wanted == FLOAT else int(symbol.value))
        return self.op(overloads.CONVERSIONS[symbol.type, wanted], symbol)

    def op(self, name: str, /, *args: Symbol, **keywords: Symbol) -> Symbol:
        """The op's result, or a tuple of several."""
        results = self.results(name, args, keywords)
        return results[0] if len(results) == 1 else self.packed(results) if results else literal(None)

    def results(self, name: str, args: Sequence[Symbol], keywords: dict[str, Symbol]) -> list[Symbol]:
        types = tuple(arg.type for arg in args)
        chosen = overloads.choose(name, types, tuple((key, arg.type) for key, arg in keywords.items()))
        if chosen is None:
            shown = ", ".join([*map(str, types), *(f"{key}={arg.type}" for key, arg in keywords.items())])
            raise CodeError(f"{name} does not take ({shown})")
        rest, inputs = list(args), []
        for formal in chosen.formals:
            given = rest.pop(0) if rest and not formal.is_keyword else keywords.get(formal.name)
            if given is None:
                inputs.append(_default(formal))
            elif formal.length and overloads.is_repeated(given.type, formal):
                inputs.append(self.add("prim::ListConstruct", [given] * formal.length, list_of(given.type)))
            else:
                inputs.append(self.converted(given, formal.type))
        node = self.node(name, inputs + rest, chosen.results)
        node.overload = overloads.settled(name, tuple(each.type for each in node.inputs)) or chosen.kind
        return node.outputs


def _default(formal: overloads.Formal) -> Symbol:
    if isinstance(formal.default, int | float | str) and formal.type.name != "Device":
        return literal(formal.default)
    value = tuple(formal.default) if isinstance(formal.default, list) else formal.default
    return Symbol(
        NONE if value is None else formal.type.items[0] if formal.type.name == "Optional" else formal.type, value
    )

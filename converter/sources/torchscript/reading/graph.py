"""One function of an archive, typed and in SSA form. All instances of a class share the graphs of its methods.

Beside ops that have a schema, there are these kinds, with the `detail` in brackets:

    prim::Constant (a device, or an entry of the archive's table, as a pickle holds it)
    prim::GetAttr (name), prim::SetAttr (name), prim::CreateObject, prim::ModuleContainerIndex
    prim::CallFunction (the Function), prim::CallMethod (name)
    prim::ListConstruct, prim::TupleConstruct, prim::DictConstruct, prim::Unpack, prim::tolist
    prim::isinstance (types), prim::unchecked_cast, prim::Uninitialized
    prim::If, prim::Loop, as in the IR, and prim::With, whose block defines values for what follows too
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from unjit.converter.sources.torchscript.reading.types import ScriptType


@dataclass(eq=False, slots=True)
class Symbol:
    type: ScriptType
    value: Any = ...  # of a literal, which no node makes
    name: str | None = None
    node: Node | None = None
    uses: list[tuple[Node | None, int]] = field(default_factory=list)  # a block's result is read by no node


@dataclass(eq=False, slots=True)
class Node:
    kind: str  # without the overload
    inputs: list[Symbol]
    outputs: list[Symbol]
    detail: Any = None
    overload: str | None = None  # the IR's kind, if it has a schema
    blocks: tuple[Graph, ...] = ()


@dataclass(eq=False, slots=True)
class Graph:
    inputs: list[Symbol] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)
    outputs: list[Symbol] = field(default_factory=list)

    def walk(self, *kinds: str) -> Iterator[Node]:
        """The nodes of these kinds, or all, nested ones too."""
        for node in self.nodes:
            if not kinds or node.kind in kinds:
                yield node
            for block in node.blocks:
                yield from block.walk(*kinds)

    def has(self, *kinds: str) -> bool:
        return any(self.walk(*kinds))

    def give(self, outputs: list[Symbol]) -> None:
        self.outputs = outputs
        for place, output in enumerate(outputs):
            output.uses.append((None, place))

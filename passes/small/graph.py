"""A model as a graph of pure ops on tensors. `make.py` lists the ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import torch

from unjit.passes.ir.guards import Guards
from unjit.passes.ir.limit import SIZED_BY_VALUES, Limit
from unjit.passes.ir.sizes import Dim, Term, leaves_in
from unjit.passes.small.grids import Weights8

Shape: TypeAlias = tuple[Dim, ...]


class Origin(NamedTuple):
    """The op of the IR that a node came from."""

    op: str
    module: str = ""
    turn: int = 0  # how many tensor ops of that name ran in that module before
    after: Origin | None = None  # the last tensor op before it
    scope: tuple[int, ...] = ()  # the enclosing blocks of data-dependent branches and loops, outermost first


REFUSED = "refused"  # the op of a node that replaces what could not be lowered; it has an `obstacle` attribute


class Obstacle(NamedTuple):
    origin: Origin
    case: str
    free: frozenset[Term] = frozenset()  # the free sizes that would have to be fixed to express the op

    @classmethod
    def of(cls, origin: Origin | None, limit: Limit, by_values: str = SIZED_BY_VALUES) -> Obstacle:
        """The obstacle for a `Limit`. If a number depends on values, fixing an axis cannot help, so none is named."""
        origin, free = origin or Origin("forward"), leaves_in(limit.free)
        if any(leaf.from_data for leaf in free):
            return cls(origin, str(limit) or by_values)
        return cls(origin, str(limit), free)


class Refusal(Exception):
    def __init__(self, *obstacles: Obstacle) -> None:
        self.obstacles = obstacles


class Span(NamedTuple):
    """What a slice keeps of an axis."""

    start: Dim
    length: Dim
    step: int = 1

    @property
    def stop(self) -> Dim:
        """One past the last index."""
        return self.start + (self.length - 1) * self.step + 1


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: torch.dtype
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: Origin | None = None

    def __getitem__(self, name: str) -> Any:
        return self.attrs[name]

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def data(self) -> torch.Tensor | None:
        """Its value, if it is a constant."""
        return self.attrs.get("data")


@dataclass
class Graph:
    inputs: list[Node]
    outputs: list[Node]
    guards: Guards
    readings: dict[Term, Node]  # for each leaf term of the sizes, the one-element node that holds its value
    weights8: Weights8 = field(default_factory=Weights8)

    def nodes(self) -> list[Node]:
        return in_order([*self.outputs, *(node for leaf, node in self.readings.items() if leaf.from_data)])

    def uses(self) -> Counter[Node]:
        return Counter([*self.outputs, *(source for node in self.nodes() for source in node.inputs)])

    def rewritten(self, change: Callable[[Node, Node], Node]) -> Graph:
        """A new graph, in which each node is replaced by `change(node with its new inputs, original node)`."""
        new: dict[Node, Node] = {}
        for old in in_order([*self.inputs, *self.outputs, *self.readings.values()]):
            new[old] = change(replace(old, inputs=tuple(new[source] for source in old.inputs)), old)
            stamp(new[old], old.origin)
        inputs, outputs = ([new[node] for node in nodes] for nodes in (self.inputs, self.outputs))
        return replace(self, inputs=inputs, outputs=outputs, readings={k: new[x] for k, x in self.readings.items()})


def stamp(node: Node, origin: Origin | None) -> Node:
    """Set the origin of the node, and of the nodes that it depends on, where they have none yet."""
    for new in in_order([node], skip=lambda other: other.origin is not None) if origin else ():
        new.origin = origin
    return node


def in_order(
    outputs: Iterable[Node],
    skip: Callable[[Node], bool] = lambda node: False,
    sources: Callable[[Node], tuple[Node, ...]] = lambda node: node.inputs,
) -> list[Node]:
    """What the outputs depend on, each node after its inputs, without going past one that is to be skipped."""
    order, seen = [], set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, is_ready = stack.pop()
        if is_ready:
            order.append(node)
        elif node not in seen and not skip(node):
            seen.add(node)
            stack += [(node, True), *((source, False) for source in reversed(sources(node)))]
    return order


def require_known_sizes(graph: Graph) -> None:
    """Raise a `Refusal` if a graph with free sizes has refused ops.

    The free sizes after a refused op are unreliable, so at most one obstacle about free sizes is reported. With fixed
    sizes the writer can continue, and add its own obstacles.
    """
    found: list[Obstacle] = [node["obstacle"] for node in graph.nodes() if node.op == REFUSED]
    if found and graph.readings:
        raise Refusal(*[obstacle for obstacle in found if not obstacle.free] or found[:1])

"""Walk a graph with a target's table of ops."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import torch

from unjit.converter.targets.weights import Weights
from unjit.converter.values import dtype_name
from unjit.passes.ir.guards import is_certain, require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import ROUNDINGS, Dim, Size, Symbolic, example, is_free, mapped, symbolic_in
from unjit.passes.small import make, numbers
from unjit.passes.small.expansions import EXPANSIONS
from unjit.passes.small.graph import Graph, Node, Obstacle, Origin, Refusal, in_order

T = TypeVar("T")
U = TypeVar("U")

OPEN_END = 2**31 - 1  # of a slice
_DEEPEST = 40  # expansions within expansions; any more go round in a circle


class SizeInFloats(Limit):
    """A size that needs float64 to compute. No expansion of the op would avoid that."""

    def __init__(self, size: Symbolic) -> None:
        super().__init__("a size that is computed in floats", size)


class Writer(Generic[T]):
    """`T` is whatever stands for a tensor in the target's file.

    A row of the table gets the writer and a node whose inputs have been written. It returns the result, or another
    node that computes the same, or raises a `Limit` before it has written anything. For a `Limit` or a missing row,
    the op's expansion is tried. Every table has "input", "constant" and "dimension". A constant is written when a row
    asks for it.
    """

    takes_empty: ClassVar[bool] = False
    takes_float64: ClassVar[bool] = False
    largest_size: ClassVar[int | None] = None  # the largest size that the runtime can compute with, if limited

    def __init__(self, table: Mapping[str, Callable[[Any, Node], T | Node]], graph: Graph) -> None:
        self._table, self.graph = table, graph
        self._written: dict[Node, T] = {}
        self._numbers: dict[Any, Node] = {}
        self._depth = 0
        self.weights, self.uses = Weights(), graph.uses()
        self.instead: dict[Node, Node] = {}  # for each node that was written as another
        self.current: Node | None = None  # the graph's own node that is being written, not an expansion
        self.scope: tuple[int, ...] = ()  # of the node that is being written

    def write(self) -> list[T]:
        """Returns the outputs, or raises a `Refusal` that names every op that the target lacks."""
        obstacles = []
        for node in dict.fromkeys([*self.graph.inputs, *self.graph.nodes()]):
            self.current, origin = node, node.origin or Origin("forward")
            self.graph.guards.origin = origin
            try:
                if node.op != "constant" or node in self.graph.outputs:
                    self[node]
            except Limit as limit:
                obstacles.append(node.attrs.get("obstacle") or Obstacle.of(origin, limit))
                shape = tuple(size if example(size) else 1 for size in node.shape)
                self._written[node] = self._table["input"](self, Node("input", (), shape, torch.float32))  # type: ignore[assignment]
        self.current = None
        if obstacles:
            raise Refusal(*obstacles)
        return [self[node] for node in self.graph.outputs]

    def each(self, nodes: Sequence[Node], finish: Callable[[Node], U]) -> list[U]:
        """Apply `finish` to each of these outputs. A `Limit` becomes a `Refusal`."""
        results = []
        for node in nodes:
            try:
                results.append(finish(node))
            except Limit as limit:
                raise Refusal(Obstacle.of(node.origin, limit)) from None
        return results

    def __getitem__(self, node: Node) -> T:
        for new in in_order([node], skip=self._written.__contains__):
            if (new.op != "constant" or new is node) and new not in self._written:
                outer, self.scope = self.scope, new.origin.scope if new.origin else self.scope
                try:
                    self._written[new] = self._write(new)
                finally:
                    self.scope = outer
        return self._written[node]

    def number(self, size: Any) -> Node:
        """A node of one axis and one element that has the size."""
        size = self.graph.guards.current(size)
        if size not in self._numbers:
            if not isinstance(size, Symbolic):
                return make.constant(torch.tensor([size]))
            if not self.takes_float64 and isinstance(size, Size) and size.term and size.term.op in ROUNDINGS:
                raise SizeInFloats(size)
            if self.largest_size and isinstance(size, Size) and not size.from_data:
                require("le", size, self.largest_size)
                require("ge", size, -self.largest_size)
            self._numbers[size] = numbers.computed(size, self.graph.readings, self.number)
        return self._numbers[size]

    def vector(self, sizes: Sequence[Dim]) -> Node:
        key = mapped(self.graph.guards.current, tuple(sizes))
        if not is_free(key):
            return make.constant(torch.tensor(key, dtype=torch.int64))
        if key not in self._numbers:
            self._numbers[key] = make.concat(list(map(self.number, key)), 0)
        return self._numbers[key]

    def _write(self, node: Node) -> T:
        self._check(node)
        if node.op == "number":
            return self[make.reshape(make.cast(self.number(node["value"]), node.dtype), ())]
        try:
            if node.op not in self._table:
                raise Limit(f"the runtime has no {node.op}")
            result = self._table[node.op](self, node)
        except Limit as limit:
            if node.op not in EXPANSIONS or self._depth > _DEEPEST or isinstance(limit, SizeInFloats):
                raise
            result = EXPANSIONS[node.op](node, *node.inputs)
        if not isinstance(result, Node):
            return result
        self.instead[node] = result
        self._depth += 1
        try:
            return self[result]
        finally:
            self._depth -= 1

    def _check(self, node: Node) -> None:
        if not self.takes_empty:
            if 0 in node.shape:
                raise Limit("an empty tensor")
            for size in symbolic_in(node.shape):
                if not size.from_data:
                    require("ge", size, 1)
        if node.dtype.is_complex or (node.dtype == torch.float64 and not self.takes_float64):
            raise Limit(dtype_name(node.dtype))


class Cut(NamedTuple):
    axis: int
    start: Dim
    stop: Dim
    step: int


def cuts_of(node: Node) -> Iterator[Cut]:
    """The axes that a slice cuts. A free bound becomes a constant where possible: negative, or `OPEN_END`."""
    for axis, (span, size) in enumerate(zip(node["spans"], node.inputs[0].shape, strict=True)):
        if span.length != size:
            start, stop = span.start, span.start + span.length * span.step
            if is_free(start) and isinstance(rest := size - start, int) and rest > 0:
                start = -rest
            if is_free(stop) and is_certain("ge", stop, size):
                stop = OPEN_END
            elif is_free(stop) and isinstance(rest := size - stop, int):
                stop = -rest
            yield Cut(axis, start, stop, span.step)


def with_one_open(shape: Sequence[Dim]) -> Sequence[Dim]:
    """A new shape that has -1 for its free size, if there is just one."""
    return [-1 if is_free(size) else size for size in shape] if sum(map(is_free, shape)) == 1 else shape


def with_kept_sizes(node: Node) -> list[Dim]:
    """A reshape's new shape, with 0 for each free size that stays in its place."""
    old = dict(enumerate(node.inputs[0].shape))
    return [0 if is_free(size) and old.get(axis) == size else size for axis, size in enumerate(node.shape)]


def image_of(node: Node) -> Node:
    """The input of an op that a runtime has only over two spatial axes."""
    if node.rank != 4:
        raise Limit(f"{node.rank - 2} spatial axes")
    return node.inputs[0]


def as_int32(data: torch.Tensor) -> torch.Tensor:
    if data.dtype == torch.int64 and not torch.equal(data.int().long(), data):
        raise Limit("an integer that needs more than 32 bits")
    return data.int()

"""Walk a graph with a target's table of ops."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Generic, TypeVar

import torch

from unjit.converter.targets.lowering.capture import refusal
from unjit.converter.targets.lowering.expansions import EXPANSIONS
from unjit.converter.targets.lowering.graph import Graph, Limit, Node, in_order
from unjit.converter.targets.results import Port
from unjit.converter.values import dtype_name

T = TypeVar("T")

_DEEPEST = 40  # expansions within expansions; any more go round in a circle


class Writer(Generic[T]):
    """`T` is whatever stands for a tensor in the target's file.

    A row of the table gets the writer and a node whose inputs have been written. It returns the result, or another
    node that computes the same, or raises a `Limit` before it has written anything. For a `Limit` or a missing row,
    the op's expansion is tried. Every table has "input" and "constant". A constant is written when a row asks for it.
    """

    def __init__(self, target: str, table: Mapping[str, Callable[[Any, Node], T | Node]]) -> None:
        self._target, self._table = target, table
        self._written: dict[Node, T] = {}
        self._depth = 0
        self.instead: dict[Node, Node] = {}  # for each node that was written as another
        self.current: Node | None = None  # of the graph's own nodes

    def write(self, graph: Graph) -> list[T]:
        """Returns the outputs, or raises an `UnsupportedError` that names every op that the target lacks."""
        obstacles = []
        for node in in_order([*graph.inputs, *graph.outputs]):
            self.current = node
            try:
                if node.op != "constant" or node in graph.outputs:
                    self[node]
            except Limit as limit:
                obstacles.append((*(node.origin or ("forward", "")), str(limit)))
                stand_in = Node("input", (), tuple(max(size, 1) for size in node.shape), torch.float32)
                self._written[node] = self[stand_in]
        self.current = None
        if obstacles:
            raise refusal(self._target, obstacles)
        return [self[node] for node in graph.outputs]

    def __getitem__(self, node: Node) -> T:
        for new in in_order([node], skip=lambda other: other in self._written):
            if new.op != "constant" or new is node:
                self._written[new] = self._write(new)
        return self._written[node]

    def _write(self, node: Node) -> T:
        if 0 in node.shape:
            raise Limit("an empty tensor")
        if node.dtype.is_complex or node.dtype == torch.float64:
            raise Limit(dtype_name(node.dtype))
        if node.dtype in (torch.quint8, torch.qint8, torch.qint32) and "quantize" not in self._table:
            raise Limit("a quantized tensor")
        try:
            if node.op not in self._table:
                raise Limit(f"it has no {node.op}")
            result = self._table[node.op](self, node)
        except Limit:
            if node.op not in EXPANSIONS or self._depth > _DEEPEST:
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


def held_as(port: Port, shape: Sequence[int], dtype: torch.dtype) -> Port:
    """The port of a runtime whose tensor has this shape and dtype."""
    own_shape, own_dtype = list(shape), dtype_name(dtype)
    return replace(
        port,
        runtime_shape=None if own_shape == port.shape else own_shape,
        runtime_dtype=None if own_dtype == port.dtype else own_dtype,
    )


def as_int32(data: torch.Tensor) -> torch.Tensor:
    if data.dtype == torch.int64 and not torch.equal(data.int().long(), data):
        raise Limit("an integer that needs more than 32 bits")
    return data.int()

"""What a lowering has written down so far."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from unjit.passes.ir.guards import Guards
from unjit.passes.ir.sizes import (
    Size,
    Term,
    example,
    value_of,
)
from unjit.passes.lower.memory import Memory
from unjit.passes.small import make
from unjit.passes.small.graph import Graph, Node, Origin, Shape, stamp
from unjit.passes.small.grids import Weights8


class Tape:
    def __init__(self, examples: int) -> None:
        self.memory, self.guards = Memory(), Guards(examples)
        self.readings: dict[Term, Node] = {}
        self.weights8 = Weights8()
        self.origin = self._last = Origin("forward")
        self._inputs: list[Node] = []
        self._turns: Counter[tuple[str, str]] = Counter()

    def inputs(self, examples: Sequence[Sequence[Tensor]], free: Mapping[tuple[int, int], str]) -> list[Tensor]:
        """The tensors to run the model on."""
        tensors = [x.clone() for x in examples[0]]
        for number, tensor in enumerate(tensors):
            node = Node("input", (), tuple(tensor.shape), tensor.dtype, origin=Origin(f"input {number + 1}"))
            for axis in (axis for axis in range(node.rank) if (number, axis) in free):
                self.free(node, axis, [each[number].size(axis) for each in examples], free[number, axis])
            self._inputs.append(node)
            self.memory.bind(tensor, node)
        return tensors

    def free(self, node: Node, axis: int, values: Sequence[int], name: str = "", *, from_data: bool = False) -> None:
        """Make an axis of a new node a free size, with a new leaf term."""
        node.shape = make.with_size(node.shape, axis, self.reading(node, axis, values, name, from_data=from_data))

    def reading(self, node: Node, axis: int, values: Sequence[int], name: str = "", *, from_data: bool = False) -> Size:
        leaf = self.guards.leaf(name, values, from_data=from_data)
        self.readings[leaf] = make.dimension(node, axis)
        return value_of(leaf)

    def value(self, node: Node, values: Sequence[Any], *, from_data: bool = True, is_length: bool = False) -> Any:
        """Make the value of a one-element node a symbolic number, with a new leaf term."""
        leaf = self.guards.leaf("", values, is_length=is_length, from_data=from_data)
        self.readings[leaf] = stamp(node, self.origin)
        return value_of(leaf)

    def begin(self, op: str, module: str, *, on_tensors: bool) -> None:
        """Set this IR op as the origin of the nodes and guards that are recorded next."""
        self.origin = self.guards.origin = Origin(op, module, self._turns[op, module], self._last, self.origin.scope)
        if on_tensors:
            self._last = self.origin._replace(after=None)
            self._turns[op, module] += 1

    def enter(self, scope: tuple[int, ...]) -> None:
        self.origin = self.guards.origin = self.origin._replace(scope=scope)

    def mark(self) -> int:
        return len(self.readings)

    def rewind(self, mark: int) -> None:
        """Drop the sizes and numbers that were read since the mark."""
        self.guards.drop(leaves := list(self.readings)[mark:])
        for leaf in leaves:
            del self.readings[leaf]

    def shape_of(self, tensor: Tensor) -> Shape:
        return (
            self.memory.read(tensor).shape if self.readings and self.memory.is_traced(tensor) else tuple(tensor.shape)
        )

    def node_of(self, result: Any) -> Node:
        if isinstance(result, Tensor):
            return self.memory.read(result)
        return stamp(make.cast(result, torch.full((), example(result)).dtype), self.origin)

    def graph(self, outputs: list[Node]) -> Graph:
        return Graph(self._inputs, outputs, self.guards, self.readings, self.weights8)


def changed(change: Callable[[Any], Any], value: Any) -> Any:
    """Apply `change` to every leaf of nested lists, tuples and dicts."""
    if isinstance(value, dict):
        return {key: changed(change, item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(changed(change, item) for item in value)
    return change(value)


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, list | tuple | dict):
        return [x for item in (value.values() if isinstance(value, dict) else value) for x in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def shares_memory(first: Tensor, second: Tensor) -> bool:
    return first.layout == second.layout == torch.strided and first.untyped_storage() is second.untyped_storage()

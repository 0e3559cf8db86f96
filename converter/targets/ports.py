"""Describe a graph's inputs and outputs, and the conditions on its free sizes. Add no guards after this."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch

from unjit.converter.targets.results import Port
from unjit.converter.values import dtype_name
from unjit.passes.ir.conditions import Wording, summarised
from unjit.passes.ir.guards import Guard
from unjit.passes.ir.sizes import LEAF, Dim, Size, Term, example, is_free, value_of
from unjit.passes.small.graph import Graph, Node


class Ports:
    """An input's free size is a name. An output's is a formula of those, or a new name if it depends on values."""

    def __init__(self, graph: Graph) -> None:
        self._guards, self.wording = graph.guards, Wording()
        self._leaves = {(node.inputs[0], node["axis"]): leaf for leaf, node in graph.readings.items() if leaf.args[0]}
        # A guard on the values in a tensor cannot be written as a condition.
        self.guards = summarised([each for each in graph.guards.listed() if not each.condition.from_data])
        self.guards.sort(key=lambda guard: not guard.is_choice)
        # Each input's size that follows from others: the node that reads it, what it has to be, and that in words.
        self.equalities = [
            (graph.readings[leaf], size, f"{self.wording.text(leaf)} == {self.wording.text(size)}")
            for leaf in graph.guards.replaced
            if is_free(size := graph.guards.current(value_of(leaf)))
        ]
        self.texts = [self.wording.text(guard.condition) for guard in self.guards]
        # Two sizes that have one name need no condition.
        ties = [text for _, size, text in self.equalities if not _is_plain(size)]
        self.conditions = [*ties, *self.texts]
        self.notable = ties + [
            text for guard, text in zip(self.guards, self.texts, strict=True) if not is_trivial(guard)
        ]

    def of(self, name: str, node: Node) -> Port:
        shape = [self._size(size, node, axis, f"{name}_{axis}") for axis, size in enumerate(node.shape)]
        is_fixed = all(isinstance(size, int) for size in shape)
        return Port(name, shape, dtype_name(node.dtype), None if is_fixed else list(example(node.shape)))

    def _size(self, size: Dim, node: Node | None = None, axis: int = 0, otherwise: str = "?") -> int | str:
        size = self._guards.current(size)
        if not isinstance(size, Size):
            return size
        if node and (node, axis) in self._leaves and not _is_plain(size):
            return self.wording.text(self._leaves[node, axis])
        return otherwise if size.from_data else self.wording.text(size)

    def held_as(self, port: Port, node: Node, shape: Sequence[Dim], dtype: torch.dtype) -> Port:
        """The port of a runtime whose tensor has this shape and dtype."""
        return replace(
            port,
            runtime_shape=None if tuple(shape) == node.shape else list(map(self._size, shape)),
            runtime_dtype=None if dtype == node.dtype else dtype_name(dtype),
        )


def _is_plain(size: Dim) -> bool:
    return not is_free(size) or (isinstance(size, Size) and isinstance(size.term, Term) and size.term.op == LEAF)


def is_trivial(guard: Guard) -> bool:
    """Whether it says only that an axis is not empty."""
    size = guard.condition.args[0]
    return guard.condition.op == "ge" and isinstance(size, Size) and _is_plain(size + 1)

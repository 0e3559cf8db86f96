"""A model as a graph of pure ops on tensors of fixed sizes. `ops.py` lists the ops."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

Shape: TypeAlias = tuple[int, ...]


class Limit(Exception):
    """An op cannot be expressed. The message says which case of it, and whoever catches it says where."""


@dataclass(eq=False, repr=False)
class Node:
    op: str
    inputs: tuple[Node, ...]
    shape: Shape
    dtype: torch.dtype
    attrs: dict[str, Any] = field(default_factory=dict)
    origin: tuple[str, str] | None = None  # the torch op that it came from, and that op's module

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
    peak: float  # the largest finite magnitude that a float took on the example

    def nodes(self) -> list[Node]:
        return in_order(self.outputs)

    def uses(self) -> Counter[Node]:
        return Counter([*self.outputs, *(source for node in self.nodes() for source in node.inputs)])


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

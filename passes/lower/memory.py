"""Which node each tensor of a running model holds, although tensors share memory and are written in place.

A view is a function of its parent, applied when it is read. A write to a view gives the parent a new node.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from unjit.passes.ir.sizes import (
    is_free,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node

Derive = Callable[[Node], Node]  # a view, from its parent
PutBack = Callable[[Node, Node], Node]  # the parent, from the view's new value and its own old one


@dataclass(eq=False)
class _Owner:
    """A tensor with memory of its own: a constant, until it has a node."""

    constant: Tensor | None
    node: Node | None = None


@dataclass(eq=False)
class _View:
    parent: _Owner | _View
    derive: Derive
    put_back: PutBack
    is_free: bool  # as in `table[: x.size(1)]`, a view of a constant need not be one
    last: tuple[Node, Node] | None = None  # the parent's node at the last read, and what was derived from it


class Memory:
    def __init__(self) -> None:
        self._places = WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()
        self._stored = WeakIdKeyDictionary()

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether it depends on the model's inputs."""
        place = self._places.get(tensor)
        while isinstance(place, _View) and not place.is_free:
            place = place.parent
        is_traced = isinstance(place, _View) or (place is not None and place.node is not None)
        return is_traced and (tensor.numel() > 0 or is_free(self._read(self._places[tensor]).shape))

    def store(self, tensor: Tensor, name: str) -> None:
        """A weight that nothing writes to, and that therefore needs no copy."""
        self._stored[tensor] = name

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._places[tensor] = _Owner(None, node)

    def bind_view(self, tensor: Tensor, parent: Tensor, derive: Derive, put_back: PutBack, *, is_free: bool) -> None:
        self._places[tensor] = _View(self._place(parent), derive, put_back, is_free)
        if parent in self._stored:
            self._stored[tensor] = ""

    def become(self, tensor: Tensor, other: Tensor) -> None:
        """For `unsqueeze_` and its like, which turn a tensor into a view of what it was."""
        self._places[tensor] = self._place(other)
        self._constants.pop(tensor, None)

    def read(self, tensor: Tensor) -> Node:
        return self._read(self._places[tensor]) if self.is_traced(tensor) else self._constant(tensor)

    def write(self, tensor: Tensor, node: Node) -> None:
        """Call it before the tensor's memory changes."""
        place = self._place(tensor)
        while isinstance(place, _View):
            node, place = place.put_back(node, self._read(place.parent)), place.parent
        place.node = node

    def forget_constants(self) -> None:
        """One of them has been written to."""
        self._constants.clear()

    def _place(self, tensor: Tensor) -> _Owner | _View:
        if tensor not in self._places:
            self._places[tensor] = _Owner(alias := torch.ops.aten.alias(tensor))
            if tensor in self._stored:
                self._stored[alias] = self._stored[tensor]
        return self._places[tensor]

    def _constant(self, tensor: Tensor) -> Node:
        if tensor not in self._constants:
            name = self._stored.get(tensor)
            self._constants[tensor] = node = make.constant(tensor.detach().clone() if name is None else tensor.detach())
            node.attrs["name"] = name or ""
        return self._constants[tensor]

    def _read(self, place: _Owner | _View) -> Node:
        if isinstance(place, _Owner):
            assert place.node or place.constant is not None
            return place.node or self._constant(place.constant)  # type: ignore[arg-type]
        parent = self._read(place.parent)
        if place.last is None or place.last[0] is not parent:
            place.last = parent, place.derive(parent)
        return place.last[1]

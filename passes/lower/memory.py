"""Tracks which graph node each tensor of a running model holds, through views and in-place writes.

A view is a function of its parent, applied when it is read. A write to a view gives the parent a new node.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor, UntypedStorage
from torch.utils.weak import WeakIdKeyDictionary

from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import (
    is_free,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node

Derive = Callable[[Node], Node]  # computes a view's node from its parent's node
# Computes the parent's new node from the view's new node and the parent's old one.
PutBack = Callable[[Node, Node], Node]


@dataclass(eq=False)
class Owner:
    """A tensor that owns its memory. It counts as a constant until it gets a node."""

    constant: Tensor | None
    node: Node | None = None
    depth: int = 0  # how many blocks were open when it was made
    is_entangled: bool = False  # it shares memory with another tensor for some input values only


@dataclass
class Write:
    """A block's write to a tensor that existed before the block."""

    memory: UntypedStorage
    old: Node
    new: Node
    contents: UntypedStorage  # the data from before the block while the block is open, and then the data that it left


@dataclass(eq=False)
class _View:
    parent: Owner | _View
    derive: Derive
    put_back: PutBack
    is_free: bool  # the view depends on the inputs even if its parent does not, as in `table[: x.size(1)]`
    last: tuple[Node, Node] | None = None  # the parent's node at the last read, and what was derived from it


class Memory:
    def __init__(self) -> None:
        self._places = WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()
        self._stored = WeakIdKeyDictionary()
        self.blocks: list[dict[Owner, Write]] = []  # those that are open

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether it depends on the model's inputs."""
        place = self._places.get(tensor)
        while isinstance(place, _View) and not place.is_free:
            place = place.parent
        is_traced = isinstance(place, _View) or (place is not None and place.node is not None)
        return is_traced and (tensor.numel() > 0 or is_free(self._read(self._places[tensor]).shape))

    def store(self, tensor: Tensor, name: str) -> None:
        """Register a weight that nothing writes to, and that therefore needs no copy."""
        self._stored[tensor] = name

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._places[tensor] = Owner(None, node, len(self.blocks))

    def bind_view(self, tensor: Tensor, parent: Tensor, derive: Derive, put_back: PutBack, *, is_free: bool) -> None:
        self._places[tensor] = _View(self._place(parent), derive, put_back, is_free)
        if parent in self._stored:
            self._stored[tensor] = ""

    def become(self, tensor: Tensor, other: Tensor) -> None:
        """Make `tensor` hold what `other` holds. This is for in-place view ops such as `unsqueeze_`."""
        self._places[tensor] = self._place(other)
        self._constants.pop(tensor, None)

    def read(self, tensor: Tensor) -> Node:
        return self._read(self._places[tensor]) if self.is_traced(tensor) else self._constant(tensor)

    def write(self, tensor: Tensor, node: Node) -> None:
        """Record a write to the tensor. Call this before the tensor's memory changes."""
        place = self._place(tensor)
        while isinstance(place, _View):
            node, place = place.put_back(node, self._read(place.parent)), place.parent
        if place.is_entangled:
            raise Limit("a write to a tensor that, for some input values, shares its memory with another tensor")
        self._change(place, node, tensor.untyped_storage())

    def _change(self, owner: Owner, node: Node, memory: UntypedStorage) -> None:
        if owner.depth < len(self.blocks):
            if owner not in self.blocks[-1]:
                self.blocks[-1][owner] = Write(memory, self._read(owner), node, memory.clone())
            self.blocks[-1][owner].new = node
        owner.node = node

    @contextmanager
    def undone(self) -> Iterator[dict[Owner, Write]]:
        """Open a block, and undo its writes to older tensors when it closes."""
        self.blocks.append({})
        try:
            yield self.blocks[-1]
        finally:
            for owner, write in self.blocks.pop().items():
                owner.node, before, write.contents = write.old, write.contents, write.memory.clone()
                write.memory.copy_(before)

    def redo(self, owner: Owner, write: Write, node: Node, *, with_contents: bool) -> None:
        self._change(owner, node, write.memory)
        if with_contents:
            write.memory.copy_(write.contents)

    def note_new(self, tensor: Tensor) -> None:
        """Note that a constant was created inside the open block, so that writes to it need no undoing."""
        if self.blocks and tensor not in self._places and tensor not in self._stored:
            self._owner(tensor).depth = len(self.blocks)

    def is_shared(self, tensor: Tensor, results: Sequence[Tensor]) -> bool:
        """Whether a result of the block that just closed shares memory with another result or an outside tensor."""
        owner = self._owner(tensor)
        is_repeated = sum(self._owner(each) is owner for each in results) > 1
        return is_repeated or owner.is_entangled or owner.depth <= len(self.blocks)

    def entangle(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._owner(tensor).is_entangled = True

    def _owner(self, tensor: Tensor) -> Owner:
        place = self._place(tensor)
        while isinstance(place, _View):
            place = place.parent
        return place

    def forget_constants(self) -> None:
        """Drop the cached nodes of constants, after a write to a constant."""
        self._constants.clear()

    def _place(self, tensor: Tensor) -> Owner | _View:
        if tensor not in self._places:
            self._places[tensor] = Owner(alias := torch.ops.aten.alias(tensor))
            if tensor in self._stored:
                self._stored[alias] = self._stored[tensor]
        return self._places[tensor]

    def _constant(self, tensor: Tensor) -> Node:
        if tensor not in self._constants:
            name = self._stored.get(tensor)
            self._constants[tensor] = node = make.constant(tensor.detach().clone() if name is None else tensor.detach())
            node.attrs["name"] = name or ""
        return self._constants[tensor]

    def _read(self, place: Owner | _View) -> Node:
        if isinstance(place, Owner):
            assert place.node or place.constant is not None
            return place.node or self._constant(place.constant)  # type: ignore[arg-type]
        parent = self._read(place.parent)
        if place.last is None or place.last[0] is not parent:
            place.last = parent, place.derive(parent)
        return place.last[1]

"""Which node each tensor of a running model holds, although tensors share memory and are written in place.

A view is a function of its parent, applied when it is read. A write to a view gives the parent a new node.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from unjit.converter.targets.lowering import ops
from unjit.converter.targets.lowering.graph import Limit, Node


@dataclass(eq=False)
class _Owner:
    """A tensor with memory of its own: a constant, until it has a node."""

    constant: Tensor | None
    node: Node | None = None


@dataclass(eq=False)
class _View:
    parent: _Owner | _View
    derive: Callable[[Node], Node]
    last: tuple[Node, Node] | None = None  # the parent's node at the last read, and what was derived from it


class Memory:
    def __init__(self) -> None:
        self._places = WeakIdKeyDictionary()
        self._constants = WeakIdKeyDictionary()

    def is_traced(self, tensor: Tensor) -> bool:
        """Whether its values depend on the model's inputs."""
        place = self._places.get(tensor)
        while isinstance(place, _View):
            place = place.parent
        return place is not None and place.node is not None

    def bind(self, tensor: Tensor, node: Node) -> None:
        self._places[tensor] = _Owner(None, node)

    def bind_view(self, tensor: Tensor, parent: Tensor, derive: Callable[[Node], Node]) -> None:
        self._places[tensor] = _View(self._place(parent), derive)

    def become(self, tensor: Tensor, other: Tensor) -> None:
        """For `unsqueeze_` and its like, which turn a tensor into a view of what it was."""
        self._places[tensor] = self._place(other)
        self._constants.pop(tensor, None)

    def read(self, tensor: Tensor) -> Node:
        if self.is_traced(tensor):
            return _read(self._places[tensor])
        if tensor not in self._constants:
            self._constants[tensor] = ops.constant(tensor.clone())
        return self._constants[tensor]

    def write(self, tensor: Tensor, node: Node) -> None:
        """Call it before the tensor's memory changes."""
        place = self._place(tensor)
        while isinstance(place, _View):
            whole = _read(place.parent)
            stand_in = Node("input", (), whole.shape, whole.dtype)
            node, place = _put_back(node, place.derive(stand_in), stand_in, whole), place.parent
        place.node = node

    def forget_constants(self) -> None:
        """One of them has been written to."""
        self._constants.clear()

    def _place(self, tensor: Tensor) -> _Owner | _View:
        if tensor not in self._places:
            self._places[tensor] = _Owner(torch.ops.aten.alias(tensor))
        return self._places[tensor]


def _read(place: _Owner | _View) -> Node:
    if isinstance(place, _Owner):
        if place.node is None:
            assert place.constant is not None
            return ops.constant(place.constant.clone())
        return place.node
    parent = _read(place.parent)
    if place.last is None or place.last[0] is not parent:
        place.last = parent, place.derive(parent)
    return place.last[1]


def _put_back(new: Node, view: Node, stand_in: Node, whole: Node) -> Node:
    """The whole with `new` in place of a view of it. `view` is that view of the stand-in."""
    if 0 in view.shape:
        return whole
    if view.op == "reshape":
        new, view = ops.reshape(new, view.inputs[0].shape), view.inputs[0]
    if view is stand_in:
        return new
    if view.op == "transpose":
        return ops.transpose(new, [view["order"].index(axis) for axis in range(view.rank)])
    if view.op != "slice":
        raise Limit("a write through an expanded or indexed view")
    axis = next(axis for axis, size in enumerate(view.shape) if size != whole.shape[axis])
    kept = view["ranges"][axis]
    if kept.step > 1:
        mask = torch.zeros(kept.stop - kept.start, dtype=torch.bool)
        mask[:: kept.step] = True
        spread = ops.expand(_with_new_axis(new, axis + 1), ops.with_size(new.shape, axis, len(kept), kept.step))
        spread = ops.narrow(ops.reshape(spread, ops.with_size(new.shape, axis, -1)), axis, 0, len(mask))
        condition = ops.constant(mask.view(-1, *[1] * (new.rank - 1 - axis)))
        new = ops.where(condition, spread, ops.narrow(whole, axis, kept.start, kept.stop))
    return ops.concat([ops.narrow(whole, axis, 0, kept.start), new, ops.narrow(whole, axis, kept.stop, None)], axis)


def _with_new_axis(x: Node, axis: int) -> Node:
    return ops.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))

"""Lowers views that have no rule of their own, and writes through a view back into its parent."""

from __future__ import annotations

import functools

import torch
from torch import Tensor

from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import (
    product_of,
    symbolic_in,
)
from unjit.passes.lower.memory import Derive
from unjit.passes.small import make
from unjit.passes.small.evaluate import evaluate
from unjit.passes.small.graph import Node, in_order


def by_strides(view: Tensor, parent: Tensor) -> Derive:
    """Lower any view with fixed sizes as a lookup of elements, whose indices follow from the strides."""
    theirs, ours = ((x.shape, x.stride(), x.storage_offset()) for x in (parent, view))
    length, is_plain = (
        parent.untyped_storage().nbytes() // parent.element_size(),
        view.dtype == parent.dtype and not view.is_neg(),
    )

    def derive(x: Node) -> Node:
        numbers = torch.arange(int(product_of(x.shape))).view(theirs[0])
        memory = torch.full((length,), -1).index_put_((torch.arange(length).as_strided(*theirs),), numbers)
        if not is_plain or ((places := memory.as_strided(*ours)) < 0).any():
            raise Limit("a view that reinterprets a tensor's memory, or reaches outside the tensor")
        return make.take(make.reshape(x, [-1]), 0, make.constant(places))

    return derive


def put_back(derive: Derive, new: Node, whole: Node) -> Node:
    """Return `whole` with the view that `derive` takes from it replaced by `new`."""
    parent = Node("input", (), whole.shape, whole.dtype)
    view = derive(parent)
    if 0 in view.shape:
        return whole
    if view.op == "reshape":
        new, view = make.reshape(new, view.inputs[0].shape), view.inputs[0]
    if view is parent:
        return new
    if view.op == "transpose" and view.inputs[0] is parent:
        return make.transpose(new, [view["order"].index(axis) for axis in range(view.rank)])
    if view.op == "slice" and view.inputs[0] is parent:
        return _into_slice(new, view, whole)
    if any(node.op in ("expand", "part") for node in in_order([view])):
        raise Limit("a write through this view")
    numbers = torch.arange(int(product_of(whole.shape))).view(make.fixed(whole.shape))
    places = make.constant(evaluate([view], {parent: numbers})[0].flatten())
    return make.reshape(make.scatter(make.reshape(whole, [-1]), 0, places, make.reshape(new, [-1])), whole.shape)


def _into_slice(new: Node, view: Node, whole: Node) -> Node:
    """Put `new` into a slice by concatenation, or by a mask if the slice is strided or a piece may be empty."""
    axis = next(axis for axis, size in enumerate(view.shape) if size != whole.shape[axis])
    span, size = view["spans"][axis], whole.shape[axis]
    before, after = make.narrow(whole, axis, 0, span.start), make.narrow(whole, axis, span.stop, None)
    if span.step == 1 and not any(
        0 in length.values for length in symbolic_in((before.shape[axis], after.shape[axis]))
    ):
        return make.concat([before, new, after], axis)
    apart = make.reshape(new, make.with_size(new.shape, axis, span.length, 1))
    spread = make.expand(apart, make.with_size(new.shape, axis, span.length, span.step))
    spread = make.reshape(spread, make.with_size(new.shape, axis, span.length * span.step))
    placed = make.pad_axis(spread, axis, (span.start, size - span.start - spread.shape[axis]))
    places = make.sub(make.places_along(whole, axis), span.start)
    tests = [make.binary("ge", places, 0), make.binary("lt", places, span.length * span.step)]
    tests += [make.binary("eq", make.binary("remainder", places, span.step), 0)] * (span.step > 1)
    is_inside = functools.reduce(make.mul, (make.cast(test, torch.int32) for test in tests))
    return make.where(make.cast(is_inside, torch.bool), placed, whole)

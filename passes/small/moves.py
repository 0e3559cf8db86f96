"""Layout ops in terms of other layout ops. All of them are exact."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import torch

from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import (
    is_free,
    product_of,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node, Shape
from unjit.passes.small.make import mul, sub

# These ops only move elements, so they preserve every value and every range.
MOVES = frozenset({*make.LAYOUT, "expand", "flip", "take", "gather", "pixel_shuffle"})

_MOST_PIECES = 256  # the most slices that a `take` with constant indices may become


def padded_axes(node: Node) -> list[int]:
    return [axis for axis, pair in enumerate(node["amounts"]) if any(pair)]


def pad_in_turn(node: Node) -> Node:
    """One pad for each axis."""
    x = node.inputs[0]
    for axis in padded_axes(node):
        x = make.pad_axis(x, axis, node["amounts"][axis], node["mode"], node["value"])
    return x


def _pad(node: Node, x: Node) -> Node:
    """A pad as a concat. A free amount may be 0 and runtimes reject empty pieces, so it gets one spare element."""
    axis, *others = padded_axes(node)
    if others:
        return pad_in_turn(node)
    size, spare = x.shape[axis], [int(is_free(amount)) for amount in node["amounts"][axis]]
    before, after = (amount + more for amount, more in zip(node["amounts"][axis], spare, strict=True))
    if node["mode"] == "reflect":  # the spare element is the edge, so the middle piece leaves that out
        front = make.flip(make.part(x, axis, 1 - spare[0], before), axis)
        back = make.flip(make.part(x, axis, size - 1 + spare[1] - after, after), axis)
        return make.concat([front, make.part(x, axis, spare[0], size - sum(spare)), back], axis)
    if node["mode"] == "circular":
        ring = make.concat([x, x], axis) if any(spare) else x  # with its spare element, a border may exceed the axis
        front, back = make.part(ring, axis, ring.shape[axis] - before, before), make.part(ring, axis, 0, after)
    else:
        fill = make.cast(node["value"], x.dtype)
        edges = [fill if node["mode"] == "constant" else make.part(x, axis, at, 1) for at in (0, size - 1)]
        front, back = map(make.expand, edges, (make.with_size(x.shape, axis, amount) for amount in (before, after)))
    return make.part(make.concat([front, x, back], axis), axis, spare[0], node.shape[axis])


def around(x: Node, axis: int) -> Node:
    """Reshape to three axes: all axes before `axis`, `axis` itself, and all axes after it."""
    return make.reshape(x, (product_of(x.shape[:axis]), x.shape[axis], product_of(x.shape[axis + 1 :])))


def _slice(node: Node, x: Node) -> Node:
    """Slice one axis at a time on a 3-d tensor. A step of n becomes the first column of rows of length n."""
    for axis, span in enumerate(node["spans"]):
        shape, kept = (
            make.with_size(x.shape, axis, span.length),
            make.part(around(x, axis), 1, span.start, span.stop - span.start),
        )
        if span.step > 1:
            rows = (kept.shape[0] * span.length, span.step, kept.shape[2])
            kept = make.part(make.reshape(make.pad_axis(kept, 1, (0, span.step - 1)), rows), 1, 0, 1)
        x = x if shape == x.shape else make.reshape(kept, shape)
    return x


def merged_axes(node: Node) -> tuple[Shape, list[int]]:
    """The input shape and order of an equal transpose, with axes of size 1 dropped and adjacent axes merged."""
    (x,) = node.inputs
    order = [axis for axis in node["order"] if x.shape[axis] != 1]
    kept = sorted(order)
    starts = [axis for at, axis in enumerate(order) if not at or kept.index(order[at - 1]) + 1 != kept.index(axis)]
    sizes = tuple(product_of(x.shape[start:stop]) for start, stop in itertools.pairwise([*sorted(starts), x.rank]))
    return sizes, [sorted(starts).index(axis) for axis in starts]


def _transpose(node: Node, x: Node) -> Node:
    """Transpose with merged axes if possible, or else move one axis at a time."""
    order, (merged, moved) = node["order"], merged_axes(node)
    if len(merged) < x.rank:
        return make.reshape(make.transpose(make.reshape(x, merged), moved), node.shape)
    if x.rank <= 4:
        raise Limit("this transposition")
    now, sizes = list(range(x.rank)), x.shape
    for place, axis in enumerate(order):
        at = now.index(axis)
        blocks = (now[:place], now[place:at], [axis], now[at + 1 :])
        if at > place:
            x = make.swap(make.reshape(x, [product_of(sizes[axis] for axis in block) for block in blocks]), 1, 2)
            now.insert(place, now.pop(at))
    return make.reshape(x, node.shape)


def _concat(node: Node, *parts: Node) -> Node:
    if node.rank <= 3:
        raise Limit("this concatenation")
    return make.reshape(make.concat([around(x, node["axis"]) for x in parts], 1), node.shape)


def _expand(node: Node, x: Node) -> Node:
    """Expand to a fixed size by repeated doubling, and to a free size by multiplying with a row of ones."""
    for axis, size in enumerate(node.shape):
        if x.shape[axis] == 1 and is_free(size):
            ones = make.reshape(Node("ones", (), (size,), torch.float32), make.with_size([1] * x.rank, axis, size))
            x = mul(make.cast(x, torch.float32), ones)
        while x.shape[axis] != size and not is_free(size):
            x = make.concat([x, make.narrow(x, axis, 0, size - x.shape[axis])], axis)
    return x


def _flip(node: Node, x: Node) -> Node:
    size = x.shape[node["axis"]]
    return make.take(x, node["axis"], sub(size - 1, make.arange(size)))


def _take(node: Node, x: Node, indices: Node) -> Node:
    if indices.data is None:
        raise Limit("indices that are computed from the input")
    places = indices.data.tolist()
    starts = [at for at, place in enumerate(places) if not at or place != places[at - 1] + 1]
    if len(starts) > _MOST_PIECES:
        raise Limit(f"indices in more than {_MOST_PIECES} runs")
    runs = [(places[start], stop - start) for start, stop in itertools.pairwise([*starts, len(places)])]
    pieces = {run: make.part(x, node["axis"], *run) for run in runs}
    return make.concat([pieces[run] for run in runs], node["axis"])


def _gather(node: Node, x: Node, indices: Node) -> Node:
    """A gather as a `take` with flat indices. If the indices repeat along the later axes, whole rows are taken."""
    axis = node["axis"]
    if indices.op == "expand" and x.shape[axis + 1 :] == node.shape[axis + 1 :]:
        own = indices.inputs[0].shape
        indices = indices.inputs[0] if set(own[axis + 1 :]) == {1} else indices
    rank = axis + 1 if indices is not node.inputs[1] else x.rank
    places = indices = make.reshape(indices, indices.shape[:rank])
    places = places if product_of(x.shape[axis + 1 : rank]) == 1 else mul(places, product_of(x.shape[axis + 1 : rank]))
    for at in range(rank):
        if at != axis and node.shape[at] != 1:
            starts = make.reshape(make.arange(node.shape[at]), make.with_size([1] * rank, at, node.shape[at]))
            places = make.add(places, mul(starts, product_of(x.shape[at + 1 : rank])))
    rows = make.reshape(x, (product_of(x.shape[:rank]), *x.shape[rank:]))
    return make.take(rows, 0, make.expand(places, node.shape[:rank]))


def _pixel_shuffle(node: Node, x: Node) -> Node:
    (count, channels), factor = node.shape[:2], node["factor"]
    blocks = make.reshape(x, (count * channels, factor, factor, *x.shape[2:]))
    return make.reshape(make.transpose(blocks, (0, 3, 1, 4, 2)), node.shape)


EXPANSIONS: dict[str, Callable[..., Node]] = {
    "pad": _pad,
    "slice": _slice,
    "transpose": _transpose,
    "concat": _concat,
    "expand": _expand,
    "flip": _flip,
    "take": _take,
    "gather": _gather,
    "pixel_shuffle": _pixel_shuffle,
}

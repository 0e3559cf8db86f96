"""Sorting, searching and scattering, built from comparisons and gathers. Each works on the rows of a matrix."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

import torch

from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, example, is_free, product_of
from unjit.passes.small import make
from unjit.passes.small.graph import Node, Span
from unjit.passes.small.make import add, binary, mul, sub

_FEW = 128  # up to this row length, comparing every pair is cheapest
MOST_PAIRED = 4096  # elements for which a matrix of all pairs still fits a phone's memory
_FEW_WRITES = 4
_LONGEST = 2**22  # the longest free axis that can be searched
_COMBINE = {"add": "add", "mul": "mul", "max": "maximum", "min": "minimum"}


def holds(test: str, first: make.Operand, second: make.Operand) -> Node:
    """A comparison as zeros and ones, which can be added and multiplied."""
    return make.cast(binary(test, first, second), torch.float32)


def on_rows(node: Node) -> Node | None:
    """Rewrite an op that has an `axis` to work on the rows of a matrix. None if it already does."""
    axis, last = node["axis"], node.rank - 1
    if (node.rank, axis) == (2, 1):
        return None

    def rows(x: Node) -> Node:
        return make.reshape(make.move(x, axis, last), (product_of(make.with_size(x.shape, axis)), x.shape[axis]))

    others, inputs = make.with_size(node.shape, axis), tuple(map(rows, node.inputs))
    inner = replace(node, inputs=inputs, shape=(product_of(others), node.shape[axis]), attrs=node.attrs | {"axis": 1})
    return make.move(make.reshape(inner, (*others, node.shape[axis])), last, axis)


def _top_k(node: Node, x: Node) -> Node:
    if rows := on_rows(node):
        return rows
    keys, length, count = make.cast(x, torch.float32), x.shape[1], node.shape[1]
    if not is_free(length, count) and int(length) > _FEW:
        return make.cast(_by_a_network(keys, int(length), int(count)), node.dtype)
    require("le", length, MOST_PAIRED)
    own, other = (make.reshape(keys, (x.shape[0], *shape)) for shape in ((1, length), (length, 1)))
    places = make.cast(make.places_along(own, 2), torch.float32)
    ranks = make.reduce("sum", _is_ahead(other, make.reshape(places, (1, length, 1)), own, places), [1])
    is_there = holds("eq", ranks, make.reshape(make.arange(count), (1, count, 1)))
    return make.cast(make.reshape(make.reduce("sum", mul(is_there, places), [2]), node.shape), node.dtype)


def by_any_top_k(node: Node) -> Node:
    """A stable top-k from an unstable kernel: sort a second time, by each key's rank and then its index."""
    if rows := on_rows(node):
        return rows
    x, length, wanted = make.cast(node.inputs[0], torch.float32), node.inputs[0].shape[1], node.shape[1]
    if is_free(wanted) or int(example(length) * wanted) > MOST_PAIRED**2:
        raise Limit("a top-k whose k is free, or too large for the length of its axis")
    require("le", length * wanted, MOST_PAIRED**2)
    count = length if not is_free(length) and int(length) <= MOST_PAIRED else wanted
    places = Node("any top_k", (x,), (x.shape[0], count), node.dtype)
    keys = make.gather(x, 1, places)
    ranks = make.along(
        "cumsum", holds("lt", keys, make.part(make.pad_axis(keys, 1, (1, 0), "replicate"), 1, 0, count)), 1
    )
    keys = make.unary("neg", add(mul(ranks, length), places))
    return make.gather(places, 1, replace(places, inputs=(keys,), shape=node.shape))


def _is_ahead(key: Node, place: Node, other_key: Node, other_place: Node) -> Node:
    lead = sub(holds("gt", key, other_key), holds("gt", other_key, key))
    return holds("gt", add(lead, mul(holds("lt", place, other_place), 0.5)), 0)


def _by_a_network(keys: Node, length: int, count: int) -> Node:
    """Batcher's bitonic sort. Once the sorted runs are long enough, a merge keeps only its better half."""
    rows, width = keys.shape[0], 1 << (length - 1).bit_length()
    keys = make.pad_axis(keys, 1, (0, width - length), value=-math.inf)
    pair, run = [keys, make.expand(make.constant(torch.arange(float(width))[None]), keys.shape)], 1
    while run < width:
        is_long = run >= count
        pair = _exchanged(pair, run, mirrors=True, drops=is_long)
        for gap in (run >> shift for shift in range(1, run.bit_length())):
            pair = _exchanged(pair, gap, mirrors=False, drops=False)
        width, run = (width // 2, run) if is_long else (width, run * 2)
    return make.part(make.reshape(pair[1], (rows, width)), 1, 0, count)


def _exchanged(pair: list[Node], gap: int, *, mirrors: bool, drops: bool) -> list[Node]:
    """One compare-and-swap step on the keys and their indices: of two that lie `gap` apart, the larger goes first."""
    blocks = [make.reshape(x, (-1, 2 * gap)) for x in pair]
    (key, place), back = ([make.part(x, 1, start, gap) for x in blocks] for start in (0, gap))
    other_key, other_place = (make.flip(x, 1) if mirrors else x for x in back)
    key, place, other_key, other_place = (make.reshape(x, (1, -1)) for x in (key, place, other_key, other_place))
    shift = mul(_is_ahead(other_key, other_place, key, place), sub(other_place, place))
    halves = [
        [binary("maximum", key, other_key), binary("minimum", key, other_key)],
        [add(place, shift), sub(other_place, shift)],
    ]
    return [make.concat([make.reshape(x, (-1, gap)) for x in own[: 2 - drops]], 1) for own in halves]


def _powers_below(length: Dim) -> list[int]:
    if is_free(length):
        require("le", length, _LONGEST)
    return [1 << power for power in range(((_LONGEST if is_free(length) else int(length)) - 1).bit_length())]


def last_not_above(ordered: Node, wanted: Node) -> Node:
    """Binary search in sorted rows: for each wanted integer, the index of the last one not above it, or else 0."""
    length, found = ordered.shape[1], make.full(wanted.shape, 0, torch.int64)
    for step in reversed(_powers_below(length)):
        tried = binary("minimum", add(found, step), length - 1)
        fits = binary("le", make.gather(ordered, 1, tried), wanted)
        found = binary("maximum", found, mul(tried, make.cast(fits, torch.int64)))
    return found


def _scatter(node: Node, x: Node, indices: Node, values: Node) -> Node:
    """Sort the writes by index, combine those with the same index, and let each element search for its write."""
    axis, how = node["axis"], node["how"]
    if any(own != size for at, (own, size) in enumerate(zip(indices.shape, x.shape, strict=True)) if at != axis):
        spans = [Span(0, size) for size in make.with_size(indices.shape, axis, x.shape[axis])]
        amounts = [(0, size - span.length) for size, span in zip(x.shape, spans, strict=True)]
        corner = replace(node, inputs=(make.crop(x, spans), indices, values), shape=tuple(s.length for s in spans))
        is_inside = make.pad(make.full(corner.shape, 1, torch.float32), amounts)
        return make.where(binary("gt", is_inside, 0), make.pad(corner, amounts), x)
    if x.dtype == torch.bool:
        numbers = (make.cast(x, torch.int32), indices, make.cast(values, torch.int32))
        return make.cast(replace(node, inputs=numbers, dtype=torch.int32), torch.bool)

    def written(old: Node, is_hit: Node, new: Node) -> Node:
        return make.where(is_hit, new if how == "none" else binary(_COMBINE[how], old, new), old)

    if not is_free(count := indices.shape[axis]) and int(count) <= _FEW_WRITES:
        for at in range(count):
            is_hit = binary("eq", make.part(indices, axis, at, 1), make.places_along(x, axis))
            x = written(x, is_hit, make.part(values, axis, at, 1))
        return x
    if rows := on_rows(node):
        return rows
    order = make.top_k(make.unary("neg", indices), 1, count)
    indices, values = (make.gather(each, 1, order) for each in (indices, values))
    for step in _powers_below(count) if how != "none" else ():
        earlier = binary("maximum", sub(make.arange(count), step), 0)
        is_same = mul(holds("eq", make.take(indices, 1, earlier), indices), holds("ge", make.arange(count), step))
        values = written(values, binary("gt", is_same, 0), make.take(values, 1, earlier))
    places = make.expand(make.places_along(x, 1), x.shape)
    last = last_not_above(indices, places)
    return written(x, binary("eq", make.gather(indices, 1, last), places), make.gather(values, 1, last))


def true_places(truths: Node) -> tuple[Node, Node]:
    """The indices of a vector's nonzero elements, padded to its length with the first index, and their count."""
    (length,) = truths.shape
    seen = make.along("cumsum", make.reshape(make.cast(truths, torch.int64), (1, length)), 1)
    count, turns = make.part(seen, 1, length - 1, 1), make.places_along(seen, 1)
    turns = mul(turns, make.cast(binary("lt", turns, count), torch.int64))
    before = make.part(make.pad_axis(seen, 1, (1, 0)), 1, 0, length)
    return make.reshape(last_not_above(before, turns), [length]), make.reshape(count, [1])


def survivors(boxes: Node, overlap: float, rounds: int) -> Node:
    """NMS as a 0/1 mask over boxes sorted by score: 1 unless an earlier kept box overlaps by more than `overlap`.

    Each round settles at least one more box, and usually many. If the rounds do not suffice, a run-time check fails.
    """
    count = boxes.shape[0]
    if not is_free(count) and int(count) > MOST_PAIRED:
        raise Limit(f"the runtime has no NMS, and {count:,} boxes are too many to compare in pairs ({MOST_PAIRED:,})")
    require("le", count, MOST_PAIRED)
    columns = [make.part(boxes, 1, at, 1) for at in range(4)]
    ends = [(column, make.reshape(column, (1, count))) for column in columns]
    width, height = (
        make.unary("relu", sub(binary("minimum", *ends[at + 2]), binary("maximum", *ends[at]))) for at in (0, 1)
    )
    area, shared = mul(sub(columns[2], columns[0]), sub(columns[3], columns[1])), mul(width, height)
    union = sub(add(area, make.reshape(area, (1, count))), shared)
    is_earlier = binary(
        "lt", add(mul(area, 0), make.places_along(shared, 0)), make.places_along(shared, 1)
    )  # `area * 0` keeps this matrix from being stored as a constant
    hides = mul(holds("gt", shared, mul(union, overlap)), make.cast(is_earlier, torch.float32))
    kept = last = make.full((1, count), 1, torch.float32)
    for _ in range(rounds if is_free(count) else min(rounds, int(count))):
        kept, last = make.unary("relu", sub(1, make.matmul(kept, hides))), kept
    is_unsettled = make.cast(binary("ne", kept, last), torch.int64)
    none = make.bounded(is_unsettled, 0, 0, f"a chain of over {rounds} boxes that each overlap the next")
    return make.reshape(add(kept, make.cast(none, kept.dtype)), [count])


EXPANSIONS: dict[str, Callable[..., Node]] = {"top_k": _top_k, "scatter": _scatter}

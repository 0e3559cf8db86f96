"""Ops that sample an image between its pixels, built from gathers."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from unjit.passes.ir.guards import decide
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, most, product_of
from unjit.passes.small import make
from unjit.passes.small.graph import Node
from unjit.passes.small.make import add, binary, div, mul, sub, unary
from unjit.passes.small.ordering import holds
from unjit.passes.small.resampling import tap_weights

Taps = tuple[Node, Node]  # along one axis: the pixels that are read, and their weights, as (taps, images, points)
_FAR = 2.0**22  # coordinates are clamped to this, beyond which float32 can barely resolve fractions of a pixel


def _clamped(x: Node, high: Dim) -> Node:
    return binary("minimum", binary("maximum", x, 0), high)


def _read(x: Node, axes: Sequence[Taps]) -> Node:
    """The weighted sum over all taps, as (images, points, channels). Outside the image there are zeros."""
    pixels = make.reshape(make.move(x, 1, x.rank - 1), (x.shape[0] * product_of(x.shape[2:]), x.shape[1]))
    count, points = axes[0][0].shape[1:]
    places, weights = make.reshape(make.arange(count), (1, count, 1)), None
    for (at, weight), size in zip(axes, x.shape[2:], strict=True):
        held = _clamped(at, size - 1)
        index, weight = (
            make.reshape(each, (each.shape[0], 1, count, points)) for each in (held, mul(weight, holds("eq", held, at)))
        )
        places = make.reshape(add(mul(places, size), make.cast(index, torch.int64)), (-1, count, points))
        weights = make.reshape(mul(weight, weights) if weights else weight, places.shape)
    assert weights
    terms = mul(make.take(pixels, 0, places), make.reshape(weights, (*weights.shape, 1)))
    return make.reshape(make.reduce("sum", terms, [0]), terms.shape[1:])


def _taps(place: Node, mode: str = "linear") -> Taps:
    below = unary("floor", place := make.with_rank(place, 3))
    offsets, weights = zip(*tap_weights(sub(place, below), mode), strict=True)
    return add(below, torch.tensor(offsets).view(-1, 1, 1)), make.concat(weights, 0)


def _grid_sample(node: Node, x: Node, grid: Node) -> Node:
    points, aligns, axes = make.reshape(grid, (x.shape[0], -1, x.rank - 2)), node["align_corners"], []

    def folded(place: Node, size: Dim) -> Node:
        if node["padding"] == "reflection":
            start, span = 0 if aligns else -0.5, make.full([1], most(size - aligns, 1), x.dtype)
            distance = unary("abs", sub(place, start))
            distance = sub(distance, mul(unary("floor", div(distance, mul(span, 2))), mul(span, 2)))
            place = add(sub(span, unary("abs", sub(distance, span))), start)
            place = unary("round", place) if node["mode"] == "cubic" else place
        return place if node["padding"] == "zeros" else _clamped(place, size - 1)

    for column, size in zip(reversed(range(x.rank - 2)), x.shape[2:], strict=True):
        share = add(make.reshape(make.part(points, 2, column, 1), points.shape[:2]), 1)
        place = mul(mul(share, size - 1), 0.5) if aligns else sub(mul(mul(share, size), 0.5), 0.5)
        place = make.clip(place, -_FAR, _FAR)
        if node["mode"] == "cubic":
            at, weights = _taps(place, "cubic")
            axes.append((folded(at, size), weights))
        elif node["mode"] == "nearest":
            axes.append((make.with_rank(unary("round", folded(place, size)), 3), make.cast(1, x.dtype)))
        else:
            axes.append(_taps(folded(place, size)))
    return make.reshape(make.swap(_read(x, axes), 1, 2), node.shape)


def plain_operands(node: Node) -> tuple[Node, Node]:
    """The operands for the one kind of `grid_sample` on which all kernels agree, with far coordinates clipped."""
    x, grid = node.inputs
    is_plain = node.rank == 4 and node["mode"] == "linear" and node["padding"] != "reflection"
    if not is_plain or not all(decide("ge", size, 2) for size in x.shape[2:]):
        raise Limit("this kind of sampling")
    return x, make.clip(grid, -4, 4)


def _deformable(node: Node, x: Node, weight: Node, offset: Node, bias: Node, mask: Node | None = None) -> Node:
    """Read what each tap of the kernel sees, and multiply that by the weights."""
    (count, channels), kernel, sets = x.shape[:2], make.fixed(weight.shape[2:]), node["offset_groups"]
    taps, points, axes = kernel[0] * kernel[1], product_of(node.shape[2:]), []
    shifts = make.reshape(offset, (count * sets, taps, 2, points))
    within = torch.cartesian_prod(*map(torch.arange, kernel))
    for axis in (0, 1):
        starts = sub(mul(make.places_along(node, axis + 2), node["stride"][axis]), node["padding"][axis][0])
        starts = make.reshape(make.expand(starts, (1, 1, *node.shape[2:])), (1, 1, points))
        usual = make.cast(add(starts, within[None, :, axis, None] * node["dilation"][axis]), x.dtype)
        shift = make.reshape(make.part(shifts, 2, axis, 1), (count * sets, taps, points))
        axes.append(_taps(make.reshape(make.clip(add(usual, shift), -_FAR, _FAR), (count * sets, taps * points))))
    seen = _read(make.reshape(x, (count * sets, channels // sets, *x.shape[2:])), axes)
    seen = mul(seen, make.reshape(mask, (*seen.shape[:-1], 1))) if mask else seen
    columns = make.reshape(make.swap(seen, 1, 2), (count, node["groups"], channels // node["groups"] * taps, points))
    product = make.matmul(make.reshape(weight, (1, node["groups"], -1, columns.shape[2])), columns)
    return add(make.reshape(product, node.shape), make.reshape(bias, (-1, 1, 1)))


def _roi_align(node: Node, x: Node, boxes: Node) -> Node:
    """Rows and columns are sampled separately, so each box's result is `rows @ image @ columns.T`."""
    count, channels = node.shape[:2]
    rows, columns = (_bin_weights(node, boxes, axis) for axis in (2, 3))
    if x.shape[0] != 1:  # the images are stacked vertically, and a box has weights only for its own image
        own = holds("eq", make.reshape(make.part(boxes, 1, 0, 1), (count, 1, 1, 1)), _numbers(x.shape[0], 2))
        rows = mul(make.reshape(rows, (count, node.shape[2], 1, x.shape[2])), own)
    tall = make.reshape(make.transpose(x, (0, 2, 1, 3)), (x.shape[0] * x.shape[2], channels * x.shape[3]))
    strips = make.matmul(make.reshape(rows, (count * node.shape[2], tall.shape[0])), tall)
    bins = make.matmul(make.reshape(strips, (count, node.shape[2] * channels, x.shape[3])), make.swap(columns, 1, 2))
    return make.swap(make.reshape(bins, (count, node.shape[2], channels, node.shape[3])), 1, 2)


def _numbers(length: Dim, axis: int) -> Node:
    return make.cast(make.reshape(make.arange(length), make.with_size([1] * 4, axis, length)), torch.float32)


def extent_of_boxes(boxes: Node, axis: int, scale: float, *, is_aligned: bool) -> tuple[Node, Node]:
    """Where each box starts along an axis of its image, and how long it is."""
    start, end = (sub(mul(make.part(boxes, 1, at - axis, 1), scale), 0.5 * is_aligned) for at in (4, 6))
    return start, sub(end, start) if is_aligned else binary("maximum", sub(end, start), 1)


def _bin_weights(node: Node, boxes: Node, axis: int) -> Node:
    """The weight of each pixel in each bin of each box. `most_samples` limits the size of the boxes."""
    size, bins = node.inputs[0].shape[axis], node.shape[axis]
    extent = extent_of_boxes(boxes, axis, node["scale"], is_aligned=node["is_aligned"])
    start, length = (make.reshape(each, (boxes.shape[0], 1, 1, 1)) for each in extent)
    step, turns = binary("exact_div", length, bins), _numbers(node["samples"] or most_samples(size, bins), 2)
    samples = make.cast(node["samples"], torch.float32) if node["samples"] else unary("ceil", step)
    is_taken, samples = holds("lt", turns, samples), binary("maximum", samples, 1)
    place = add(add(start, mul(_numbers(bins, 1), step)), div(mul(add(turns, 0.5), step), samples))
    share = div(mul(mul(holds("ge", place, -1), holds("le", place, size)), is_taken), samples)
    tent = unary("relu", sub(1, unary("abs", sub(_clamped(place, size - 1), _numbers(size, 3)))))
    return make.reshape(make.reduce("sum", mul(tent, share), [2]), (boxes.shape[0], bins, size))


def most_samples(size: Dim, bins: Dim) -> Dim:
    """The most samples per bin and axis, if their number is adaptive: enough for a box twice the image's length."""
    return 2 * size // bins + 1


EXPANSIONS: dict[str, Callable[..., Node]] = {
    "grid_sample": _grid_sample,
    "deformable convolution": _deformable,
    "roi_align": _roi_align,
}

"""The rows for the layers that read at computed places."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch

from unjit.converter.targets.ncnn.files import raw
from unjit.converter.targets.ncnn.layers import by_axis
from unjit.converter.targets.ncnn.net import Blob, Net
from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import is_free, product_of
from unjit.passes.small import make, sampling
from unjit.passes.small.graph import Node

_MOST_ROWS = 2**22  # the most rows that a float32 coordinate from -1 to 1 can tell apart
_FEW_RUNS = 8  # constant indices with at most this many consecutive runs are faster as slices


def _take(net: Net, node: Node) -> Blob | Node:
    """ncnn has no gather. Embed takes the integers of an input, and GridSample finds the pixel nearest to any place."""
    (x, indices), axis = node.inputs, node["axis"]
    rows, words = x.shape[axis], indices.shape[0]
    if indices.data is None and x.data is not None and axis == 0 and net[indices].is_int32:
        width = x.data[0].numel()
        settings = {0: width, 1: rows, 2: 0, 3: x.data.numel()}
        return net.add("Embed", [net.reshaped(net[indices], (words,))], (words, width), settings, [net.tagged(x.data)])
    if indices.data is not None and (indices.data.diff() != 1).sum() < _FEW_RUNS:
        raise Limit("these indices")
    if not is_free(rows) and int(rows) > _MOST_ROWS:
        raise Limit(f"a choice among more than {_MOST_ROWS:,} elements")
    require("le", rows, _MOST_ROWS)
    others = make.with_size(x.shape, axis)
    image = make.reshape(make.move(make.cast(x, torch.float32), axis, x.rank - 1), (1, product_of(others), 1, rows))
    places = make.sub(
        make.div(make.add(make.cast(indices, torch.float32), 0.5), make.mul(make.full([1], rows, torch.float32), 0.5)),
        1,
    )
    grid = make.move(make.pad_axis(make.reshape(places, (1, 1, 1, words)), 1, (0, 1)), 1, 3)
    picked = Node("nearest pixels", (image, grid), (*image.shape[:3], words), torch.float32)
    return make.move(make.reshape(picked, (*others, words)), x.rank - 1, axis)


def _sampled(net: Net, node: Node, operands: Sequence[Node], settings: dict[int, int]) -> Blob:
    """The grid goes in as two planes. On a grid of one row of pairs, ncnn's plain kernel writes beyond its memory."""
    blobs = [net.floats(each, each.shape[1:]) for each in (operands[0], make.move(operands[1], 3, 1))]
    return net.add("GridSample", blobs, node.shape[1:], settings | {3: 1})


def _grid_sample(net: Net, node: Node) -> Blob:
    if node.shape[0] != 1:
        raise Limit("a batch")
    return _sampled(
        net, node, sampling.plain_operands(node), {0: 1, 1: 1 + (node["padding"] == "border"), 2: node["align_corners"]}
    )


def _deformable(net: Net, node: Node) -> Blob:
    x, weight, offset, bias, *mask = node.inputs
    if weight.data is None or bias.data is None or (x.shape[0], node["groups"], node["offset_groups"]) != (1, 1, 1):
        raise Limit("this case")
    before, after = zip(*node["padding"], strict=True)
    settings = {0: len(weight.data), 5: 1, 6: weight.data.numel()} | by_axis((1, 11), weight.data.shape[2:])
    settings |= by_axis((2, 12), node["dilation"]) | by_axis((3, 13), node["stride"])
    settings |= by_axis((4, 14), before) | by_axis((15, 16), after)
    inputs = [net.floats(each, each.shape[1:]) for each in (x, offset, *mask)]
    return net.add("DeformableConv2D", inputs, node.shape[1:], settings, [net.tagged(weight.data), raw(bias.data)])


ROWS: dict[str, Callable[[Net, Node], Blob | Node]] = {
    "take": _take,
    "nearest pixels": lambda net, node: _sampled(net, node, node.inputs, {0: 2, 1: 2}),
    "grid_sample": _grid_sample,
    "deformable convolution": _deformable,
}

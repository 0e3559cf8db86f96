"""Finds the nodes that lie on a quantization grid, and rewrites them for the writers. See `grids.py`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import torch

from unjit.passes.small import make
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.grids import Grid
from unjit.passes.small.moves import MOVES

LAYERS = ("conv", "conv_transpose", "linear")
CLAMPS = ("relu", "clip")


def keeps_grid(node: Node) -> bool:
    is_nearest = node.op == "resize" and "nearest" in node["mode"]
    return (node.op in MOVES and not node.attrs.get("value")) or node.op == "max_pool" or is_nearest


def grid_of(node: Node) -> Grid | None:
    if node.op == "quantize":
        return node["grid"]
    grids = {grid_of(x) for x in node.inputs if x.dtype.is_floating_point} if keeps_grid(node) else set()
    return grids.pop() if len(grids) == 1 else None


def unrounded(node: Node) -> Node:
    """The node without its `quantize`, for a kernel that quantizes its input itself."""
    return node.inputs[0] if node.op == "quantize" else node


def tidied(graph: Graph) -> Graph:
    """Move a layer's rounding after its activation, and mark the results of layout ops on a grid as quantized.

    A `quantize` node with `is_idle` changes no value. It only keeps the op before it in integers.
    """
    uses = graph.uses()

    def change(node: Node, old: Node) -> Node:
        if node.op == "quantize":
            (x,), inner = node.inputs, old.inputs[0]
            if grid_of(x) == node["grid"]:
                return x
            if x.op in CLAMPS and x.inputs[0].attrs.get("grid") == node["grid"] and uses[inner.inputs[0]] == 1:
                return replace(node, inputs=(replace(x, inputs=x.inputs[0].inputs),))
        elif node.op == "take" and node["axis"] == 0 and (table := node.inputs[0].data) is not None:
            return _from_integers(graph, node, table)
        elif keeps_grid(node) and (grid := grid_of(node)):
            return make.like("quantize", node, node.shape, grid=grid, is_idle=True)
        return node

    return graph.rewritten(change) if graph.weights8 or any(node.op == "quantize" for node in uses) else graph


def _from_integers(graph: Graph, node: Node, table: torch.Tensor) -> Node:
    """An embedding stays in 8 bits, and only the rows that are taken become floats."""
    if table.dim() != 2 or (weight := graph.weights8.of(table)) is None:
        return node
    ids = node.inputs[1]
    rows = Node("integer rows", (ids,), node.shape, node.dtype, {"table": weight.integers})
    if weight.zero_points.any():
        rows = make.sub(rows, make.take(make.constant(weight.zero_points.float()[:, None]), 0, ids))
    return make.mul(rows, make.take(make.constant(weight.scales[:, None]), 0, ids))


def rounded(node: Node, x: Node, rounding: str = "round") -> Node:
    grid = node["grid"]
    if node.attrs.get("is_idle"):
        return x
    return make.mul(make.unary(rounding, make.div(make.clip(x, *grid.bounds), grid.scale)), grid.scale)


def integers(node: Node, x: Node) -> Node:
    grid = node["grid"]
    return make.cast(make.add(make.unary("round", make.div(x, grid.scale)), grid.zero_point), node.dtype)


def as_convolution(node: Node) -> Node:
    """A linear layer as a 1x1 convolution, for a runtime that has per-channel scales only in convolutions."""
    (x,), weight = node.inputs, node["weight"]
    image = make.move(make.reshape(x, (1, -1, 1, x.shape[-1])), 3, 1)
    result = make.conv(image, weight[..., None, None], node["bias"], (1, 1), [(0, 0)] * 2, (1, 1), 1)
    return make.reshape(make.move(result, 1, 3), node.shape)


def group_by_group(node: Node) -> Node | None:
    """A grouped convolution as plain ones. None for a plain or a depthwise one, which has a kernel of its own."""
    (x,), groups = node.inputs, node.attrs.get("groups", 1)
    if groups == 1 or groups == x.shape[1] == node.shape[1]:
        return None
    geometry: Any
    width, geometry = x.shape[1] // groups, (node["stride"], node["padding"], node["dilation"], 1)
    parts = enumerate(zip(node["weight"].chunk(groups), node["bias"].chunk(groups), strict=True))
    return make.concat([make.conv(make.part(x, 1, at * width, width), *own, *geometry) for at, own in parts], 1)


EXPANSIONS = {
    "quantize": rounded,
    "int_repr": integers,
    "integer rows": lambda node, ids: make.take(make.constant(node["table"].float()), 0, ids),
}

"""Merge neighbouring nodes, where nothing else reads the first. Weights change by rounding; layouts stay exact."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from unjit.converter.targets.lowering import ops
from unjit.converter.targets.lowering.graph import Graph, Node


def simplified(graph: Graph) -> Graph:
    uses, new = graph.uses(), {node: node for node in graph.inputs}
    for old in graph.nodes():
        if old in new:
            continue
        node = replace(old, inputs=tuple(new[source] for source in old.inputs))
        if node.inputs and uses[node.inputs[0]] == 1 and node.op in _MERGES:
            node = _MERGES[node.op](node, node.inputs[0]) or node
        node.origin = node.origin or old.origin
        uses[node] += uses[old] - 1 if uses[node] else uses[old]
        new[old] = node
    return Graph(graph.inputs, [new[node] for node in graph.outputs], graph.peak)


def _reshapes(node: Node, source: Node) -> Node | None:
    return ops.reshape(source.inputs[0], node.shape) if source.op == "reshape" else None


def _transposes(node: Node, source: Node) -> Node | None:
    if source.op != "transpose":
        return None
    return ops.transpose(source.inputs[0], [source["order"][axis] for axis in node["order"]])


def _slices(node: Node, source: Node) -> Node | None:
    if source.op != "slice":
        return None
    pairs = zip(source["ranges"], node["ranges"], strict=True)
    return ops.crop(source.inputs[0], [first[then.start : then.stop : then.step] for first, then in pairs])


def _pad_into_conv(node: Node, source: Node) -> Node | None:
    if source.op != "pad" or source["mode"] != "constant" or source["value"] or any(map(any, source["amounts"][:2])):
        return None
    pairs = zip(source["amounts"][2:], node["padding"], strict=True)
    padding = tuple((outer[0] + inner[0], outer[1] + inner[1]) for outer, inner in pairs)
    return replace(node, inputs=source.inputs, attrs={**node.attrs, "padding": padding})


def _into_weights(node: Node, source: Node) -> Node | None:
    """A factor or an offset for each output channel, as batch norm leaves them."""
    numbers = node.inputs[1].data
    if source.op not in ("conv", "conv_transpose", "linear") or numbers is None or node.shape != source.shape:
        return None
    channels = numbers.shape[-1 if source.op == "linear" else 1]
    if math.prod(numbers.shape) != channels or not numbers.isfinite().all():
        return None
    weight: Tensor = source["weight"]
    numbers = numbers.flatten()
    if node.op == "add":
        return replace(source, attrs={**source.attrs, "bias": source["bias"] + numbers})
    weight = weight * numbers.view(-1, *[1] * (weight.dim() - 1))
    return replace(source, attrs={**source.attrs, "weight": weight, "bias": source["bias"] * numbers})


_MERGES: dict[str, Callable[[Node, Node], Node | None]] = {
    "reshape": _reshapes,
    "transpose": _transposes,
    "slice": _slices,
    "conv": _pad_into_conv,
    "mul": _into_weights,
    "add": _into_weights,
}

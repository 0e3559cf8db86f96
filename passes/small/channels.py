"""Finds the tensors between convolutions whose channels can be scaled or padded without affecting other ops."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, field, replace

import torch.nn.functional as F

from unjit.passes.small import make
from unjit.passes.small.graph import Graph, Node

_LANES = 8  # channels that a phone's kernels work on at once
_FEWEST = 40  # with fewer channels than this, padding costs more than it gains


@dataclass(eq=False)
class Space:
    """Tensors whose channels correspond, and the convolutions that read them."""

    nodes: list[Node] = field(default_factory=list)
    readers: list[Node] = field(default_factory=list)


def _is_by_channel(node: Node, activations: Collection[str]) -> bool:
    if node.op in ("add", "sub"):
        return all(x.shape[1:2] == node.shape[1:2] for x in node.inputs)
    if node.op == "pad":
        return not node["value"] and not any(node["amounts"][1])
    return node.op in (*activations, "max_pool", "avg_pool", "resize") or (node.op == "mean" and 1 not in node["axes"])


def spaces(
    graph: Graph, usable: Collection[Node], activations: Collection[str], *, joins_depthwise: bool
) -> list[Space]:
    found: dict[Node, Space] = {}
    spoiled = set(graph.outputs)
    for node in graph.nodes():
        is_conv, is_inside = node.op == "conv" and node in usable, all(x in found for x in node.inputs)
        is_depthwise = is_conv and joins_depthwise and node["groups"] == node.shape[1] == node.inputs[0].shape[1]
        if node.inputs and is_inside and (is_depthwise or (node in usable and _is_by_channel(node, activations))):
            space, *others = dict.fromkeys(found[x] for x in node.inputs)
            space.nodes += [*(each for other in others for each in other.nodes), node]
            space.readers += [each for other in others for each in other.readers]
            found |= dict.fromkeys(space.nodes, space)
        elif is_conv and (node["groups"] == 1 or not joins_depthwise):
            found[node] = Space([node])
            if is_inside:
                found[node.inputs[0]].readers.append(node)
        else:
            spoiled.update(node.inputs)
    return [space for space in dict.fromkeys(found.values()) if space.readers and spoiled.isdisjoint(space.nodes)]


def aligned(graph: Graph) -> Graph:
    """Pad channels with zeros to a multiple of 8. A runtime handles 58 channels one by one, but 64 in SIMD packs."""
    activations = ("relu", "leaky_relu", "clip", "silu", "hardswish", "gelu")
    usable = {node for node in graph.nodes() if not (node.op == "conv" and graph.weights8.of(node["weight"]))}
    more: dict[Node, int] = {}
    read: dict[Node, int] = {}
    for space in spaces(graph, usable, activations, joins_depthwise=True):
        if (count := int(space.nodes[0].shape[1])) >= _FEWEST and count % _LANES:
            more |= dict.fromkeys(space.nodes, -count % _LANES)
            read |= dict.fromkeys(space.readers, -count % _LANES)

    def change(node: Node, old: Node) -> Node:
        if node.op == "conv" and (old in more or old in read):
            outputs, weight = more.get(old, 0), node["weight"]
            weight = F.pad(weight, [*[0, 0] * (weight.dim() - 2), 0, read.get(old, 0), 0, outputs])
            groups = node["groups"] + outputs * (node["groups"] > 1)
            node = replace(
                node, attrs=node.attrs | {"weight": weight, "bias": F.pad(node["bias"], [0, outputs]), "groups": groups}
            )
        return replace(node, shape=make.with_size(node.shape, 1, node.shape[1] + more[old])) if old in more else node

    return graph.rewritten(change) if more else graph

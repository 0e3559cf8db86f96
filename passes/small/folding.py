"""Fold a constant factor or offset into the layer before it.

    before:  linear(x).reshape(...).transpose(...) * 0.125
    after:   the same without the product, and with the weights and the bias an eighth as large

The layer must have no other reader. A per-channel constant must follow the layer directly.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from torch import Tensor

from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.quantized import LAYERS

_WIDEST = 1e4  # a factor above this, or below its inverse, could take the weights out of float16's range


def folded_into_layers(graph: Graph) -> Graph:
    uses = graph.uses()
    sharing = Counter(node["weight"].data_ptr() for node in uses if node.op in LAYERS)
    single: set[Node] = set()  # the new nodes that have only one reader

    def change(node: Node, old: Node) -> Node:
        if node.op in ("add", "mul") and node.dtype.is_floating_point:
            for x, other in (node.inputs, node.inputs[::-1]):
                if other.data is not None and x.shape == node.shape and (new := into(x, node.op, other.data)):
                    node = new
                    break
        single.update([node] * (uses[old] == 1))
        return node

    def into(x: Node, op: str, constant: Tensor) -> Node | None:
        if (
            x not in single
            or not (constant.abs() <= _WIDEST).all()
            or (op == "mul" and (constant.abs() < 1 / _WIDEST).any())
        ):
            return None
        if x.op in ("reshape", "transpose") and constant.numel() == 1:
            inner = into(x.inputs[0], op, constant)
            return inner and replace(x, inputs=(inner,))
        axis = x.rank - 1 if x.op == "linear" else 1
        if x.op not in LAYERS or graph.weights8.of(x["weight"]):
            return None
        if constant.numel() != 1 and constant.numel() != constant.size(axis):
            return None
        weight, bias, values = x["weight"], x["bias"], constant.flatten()
        if op == "add":
            return replace(x, attrs=x.attrs | {"bias": bias + values})
        if sharing[weight.data_ptr()] > 1:  # it would be stored twice
            return None
        return replace(
            x, attrs=x.attrs | {"weight": weight * values.view(-1, *[1] * (weight.dim() - 1)), "bias": bias * values}
        )

    return graph.rewritten(change)

"""What rounding does to a graph's results."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from unjit.passes.ir.sizes import leaves_in
from unjit.passes.small.evaluate import FUNCTIONS, computed, evaluate
from unjit.passes.small.expansions import EXPANSIONS
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.quantized import LAYERS

Call = Sequence[Tensor]  # a graph's inputs
# The distance between results and the expected results.
Distance = Callable[[Sequence[Tensor], Sequence[Tensor]], float]
_CHOOSING = ("top_k", "argmax")


def smooth_ends(graph: Graph) -> list[Node]:
    """The last float results of the layers: the outputs, or the values that a sort, a mask or a branch chooses by."""
    rough: set[Node] = set()
    learnt: set[Node] = set()
    ends = dict.fromkeys(graph.outputs)
    for node in graph.nodes():
        is_known = node.op == "input" or node.op in FUNCTIONS or node.op in EXPANSIONS
        is_chosen = node.op in _CHOOSING or any(leaf.from_data for leaf in leaves_in((node.shape, node.attrs)))
        if not learnt.isdisjoint(node.inputs) and not node.dtype.is_floating_point:
            is_chosen = True
        if not is_known or is_chosen or not rough.isdisjoint(node.inputs):
            rough.add(node)
            ends |= dict.fromkeys(node.inputs)
        elif (
            node.op in (*LAYERS, "integer rows", "recurrent", "quantize")
            or is_table(node)
            or not learnt.isdisjoint(node.inputs)
        ):
            learnt.add(node)
    return [node for node in ends if node in learnt and node.dtype.is_floating_point]


def is_table(node: Node) -> bool:
    """Whether it takes rows of an embedding."""
    table = node.inputs[0].data if node.op == "take" and node["axis"] == 0 else None
    return table is not None and table.dim() == 2 and table.dtype == torch.float32


def dynamically_rounded(x: Tensor, *, by_rows: bool, steps: int = 255) -> Tensor:
    """Round to one grid that covers all of `x`, or with `by_rows` to a symmetric grid for each row."""
    scales = x.abs().amax(-1, keepdim=True) * 2 if by_rows else x.max().relu() + x.min().neg().relu()
    scales = (scales / steps).clamp_min(1e-20)
    return (x / scales).round() * scales


def simulated(graph: Graph, call: Call, *, rounds: bool = True, **dynamic: Any) -> list[Tensor]:
    """Compute the graph's `smooth_ends`. If `rounds` is False, a `quantize` node only clips."""

    def compute(_: Node, node: Node, operands: Sequence[Tensor]) -> Tensor:
        if node.op == "quantize" and not rounds:
            return operands[0].clamp(*node["grid"].bounds)
        if node.op == "linear" and rounds and (weight := graph.weights8.of(node["weight"])) and weight.is_dynamic:
            operands = [dynamically_rounded(operands[0], **dynamic)]
        return computed(node, operands)

    return evaluate(smooth_ends(graph), dict(zip(graph.inputs, call, strict=True)), compute)


def rounding_noise(graph: Graph, calls: Sequence[Call], distance: Distance, steps: int) -> float:
    """How much the rounding of activations changes a quantized source's results. Dynamic grids have `steps` steps."""
    pairs = (
        [simulated(graph, call, rounds=rounds, by_rows=False, steps=steps) for rounds in (False, True)]
        for call in calls
    )
    return max(distance(*pair) for pair in pairs)

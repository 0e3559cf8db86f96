"""What the edge runtimes need of free sizes, beyond what torch does."""

from __future__ import annotations

import torch

from unjit.passes.fitting.capacities import Padded, depends_on_values, with_capacities
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import (
    symbolic_in,
)
from unjit.passes.small.graph import Graph, Node, Obstacle, Origin, Refusal, in_order, require_known_sizes
from unjit.passes.small.simplify import settled

_LARGEST_NUMBER = 2**22  # the limit for a size used as a tensor value, which leaves room to compute with it in float32


def with_usable_sizes(graph: Graph, kernels: Kernels) -> Padded:
    """No size may depend on values, unless the runtime can read it from a tensor. No tensor may be empty."""
    require_known_sizes(graph)
    try:
        padded = with_capacities(graph, kernels)
    except Refusal:
        if not (kernels.reads_sizes and _only_reads_sizes(graph)):
            raise
        padded = Padded(graph, [[] for _ in graph.outputs], 0)
    graph = padded.graph
    for node in in_order([*graph.inputs, *graph.nodes()]):
        graph.guards.origin = origin = node.origin or Origin("forward")
        try:
            if not depends_on_values(node.shape, node.attrs):
                _require_usable(node)
        except Limit as limit:
            raise Refusal(Obstacle.of(origin, limit)) from None
    return padded._replace(graph=settled(graph)) if graph.readings else padded


def _only_reads_sizes(graph: Graph) -> bool:
    """Whether sizes are only read from tensors and not computed from values, as for pad amounts that are an input."""
    computes = any(
        node.op in ("number", "nonzero", "nms") and depends_on_values(node.shape, node.attrs) for node in graph.nodes()
    )
    return not computes and not any(guard.condition.from_data for guard in graph.guards.listed())


def _require_usable(node: Node) -> None:
    for size in symbolic_in(node.shape):
        if 0 in size.values:
            raise Limit("an empty tensor")
        require("ge", size, 1)
    if node.op == "arange" or (node.op == "number" and node.dtype == torch.int64):
        number = node.shape[0] if node.op == "arange" else node["value"]
        require("le", number, _LARGEST_NUMBER)
        require("ge", number, -_LARGEST_NUMBER)

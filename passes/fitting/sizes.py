"""What the edge runtimes need of free sizes, beyond what torch does."""

from __future__ import annotations

import torch

from unjit.passes.fitting.kernels import Kernels
from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import READS_VALUES, SIZED_BY_VALUES, Limit
from unjit.passes.ir.sizes import (
    leaves_in,
    symbolic_in,
)
from unjit.passes.small.graph import Graph, Node, Obstacle, Origin, Refusal, in_order, require_known_sizes
from unjit.passes.small.simplify import settled

_LARGEST_NUMBER = 2**22  # that a size may be as a value in a tensor, which leaves room to compute with it in float32


def with_usable_sizes(graph: Graph, kernels: Kernels) -> Graph:
    """No tensor may be empty. Nor can a guard be checked that depends on values, since that happens before a call."""
    require_known_sizes(graph)
    obstacles = []
    for node in in_order([*graph.inputs, *graph.nodes()]):
        graph.guards.origin = origin = node.origin or Origin("forward")
        try:
            if not any(leaf.from_data for leaf in leaves_in((node.shape, node.attrs))):
                _require_usable(node)
            elif not kernels.reads_sizes or node.op == "number":
                raise Limit(READS_VALUES if node.op == "number" else SIZED_BY_VALUES)
        except Limit as limit:
            obstacles.append(Obstacle.of(origin, limit))
            break  # all that follows has such sizes too
    obstacles = obstacles or [
        Obstacle(each.origin, READS_VALUES) for each in graph.guards.listed() if each.condition.from_data
    ]
    if obstacles:
        raise Refusal(*obstacles)
    return settled(graph) if graph.readings else graph


def _require_usable(node: Node) -> None:
    for size in symbolic_in(node.shape):
        if 0 in size.values:
            raise Limit("an empty tensor")
        require("ge", size, 1)
    if node.op == "arange" or (node.op == "number" and node.dtype == torch.int64):
        number = node.shape[0] if node.op == "arange" else node["value"]
        require("le", number, _LARGEST_NUMBER)
        require("ge", number, -_LARGEST_NUMBER)

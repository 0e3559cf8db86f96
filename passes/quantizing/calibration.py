"""The values that tensors take on the examples, and the grid that loses the least of them.

No library fits. onnxruntime's calibrators watch an ONNX session, and torch's observers are deprecated.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from unjit.passes.quantizing.simulation import Call
from unjit.passes.small.evaluate import evaluate
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.grids import Grid, grid_over

_BINS = 2048
_SHARES = torch.linspace(1, 0.2, 33).tolist()  # of the whole range, that a grid may cover
_CLIPPING = 4  # times as much as a rounding error counts that of a value cut off, since those do not cancel


@dataclass
class Seen:
    low: float = 0.0
    high: float = 0.0
    counts: Tensor | None = None
    means: Tensor | None = None  # of each channel

    def grid(self, *, is_symmetric: bool) -> Grid:
        assert self.counts is not None
        centres = self.low + (torch.arange(_BINS) + 0.5) * (self.high - self.low) / _BINS

        def loss(grid: Grid) -> float:
            cut_off = centres - centres.clamp(*grid.bounds)
            return float((cut_off.square() * self.counts).sum() * _CLIPPING + self.counts.sum() * grid.scale**2 / 12)  # type: ignore[operator, union-attr]

        size = max(self.high, -self.low)
        ranges = [(max(self.low, -size * share), min(self.high, size * share)) for share in _SHARES]
        return min((grid_over(*each, is_symmetric=is_symmetric) for each in ranges), key=loss)


def calibrated(
    graph: Graph, watched: Collection[Node], calls: Sequence[Call], counting: Callable[[Sequence[Call]], Iterable[Call]]
) -> dict[Node, Seen]:
    """One run over the calls finds the ranges, and a second one counts. A node that is ever not finite is left out."""
    seen = {node: Seen() for node in watched}

    def widen(node: Node, x: Tensor) -> None:
        low, high = map(float, x.aminmax())
        if not x.isfinite().all():
            del seen[node]
        else:
            seen[node].low, seen[node].high = min(seen[node].low, low), max(seen[node].high, high)

    def count(node: Node, x: Tensor) -> None:
        own, means = seen[node], x.mean([axis for axis in range(x.dim()) if axis != 1]) if x.dim() > 1 else x.mean()
        counts = x[x != 0].histc(_BINS, own.low, own.high)  # zero is on every grid
        own.counts = counts if own.counts is None else own.counts + counts
        own.means = means / len(calls) + (own.means if own.means is not None and own.means.shape == means.shape else 0)

    for number, call in enumerate(counting([*calls, *calls])):
        _watch(graph, seen, call, widen if number < len(calls) else count)
    return seen


def _watch(graph: Graph, nodes: Collection[Node], call: Call, note: Callable[[Node, Tensor], None]) -> None:
    order = list(nodes)
    for node, value in zip(order, evaluate(order, dict(zip(graph.inputs, call, strict=True))), strict=True):
        note(node, value)

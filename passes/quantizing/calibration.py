"""Measures the values that tensors take on the examples, and chooses the grid with the least error.

This is not left to a library: onnxruntime's calibrators need an ONNX session, and torch's observers are deprecated.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unjit.passes.quantizing.simulation import Call
from unjit.passes.quantizing.weights import moments
from unjit.passes.small.evaluate import evaluate
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.grids import Grid, grid_over

Counting = Callable[[str, Sequence[Any]], Iterable[Any]]  # iterates over a step's items and shows progress
_BINS = 2048
_ENOUGH = 100_000  # larger tensors are subsampled for the histogram
_SHARES = torch.linspace(1, 0.2, 33).tolist()  # the fractions of the whole range that a grid may cover
_CLIPPING = 4  # clipping errors weigh this much more than rounding errors, since they do not cancel


@dataclass
class Seen:
    low: float = 0.0
    high: float = 0.0
    counts: Tensor = field(default_factory=lambda: torch.zeros(_BINS))

    def widen(self, x: Tensor) -> bool:
        """Widen the range to cover `x`. Return False if `x` is not finite."""
        low, high = map(float, x.aminmax())
        self.low, self.high = min(self.low, low), max(self.high, high)
        return math.isfinite(high - low)

    def count(self, x: Tensor) -> None:
        """Add `x` to the histogram. Zeros are left out, since every grid holds them exactly."""
        x = x.flatten()[:: 1 + 2 * (x.numel() // _ENOUGH)]
        self.counts += x[x != 0].histc(_BINS, self.low, self.high)

    def grid(self, *, is_symmetric: bool) -> Grid:
        centres = self.low + (torch.arange(_BINS) + 0.5) * (self.high - self.low) / _BINS

        def loss(grid: Grid) -> float:
            cut_off = centres - centres.clamp(*grid.bounds)
            return float((cut_off.square() * self.counts).sum() * _CLIPPING + self.counts.sum() * grid.scale**2 / 12)

        size = max(self.high, -self.low)
        ranges = [(max(self.low, -size * share), min(self.high, size * share)) for share in _SHARES]
        return min((grid_over(*each, is_symmetric=is_symmetric) for each in ranges), key=loss)


class Calibrated(NamedTuple):
    seen: dict[Node, Seen]  # omits the nodes that held an infinity or a NaN
    moments: dict[Node, Tensor]  # for each layer, the result of `weights.moments` summed over the calls


def calibrated(
    graph: Graph, rounded: Sequence[Node], layers: Sequence[Node], calls: Sequence[Call], counting: Counting
) -> Calibrated:
    """Run the calls twice: first to find the ranges of the `rounded` nodes, and then to fill their histograms."""
    found, generator = Calibrated({node: Seen() for node in rounded}, {}), torch.Generator().manual_seed(0)
    nodes = list(dict.fromkeys([*rounded, *(layer.inputs[0] for layer in layers)]))
    for number, call in enumerate(counting("Calibrating", [*calls, *calls])):
        values = dict(zip(nodes, evaluate(nodes, dict(zip(graph.inputs, call, strict=True))), strict=True))
        for node, own in list(found.seen.items()):
            if number >= len(calls):
                own.count(values[node])
            elif not own.widen(values[node]):
                del found.seen[node]
        for layer in layers if number < len(calls) else ():
            if (more := moments(layer, values[layer.inputs[0]], generator)) is not None:
                found.moments[layer] = more.add_(found.moments.get(layer, 0))
    return found

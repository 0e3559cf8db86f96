"""Chooses which layers become int8: all except those that would add too much error."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from unjit.passes.fitting.demands import feeding
from unjit.passes.ir.sizes import product_of
from unjit.passes.quantizing import weights
from unjit.passes.quantizing.calibration import Counting, calibrated
from unjit.passes.quantizing.equalizing import equalized
from unjit.passes.quantizing.simulation import Call, dynamically_rounded, is_table, simulated, smooth_ends
from unjit.passes.small import make
from unjit.passes.small.evaluate import computed, evaluate
from unjit.passes.small.graph import Graph, Node, in_order
from unjit.passes.small.grids import Grid, Weights8
from unjit.passes.small.quantized import CLAMPS, LAYERS, grid_of, tidied

_AIM = 0.004  # above this error, small layers stay float
_MOST = 0.07  # above this error, layers of any size stay float
_SPARE = 0.045  # the fraction of weights that may stay float, for a file within 0.3 of the float32 size
_WORTH = 0.02  # the fraction of the error that a layer must cause to be kept in its slower float kernel
_TRIED, _DIRECTIONS = 8, 4  # examples used to measure the layers' costs, and random gradients per example
_FEWEST_WEIGHTS = 4096  # smaller embedding tables stay float
_BETWEEN = ("add", "concat", "mean", "avg_pool", "hardswish")  # ops between layers that also have integer kernels


class Style(NamedTuple):
    """What a runtime's integer kernels round: their inputs, their results too, or also the ops between them."""

    rounds: Literal["inputs", "results", "all"]
    is_symmetric: bool = False
    layers: tuple[str, ...] = LAYERS
    by_rows: bool = True  # a dynamic layer has a grid for each row of its input


class Scale(NamedTuple):
    """How results are compared: `sizes` gives the size against which each element's error counts."""

    sizes: Callable[[Tensor], Tensor]
    distance: Callable[[Sequence[Tensor], Sequence[Tensor]], float]


class Plan(NamedTuple):
    graph: Graph
    floats: list[Node]  # the layers that stay float
    costs: dict[Node, float]  # the error that each int8 layer would cause alone


@dataclass
class _Unit:
    """A layer, or an op between layers, with the activation that follows it."""

    head: Node
    tail: Node
    is_dynamic: bool = False
    weight: Tensor | None = None  # the float value of the quantized weight

    @property
    def size(self) -> int:
        return 0 if self.weight is None else self.weight.numel()

    @property
    def rounded(self) -> list[Node]:
        """The nodes that need a grid."""
        return [self.tail, *self.head.inputs] if self.is_static or self.head.op in _BETWEEN else []

    @property
    def is_static(self) -> bool:
        return self.head.op in LAYERS and not self.is_dynamic


class Quantizer:
    """Quantizes a graph. It calibrates once, and can then make a plan for any number of runtimes."""

    def __init__(self, graph: Graph, calls: Sequence[Call], scale: Scale, counting: Counting) -> None:
        self._scale, self._counting, self._tried = scale, counting, calls[:: math.ceil(len(calls) / _TRIED)]
        self._graph = graph = equalized(
            graph, set(in_order(smooth_ends(graph))), calls[:: math.ceil(len(calls) / (4 * _TRIED))]
        )
        self._ends, self._weights8 = smooth_ends(graph), Weights8()
        units = list(_units(graph, self._ends))
        rounded = list(dict.fromkeys(x for unit in units for x in unit.rounded))
        layers = [unit.head for unit in units if unit.head.op in LAYERS]
        self._seen, moments = calibrated(graph, rounded, layers, calls, counting)
        self._units = [unit for unit in units if all(x in self._seen for x in unit.rounded)]
        self._grids: dict[tuple[Node, bool], Grid] = {}
        for unit in counting("Rounding the weights", [unit for unit in self._units if unit.head.op not in _BETWEEN]):
            head = unit.head
            weight = head["weight"] if head.op in LAYERS else head.inputs[0]["data"]
            integers, scales = weights.rounded(weight, moments.pop(head, None), head.attrs.get("groups", 1))
            unit.weight = self._weights8.add(integers, scales, torch.zeros(1), 0, is_dynamic=unit.is_dynamic)

    def _grid(self, node: Node, style: Style) -> Grid:
        if (node, style.is_symmetric) not in self._grids:
            self._grids[node, style.is_symmetric] = self._seen[node].grid(is_symmetric=style.is_symmetric)
        return self._grids[node, style.is_symmetric]

    def plan(self, style: Style) -> Plan:
        is_whole = style.rounds == "all"
        units = [each for each in self._units if each.head.op in (*style.layers, "take", *_BETWEEN * is_whole)]
        if not any(unit.size for unit in units):
            return Plan(self._graph, [], {})
        costs, spare = self._costs(units, style), _SPARE * sum(unit.size for unit in units)
        exact = [simulated(self._graph, call) for call in self._tried]
        factor = 0.0
        for _ in range(3):  # the costs are estimates, so each round rescales them by a simulation
            graph = self._quantized(units, style)
            errors = [
                self._scale.distance(simulated(graph, call, by_rows=style.by_rows), own)
                for call, own in zip(self._tried, exact, strict=True)
            ]
            rest = sum(error**2 for error in errors) / len(errors)
            factor, count = rest / max(sum(costs[unit.head] for unit in units), 1e-30), len(units)
            for unit in sorted(units, key=lambda each: -costs[each.head] / (each.size + _FEWEST_WEIGHTS)):
                cost = costs[unit.head] * factor
                if (rest > _MOST**2 and cost > 0) or (rest > _AIM**2 and unit.size <= spare and cost >= rest * _WORTH):
                    units.remove(unit)
                    rest, spare = rest - cost, spare - unit.size
            if len(units) == count:
                break
        kept = {unit.head for unit in units}
        floats = [head for head in costs if head not in kept and head.op not in _BETWEEN]
        return Plan(self._quantized(units, style), floats, {head: math.sqrt(costs[head] * factor) for head in kept})

    def _costs(self, units: Sequence[_Unit], style: Style) -> dict[Node, float]:
        """Each unit's squared error at the smooth ends, to first order. One backward pass covers all units."""
        total, generator = torch.zeros(len(units)), torch.Generator().manual_seed(0)
        for call in self._counting("Weighing the layers", self._tried):
            with torch.inference_mode(False), torch.enable_grad():
                shares = torch.zeros(len(units), requires_grad=True)
                ends = [x for x in self._disturbed(units, style, call, shares) if x.requires_grad]
                scales = [
                    1 / (sizes := self._scale.sizes(x.detach())) / (x.detach() / sizes).norm().clamp_min(1e-30)
                    for x in ends
                ]
                for _ in range(_DIRECTIONS if ends else 0):
                    directions = [torch.randn(x.shape, generator=generator) * x for x in scales]
                    total += torch.autograd.grad(ends, shares, directions, retain_graph=True)[0].square().nan_to_num(0)
        return {unit.head: float(cost) for unit, cost in zip(units, total, strict=True)}

    def _disturbed(self, units: Sequence[_Unit], style: Style, call: Call, shares: Tensor) -> list[Tensor]:
        """The smooth ends, with each unit's quantization error added to its result, scaled by its entry in `shares`."""
        heads, tails = ({getattr(unit, end): at for at, unit in enumerate(units)} for end in ("head", "tail"))
        rounded: dict[int, Tensor] = {}

        def compute(own: Node, node: Node, operands: Sequence[Tensor]) -> Tensor:
            copies = {
                name: x.clone() for name, x in node.attrs.items() if isinstance(x, Tensor)
            }  # autograd cannot save inference-mode tensors
            result = computed(replace(node, attrs=node.attrs | copies), operands)
            if own in heads:
                rounded[heads[own]] = self._in_integers(units[heads[own]], style, node, [x.detach() for x in operands])
            if own not in tails:
                return result
            unit, other = units[tails[own]], rounded.pop(tails[own])
            other = other if own is unit.head else computed(node, [other])
            other = self._grid(own, style).rounded(other) if self._rounds_result(unit, style) else other
            return result + shares[tails[own]] * (other - result.detach())

        return evaluate(self._ends, dict(zip(self._graph.inputs, (x.clone() for x in call), strict=True)), compute)

    def _in_integers(self, unit: _Unit, style: Style, node: Node, operands: list[Tensor]) -> Tensor:
        if unit.weight is None or node.op == "take":
            return computed(node, operands if unit.weight is None else [unit.weight, operands[1]])
        x = (
            dynamically_rounded(operands[0], by_rows=style.by_rows)
            if unit.is_dynamic
            else self._grid(unit.head.inputs[0], style).rounded(operands[0])
        )
        return computed(replace(node, attrs=node.attrs | {"weight": unit.weight}), [x])

    @staticmethod
    def _rounds_result(unit: _Unit, style: Style) -> bool:
        return unit.head.op in _BETWEEN or (unit.is_static and style.rounds != "inputs")

    def _quantized(self, units: Collection[_Unit], style: Style) -> Graph:
        heads, tails = {unit.head: unit for unit in units}, {unit.tail: unit for unit in units}
        inputs: dict[Node, Node] = {}  # rounded once for all the layers that read them

        def change(node: Node, old: Node) -> Node:
            if (unit := heads.get(old)) and unit.weight is not None:
                x = node.inputs[0]
                if node.op == "take":
                    return replace(node, inputs=(make.constant(unit.weight), node.inputs[1]))
                if unit.is_static and not grid_of(x):
                    x = inputs.setdefault(x, make.quantize(x, self._grid(old.inputs[0], style)))
                node = replace(node, inputs=(x,), attrs=node.attrs | {"weight": unit.weight})
            elif unit and not all(map(grid_of, node.inputs)):
                del tails[unit.tail]
            is_rounded = old in tails and self._rounds_result(tails[old], style)
            return make.quantize(node, self._grid(old, style)) if is_rounded else node

        return tidied(replace(self._graph.rewritten(change), weights8=self._weights8))


def _units(graph: Graph, ends: Sequence[Node]) -> Iterable[_Unit]:
    """The graph's units. A linear layer on a sequence or at the end is dynamic, as a fixed grid is too coarse there."""
    nodes, uses = in_order(ends), graph.uses()
    activations = {node.inputs[0]: node for node in nodes if node.op in CLAMPS and uses[node.inputs[0]] == 1}
    before_a_layer = feeding(graph, lambda node: node.op in LAYERS)
    for node in (node for node in nodes if node.dtype == torch.float32 and node.data is None):
        if (
            is_table(node)
            and node.inputs[0]["data"].numel() >= _FEWEST_WEIGHTS
            and node.inputs[0]["data"].isfinite().all()
        ):
            yield _Unit(node, node)
        elif node.op == "linear" and (node not in before_a_layer or product_of(node.shape[1:-1]) != 1):
            yield _Unit(node, node, is_dynamic=True)
        elif node.op in LAYERS or (node.op in _BETWEEN and all(x.data is None for x in node.inputs)):
            yield _Unit(node, activations.get(node, node))

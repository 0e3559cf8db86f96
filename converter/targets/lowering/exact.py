"""Fit a graph to a runtime's kernels, so that on any input it gives torch's result or rejects the call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unjit.converter.targets.lowering import ops
from unjit.converter.targets.lowering.capture import refusal
from unjit.converter.targets.lowering.checks import Cause, Checks
from unjit.converter.targets.lowering.demands import Demands, Values, values_in
from unjit.converter.targets.lowering.evaluate import evaluate
from unjit.converter.targets.lowering.floats import Floats, Value, with_nans
from unjit.converter.targets.lowering.graph import Graph, Limit, Node, in_order
from unjit.converter.targets.lowering.integers import Integers
from unjit.converter.targets.lowering.kernels import Kernels
from unjit.converter.targets.lowering.ranges import ANY, FINITE, Range, hull, range_of_data, range_of_dtype

_FLOAT_RANGES = {
    Values.FINITE: FINITE,
    Values.MASKS: Range(-math.inf, FINITE.high),
    Values.NUMBERS: ANY,
    Values.ALL: ANY,
}


@dataclass
class Exact:
    graph: Graph  # if there are alarms, its last output has one number for each
    takes: list[Values | Range]  # for each input: the kinds of float, or the integers
    alarms: list[Cause]


def made_exact(graph: Graph, kernels: Kernels, examples: Sequence[Sequence[Tensor]]) -> Exact:
    """The inputs take at least what the examples hold. If an example would be rejected, the model is refused."""
    demands = Demands(graph, kernels)
    columns = dict(zip(graph.inputs, zip(*examples, strict=True), strict=True))
    seen = {node: hull(bound for x in column for bound in range_of_data(x)) for node, column in columns.items()}
    kinds = {node: _kinds(node, columns[node], demands) for node in graph.inputs if node.dtype.is_floating_point}
    checks = Checks(
        {
            node: _FLOAT_RANGES[kinds[node]] if node in kinds else _integers(graph, node, kernels)
            for node in graph.inputs
        },
        seen,
    )
    for node in graph.nodes():
        if node.op == "bounded":
            checks.narrow_index(node.inputs[0], Range(node["low"], node["high"]))
    outputs = _Lowering(graph, kernels, demands, checks, kinds).outputs()
    alarms = list(checks.alarms.values())
    exact = Graph(graph.inputs, outputs + ([ops.concat(alarms, 0)] if alarms else []), graph.peak)
    obstacles = [
        Cause(f"input {number}", "", f"an example outside the integers that it can take, {low:,} to {high:,}")
        for number, (node, (low, high)) in enumerate(checks.inputs.items(), 1)
        if node.dtype in ops.INTEGERS and not seen[node].is_within(Range(low, high))
    ]
    if obstacles := obstacles or _raised(exact, list(checks.alarms), examples):
        raise refusal(kernels.runtime, obstacles)
    return Exact(exact, [kinds.get(node, checks.inputs[node]) for node in graph.inputs], list(checks.alarms))


def _kinds(node: Node, examples: Sequence[Tensor], demands: Demands) -> Values:
    return Values.ALL if node in demands.tested_for_nan else max(demands.bears[node], values_in(examples))


def _integers(graph: Graph, node: Node, kernels: Kernels) -> Range:
    """Every runtime takes 32 bits, and rounds them as torch does if all that it does is make floats of them."""
    readers = [other for other in graph.nodes() if node in other.inputs]
    is_only_cast = node not in graph.outputs and all(x.op == "cast" and x.dtype.is_floating_point for x in readers)
    largest = kernels.largest_integer
    return range_of_dtype(node.dtype).cut_to(range_of_dtype(torch.int32) if is_only_cast else Range(-largest, largest))


def _raised(graph: Graph, causes: list[Cause], examples: Sequence[Sequence[Tensor]]) -> list[Cause]:
    try:
        calls = [dict(zip(graph.inputs, inputs, strict=True)) for inputs in examples if causes]
        raised = [evaluate(graph.outputs[-1:], call)[0] for call in calls]
    except Limit:  # the writer names what is missing
        return []
    return [cause for at, cause in enumerate(causes) if any(alarms[at] for alarms in raised)]


class _Lowering:
    def __init__(
        self, graph: Graph, kernels: Kernels, demands: Demands, checks: Checks, kinds: dict[Node, Values]
    ) -> None:
        self._graph, self._kernels, self._demands, self._checks, self._kinds = graph, kernels, demands, checks, kinds
        self._floats, self._integers = Floats(kernels, demands, checks), Integers(kernels.largest_integer, checks)
        self._values: dict[Node, Value] = {}
        self._whole: dict[Node, Node] = {}  # with its NaNs in place

    def outputs(self) -> list[Node]:
        for node in self._graph.nodes():
            self._checks.origin = node.origin or ("forward", "")
            if not node.inputs:
                self._whole[node] = node
                made = []
            elif self._demands.runs_as_it_is(node):
                self._whole[node] = replace(node, inputs=tuple(map(self._with_nans, node.inputs)))
                made = [self._whole[node]]
            else:
                self._values[node] = self._lower(node)
                made = [*filter(None, self._values[node]), *self._checks.alarms.values()]
            for new in in_order(made, skip=lambda other: other.origin is not None):
                new.origin = self._checks.origin
        return list(map(self._with_nans, self._graph.outputs))

    def _lower(self, node: Node) -> Value:
        operands = list(map(self._value, node.inputs))
        if any(x.dtype.is_floating_point for x in node.inputs):
            value = self._floats.lower(node, operands)
        else:
            value = Value(replace(node, inputs=tuple(operand.number for operand in operands)))
        is_whole = node.dtype in ops.INTEGERS or node.dtype == torch.bool
        return Value(self._integers.lower(value.number)) if is_whole else value

    def _with_nans(self, node: Node) -> Node:
        if node not in self._whole:
            self._whole[node] = with_nans(self._values[node])
        return self._whole[node]

    def _value(self, node: Node) -> Value:
        if node not in self._values:
            self._values[node] = self._without_nans(node)
        return self._values[node]

    def _without_nans(self, leaf: Node) -> Value:
        if leaf.data is not None and leaf.data.is_floating_point() and leaf.data.isnan().any():
            is_nan = leaf.data.isnan()
            return Value(ops.constant(leaf.data.masked_fill(is_nan, 0)), ops.constant(is_nan.float()))
        if self._kinds.get(leaf) is not Values.ALL:
            return Value(leaf)
        if not self._kernels.selects:
            case = "a test for NaN" if leaf in self._demands.tested_for_nan else "an example that holds a NaN"
            raise refusal(self._kernels.runtime, [(*self._checks.origin, case)])
        is_number = self._checks.ranges.assume(ops.binary("ge", leaf, leaf), Range(0, 1))
        number = ops.where(is_number, leaf, ops.cast(0, leaf.dtype))
        return Value(number, ops.sub(1, ops.cast(is_number, torch.float32)))

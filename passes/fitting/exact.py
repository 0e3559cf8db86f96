"""Fit a graph to a runtime's kernels, so that on any input it gives torch's result or rejects the call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from unjit.passes.fitting.checks import Cause, Checks
from unjit.passes.fitting.demands import Demands, Values, values_in
from unjit.passes.fitting.floats import Floats, Value, with_nans
from unjit.passes.fitting.integers import Integers
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.fitting.ranges import ANY, FINITE, Range, hull, range_of_data, range_of_dtype
from unjit.passes.fitting.sizes import with_usable_sizes
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import is_free
from unjit.passes.small import make
from unjit.passes.small.evaluate import evaluate
from unjit.passes.small.expansions import spread
from unjit.passes.small.graph import Graph, Node, Obstacle, Origin, Refusal, stamp

_FLOAT_RANGES = {
    Values.FINITE: FINITE,
    Values.MASKS: Range(-math.inf, FINITE.high),
    Values.NUMBERS: ANY,
    Values.ALL: ANY,
}


@dataclass
class Exact:
    graph: Graph  # if there are alarms, its last output has one number for each
    takes: list[Values | Range]  # for each input: the kinds of float, or the range of integers, that it accepts
    alarms: list[Cause]
    counted: list[list[list[int]]]  # as in `Padded`; the counts come before the alarms


def made_exact(graph: Graph, kernels: Kernels, examples: Sequence[Sequence[Tensor]]) -> Exact:
    """Fit the graph to the kernels. The inputs must accept the examples, or the model is refused."""
    graph = graph.rewritten(lambda node, _: spread(node, *node.inputs) if node.op == "spread" else node)
    graph, counted, tests = with_usable_sizes(graph, kernels)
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
        if node.op == "bounded" and not is_free(node.attrs):
            checks.narrow_index(node.inputs[0], Range(node["low"], node["high"]))
    exact = _Fitting(graph, kernels, demands, checks, kinds).graph()
    alarms = list(checks.alarms.values())
    exact.outputs[len(exact.outputs) - tests :] = [make.concat(alarms, 0)] if alarms else []
    obstacles = [
        Obstacle(Origin(f"input {number}"), f"an example outside the integers that it can take, {low:,} to {high:,}")
        for number, (node, (low, high)) in enumerate(checks.inputs.items(), 1)
        if node.dtype in make.INTEGERS and not seen[node].is_within(Range(low, high))
    ]
    raised = _raised(exact, list(checks.alarms), examples) if not obstacles else []
    if obstacles := obstacles or [Obstacle(checks.origins[cause], cause.case) for cause in raised]:
        raise Refusal(*obstacles)
    return Exact(exact, [kinds.get(node, checks.inputs[node]) for node in graph.inputs], list(checks.alarms), counted)


def _kinds(node: Node, examples: Sequence[Tensor], demands: Demands) -> Values:
    return Values.ALL if node in demands.tested_for_nan else max(demands.bears[node], values_in(examples))


def _integers(graph: Graph, node: Node, kernels: Kernels) -> Range:
    """The integers that an input accepts: all of int32 if it is only cast to float, else what the runtime holds."""
    readers = [other for other in graph.nodes() if node in other.inputs]
    is_only_cast = node not in graph.outputs and all(x.op == "cast" and x.dtype.is_floating_point for x in readers)
    largest = kernels.largest_integer
    return range_of_dtype(node.dtype).cut_to(range_of_dtype(torch.int32) if is_only_cast else Range(-largest, largest))


def _raised(graph: Graph, causes: list[Cause], examples: Sequence[Sequence[Tensor]]) -> list[Cause]:
    try:
        calls = [dict(zip(graph.inputs, inputs, strict=True)) for inputs in examples if causes]
        raised = [evaluate(graph.outputs[-1:], call)[0] for call in calls]
    except Limit:  # the writer will report the missing op
        return []
    return [cause for at, cause in enumerate(causes) if any(alarms[at] for alarms in raised)]


class _Fitting:
    def __init__(
        self, graph: Graph, kernels: Kernels, demands: Demands, checks: Checks, kinds: dict[Node, Values]
    ) -> None:
        self._graph, self._kernels, self._demands, self._checks, self._kinds = graph, kernels, demands, checks, kinds
        self._floats, self._integers = Floats(kernels, demands, checks), Integers(kernels.largest_integer, checks)
        self._values: dict[Node, Value] = {}
        self._whole: dict[Node, Node] = {}  # each node as one tensor, with real NaNs instead of a flag

    def graph(self) -> Graph:
        for node in self._graph.nodes():
            self._checks.origin = node.origin or Origin("forward")
            if not node.inputs:
                self._whole[node] = node
                made = []
            elif self._demands.runs_as_it_is(node):
                self._whole[node] = replace(node, inputs=tuple(map(self._with_nans, node.inputs)))
                made = [self._whole[node]]
            else:
                try:
                    self._values[node] = self._lower(node)
                except Limit as limit:
                    raise Refusal(Obstacle.of(self._checks.origin, limit)) from None
                made = [*filter(None, self._values[node]), *self._checks.alarms.values()]
            for new in made:
                stamp(new, self._checks.origin)
        readings = {
            leaf: self._with_nans(node) if leaf.from_data else node for leaf, node in self._graph.readings.items()
        }
        return replace(self._graph, outputs=list(map(self._with_nans, self._graph.outputs)), readings=readings)

    def _lower(self, node: Node) -> Value:
        operands = list(map(self._value, node.inputs))
        if any(x.dtype.is_floating_point for x in node.inputs):
            value = self._floats.lower(node, operands)
        else:
            value = Value(replace(node, inputs=tuple(operand.number for operand in operands)))
        is_whole = node.dtype in make.INTEGERS or node.dtype == torch.bool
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
            return Value(make.constant(leaf.data.masked_fill(is_nan, 0)), make.constant(is_nan.float()))
        if self._kinds.get(leaf) is not Values.ALL:
            return Value(leaf)
        if not self._kernels.selects:
            case = "a test for NaN" if leaf in self._demands.tested_for_nan else "an example that holds a NaN"
            raise Refusal(Obstacle(self._checks.origin, case))
        is_number = self._checks.ranges.assume(make.binary("ge", leaf, leaf), Range(0, 1))
        number = make.where(is_number, leaf, make.cast(0, leaf.dtype))
        return Value(number, make.sub(1, make.cast(is_number, torch.float32)))

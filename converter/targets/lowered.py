"""A job's model as a graph that is right in one edge runtime, with ports that say which values it takes."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch

from unjit.converter.targets.further import further_sample, further_sizes
from unjit.converter.targets.interface import Written
from unjit.converter.targets.job import Job, varying
from unjit.converter.targets.judging import DEFAULTS_TOLERANCE, compare
from unjit.converter.targets.ports import Ports
from unjit.converter.targets.results import Defaults, Port
from unjit.converter.verify.comparison import Tolerance
from unjit.converter.wording import listed
from unjit.passes.fitting import float16
from unjit.passes.fitting.demands import Values
from unjit.passes.fitting.exact import made_exact
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.fitting.ranges import Range, range_of_dtype
from unjit.passes.ir.sizes import Dim
from unjit.passes.small.graph import Node

Form = tuple[Sequence[Dim], torch.dtype]  # of a runtime's tensor


class Lowered:
    """An axis is free if it differs between the calls that the user gave."""

    def __init__(self, job: Job, kernels: Kernels, forbidden: str = "(?!)") -> None:
        """`forbidden` matches what the format cannot have in a name."""
        self._job = job
        graph, self._samples = job.lowered(job.given_samples, varying(job.given_samples))
        self.examples = [sample.inputs for sample in self._samples]
        self._exact = made_exact(graph, kernels, self.examples)
        self.graph = self._exact.graph
        names: list[str] = []
        for name in (*job.input_names, *job.output_names, *["alarms"] * bool(self._exact.alarms)):
            name = re.sub(forbidden, "_", name)
            while name in names:
                name = f"_{name}"
            names.append(name)
        self.input_names, self.output_names = names[: len(graph.inputs)], names[len(graph.inputs) :]

    def written(self, inputs: Sequence[Form], outputs: Sequence[Form]) -> Written:
        """Call it when the files are complete, since a writer may assume more of the sizes."""
        graph, ports = self.graph, Ports(self.graph)
        given, results = (
            [ports.held_as(ports.of(name, node), node, *form) for name, node, form in zip(*side, strict=True)]
            for side in ((self.input_names, graph.inputs, inputs), (self.output_names, graph.outputs, outputs))
        )
        if self._exact.alarms:
            results[-1].alarms = list(map(str, self._exact.alarms))
        written = Written(list(map(_bounded, given, graph.inputs, self._exact.takes)), results)
        written.conditions, written.formulas = ports.conditions, ports.wording.formulas
        written.further = further_sample(self._job, graph, further_sizes(graph))
        if ports.notable:
            written.duties.append(f"keep to sizes where {listed(ports.notable, 4)}")
        return written

    def in_float16(
        self, where: str, is_half: Callable[[Node], bool], instead: Mapping[Node, Node] | None = None, *, sums: bool
    ) -> Defaults:
        """How far the results are from the recorded ones if these nodes are in float16, and perhaps their sums."""
        count = len(self._job.output_names)
        got = [float16.simulated(self.graph, inputs, is_half, instead, sums=sums) for inputs in self.examples]
        expected = [sample.outputs for sample in self._samples]
        comparison = compare(self._job, [each[:count] for each in got], expected, Tolerance(DEFAULTS_TOLERANCE))
        raises_alarm = any(alarms.any() for each in got for alarms in each[count:])
        agrees = not comparison.differences and not raises_alarm
        return Defaults(f"in float16 {where}, by simulation", agrees, comparison.error, DEFAULTS_TOLERANCE)


def _bounded(port: Port, node: Node, takes: Values | Range) -> Port:
    if isinstance(takes, Values):
        return replace(port, values=takes.wording)
    return port if takes == range_of_dtype(node.dtype) else replace(port, range=list(map(int, takes)))

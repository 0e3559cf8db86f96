"""A job's model as a graph that is right in one runtime, with ports that say which values it takes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace

from unjit.converter.targets.job import Job
from unjit.converter.targets.judging import DEFAULTS_TOLERANCE, compare
from unjit.converter.targets.lowering import float16
from unjit.converter.targets.lowering.demands import Values
from unjit.converter.targets.lowering.exact import made_exact
from unjit.converter.targets.lowering.graph import Node
from unjit.converter.targets.lowering.kernels import Kernels
from unjit.converter.targets.lowering.ranges import Range, range_of_dtype
from unjit.converter.targets.results import Defaults, Port
from unjit.converter.verify.comparison import Tolerance


class Lowered:
    def __init__(self, job: Job, kernels: Kernels) -> None:
        self._job = job
        shapes = [x.shape for x in job.samples[0].inputs]
        self._samples = [sample for sample in job.samples if [x.shape for x in sample.inputs] == shapes]
        self.examples = [sample.inputs for sample in self._samples]
        exact = made_exact(job.graph, kernels, self.examples)
        self.graph = exact.graph
        inputs, self.outputs = job.ports()
        self.inputs = list(map(_bounded, inputs, self.graph.inputs, exact.takes))
        if exact.alarms:
            taken = {port.name for port in (*self.inputs, *self.outputs)}
            name = "_alarms" if "alarms" in taken else "alarms"  # no other name starts with an underscore
            self.outputs.append(Port(name, [len(exact.alarms)], "float32", alarms=list(map(str, exact.alarms))))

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

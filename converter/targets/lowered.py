"""A job's model as a graph fitted to one edge runtime, with ports that say which input values are valid."""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unjit.converter.targets.further import further_sample, further_sizes
from unjit.converter.targets.int8 import in_integers
from unjit.converter.targets.interface import Written
from unjit.converter.targets.job import Job, varying
from unjit.converter.targets.judging import DEFAULTS_TOLERANCE, compare
from unjit.converter.targets.ports import Ports
from unjit.converter.targets.results import Defaults, Port
from unjit.converter.verify.comparison import RTOL, Tolerance
from unjit.converter.wording import listed
from unjit.passes.fitting import float16
from unjit.passes.fitting.demands import Values
from unjit.passes.fitting.exact import made_exact
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.fitting.narrowing import in_float32, is_float64_model
from unjit.passes.fitting.ranges import Range, range_of_dtype
from unjit.passes.ir.sizes import Dim
from unjit.passes.quantizing.layers import Style
from unjit.passes.small.graph import Node

Form = tuple[Sequence[Dim], torch.dtype]  # of a runtime's tensor


class Lowered:
    """An axis is free if it differs between the calls that the user gave."""

    def __init__(self, job: Job, kernels: Kernels, style: Style | None, forbidden: str = "(?!)") -> None:
        """`forbidden` matches what the format cannot have in a name."""
        self._job = job
        graph, self._samples = job.lowered(job.given_samples, varying(job.given_samples))
        self._integers = in_integers(job, graph, self._samples, style)
        graph = self._integers.graph
        self._is_narrowed = is_float64_model(graph)
        graph = in_float32(graph) if self._is_narrowed else graph
        self.examples = [
            [x.to(node.dtype) for x, node in zip(each.inputs, graph.inputs, strict=True)] for each in self._samples
        ]
        self._exact = made_exact(graph, kernels, self.examples)
        self.graph = self._exact.graph
        self.images = [self.graph.inputs[at] for at in job.image_inputs]
        names: list[str] = []
        further = ["counts"] * any(self._exact.counted) + ["alarms"] * bool(self._exact.alarms)
        for name in (*job.input_names, *job.output_names, *further):
            name = re.sub(forbidden, "_", name)
            while name in names:
                name = f"_{name}"
            names.append(name)
        self.input_names, self.output_names = names[: len(graph.inputs)], names[len(graph.inputs) :]

    def written(self, inputs: Sequence[Form], outputs: Sequence[Form]) -> Written:
        """Describe the ports. Call this once the files are complete, since a writer may add conditions on the sizes."""
        graph, ports = self.graph, Ports(self.graph)
        given, results = (
            [ports.held_as(ports.of(name, node), node, *form) for name, node, form in zip(*side, strict=True)]
            for side in ((self.input_names, graph.inputs, inputs), (self.output_names, graph.outputs, outputs))
        )
        written = Written(list(map(_bounded, given, graph.inputs, self._exact.takes)), results)
        written.alarm = (
            replace(results.pop(), alarms=list(map(str, self._exact.alarms))) if self._exact.alarms else None
        )
        written.counts = results.pop() if any(self._exact.counted) else None
        for port, counted in zip(results, self._exact.counted, strict=True):
            port.counted = counted or None
        if self._is_narrowed:
            written.rtol = RTOL["float32"]
            written.notes.append("it computes in float32, since the runtime has no float64")
            for port, x in zip(written.inputs + results, itertools.chain(*self._samples[0]), strict=True):
                if x.dtype == torch.float64:
                    port.dtype, port.runtime_dtype = "float64", "float32"
        written.conditions, written.formulas = ports.conditions, ports.wording.formulas
        written.further = further_sample(self._job, graph, further_sizes(graph))
        self._integers.describe(written)
        if ports.notable:
            written.duties.append(f"keep to sizes where {listed(ports.notable, 4)}")
        return written

    def in_float16(
        self, where: str, is_half: Callable[[Node], bool], instead: Mapping[Node, Node] | None = None, *, sums: bool
    ) -> Defaults:
        """Simulate float16 for the `is_half` nodes, and compare with the recorded results.

        With `sums`, accumulation is in float16 too.
        """
        got = [float16.simulated(self.graph, inputs, is_half, instead, sums=sums) for inputs in self.examples]
        expected = [sample.outputs for sample in self._samples]
        comparison = compare(self._job, list(map(self._results_among, got)), expected, Tolerance(DEFAULTS_TOLERANCE))
        raises_alarm = bool(self._exact.alarms) and any(each[-1].any() for each in got)
        agrees = not comparison.differences and not raises_alarm
        return Defaults(f"in float16 {where}, by simulation", agrees, comparison.error, DEFAULTS_TOLERANCE)

    def _results_among(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        results = []
        for x, counted, like in zip(outputs, self._exact.counted, self._samples[0].outputs, strict=False):
            for axis, place in counted:
                x = x.narrow(axis, 0, int(outputs[len(self._exact.counted)][place]))
            results.append(x.to(like.dtype))
        return results


def _bounded(port: Port, node: Node, takes: Values | Range) -> Port:
    if isinstance(takes, Values):
        return replace(port, values=takes.wording)
    return port if takes == range_of_dtype(node.dtype) else replace(port, range=list(map(int, takes)))

"""Integer layers in a target: those of a quantized source, or those that `--precision int8` makes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.progress import counting
from unjit.converter.targets.calls import Sample
from unjit.converter.targets.interface import Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.results import Calibration
from unjit.converter.verify.comparison import magnitudes
from unjit.passes.quantizing.layers import Quantizer, Scale, Style
from unjit.passes.quantizing.simulation import rounding_noise
from unjit.passes.small.graph import Graph, Node

TOLERANCE = 0.1  # for `--precision int8`, on examples that it was not calibrated on
_LEAST_TOLERANCE, _MOST_TOLERANCE = 0.02, 0.5  # for a quantized source
_NOISES = 2  # Two runs that round independently are 1.4 times as far apart as either is from one that does not round.
_TELLING = 0.3  # above this tolerance, a verdict says little
_EVERY = 4  # one example in this many is held out of calibration


def _sizes(expected: Tensor) -> Tensor:
    return magnitudes(expected, 1e-2) if expected.numel() else expected


def distance_of(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """One output's root-mean-square error over several calls, relative to the root mean square of its values.

    Each element is scaled by the magnitude of its channel. For indices and booleans, the result is the fraction of
    elements that differ.
    """
    if any(
        ours.shape != theirs.shape or ours.dtype != theirs.dtype for ours, theirs in zip(got, expected, strict=True)
    ):
        return math.inf
    pairs = [(ours.double(), theirs.double()) for ours, theirs in zip(got, expected, strict=True)]
    if not expected[0].is_floating_point() and expected[0].dtype not in (torch.uint8, torch.int8):
        return sum(int((ours != theirs).sum()) for ours, theirs in pairs) / max(sum(x.numel() for x in expected), 1)
    error = size = 0.0
    for ours, theirs in pairs:
        is_same, sizes = (ours == theirs) | (ours.isnan() & theirs.isnan()), _sizes(theirs)
        error += float(
            ((ours - theirs).nan_to_num(math.inf, math.inf, math.inf).masked_fill(is_same, 0) / sizes).square().sum()
        )
        size += float((theirs.nan_to_num(0, 0, 0) / sizes).square().sum())
    return math.sqrt(error / size) if size else math.inf if error else 0.0


def _distance(got: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    return max((distance_of([ours], [theirs]) for ours, theirs in zip(got, expected, strict=True)), default=0.0)


class Integers(NamedTuple):
    graph: Graph
    tolerance: float | None = None
    calibration: Calibration | None = None

    def describe(self, written: Written) -> None:
        if self.tolerance:
            written.rtol, written.measure, written.calibration = self.tolerance, "rms", self.calibration
            written.further = None if self.calibration else written.further  # its values are made up
        if self.tolerance and self.tolerance > _TELLING:
            written.notes.append("the source's own rounding changes its results so much that this check proves little")


def in_integers(job: Job, graph: Graph, samples: Sequence[Sample], style: Style | None) -> Integers:
    """Find the graph's integer layers and tolerance. `style` is None if unjit writes no int8 for the runtime."""
    if graph.weights8:
        steps = 255 if job.order.source.kind == "ONNX" else 127
        noise = rounding_noise(graph, [sample.inputs for sample in samples[:4]], _distance, steps)
        return Integers(graph, min(max(_NOISES * noise, _LEAST_TOLERANCE), _MOST_TOLERANCE))
    if job.precision != "int8":
        return Integers(graph)
    if style is None:
        raise UnsupportedError(
            "int8 is written for onnx, ncnn, mnn and litert", "Leave --precision int8 out for this target."
        )
    own = [sample for sample in job.real_samples if any(sample is other for other in samples)]
    if len(own) < 2:
        raise InputError("int8 needs at least two examples that differ only in their tensors")
    job.require_examples_of_images()
    held_out = own[_EVERY - 1 :: _EVERY] or own[-1:]
    calls = [sample.inputs for sample in own if not any(sample is other for other in held_out)]
    if id(graph) not in job.quantizers:
        scale = Scale(_sizes, _distance)
        job.quantizers[id(graph)] = (
            graph,
            Quantizer(graph, calls, scale, lambda step, items: counting(job.order.progress, step, items)),
        )
    plan = job.quantizers[id(graph)][1].plan(style)
    if not plan.costs:
        why = (
            "each of its layers would spoil the result"
            if plan.floats
            else "it has no convolution, linear layer or embedding in float32"
        )
        raise UnsupportedError(f"nothing in the model can be int8, since {why}", "Try --precision fp16.")
    costliest = sorted(plan.costs, key=plan.costs.__getitem__, reverse=True)[:5]
    places = [at for at, sample in enumerate(job.samples) if any(sample is other for other in held_out)]
    names = list(dict.fromkeys(map(_name, plan.floats)))
    return Integers(
        plan.graph, TOLERANCE, Calibration(len(calls), places, names, {_name(x): plan.costs[x] for x in costliest})
    )


def _name(node: Node) -> str:
    """A layer is named by its module's path, and any other op as `op in module`."""
    module, op = (node.origin.module, node.origin.op) if node.origin else ("", node.op)
    return (
        module
        if module and node.op in ("conv", "conv_transpose", "linear", "take")
        else f"{op} in {module or 'forward'}"
    )

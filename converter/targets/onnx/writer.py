"""Write model.onnx, with all the sizes free that can be."""

from __future__ import annotations

from pathlib import Path

import onnx
import torch

from unjit.converter.targets import OPSETS
from unjit.converter.targets.calls import Sample
from unjit.converter.targets.further import free_leaves, further_sample, further_sizes
from unjit.converter.targets.int8 import in_integers
from unjit.converter.targets.interface import RuntimeFailure, Written
from unjit.converter.targets.job import Axes, Job, varying
from unjit.converter.targets.onnx import file
from unjit.converter.targets.onnx.checks import with_guards
from unjit.converter.targets.onnx.layers import needing_finite
from unjit.converter.targets.onnx.model import Model
from unjit.converter.targets.onnx.table import TABLE
from unjit.converter.targets.ports import Ports, is_trivial
from unjit.converter.values import error_line
from unjit.converter.verify.comparison import RTOL
from unjit.converter.wording import listed
from unjit.passes.fitting.demands import values_in
from unjit.passes.ir.guards import pinned
from unjit.passes.ir.sizes import value_of
from unjit.passes.quantizing.layers import Style
from unjit.passes.small.graph import Graph, Obstacle, Refusal, in_order, require_known_sizes
from unjit.passes.small.moves import MOVES
from unjit.passes.small.simplify import settled


def write(job: Job, folder: Path) -> Written:
    """Each attempt fixes the axes that the one before could not leave free."""
    wanted, doubtful = _axes(job)
    free, obstacles = wanted | doubtful, list[Obstacle]()
    while True:
        try:
            if written := _attempt(job, folder / "model.onnx", free, doubtful):
                break
            free -= doubtful
        except Refusal as refusal:
            if not free:
                raise
            stuck = job.axes_named([leaf.args[0] for obstacle in refusal.obstacles for leaf in obstacle.free]) & free
            obstacles += refusal.obstacles if not stuck & doubtful else ()
            free -= stuck & doubtful or {axis for axis in stuck if axis[1]} or stuck or free
    if fixed := frozenset(axis for axis in wanted if isinstance(written.inputs[axis[0]].shape[axis[1]], int)):
        causes = listed(list(dict.fromkeys(f"{x.origin.op} in {x.origin.module or 'forward'}" for x in obstacles)))
        because = f", because of {causes}" if obstacles else ""
        written.notes.insert(0, f"these sizes could not be left free: {job.words_for(fixed)}{because}")
    return written


def _axes(job: Job) -> tuple[Axes, Axes]:
    """The axes that are known to be free in the source, and the axes that may be free.

    The lowering finds out which of the latter have to move together. An axis of 1 behind the first is left alone,
    since it is a channel, or is there to be broadcast.
    """
    declared, known = job.declared_axes(), varying(job.samples)
    if job.order.options.static or job.order.as_pnnx:
        return varying(job.given_samples), frozenset()
    if declared is not None:
        return known | declared, frozenset()
    arguments = job.samples[0].inputs[: len(job.input_names) - job.state_count]
    sizes = ((number, axis, size) for number, x in enumerate(arguments) for axis, size in enumerate(x.shape))
    channels = {(number, arguments[number].dim() - 1) for number in job.image_inputs}
    return known, frozenset((number, axis) for number, axis, size in sizes if size > (axis > 0)) - known - channels


def _attempt(job: Job, path: Path, free: Axes, doubtful: Axes) -> Written | None:
    """None if the source does not bear out that the doubtful axes are free."""
    graph, samples = job.lowered(job.samples, free, with_blocks=True)
    require_known_sizes(graph)
    names = set(map(job.name_of, doubtful))
    guessed = {leaf for leaf in free_leaves(graph) if leaf.args[0] in names}
    sizes = further_sizes(graph, guessed)
    for leaf in guessed:
        if sizes[leaf] in leaf.values:
            pinned(value_of(leaf))
    graph = settled(graph) if guessed else graph
    further = further_sample(job, graph, sizes)
    if further is None and not guessed.isdisjoint(free_leaves(graph)):
        return None
    integers = in_integers(job, graph, samples, Style("all", layers=("conv", "linear"), by_rows=False))
    written = _written(job, integers.graph, samples, path, job.order.opset or OPSETS[0])
    written.further = further
    integers.describe(written)
    return written


def _widens_float32(graph: Graph) -> bool:
    """Whether a float64 result comes from layers in float32, and so has no more digits than they."""
    wide = in_order([node for node in graph.outputs if node.dtype == torch.float64])
    return any(node.dtype == torch.float32 and node.op not in ("input", "constant", "cast", *MOVES) for node in wide)


def _written(job: Job, graph: Graph, samples: list[Sample], path: Path, opset: int) -> Written:
    rises, half = job.order.opset is None, job.precision == "fp16"
    model = Model(TABLE, graph, job.input_names, job.output_names, opset=opset, may_rise=rises, half=half)
    results = model.write()
    ports = Ports(graph)
    results = with_guards(model, ports, results)
    if model.needed > opset:
        return _written(job, graph, samples, path, model.needed)
    inputs, finite = list(map(ports.of, job.input_names, graph.inputs)), needing_finite(graph)
    for number, node in enumerate(graph.inputs):
        if node in finite and node.dtype.is_floating_point:
            inputs[number].values = values_in([sample.inputs[number] for sample in samples]).wording
    written = Written(inputs, list(map(ports.of, job.output_names, graph.outputs)))
    written.conditions, written.formulas = ports.conditions, ports.wording.formulas
    if model.narrows:
        written.rtol = RTOL["float32"]
        written.notes.append("some of its layers compute in float32, since onnxruntime does not have them in float64")
    elif _widens_float32(graph):
        written.rtol = RTOL["float32"]
    try:
        onnx.checker.check_model(file.save(model, results, written.inputs, written.outputs, path))
    except onnx.checker.ValidationError as error:
        raise RuntimeFailure(f"onnx's checker rejects the file: {error_line(error)}") from error
    if choices := [
        text for guard, text in zip(ports.guards, ports.texts, strict=True) if guard.is_choice and not is_trivial(guard)
    ]:
        written.notes.append(f"it takes only sizes where: {listed(choices)}")
    return written

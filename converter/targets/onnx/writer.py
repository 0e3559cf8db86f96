"""Export the module, leaving free the sizes that differ between the recorded calls."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes.common import NameFixPass
from torch import Tensor

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets.interface import RuntimeFailure, Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.lowering.demands import values_in
from unjit.converter.targets.onnx.checks import module_of
from unjit.converter.targets.onnx.exporter import export, tidy
from unjit.converter.targets.onnx.kernels import finite_inputs
from unjit.converter.targets.onnx.sizes import Axes, input_sizes, name_free_sizes
from unjit.converter.targets.results import Port
from unjit.converter.values import error_line

EMBEDDED_BYTES = 1_900_000_000  # a protobuf holds 2 GB, so weights beyond this go into model.onnx.data
_SMALL = 64  # elements of a constant that stays float32 at fp16: an epsilon, a scale, a mask's fill


def write(job: Job, folder: Path) -> Written:
    model, notes = _export_freest(job)
    if job.precision == "fp16":
        _store_as_float16(model.graph)
    for node in ir.traversal.RecursiveGraphIterator(model.graph):
        node.metadata_props.clear()  # call stacks, with this machine's paths
    size = sum(value.const_value.nbytes for value in model.graph.initializers.values() if value.const_value)
    ir.save(model, folder / "model.onnx", external_data="model.onnx.data" if size > EMBEDDED_BYTES else None)
    try:
        onnx.checker.check_model(folder / "model.onnx")
    except onnx.checker.ValidationError as error:
        raise RuntimeFailure(f"onnx's checker rejects the file: {error_line(error)}") from error
    (inputs, outputs), finite = job.ports(), finite_inputs(model.graph)
    for number, value in enumerate(model.graph.inputs):
        if value in finite:
            inputs[number].values = values_in([sample.inputs[number] for sample in job.samples]).wording
    return Written(list(map(_port, inputs, model.graph.inputs)), list(map(_port, outputs, model.graph.outputs)), notes)


def _export_freest(job: Job) -> tuple[ir.Model, list[str]]:
    """Each attempt fixes the axes that the one before could not leave free, or else all but the batch, or else all."""
    calls = [sample.inputs for sample in job.samples]
    free = wanted = _varying(calls)
    while True:
        calls = [inputs for inputs in calls if _varying([calls[0], inputs]) <= free]
        free = _varying(calls)  # so that no size is free without having been verified so
        # A size of 1 may broadcast or be squeezed, so the call with the fewest is the best example.
        example = min(calls, key=lambda inputs: sum(list(x.shape).count(1) for x in inputs))
        try:
            model, assumptions = export(job.module, example, free)
        except (OSError, MemoryError):
            raise
        except Exception as error:  # the exporter's are of every kind
            if not free:
                raise _refusal(job, error) from error
            stuck = frozenset(place for place in free if place[1]) or free
        else:
            sizes = input_sizes(model)
            stuck = assumptions.stuck_axes(calls) | {place for place in free if isinstance(sizes[place], int)}
            if not stuck:
                break
        free -= stuck
    conditions = assumptions.enforce(model.graph, job.input_names)
    _name_ports(model, job)
    name_free_sizes(model)
    fixed = [f"axis {axis} of {job.input_names[number]}" for number, axis in sorted(wanted - free)]
    notes = {"these sizes could not be left free": fixed, "it takes only sizes where": conditions}
    return model, [f"{note}: {', '.join(items)}" for note, items in notes.items() if items]


def _name_ports(model: ir.Model, job: Job) -> None:
    tidy(model)  # which gives each output a value of its own
    names = [*job.input_names, *job.output_names]
    for value, name in zip([*model.graph.inputs, *model.graph.outputs], names, strict=True):
        value.name = name
    NameFixPass()(model)


def _varying(calls: Sequence[Sequence[Tensor]]) -> Axes:
    return frozenset(
        (number, axis)
        for number, first in enumerate(calls[0])
        for axis, size in enumerate(first.shape)
        if any(inputs[number].shape[axis] != size for inputs in calls)
    )


def _store_as_float16(graph: ir.Graph) -> None:
    """Each weight is cast back where it is read, so inputs, outputs and arithmetic stay float32."""
    for name, weight in list(graph.initializers.items()):
        data = weight.const_value
        if data is None or data.dtype != ir.DataType.FLOAT or data.size <= _SMALL or weight.is_graph_output():
            continue
        if np.abs(data.numpy()).max() > np.finfo(np.float16).max:
            continue
        half = ir.val(f"{name}.half", const_value=ir.tensor(data.numpy().astype(np.float16), name=f"{name}.half"))
        cast = ir.node("Cast", [half], {"to": ir.DataType.FLOAT})
        weight.replace_all_uses_with(cast.outputs[0])
        del graph.initializers[name]
        graph.register_initializer(half)
        graph.insert_before(graph[0], cast)
        cast.outputs[0].name = name


def _port(port: Port, value: ir.Value) -> Port:
    shape = [size if isinstance(size, int) else size.value or "?" for size in value.shape or ()]
    example = [int(size) for size in port.shape]
    return replace(port, shape=shape, example=example) if any(isinstance(size, str) for size in shape) else port


def _refusal(job: Job, error: BaseException) -> UnsupportedError:
    """The exporter's own reason, and the module in which it arose."""
    causes = [error]
    while causes[-1].__cause__:
        causes.append(causes[-1].__cause__)
    reason = str(causes[-1]).strip().partition("\n")[0]
    if "data-dependent" in reason:
        reason = "Python code depends on the values in a tensor"
    return UnsupportedError("torch cannot export the model to ONNX", f"{_place(job, causes)}: {reason[:300]}")


def _place(job: Job, causes: list[BaseException]) -> str:
    paths = {id(module): path for path, module in job.module.model.named_modules()}
    path, op = "", ""
    for cause in causes:
        entry = cause.__traceback__
        while entry:
            variables = entry.tb_frame.f_locals
            path = paths.get(id(variables.get("self")), path)
            node = variables.get("node", variables.get("n"))
            if isinstance(node, torch.fx.Node) and node.op == "call_function":
                path, op = module_of(node), getattr(node.target, "__name__", "")
            if not op and entry.tb_frame.f_code.co_name == "__torch_function__":
                op = getattr(variables.get("func"), "__name__", "")
            entry = entry.tb_next
    return f"in {path or 'the model itself'}" + (f": {op.partition('.')[0]}" if op else "")

"""Export the module, leaving free the sizes that differ between the recorded calls."""

from __future__ import annotations

import io
import logging
import re
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch

from converter.errors import UnsupportedError
from converter.targets.interface import RuntimeFailure, Written
from converter.targets.job import Job
from converter.targets.results import Port
from converter.verify.standalone import error_line

EMBEDDED_BYTES = 1_900_000_000  # a protobuf holds 2 GB, so weights beyond this go into model.onnx.data
_OPSET = 20  # the first with Gelu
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
    inputs, outputs = job.ports()
    return Written(list(map(_port, inputs, model.graph.inputs)), list(map(_port, outputs, model.graph.outputs)), notes)


def _export_freest(job: Job) -> tuple[ir.Model, list[str]]:
    """With all the varying axes free, or else with the first alone, or else with none."""
    first = job.samples[0].inputs
    varying = [
        {axis for sample in job.samples for axis, size in enumerate(x.shape) if sample.inputs[i].shape[axis] != size}
        for i, x in enumerate(first)
    ]
    attempts = [varying, [axes & {0} for axes in varying], [set() for _ in varying]]
    for free in (free for number, free in enumerate(attempts) if free not in attempts[:number]):
        try:
            model = _export(job, free)
        except torch.onnx.OnnxExporterError as error:
            failure = error
            continue
        fixed = [
            f"axis {axis} of {value.name}"
            for value, axes in zip(model.graph.inputs, varying, strict=True)
            for axis in sorted(axes)
            if value.shape and isinstance(value.shape[axis], int)
        ]
        return model, [f"torch's exporter could not leave free: {', '.join(fixed)}"] * bool(fixed)
    raise _refusal(job, failure)


def _export(job: Job, free: list[set[int]]) -> ir.Model:
    # The exporter takes a size of 1 for one that broadcasts, so the call with the fewest is the best example.
    fits = [
        inputs
        for inputs, _ in job.samples
        if all(
            axis in axes or size == x.shape[axis]
            for x, first, axes in zip(inputs, job.samples[0].inputs, free, strict=True)
            for axis, size in enumerate(first.shape)
        )
    ]
    example = min(fits, key=lambda inputs: sum(list(x.shape).count(1) for x in inputs))
    shapes = tuple(dict.fromkeys(axes, torch.export.Dim.AUTO) for axes in free)
    with _quiet():
        program = torch.onnx.export(
            job.module.eval(),
            tuple(x.clone() for x in example),
            input_names=job.input_names,
            output_names=job.output_names,
            dynamic_shapes=(shapes,) if any(free) else None,
            opset_version=_OPSET,
            verbose=False,
        )
    assert program is not None
    _name_free_sizes(program.model)
    return program.model


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


def _name_free_sizes(model: ir.Model) -> None:
    """`s77` becomes `x_0`, after the first input and axis that have it."""
    names: dict[str, str] = {}
    for value in model.graph.inputs:
        for axis, size in enumerate(value.shape or ()):
            if isinstance(size, ir.SymbolicDim) and size.value and size.value.isidentifier():
                names.setdefault(size.value, f"{value.name}_{axis}")

    def renamed(size: int | ir.SymbolicDim) -> int | str | None:
        if isinstance(size, int):
            return size
        return size.value and re.sub(r"\w+", lambda word: names.get(word[0], word[0]), size.value)

    results = (value for node in ir.traversal.RecursiveGraphIterator(model.graph) for value in node.outputs)
    for value in (*model.graph.inputs, *results):
        if value.shape is not None:
            value.shape = ir.Shape(map(renamed, value.shape))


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
    path = ""
    for cause in causes:
        entry = cause.__traceback__
        while entry:
            variables = entry.tb_frame.f_locals
            path = paths.get(id(variables.get("self")), path)
            if isinstance(node := variables.get("node"), torch.fx.Node) and node.meta.get("nn_module_stack"):
                path = list(node.meta["nn_module_stack"].values())[-1][0].partition(".")[2]
            entry = entry.tb_next
    return f"in {path or 'the model itself'}"

"""Export the module, leaving free the sizes that differ between the recorded calls."""

from __future__ import annotations

import io
import logging
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes
from onnxscript import INT64, opset18
from onnxscript.optimizer import fold_constants
from torch import Tensor

from converter.errors import UnsupportedError
from converter.targets.interface import RuntimeFailure, Written
from converter.targets.job import Job
from converter.targets.onnx.sizes import (
    Axes,
    breaking_axes,
    fresh_sizes_after_pads,
    input_sizes,
    name_free_sizes,
    watching,
)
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
    """Each attempt fixes the axes that the one before could not leave free, or else all but the batch, or else all."""
    calls = [sample.inputs for sample in job.samples]
    free = wanted = _varying(calls)
    while True:
        calls = [inputs for inputs in calls if _varying([calls[0], inputs]) <= free]
        free = _varying(calls)  # so that no size is free without having been verified so
        try:
            with watching(type(job.module.model).__module__) as conditions:
                model = _export(job, calls, free)
        except torch.onnx.OnnxExporterError as error:
            if not free:
                raise _refusal(job, error) from error
            stuck = frozenset(place for place in free if place[1]) or free
        else:
            sizes = input_sizes(model)
            stuck = breaking_axes(model, conditions, calls) | {place for place in free if isinstance(sizes[place], int)}
            if not stuck:
                break
        free -= stuck
    fixed = [f"axis {axis} of {job.input_names[number]}" for number, axis in sorted(wanted - free)]
    notes = {"these sizes could not be left free": fixed, "it holds only where": name_free_sizes(model, conditions)}
    return model, [f"{note}: {', '.join(items)}" for note, items in notes.items() if items]


def _varying(calls: Sequence[Sequence[Tensor]]) -> Axes:
    return frozenset(
        (number, axis)
        for number, first in enumerate(calls[0])
        for axis, size in enumerate(first.shape)
        if any(inputs[number].shape[axis] != size for inputs in calls)
    )


def _export(job: Job, calls: Sequence[Sequence[Tensor]], free: Axes) -> ir.Model:
    # The exporter takes a size of 1 for one that broadcasts, so the call with the fewest is the best example.
    example = min(calls, key=lambda inputs: sum(list(x.shape).count(1) for x in inputs))
    shapes = tuple(
        {axis: torch.export.Dim.AUTO for own, axis in free if own == number} for number in range(len(example))
    )
    with _quiet(), fresh_sizes_after_pads():
        program = torch.onnx.export(
            job.module.eval(),
            tuple(x.clone() for x in example),
            input_names=job.input_names,
            output_names=job.output_names,
            dynamic_shapes=(shapes,) if free else None,
            custom_translation_table={operator.floordiv: _floor_divide},
            opset_version=_OPSET,
            optimize=False,
            verbose=False,
        )
        assert program is not None
        _tidy(program.model)
    return program.model


def _tidy(model: ir.Model) -> None:
    """The exporter's optimizer without its rewrite rules, which take quadratic time. Runtimes have their own."""
    passes.InlinePass()(model)
    fold_constants(model, onnx_shape_inference=True)
    ir.passes.Sequential(
        passes.RemoveUnusedNodesPass(),
        passes.RemoveUnusedOpsetsPass(),
        passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0),
        passes.DeduplicateInitializersPass(),
        passes.CommonSubexpressionEliminationPass(),
        passes.OutputFixPass(),
        passes.NameFixPass(),
    )(model)


def _floor_divide(first: INT64, second: INT64) -> INT64:
    """For sizes. The exporter's own rounds a negative quotient towards zero."""
    return opset18.Div(opset18.Sub(first, opset18.Mod(first, second)), second)


@contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable()
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            yield
    finally:
        logging.disable(before)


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

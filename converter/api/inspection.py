"""`inspect`: what a file holds, and what would block its conversion."""

from __future__ import annotations

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

from unjit.converter.api.measure import measure, unpacked
from unjit.converter.api.wishes import target_names
from unjit.converter.errors import UnsupportedError
from unjit.converter.inputs.calls import given_examples
from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.limits import working_conditions
from unjit.converter.progress import Progress, silent
from unjit.converter.results import Inspection, ModuleSummary
from unjit.converter.sources.identify import identify
from unjit.converter.sources.interface import Source, open_source
from unjit.converter.sources.torchscript.archive import Archive
from unjit.converter.sources.torchscript.recorded import recorded_inputs
from unjit.converter.values import error_line, tensors
from unjit.converter.verify.guessing import likeliest
from unjit.converter.verify.plan import accepted_call
from unjit.passes.ir import Module, Program


def inspect(
    model: str | os.PathLike[str],
    *,
    inputs: Sequence[Any] = (),
    to: Sequence[str] = (),
    libraries: Sequence[str] = (),
    progress: Progress = silent,
) -> Inspection:
    """Describe a model file. None of its code runs, unless `inputs` are given, which add shapes and FLOPs, or
    targets in `to`, for which it lists what would block them.
    """
    path, names = Path(model), target_names(to)
    found = _described(path, inputs, libraries, progress)
    if names and not found.obstacles:
        from unjit.converter.api.blockers import blockers  # only a target pays for its imports

        found.notes.clear()
        with working_conditions(), _noting_obstacles(found):
            found.blockers = blockers(open_source(path, libraries), inputs, names, progress)
    return found


def _described(path: Path, inputs: Sequence[Any], libraries: Sequence[str], progress: Progress) -> Inspection:
    progress(f"Reading {path}")
    if identify(path) == "onnx":
        return _inspect_onnx(path, inputs, progress)
    with working_conditions():
        archive = Archive.open(path)
        recorded = recorded_inputs(archive)
        found = Inspection(
            path,
            kind="TorchScript" + ", traced" * bool(recorded) + ", for the lite interpreter" * archive.is_lite,
            size=path.stat().st_size,
            methods=archive.root_methods(),
            recorded_inputs={method: list(map(str, args)) for method, args in recorded.items()},
            extra_files=archive.extra_files,
            ops=dict(archive.ops().most_common()),
        )
        if archive.runs_code_when_loaded and not inputs:
            found.notes.append("Loading this file runs code of its own (__setstate__), so only its text was read.")
        else:
            with _noting_obstacles(found):
                _examine(open_source(path, libraries), inputs, found, progress)
    if not inputs:
        _suggest_run(found, recorded.get("forward", ()))
    return found


def _inspect_onnx(path: Path, inputs: Sequence[Any], progress: Progress) -> Inspection:
    from unjit.converter.sources.onnx.source import OnnxSource  # only now: it imports onnx

    with working_conditions():
        source = OnnxSource(path)
        declared = {"forward": source.declared_inputs}
        found = Inspection(path, f"ONNX, opset {source.opset}", path.stat().st_size, [], declared, extra_files=[])
        with _noting_obstacles(found):
            program = _examine(source, inputs, found, progress)
            if not inputs:
                _suggest_run(found, likeliest(source, program))
    found.ops = dict(source.ops.most_common())
    return found


@contextmanager
def _noting_obstacles(found: Inspection) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        found.obstacles = [error.message, *error.details]


def _suggest_run(found: Inspection, args: Sequence[Any]) -> None:
    if not found.obstacles:
        specs = list(map(str, args)) if args and all(isinstance(arg, TensorSpec) for arg in args) else ["SPEC"]
        flags = [word for spec in specs for word in ("--input", spec)]
        found.notes.append(f"Run it for shapes and FLOPs: {shlex.join(['unjit', 'inspect', str(found.path), *flags])}")


def _examine(source: Source, inputs: Sequence[Any], found: Inspection, progress: Progress) -> Program:
    found.methods = list(map(str, source.methods.values()))
    program = source.program()
    ops = Counter(op.kind.partition(".")[0] for method in program.methods() for op in method.walk())
    found.ops = {name: count for name, count in ops.most_common() if name != "prim::Call"}
    summaries = {
        module: ModuleSummary(module.path, module.short_class_name, _count_parameters(module))
        for module in program.root.walk()
    }
    found.modules = list(summaries.values())
    if inputs:
        progress("Running the model")
        source.release()  # the program keeps the state as it was saved
        _add_measurements(source, program, inputs, summaries, found)
    found.notes += [
        f"The method {name} would be left out, since it has {why}." for name, why in source.left_out.items()
    ]
    return program


def _add_measurements(
    source: Source, program: Program, inputs: Sequence[Any], summaries: dict[Module, ModuleSummary], found: Inspection
) -> None:
    (example,) = given_examples(source, inputs, ())
    call = accepted_call(source, example)
    try:
        measured = measure(program, call)
    except Exception as error:  # the IR's interpreter does not know all that TorchScript does
        found.notes.append(f"Shapes and FLOPs are left out: the call could not be followed ({error_line(error)}).")
        return
    for module, summary in summaries.items():
        summary.output, summary.flops = measured.outputs.get(module), measured.flops[module]


def _count_parameters(module: Module) -> int:
    """The weights of frozen and quantized models count too, though they are no parameters."""
    weights = {
        id(attribute.value): unpacked(attribute.value)
        for part in module.walk()
        for attribute in part.attributes.values()
        if attribute.role in ("parameter", "constant")
        or isinstance(attribute.value, torch.ScriptObject)
        or attribute.name in ("weight", "bias", "_packed_params")
    }
    return sum(tensor.numel() for tensor in tensors(list(weights.values())))

"""The part of `inspect` that reads a model into the IR, and may run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch

from unjit.converter.api.measure import measure, unpacked
from unjit.converter.inputs.calls import given_examples
from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.progress import Progress
from unjit.converter.results import Inspection, ModuleSummary
from unjit.converter.sources.interface import Source
from unjit.converter.values import error_line, tensors
from unjit.converter.verify.guessing import likeliest
from unjit.converter.verify.plan import accepted_call
from unjit.passes.ir import Module, Program


def examine(source: Source, inputs: Sequence[Any], found: Inspection, progress: Progress) -> list[str]:
    """Fill in what the IR shows. Returns the `--input` values that would probably run the model."""
    found.methods = list(map(str, source.methods.values()))
    program = source.program()
    ops = Counter(op.kind.partition(".")[0] for method in program.methods() for op in method.walk())
    found.ops = {name: count for name, count in ops.most_common() if name != "prim::Call"}
    summaries = {
        module: ModuleSummary(module.path, module.short_class_name, _count_parameters(module))
        for module in program.root.walk()
    }
    found.modules = list(summaries.values())
    found.notes += [
        f"The method {name} would be left out, since it has {why}." for name, why in source.left_out.items()
    ]
    if inputs:
        progress("Running the model")
        _add_measurements(source, program, inputs, summaries, found)
        return []
    args = source.recorded_inputs.get("forward", ()) if source.declared is None else likeliest(source, program)
    return list(map(str, args)) if all(isinstance(arg, TensorSpec) for arg in args) else []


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

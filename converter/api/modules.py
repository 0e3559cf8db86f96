"""A model's modules, as `inspect` and a folder's report list them."""

from __future__ import annotations

import torch

from unjit.converter.api.measure import measure, unpacked
from unjit.converter.results import ModuleSummary
from unjit.converter.values import Call, error_line, tensors
from unjit.passes.ir import Module, Program


def summarised(program: Program, call: Call | None, *, timed: bool) -> tuple[list[ModuleSummary], list[str]]:
    """With a call they get shapes and FLOPs. The second result has a note if that call could not be followed."""
    summaries = {
        module: ModuleSummary(module.path, module.short_class_name, _count_parameters(module))
        for module in program.root.walk()
    }
    try:
        runs = [measure(program, call) for _ in range(1 + timed)] if call else []  # a first call is slow
    except Exception as error:  # the IR's interpreter does not know all that TorchScript does
        return list(summaries.values()), [
            f"Shapes and FLOPs are left out: the call could not be followed ({error_line(error)})."
        ]
    for module, summary in summaries.items() if runs else ():
        summary.output, summary.flops = runs[0].outputs.get(module), runs[0].flops[module]
        summary.milliseconds = 1e3 * runs[1].seconds[module] if timed else None
    return list(summaries.values()), []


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

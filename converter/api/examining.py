"""The part of `inspect` that reads a model into the IR, and may run it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import Any

from unjit.converter.api.modules import summarised
from unjit.converter.inputs.calls import given_examples
from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.progress import Progress
from unjit.converter.results import Inspection
from unjit.converter.sources.interface import Source
from unjit.converter.verify.guessing import likeliest
from unjit.converter.verify.plan import accepted_call
from unjit.passes.pipeline import optimize


def examine(
    source: Source, inputs: Sequence[Any], found: Inspection, progress: Progress, *, for_a_page: bool
) -> list[str]:
    """Fill in what the IR shows. Returns the `--input` values that would probably run the model."""
    found.methods = list(map(str, source.methods.values()))
    program, call = source.program(), None
    ops = Counter(op.kind.partition(".")[0] for method in program.methods() for op in method.walk())
    found.ops = {name: count for name, count in ops.most_common() if name != "prim::Call"}
    if inputs:
        progress("Running the model")
        call = accepted_call(source, *given_examples(source, inputs, ()))
    found.modules, notes = summarised(program, call, timed=for_a_page)
    found.notes += notes + [
        f"The method {name} would be left out, since it has {why}." for name, why in source.left_out.items()
    ]
    if call:
        if for_a_page:  # the passes compute constants with the model's own ops, so they too need an input
            found.passes = optimize(program, level="exact", examples=[call.args] * (call.method == "forward")).passes
        return []
    args = source.recorded_inputs.get("forward", ()) if source.declared is None else likeliest(source, program)
    return list(map(str, args)) if all(isinstance(arg, TensorSpec) for arg in args) else []

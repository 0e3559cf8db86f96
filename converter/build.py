"""One run of the compiler: from a source's IR to model.py and its weights."""

from __future__ import annotations

import uuid
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from unjit.converter.emitter import emit
from unjit.converter.inputs.calls import Example
from unjit.converter.progress import Progress, silent
from unjit.converter.results import Options
from unjit.passes.ir import Program
from unjit.passes.pipeline import Outcome, optimize


@dataclass(frozen=True)
class Build:
    folder: Path
    options: Options
    outcome: Outcome
    classes: int
    lines: int


def build(
    program: Program, options: Options, examples: Sequence[Example], scratch: Path, progress: Progress = silent
) -> Build:
    """Write the program, which is used up, into a new folder inside `scratch`."""
    progress("Simplifying")
    calls = [example.call.args for example in examples if example.call.method == "forward"]
    outcome = optimize(
        program, level=options.optimize, examples=calls, flat=options.flat, static=options.static, skip=options.skip
    )
    progress("Writing Python")
    emitted = emit(program, libraries=list(options.libraries))
    folder = scratch / uuid.uuid4().hex
    folder.mkdir()
    (folder / "model.py").write_bytes(emitted.code.encode())
    progress("Writing the weights")
    emitted.write_weights(folder / "weights.safetensors")
    return Build(folder, options, outcome, emitted.classes, emitted.code.count("\n"))

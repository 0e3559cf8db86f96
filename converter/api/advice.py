"""What a user can do next, when a model is refused or its conversion differs."""

from __future__ import annotations

import math
import shlex
from collections.abc import Iterator, Sequence

from unjit.converter.errors import UnsupportedError
from unjit.converter.inputs.calls import Example
from unjit.converter.results import Conversion
from unjit.converter.sources.interface import Source
from unjit.passes.ir import Program

_AROUND = {
    "ONNX": "Export the model again without these, or cut the file before them with onnx.utils.extract_model.",
    "an exported program": "Change these in the model's own code, and export it again.",
    "a live module": "Change these in the module's code. torch.cond can branch on values.",
    "TorchScript": "Change these in the model's own code, or trace it, which leaves out all but the tensor ops.",
}
_NEAR = 1e-2  # an error that may be rounding


def program_of(source: Source) -> Program:
    try:
        return source.program()
    except UnsupportedError as error:
        is_listing = error.message.endswith("that unjit cannot convert")
        raise UnsupportedError(error.message, *error.details, *[_AROUND[source.kind]] * is_listing) from None


def after_a_difference(conversion: Conversion, examples: Sequence[Example], command: Sequence[str]) -> Iterator[str]:
    """`command` is the one that was given, less its targets. It is empty if no command could say the same."""
    if not any(example.is_given for example in examples):
        yield "Its inputs were made up, and may not suit the model. Give a real one with --example."
    if command and conversion.verdict is not None and 0 < (error := conversion.verdict.error) < _NEAR:
        rtol = f"1e{math.ceil(math.log10(max(error * 10, 1e-4)))}"
        words = ["unjit", "check", str(conversion.folder), str(conversion.source), "--rtol", rtol]
        yield f"To hold it to a looser bound: {shlex.join(words)}"
    unverified = shlex.join([*command, "--no-verify"]) if command else "pass verify=False"
    yield f"To get the folder anyway, and correct it by hand: {unverified}"

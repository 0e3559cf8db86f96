"""check.py, which is the verifier's own code in one file."""

from __future__ import annotations

from pathlib import Path

from unjit.converter.output.assembling import assembled, docstring_of

# These import only torch, the standard library and each other, and no two define the same name.
PARTS = [
    Path(__file__).parents[1] / f"{name}.py"
    for name in (
        "values",
        "sources/loaded",
        "sources/files",
        "sources/torchscript/running/early",
        "sources/torchscript/running/jit",
        "sources/torchscript/running/python_ops",
        "sources/torchscript/running/as_python",
        "sources/torchscript/running/choice",
        "sources/exported/trees",
        "sources/exported/sizes",
        "sources/exported/file",
        "sources/exported/running",
        "verify/comparison",
        "sources/noise",
        "verify/steering",
        "sources/onnx/structure",
        "sources/onnx/rewriting",
        "sources/onnx/running",
        "verify/observing",
        "verify/judging",
        "verify/reference",
        "verify/command",
    )
]


def check_script() -> str:
    return assembled(docstring_of(PARTS[-1]), PARTS)

"""Other runtimes' formats, each written from the verified module and judged against the recorded results.

A target is a package here that has a `TARGET` (see `interface.py`), and a line in `TARGETS`.
"""

from collections.abc import Sequence

# The packages are imported only when asked for, so that the command can list the names without torch.
TARGETS = {
    "onnx": "unjit.converter.targets.onnx",
    "pnnx": "unjit.converter.targets.pnnx",
    "ncnn": "unjit.converter.targets.ncnn",
    "mnn": "unjit.converter.targets.mnn",
    "litert": "unjit.converter.targets.litert",
    "paddle-lite": "unjit.converter.targets.paddle_lite",
    "pt2": "unjit.converter.targets.exported.pt2",
    "executorch": "unjit.converter.targets.exported.pte",
}
OPSETS = range(11, 24)  # of ONNX
_OTHER_NAMES = {
    "pte": "executorch",
    "tflite": "litert",
    "tf-lite": "litert",
    "lite-rt": "litert",
    "paddlelite": "paddle-lite",
}


def target_names(given: Sequence[str]) -> list[str]:
    """`ONNX` is `onnx`, and `tflite` is `litert`."""
    typed = [name.strip().lower().replace("_", "-") for name in ([given] if isinstance(given, str) else given)]
    names = [_OTHER_NAMES.get(name, name) for name in typed]
    if unknown := [name for name in names if name not in TARGETS]:
        from unjit.converter.errors import InputError  # which imports the targets' results, and so this

        raise InputError(f"a target is one of {', '.join(TARGETS)}, not {unknown[0]!r}")
    return names

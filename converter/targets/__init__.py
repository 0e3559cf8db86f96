"""Other runtimes' formats, each written from the verified module and judged against the recorded results.

A target is a package here that has a `TARGET` (see `interface.py`), and a line in `TARGETS`.
"""

# The packages are imported only when asked for, so that the command can list the names without torch.
TARGETS = {
    "onnx": "unjit.converter.targets.onnx",
    "pnnx": "unjit.converter.targets.pnnx",
    "ncnn": "unjit.converter.targets.ncnn",
    "mnn": "unjit.converter.targets.mnn",
    "litert": "unjit.converter.targets.litert",
    "paddle-lite": "unjit.converter.targets.paddle_lite",
}
OPSETS = range(11, 24)  # of ONNX
_OTHER_NAMES = {"tflite": "litert", "tf-lite": "litert", "lite-rt": "litert", "paddlelite": "paddle-lite"}


def usual_name(given: str) -> str:
    """`ONNX` is `onnx`, and `tflite` is `litert`."""
    name = given.strip().lower().replace("_", "-")
    return _OTHER_NAMES.get(name, name)

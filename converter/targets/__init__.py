"""Other runtimes' formats, each written from the verified module and judged against the recorded results.

A target is a package here that has a `TARGET` (see `interface.py`), and a line in `TARGETS`.
"""

# The packages are imported only when asked for, so that the command can list the names without torch.
TARGETS = {
    "onnx": "converter.targets.onnx",
    "pnnx": "converter.targets.pnnx",
    "ncnn": "converter.targets.ncnn",
    "mnn": "converter.targets.mnn",
    "litert": "converter.targets.litert",
    "paddle-lite": "converter.targets.paddle_lite",
}
_OTHER_NAMES = {"tflite": "litert", "tf-lite": "litert", "lite-rt": "litert", "paddlelite": "paddle-lite"}


def usual_name(given: str) -> str:
    """`ONNX` is `onnx`, and `tflite` is `litert`."""
    name = given.strip().lower().replace("_", "-")
    return _OTHER_NAMES.get(name, name)

"""Where the tests call a delivered target: on this machine, or on the device that UNJIT_DEVICE names."""

import os
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[3]
_ARM, _GPU = ROOT / ".venv-arm", ROOT / ".venv-gpu"


class Device(NamedTuple):
    targets: tuple
    python: tuple = ()  # the command, where it is not the runtime's own
    environment: dict = {}
    options: tuple = ()  # of the script's `load`
    coarse: tuple = ()  # the targets whose float32 functions have a digit less there


DEVICE = {
    "": Device(("onnx", "ncnn", "mnn", "litert", "paddle-lite")),
    # A Cortex-A76 has float16 arithmetic, as today's phones do.
    "arm": Device(
        ("onnx", "ncnn", "mnn", "litert"),
        ("qemu-aarch64-static", "-cpu", "cortex-a76", "-L", _ARM, _ARM / "usr/bin/python3.11"),
        {"PYTHONHOME": str(_ARM / "usr"), "PYTHONPATH": str(_ARM / "usr/lib/python3/dist-packages")},
        coarse=("mnn",),  # its exp and tanh are off by up to 1e-4
    ),
    "gpu": Device(
        ("ncnn", "litert"),
        environment={
            "LD_LIBRARY_PATH": str(_GPU / "lib"),
            "VK_ICD_FILENAMES": os.pathsep.join(map(str, _GPU.glob("share/vulkan/icd.d/lvp_icd*.json"))),
        },
        options=("gpu",),
    ),
}[os.environ.get("UNJIT_DEVICE", "")]


def in_float32(target):
    """The options for a test that wants float32's digits on a GPU too. test_defaults.py has the GPU's float16."""
    return ["enforce_f32"] * (target == "litert")

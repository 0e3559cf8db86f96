"""ONNX. Its writer also serves MNN, whose converter reads ONNX, and `unjit pnnx`."""

import shutil
from pathlib import Path

import onnx

from unjit.converter.sources.loaded import Loaded
from unjit.converter.sources.onnx.rewriting import fix_noise
from unjit.converter.sources.onnx.running import OnnxModel
from unjit.converter.targets.interface import Target
from unjit.converter.targets.onnx.app import LINES
from unjit.converter.targets.onnx.writer import write
from unjit.converter.targets.running.runtime import ChildRuntime

_RUNTIME = ChildRuntime("onnxruntime", "onnx", Path(__file__).with_name("start.py"), "run_onnx.py")


def _with_fixed_noise(folder: Path, twin: Path) -> None:
    for path in (folder / _RUNTIME.script, *folder.glob("model.onnx.data")):
        shutil.copy(path, twin)
    fix_noise(model := onnx.load(folder / "model.onnx", load_external_data=False))
    (twin / "model.onnx").write_bytes(model.SerializeToString())


def _showing(folder: Path) -> Loaded:
    return OnnxModel(folder / "model.onnx", "layers").loaded()


TARGET = Target(write, _RUNTIME, LINES, with_fixed_noise=_with_fixed_noise, showing=_showing)

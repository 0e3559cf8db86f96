"""ONNX. Its writer also serves MNN, whose converter reads ONNX, and `unjit pnnx`."""

from pathlib import Path

from unjit.converter.targets.interface import Target
from unjit.converter.targets.onnx.app import LINES
from unjit.converter.targets.onnx.writer import write
from unjit.converter.targets.running.runtime import ChildRuntime

TARGET = Target(write, ChildRuntime("onnxruntime", "onnx", Path(__file__).with_name("start.py"), "run_onnx.py"), LINES)

"""ONNX, the one target with free sizes. It comes from torch's exporter, not from the small op set."""

from pathlib import Path

from unjit.converter.targets.interface import Target, Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.running.runtime import ChildRuntime, require_package


def write(job: Job, folder: Path) -> Written:
    require_package("onnxscript", "onnx")
    from unjit.converter.targets.onnx import writer

    return writer.write(job, folder)


TARGET = Target(write, ChildRuntime("onnxruntime", "onnx", Path(__file__).with_name("start.py"), "run_onnx.py"))

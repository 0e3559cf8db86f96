"""LiteRT, which was TensorFlow Lite, and through it Android's NNAPI."""

from pathlib import Path

from unjit.converter.targets.interface import Target, Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.running.runtime import ChildRuntime

RUNTIME = ChildRuntime("ai_edge_litert", "litert", Path(__file__).with_name("start.py"), "run_litert.py")


def write(job: Job, folder: Path) -> Written:
    RUNTIME.require()  # its package has the schema
    from unjit.converter.targets.litert import writer

    return writer.write(job, folder)


TARGET = Target(write, RUNTIME)

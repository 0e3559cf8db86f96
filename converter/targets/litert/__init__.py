"""LiteRT, which was TensorFlow Lite, and through it Android's NNAPI."""

from pathlib import Path

from unjit.converter.targets.interface import Target, Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.litert.app import LINES
from unjit.converter.targets.litert.model import Model
from unjit.converter.targets.litert.table import KERNELS, STYLE, TABLE
from unjit.converter.targets.lowered import Lowered
from unjit.converter.targets.running.runtime import ChildRuntime

RUNTIME = ChildRuntime("ai_edge_litert", "litert", Path(__file__).with_name("start.py"), "run_litert.py")


def write(job: Job, folder: Path) -> Written:
    RUNTIME.require()  # its package has the schema
    from unjit.converter.targets.litert import writer

    return writer.write(job, folder)


def walk(job: Job) -> None:
    Model(TABLE, Lowered(job, KERNELS, STYLE).graph, half=False).block()


TARGET = Target(write, RUNTIME, LINES, walk)

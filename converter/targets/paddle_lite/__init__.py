"""Paddle-Lite. Its package needs Python 3.10 and numpy 1, so it lives in an interpreter of its own."""

import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import torch

from unjit.converter.errors import NotInstalledError
from unjit.converter.targets.interface import Target, Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.lowered import Lowered
from unjit.converter.targets.paddle_lite.app import LINES
from unjit.converter.targets.paddle_lite.program import Program
from unjit.converter.targets.paddle_lite.table import BASIC_OPS, KERNELS, TABLE
from unjit.converter.targets.running.runtime import ChildRuntime

SETTING = "UNJIT_PADDLE_PYTHON"


class PaddleRuntime(ChildRuntime):
    def python(self) -> str:
        """The interpreter that `SETTING` names, or else the one that `make paddle` puts beside unjit's environment."""
        wanted = os.environ.get(SETTING) or str(Path(sys.prefix).with_name(".venv-paddle") / "bin" / "python")
        if (found := shutil.which(wanted)) and _has_paddle_lite(found):
            return os.path.abspath(found)
        raise NotInstalledError(
            f"there is no Python with paddlelite at {wanted}",
            "In unjit's folder, run: make paddle",
            f"Or set {SETTING} to a Python 3.10 after: pip install paddlelite==2.13rc0 'numpy<2'",
        )


@functools.cache
def _has_paddle_lite(python: str) -> bool:
    return (
        subprocess.run([python, "-c", "import paddlelite"], input=b"", capture_output=True, check=False).returncode == 0
    )


RUNTIME = PaddleRuntime("paddlelite", "", Path(__file__).with_name("start.py"), "run_paddle_lite.py")


def write(job: Job, folder: Path) -> Written:
    model = Lowered(job, KERNELS, None, r"#|(?<=^feed)$|(?<=^fetch)$")
    graph, program = model.graph, Program(TABLE, model.graph, half=job.precision == "fp16")
    program.save(model.input_names, model.output_names, folder / "model.pdmodel", folder / "model.pdiparams")
    RUNTIME.call(Path(__file__).with_name("optimize.py"), folder)
    written = model.written(
        *([(x.shape or [1], torch.float32) for x in side] for side in (graph.inputs, graph.outputs))
    )
    notes = written.notes
    notes.append("model.nb is for x86. For ARM, run Paddle-Lite's opt on model.pdmodel; that build is not verified")
    if graph.weights8:
        notes.append("it rounds as the quantized source does, but stores and computes floats")
    if job.precision == "fp16":
        notes.append("the weights are rounded to float16 but stored as float32: Paddle-Lite has float16 only on ARM")
    if program.kinds & {"conv2d", "depthwise_conv2d"} and any(port.example for port in written.inputs):
        written.duties.append("create a new predictor whenever an input size changes, when running on x86")
        written.settings["renews"] = True
    if extra := sorted(program.kinds - BASIC_OPS):
        written.duties.append(f"link a library built with --with_extra=ON, for {', '.join(extra)}")
    return written


TARGET = Target(
    write, RUNTIME, LINES, lambda job: Program(TABLE, Lowered(job, KERNELS, None).graph, half=False).write()
)

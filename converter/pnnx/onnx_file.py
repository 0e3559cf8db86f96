"""The ways to `model.pnnx.onnx`, whose inputs and outputs are named as the ncnn model's are.

torch's tracing exporter takes a fifth of the time of the usual one, which would be most of the command's. So it is
tried first, and its file is kept if onnxruntime gives the recorded results.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from converter.errors import UnsupportedError
from converter.targets import onnx
from converter.targets.interface import Target, Written
from converter.targets.job import Job
from converter.verify.standalone import error_line

_OPSET = 20
_LARGEST = 1_900_000_000  # bytes of weights: beyond what a protobuf holds, tracing writes a file per tensor


def _numbered(job: Job) -> Job:
    job.input_names = [f"in{index}" for index in range(len(job.input_names))]
    job.output_names = [f"out{index}" for index in range(len(job.output_names))]
    return job


@contextmanager
def _without_standard_output() -> Iterator[None]:
    """When it fails, the exporter prints the whole graph, and from C++."""
    kept = os.dup(1)
    try:
        with open(os.devnull, "wb") as sink:
            os.dup2(sink.fileno(), 1)
        yield
    finally:
        os.dup2(kept, 1)
        os.close(kept)


@_without_standard_output()
def _trace(job: Job, folder: Path) -> Written:
    if (job.folder / "weights.safetensors").stat().st_size > _LARGEST:
        raise UnsupportedError("the weights do not fit into one ONNX file")
    try:
        torch.onnx.export(
            job.module.eval(),
            tuple(tensor.clone() for tensor in job.samples[0].inputs),
            str(folder / "model.onnx"),
            input_names=job.input_names,
            output_names=job.output_names,
            opset_version=_OPSET,
            dynamo=False,
        )
    except RuntimeError as error:
        raise UnsupportedError(error_line(error)) from error
    return Written(*job.ports())


QUICK = Target(lambda job, folder: _trace(_numbered(job), folder), onnx.TARGET.runtime)
THOROUGH = Target(lambda job, folder: onnx.write(_numbered(job), folder), onnx.TARGET.runtime)

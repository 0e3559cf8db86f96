"""The ways to `model.pnnx.onnx`, whose inputs and outputs are named as the ncnn model's are.

torch's tracing exporter takes a fifth of the time of the usual one, which would be most of the command's. So it is
tried first. Its file has fixed sizes, and is kept if the model calls only functions that it translates exactly.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets import onnx
from unjit.converter.targets.interface import Target, Written
from unjit.converter.targets.job import Job
from unjit.converter.values import error_line

_OPSET = 20
_LARGEST = 1_900_000_000  # bytes of weights: beyond what a protobuf holds, tracing writes a file per tensor

# Each becomes the ONNX ops that the usual exporter would write. In-place and reflected forms count too.
_EXACT = {
    *("shape", "size", "dim", "ndim", "dtype", "device", "view", "reshape", "flatten", "unsqueeze", "squeeze"),
    *("permute", "transpose", "contiguous", "clone", "detach", "cat", "stack", "chunk", "split", "getitem", "pad"),
    *("pixel_shuffle", "pixel_unshuffle", "dropout", "add", "radd", "iadd", "sub", "rsub", "mul", "rmul", "imul"),
    *("linear", "matmul", "batch_norm", "layer_norm", "softmax", "tanh"),
    *("relu", "relu6", "hardtanh", "leaky_relu", "prelu", "hardswish", "hardsigmoid", "silu", "gelu"),
    *(f"{layer}{rank}d" for layer in ("conv", "conv_transpose", "max_pool", "avg_pool") for rank in (1, 2, 3)),
}
_MEANS = {"mean", *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3))}
_SHORT = 16384  # terms that onnxruntime can add up in float32


class _OnlyExact(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__.strip("_")
        if func is F.embedding:  # ONNX would count a negative id from the end
            ids, table, *rest = args
            return func(torch.where(ids < 0, len(table), ids), table, *rest, **kwargs or {})
        if name not in _EXACT and name not in _MEANS:
            raise UnsupportedError(f"tracing may not translate {name} exactly")
        result = func(*args, **kwargs or {})
        if name in _MEANS and args[0].numel() > _SHORT * result.numel():
            raise UnsupportedError("tracing would add up too many terms in float32")
        return result


class _Screened(nn.Module):
    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Tensor) -> Any:
        with _OnlyExact():
            return self.module(*inputs)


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
            _Screened(job.module).eval(),
            tuple(tensor.clone() for tensor in job.samples[0].inputs),
            str(folder / "model.onnx"),
            input_names=job.input_names,
            output_names=job.output_names,
            opset_version=_OPSET,
            dynamo=False,
        )
    except (OSError, MemoryError, UnsupportedError):
        raise
    except Exception as error:  # the exporter's are of every kind
        raise UnsupportedError(error_line(error)) from error
    return Written(*job.ports())


QUICK = Target(lambda job, folder: _trace(_numbered(job), folder), onnx.TARGET.runtime)
THOROUGH = Target(lambda job, folder: onnx.write(_numbered(job), folder), onnx.TARGET.runtime)

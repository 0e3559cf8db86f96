"""Run a delivered ONNX file as an app does."""

import os

import torch
from torch import nn

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime
from onnxruntime.capi import onnxruntime_pybind11_state as errors

Rejected = (errors.InvalidArgument, errors.Fail, errors.RuntimeException)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None):
        return self.function(x) if y is None else self.function(x, y)


def session(conversion):
    """The file of a conversion, or at a path, as a function of tensors. No option is set."""
    loaded = onnxruntime.InferenceSession(
        conversion.folder / "model.onnx" if hasattr(conversion, "folder") else conversion
    )

    def run(*inputs):
        feed = {port.name: x.numpy() for port, x in zip(loaded.get_inputs(), inputs, strict=True)}
        return list(map(torch.from_numpy, loaded.run(None, feed)))

    return run

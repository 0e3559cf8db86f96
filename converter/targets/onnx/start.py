"""Run model.onnx in onnxruntime.

The model's tensors are as in torch, batch axis included. A size that has a name is free.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime


def start(folder: Path, inputs: list[Any], outputs: list[Any], threads: int) -> Callable[..., list[np.ndarray]]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])
    names = [port["name"] for port in inputs]
    return lambda arrays: session.run([port["name"] for port in outputs], dict(zip(names, arrays, strict=True)))

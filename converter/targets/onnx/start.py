"""Run model.onnx in onnxruntime.

The model's tensors are as in torch, batch axis included. The file checks the CONDITIONS itself.
"""

import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def start(folder: Path, inputs: list[Any], outputs: list[Any], threads: int) -> Callable[..., list[np.ndarray]]:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # onnxruntime reads it when it is imported
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 4  # or it would print each error as well as raise it
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, providers=["CPUExecutionProvider"])

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        given = {port["name"]: array for port, array in zip(inputs, arrays, strict=True)}
        try:
            return session.run([port["name"] for port in outputs], given)
        except Exception as error:  # onnxruntime's exceptions have no common base class
            check = re.search(r"Name:'(the model requires .*?)\.(_\d+)*' Status", str(error))
            shapes = ", ".join(f"{name} has the shape {list(array.shape)}" for name, array in given.items())
            raise ValueError(f"{check[1] if check else str(error).strip()} ({shapes})") from None

    return run

"""Run model.tflite in LiteRT.

The file takes and gives tensors in torch's order too, batch axis included, and turns images to NHWC inside.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def start(folder: Path, inputs: list[Any], outputs: list[Any], threads: int) -> Callable[..., list[np.ndarray]]:
    interpreter = Interpreter(model_path=str(folder / "model.tflite"), num_threads=threads)
    interpreter.allocate_tensors()
    input_indices = [details["index"] for details in interpreter.get_input_details()]
    output_indices = [details["index"] for details in interpreter.get_output_details()]

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in zip(input_indices, arrays, strict=True):
            interpreter.set_tensor(index, array)
        interpreter.invoke()
        return [np.asarray(interpreter.get_tensor(index)) for index in output_indices]

    return run

"""Run model.mnn in MNN.

Its tensors are in the NCHW format, batch axis included. MNN holds integers and truth values as int32.

`load(defaults=True)` sets no option. Convolutions are then often faster, and lose about two digits.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import MNN
import numpy as np

WINOGRAD_LEVEL = 3  # the hint's number


def start(
    folder: Path, inputs: list[Any], outputs: list[Any], threads: int, defaults: bool = False, low_memory: bool = False
) -> Callable[..., Any]:
    options = {"thread_num": threads}
    if not defaults:
        memory = "low" if low_memory else "normal"
        manager = MNN.nn.create_runtime_manager(
            ({"backend": "CPU", "precision": "high", "memory": memory, "numThread": threads},)
        )
        manager.set_hint(WINOGRAD_LEVEL, 0)
        options = {"runtime_manager": manager}
    names = [port["name"] for port in inputs], [port["name"] for port in outputs]
    module = MNN.nn.load_module_from_file(str(folder / "model.mnn"), *names, **options)
    types = {"float32": MNN.expr.float, "int32": MNN.expr.int, "uint8": MNN.expr.uint8}

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        given = [MNN.expr.const(array, array.shape, MNN.expr.NCHW, types[array.dtype.name]) for array in arrays]
        results = [MNN.expr.convert(result, MNN.expr.NCHW) for result in module.forward(given)]
        if len(results) != len(outputs):
            raise RuntimeError("MNN cannot run the model")
        return [np.array(result.read()) for result in results]  # copies, since the next call reuses the memory

    return run

"""Run model.nb in Paddle-Lite, on x86, under Python 3.10 with paddlelite==2.13rc0 and numpy<2.

Its tensors are as in torch, batch axis included, and all float32.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from paddlelite import lite


def start(folder: Path, inputs: list[Any], outputs: list[Any], threads: int) -> Callable[..., list[np.ndarray]]:
    """The x86 build takes its number of threads from OMP_NUM_THREADS."""
    if not np.__version__.startswith("1."):
        raise RuntimeError("Paddle-Lite needs numpy<2: with a later one it silently reads no input")
    config = lite.MobileConfig()
    config.set_model_from_file(str(folder / "model.nb"))
    predictor = lite.create_paddle_predictor(config)

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        for index, array in enumerate(arrays):
            predictor.get_input(index).from_numpy(array)
        predictor.run()
        return [predictor.get_output(index).numpy().copy() for index in range(len(outputs))]

    return run

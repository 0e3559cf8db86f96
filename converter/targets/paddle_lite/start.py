"""Run model.nb in Paddle-Lite, on x86, under Python 3.10 with paddlelite==2.13rc0 and numpy<2.

Its tensors are as in torch, batch axis included, and all float32.

On x86 a convolution compiles its kernel for the first size that it gets, and is silently wrong at any other. So where
SETTINGS say `renews`, each change of size makes a new predictor.
"""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from paddlelite import lite


def start(
    folder: Path, inputs: list[Any], outputs: list[Any], threads: int, renews: bool = False
) -> Callable[..., Any]:
    """The x86 build takes its number of threads from OMP_NUM_THREADS."""
    if not np.__version__.startswith("1."):
        raise RuntimeError("Paddle-Lite needs numpy<2: with a later one it silently reads no input")

    @functools.lru_cache(maxsize=1)
    def predictor_for(*shapes: tuple[int, ...]) -> Any:
        config = lite.MobileConfig()
        config.set_model_from_file(str(folder / "model.nb"))
        return lite.create_paddle_predictor(config)

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        predictor = predictor_for(*(array.shape for array in arrays if renews))
        for index, array in enumerate(arrays):
            predictor.get_input(index).from_numpy(array)
        predictor.run()
        return [predictor.get_output(index).numpy().copy() for index in range(len(outputs))]

    return run

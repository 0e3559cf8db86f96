"""Run model.pte in ExecuTorch, with its XNNPACK delegate.

The model's tensors are as in torch, batch axis included. The file itself rejects only a size above its bound.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def start(folder: Path, inputs: list[Any], outputs: list[Any], threads: int) -> Callable[..., list[np.ndarray]]:
    import torch
    from executorch.extension.pybindings.portable_lib import _unsafe_reset_threadpool
    from executorch.runtime import Runtime

    _unsafe_reset_threadpool(threads)
    method = Runtime.get().load_program(folder / "model.pte").load_method("forward")

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        try:
            results = method.execute(list(map(torch.tensor, arrays)))
        except RuntimeError as error:
            raise ValueError(str(error)) from None
        return [result.numpy().copy() for result in results]

    return run

"""Run model.pt2 in torch.

The model's tensors are as in torch, batch axis included. `torch.export.load` gives the program itself.
"""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np


def start(folder: Path, inputs: list[Any], outputs: list[Any], threads: int) -> Callable[..., list[np.ndarray]]:
    import torch

    torch.set_num_threads(threads)
    with (folder / "model.pt2").open("rb") as file:
        module = torch.export.load(file).module()

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        try:
            with torch.no_grad():
                results = module(*map(torch.tensor, arrays))
        except (AssertionError, IndexError, RuntimeError) as error:
            raise ValueError(str(error)) from None
        return [result.numpy() for result in (results if isinstance(results, tuple) else [results])]

    return run

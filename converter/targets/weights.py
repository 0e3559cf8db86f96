"""Tensors on their way into a file, which is to hold each of them once."""

from __future__ import annotations

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor


def bytes_of(data: Tensor) -> Tensor:
    return data.resolve_neg().contiguous().as_strided((data.numel(),), (1,)).view(torch.uint8)


class Weights:
    """Finds the tensors that are equal, as the weights of a layer are in each turn of an unrolled loop."""

    def __init__(self) -> None:
        self._alike: defaultdict[Any, list[Tensor]] = defaultdict(list)

    def first_like(self, data: Tensor) -> Tensor:
        """The same object for equal tensors."""
        some = data[tuple(slice(None, None, max(size // 4, 1)) for size in data.shape)]
        alike = self._alike[data.shape, data.dtype, bytes_of(some).numpy().tobytes()]
        for other in alike:
            if other is data or bytes_of(other).equal(bytes_of(data)):
                return other
        alike.append(data)
        return data

"""The bytes of an archive's records as tensors."""

from __future__ import annotations

import mmap
from collections.abc import Sequence

import torch
from torch import Tensor

from unjit.converter.sources.zipped import Zipped

_ALIGNMENT = 64  # torch's own, on which the last bits of some kernels depend


class Mapped:
    """Gives views of the file, so that weights are read only when they are needed. A write changes only memory."""

    def __init__(self, archive: Zipped) -> None:
        self._archive = archive
        self._made: dict[str, Tensor] = {}
        self._content = memoryview(b"")
        if archive.file is None:
            with archive.path.open("rb") as file:
                self._content = memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))

    def bytes_of(self, name: str) -> Tensor:
        if name not in self._made:
            start = self._archive.place_of(name, self._content) if self._content else None
            if start is None:
                data = memoryview(bytearray(self._archive.read(name)))
            else:
                data = self._content[start : start + self._archive.records[name].file_size]
            tensor = torch.frombuffer(data, dtype=torch.uint8) if data else torch.empty(0, dtype=torch.uint8)
            self._made[name] = tensor.clone() if tensor.data_ptr() % _ALIGNMENT else tensor
        return self._made[name]


def view_of(data: Tensor, dtype: torch.dtype, offset: int, shape: Sequence[int], strides: Sequence[int]) -> Tensor:
    """Raises if it would reach beyond the bytes."""
    reach = offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    if min(offset, *shape, *strides, 0) < 0 or (all(shape) and reach * dtype.itemsize > len(data)):
        raise ValueError(f"a tensor of shape {list(shape)} does not fit its {len(data):,} bytes")
    return torch.empty(0, dtype=dtype).set_(data.untyped_storage(), offset, tuple(shape), tuple(strides))

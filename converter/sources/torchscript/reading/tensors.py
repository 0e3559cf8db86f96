"""Tensors, from the records that describe them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unjit.converter.sources.tensors import view_of
from unjit.converter.sources.torchscript.reading.pickles import Made
from unjit.passes.ir.schemas import decode_enum

# A storage is named after its dtype as C++ spells it.
_SPELLED = {
    "Byte": "uint8", "Char": "int8", "Short": "int16", "Int": "int32", "Long": "int64", "Half": "float16",
    "Float": "float32", "Double": "float64", "ComplexHalf": "complex32", "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
}  # fmt: skip
_INTEGERS = {torch.qint8: torch.int8, torch.quint8: torch.uint8, torch.qint32: torch.int32}


def dtype_of(storage: Made) -> torch.dtype:
    name = storage.args[1].maker.removeprefix("torch.").removesuffix("Storage")
    if not isinstance(dtype := vars(torch).get(_SPELLED.get(name, name.lower())), torch.dtype):
        raise ValueError(f"there is no dtype {name}")
    return dtype


def tensor_of(record: Made, data_of: Callable[[str], Tensor], revive: Callable[[Any], Any]) -> Tensor:
    """`data_of` gives the bytes of a storage by its key."""
    maker, args = record.maker.removeprefix("torch._utils._rebuild_"), record.args
    if maker == "sparse_tensor":
        layout, (shape, learns) = decode_enum("Layout", args[0]), args[1:3]
        parts: Any = list(map(revive, args[3:-1]))
        if layout == torch.sparse_coo:
            return torch.sparse_coo_tensor(*parts, shape, requires_grad=learns, check_invariants=True)  # type: ignore[call-arg]
        return torch.sparse_compressed_tensor(*parts, shape, layout=layout, check_invariants=True)  # type: ignore[call-arg]
    storage, offset, shape, strides, *rest = args
    dtype, data = dtype_of(storage), data_of(storage.args[2])
    if maker == "qtensor":
        return _quantized(data, dtype, (offset, shape, strides), rest[0][0].maker, revive(rest[0][1:]))
    if maker != "tensor_v2":
        raise ValueError(f"unjit does not know {record.maker}")
    tensor = view_of(data, dtype, offset, shape, strides)
    flags = rest[2] if len(rest) > 2 else {}
    tensor = tensor.conj() if flags.get("conj") else tensor
    return (torch._neg_view(tensor) if flags.get("neg") else tensor).requires_grad_(rest[0])


def _quantized(data: Tensor, dtype: torch.dtype, geometry: Any, scheme: str, grid: Any) -> Tensor:
    if dtype not in _INTEGERS:
        raise ValueError(f"unjit does not know tensors of {dtype}")
    integers = view_of(data, _INTEGERS[dtype], *geometry)
    if scheme == "torch.per_tensor_affine":
        return torch._make_per_tensor_quantized_tensor(integers, *grid)
    scales, zeros, axis = grid
    if not isinstance(scales, Tensor):  # lists, before torch 1.5
        scales, zeros = torch.tensor(scales, dtype=torch.float64), torch.tensor(zeros)
    if not scales.shape == zeros.shape == (integers.shape[axis],):
        raise ValueError("a quantized tensor lacks the scales of some channels")
    return torch._make_per_channel_quantized_tensor(integers, scales, zeros, axis)

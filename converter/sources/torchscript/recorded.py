"""Read the shapes and dtypes that a trace recorded of its inputs."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.sources.torchscript.archive import Archive


def recorded_inputs(archive: Archive) -> dict[str, tuple[Any, ...]]:
    """Each traced method's arguments, with a `TensorSpec` in the place of each tensor."""
    if "traced_inputs.pkl" not in archive.records:
        return {}
    try:
        methods = _ShapeReader(io.BytesIO(archive.read("traced_inputs.pkl"))).load()
        return {str(name): tuple(args) for name, args in methods.items()}
    except Exception:  # a sparse or quantized input, say; the model is usable without the record
        return {}


def _tensor(dtype: torch.dtype, _offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: Any) -> TensorSpec:
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return TensorSpec(tuple(torch.Size(shape)), dtype, order=tuple(order) if all(strides) else None)


class _ShapeReader(pickle._Unpickler):
    """Imports nothing: each name in the pickle stands for a function here that only builds a description."""

    def find_class(self, module: str, name: str) -> Any:
        if module == "torch":
            return torch.storage._storage_type_to_dtype_map()[name]
        if module == "torch.jit._pickle":  # these tag a container with its type
            return lambda container, *_: container
        return {"torch._utils._rebuild_tensor_v2": _tensor, "collections.OrderedDict": dict}[f"{module}.{name}"]

    def persistent_load(self, pid: Any) -> torch.dtype:
        if not isinstance(pid[1], torch.dtype):
            raise pickle.UnpicklingError("not a storage")
        return pid[1]

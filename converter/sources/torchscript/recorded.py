"""The shapes and dtypes that a trace recorded of its inputs."""

from __future__ import annotations

from typing import Any

from unjit.converter.errors import UnjitError
from unjit.converter.inputs.specs import TensorSpec
from unjit.converter.sources.torchscript.archive import Archive
from unjit.converter.sources.torchscript.reading.pickles import Made
from unjit.converter.sources.torchscript.reading.tensors import dtype_of


def recorded_inputs(archive: Archive) -> dict[str, tuple[Any, ...]]:
    """Each traced method's arguments, with a `TensorSpec` in the place of each tensor."""
    try:
        return {str(name): tuple(map(_spec, args)) for name, args in archive.unpickle("traced_inputs.pkl").items()}
    except (UnjitError, ValueError, TypeError, LookupError, AttributeError):  # the model is usable without the record
        return {}


def _spec(record: Any) -> Any:
    if isinstance(record, dict):
        return {key: _spec(item) for key, item in record.items()}
    if isinstance(record, list | tuple):
        return type(record)(map(_spec, record))
    if not isinstance(record, Made):
        return record
    if record.maker != "torch._utils._rebuild_tensor_v2":
        raise ValueError("a sparse or quantized input")
    storage, _, shape, strides, *_ = record.args
    order = sorted(range(len(shape)), key=lambda axis: -strides[axis])
    return TensorSpec(tuple(map(int, shape)), dtype_of(storage), order=tuple(order) if all(strides) else None)

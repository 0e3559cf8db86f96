"""Functions whose source is copied into `model.py` when it needs them. The passes call those named here."""

from unjit.converter.runtime.guards import require_shape, require_tensor, require_tensors, within_float32
from unjit.converter.runtime.layout import pad_and_crop, pad_chain
from unjit.converter.runtime.numbers import without_nan, wrap_around

__all__ = [
    "pad_and_crop",
    "pad_chain",
    "require_shape",
    "require_tensor",
    "require_tensors",
    "within_float32",
    "without_nan",
    "wrap_around",
]

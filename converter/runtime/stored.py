"""Functions that `model.py` gets when it stores something that is neither a literal nor a plain tensor."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def rebuild(cls: type, **fields: Any) -> Any:
    """An object as it was saved, without running its constructor again."""
    instance: Any = object.__new__(cls)
    vars(instance).update(fields)
    return instance


def restore_object(state: Any, class_name: str) -> Any:
    """An object of one of torch's C++ classes, such as the packed weights of a quantized layer."""
    restored: Any = torch.ScriptObject.__new__(torch.ScriptObject)
    restored.__setstate__((state, class_name))
    return restored


def restore_quantized(weights: dict[str, Tensor]) -> None:
    """Join the integers of each quantized tensor with its scales and zero points."""
    for name in [name for name in weights if f".{name}.scales" in weights]:
        scales, zeros, axis = (weights.pop(f".{name}.{part}", None) for part in ("scales", "zeros", "axis"))
        assert scales is not None and zeros is not None
        if axis is None:
            weights[name] = torch._make_per_tensor_quantized_tensor(weights[name], float(scales), int(zeros))
        else:
            weights[name] = torch._make_per_channel_quantized_tensor(weights[name], scales, zeros, int(axis))

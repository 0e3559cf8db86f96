"""Input checks, copied into a model.py that is valid only for some inputs."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


def within_float32(size: int) -> int:
    """The source computes with this size in float32, which would round a larger one."""
    if not -16_000_000 <= size <= 16_000_000:
        raise ValueError(f"a size of {size} is too large for this model")
    return size


def require_tensor(tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype, name: str) -> None:
    """This model was simplified for one size and dtype of input."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(tensor).__name__}")
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(tensor.shape)}")
    if tensor.dtype != dtype:
        raise ValueError(f"{name} must have the dtype {dtype}, not {tensor.dtype}")


def require_shape(tensor: Tensor, shape: tuple[int | None, ...], name: str) -> None:
    """The model was exported for these sizes, and its code may rely on them. None stands for any size."""
    if tensor.dim() != len(shape) or any(size not in (None, tensor.size(axis)) for axis, size in enumerate(shape)):
        raise ValueError(f"this model was exported only for {name} of shape {shape}, not {tuple(tensor.shape)}")


def require_tensors(tensors: Any, expected: tuple[tuple[Any, Any], ...], name: str) -> None:
    """Check a container of tensors. Each key is paired with a shape and dtype, or with a nested container's keys."""
    items = dict(tensors.items() if isinstance(tensors, dict) else enumerate(tensors))
    if items.keys() != dict(expected).keys():
        raise ValueError(f"{name} must have the items {list(dict(expected))}, not {list(items)}")
    for key, item in expected:
        if item and isinstance(item[-1], torch.dtype):
            require_tensor(items[key], item[0], item[1], f"{name}[{key!r}]")
        else:
            require_tensors(items[key], item, f"{name}[{key!r}]")

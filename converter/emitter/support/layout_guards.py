"""Copied into a model.py that holds only at the sizes of its example."""

from __future__ import annotations

from torch import Tensor


def require_shape(tensor: Tensor, shape: tuple[int, ...], name: str) -> None:
    """This model was simplified for one size of input."""
    if tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(tensor.shape)}")


def require_shapes(
    tensors: list[Tensor] | dict[str, Tensor], shapes: tuple[tuple[int | str, tuple[int, ...]], ...], name: str
) -> None:
    """The same for a container, given pairs of a key and a shape."""
    if len(tensors) != len(shapes):
        raise ValueError(f"{name} must hold {len(shapes)} tensors, not {len(tensors)}")
    for key, shape in shapes:
        require_shape(tensors[key], shape, f"{name}[{key!r}]")  # type: ignore[index]

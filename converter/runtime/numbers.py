"""Functions that `model.py` gets where Python's numbers could part from TorchScript's."""

from __future__ import annotations

from typing import Any


def wrap_around(number: Any, bits: int = 64) -> Any:
    """TorchScript's integers overflow, and Python's do not."""
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) if isinstance(number, int) else number


def without_nan(value: Any) -> Any:
    """Python would order a NaN, or find it again, in another way than TorchScript."""
    if isinstance(value, (list, tuple)):
        for item in value:
            without_nan(item)
    elif value != value:
        raise ValueError("NaN has no place in an order or among keys")
    return value

"""Functions that `model.py` gets where Python's numbers could behave differently from TorchScript's."""

from __future__ import annotations

from typing import Any


def wrap_around(number: Any, bits: int = 64) -> Any:
    """Wrap an integer around on overflow, as TorchScript does and Python does not."""
    return (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1) if isinstance(number, int) else number


def without_nan(value: Any) -> Any:
    """Reject NaN, which Python sorts and looks up differently from TorchScript."""
    if isinstance(value, (list, tuple)):
        for item in value:
            without_nan(item)
    elif value != value:
        raise ValueError("this model cannot sort NaN, or use it as a key")
    return value

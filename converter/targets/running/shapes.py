"""The part of the delivered scripts that checks sizes."""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import Any


class Sizes(dict[str, Any]):
    """The free sizes of one call, by their names, and all else that a formula may use."""

    def __init__(self, formulas: dict[str, str]) -> None:
        super().__init__(vars(math), float32=lambda x: struct.unpack("f", struct.pack("f", x))[0])
        self.formulas = formulas

    def __missing__(self, name: str) -> Any:
        return self.setdefault(name, self.value(self.formulas[name]))

    def value(self, formula: int | str) -> Any:
        return eval(formula, {}, self) if isinstance(formula, str) else formula


def free_sizes(shapes: Sequence[Any], ports: list[Any], conditions: list[str], formulas: dict[str, str]) -> Sizes:
    """Raises a ValueError unless the model takes inputs of these shapes."""
    sizes, shown = Sizes(formulas), []
    for shape, port in zip(shapes, ports, strict=True):
        wanted = port["shape"]
        if len(shape) == len(wanted):
            pairs = zip(wanted, shape, strict=True)
            wanted = [
                size if own == "?" else sizes.setdefault(own, size) if isinstance(own, str) else own
                for own, size in pairs
            ]
        if wanted != list(shape):
            form = ", ".join(f"{own} = {sizes[own]}" if own in sizes else str(own) for own in port["shape"])
            raise ValueError(f"{port['name']} must have the shape [{form}], not {list(shape)}")
        shown += [f"{port['name']} has the shape {wanted}"] * (wanted != port["shape"])
    for condition in conditions:
        try:
            holds = sizes.value(condition)
        except ArithmeticError:
            holds = False
        if not holds:
            raise ValueError(f"the model requires that {condition} ({', '.join(shown)})")
    return sizes

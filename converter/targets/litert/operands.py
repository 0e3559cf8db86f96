"""The tensors and operators of a LiteRT model."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unjit.passes.small.graph import Shape
from unjit.passes.small.grids import Weight8


class Quantizer(NamedTuple):
    scales: tuple[float, ...]  # one, or one for each index along the axis
    zero_points: tuple[int, ...]
    axis: int = 0


@dataclass(eq=False)
class Operand:
    shape: Shape
    dtype: torch.dtype
    data: Tensor | None = None
    quantizer: Quantizer | None = None
    name: str = ""
    weight: Weight8 | None = None  # the quantized weight that this operand stores

    @classmethod
    def of(cls, weight: Weight8) -> Operand:
        quantizer = Quantizer(tuple(weight.scales.tolist()), tuple(weight.zero_points.tolist()), weight.axis)
        return cls(tuple(weight.integers.shape), torch.int8, weight.integers, quantizer, weight=weight)


class Operator(NamedTuple):
    kind: str
    inputs: list[Operand]
    output: Operand
    options: tuple[str, dict[str, Any]] | None  # the schema's table, and its fields
    more: Sequence[Operand] = ()  # further outputs
    blocks: Sequence[Block] = ()  # a loop's condition and body


class Block(NamedTuple):
    operators: list[Operator]
    inputs: list[Operand]
    outputs: list[Operand]

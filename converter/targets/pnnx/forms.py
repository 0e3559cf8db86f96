"""A pnnx node that is still to be added. The lowering's nodes stand for its tensors."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unjit.converter.targets.pnnx.graph import EXPRESSION, Operand
from unjit.passes.ir.sizes import Symbolic, example, is_free
from unjit.passes.lower.tape import changed
from unjit.passes.small.graph import Node


@dataclass
class Form:
    """`args` become parameters, or inputs by keyword if they hold a tensor or a free size."""

    type: str
    args: dict[str, Any] = field(default_factory=dict)
    inputs: list[Any] = field(default_factory=list)  # by position
    weights: dict[str, Tensor] = field(default_factory=dict)
    name: str = ""


def formula(text: str, *inputs: Any) -> Form:
    return Form(EXPRESSION, {"expr": text}, list(inputs))


def operands_in(value: Any) -> Iterator[Any]:
    if isinstance(value, Node | Symbolic | Operand):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from operands_in(item)


def is_constant(value: Any) -> bool:
    return all(isinstance(x, Node) and x.data is not None for x in operands_in(value))


def sample_of(value: Any) -> Any:
    """With the data of each constant, and a tensor without memory for any other node."""

    def sample(x: Any) -> Any:
        if not isinstance(x, Node):
            return x
        return torch.empty(example(x.shape), dtype=x.dtype, device="meta") if x.data is None else x.data

    return changed(sample, value)


def sizes_of(x: Node) -> tuple[int | None, ...]:
    return tuple(None if is_free(size) else int(size) for size in x.shape)

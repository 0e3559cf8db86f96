"""A pnnx graph: a list of nodes, each after those whose outputs it reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, TypeAlias

import torch

INPUT, OUTPUT, ATTRIBUTE, EXPRESSION = "pnnx.Input", "pnnx.Output", "pnnx.Attribute", "pnnx.Expression"
OPEN_END = 2**31 - 1  # of a slice: the format's integers have 32 bits


@dataclass(eq=False)
class Operand:
    """Only a tensor has sizes and a dtype. A size that may vary is None."""

    sizes: tuple[int | None, ...] = ()
    dtype: torch.dtype | None = None


@dataclass(eq=False)
class Node:
    type: str
    name: str = ""
    inputs: list[Operand] = field(default_factory=list)
    outputs: list[Operand] = field(default_factory=list)
    params: dict[str, Any] = field(default_factory=dict)
    weights: dict[str, torch.Tensor] = field(default_factory=dict)
    keys: dict[str, Operand] = field(default_factory=dict)  # the inputs that are passed by keyword


Graph: TypeAlias = list[Node]


def without_dead_nodes(graph: Graph) -> Graph:
    """Layers also lose their further outputs, such as an LSTM's last state, if none of those is read."""
    read: set[Operand] = set()
    kept = []
    for node in reversed(graph):
        if node.type in (INPUT, OUTPUT) or read.intersection(node.outputs):
            if (node.type.startswith("nn.") or "return_indices" in node.params) and read.isdisjoint(node.outputs[1:]):
                del node.outputs[1:]
                node.params |= dict.fromkeys(node.params.keys() & {"return_indices"}, False)
            read.update(node.inputs)
            kept.append(node)
    return kept[::-1]

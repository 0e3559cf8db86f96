"""The tensors and operators of a LiteRT model as they are collected.

Its convolutions and pools want channels last. So a node is held with its axes in any order, and is transposed only
when an operator needs another.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unjit.converter.targets.lowering import ops
from unjit.converter.targets.lowering.graph import Graph, Node, Shape
from unjit.converter.targets.lowering.writer import Writer, as_int32

_SMALL = 64  # elements of a constant that stays float32 at fp16
_QUANTIZED = {torch.quint8: torch.uint8, torch.qint8: torch.int8}


@dataclass(eq=False)
class Operand:
    shape: Shape
    dtype: torch.dtype
    data: Tensor | None = None
    quantizer: tuple[float, int] | None = None  # the scale and the zero point
    name: str = ""


class Operator(NamedTuple):
    kind: str
    inputs: list[Operand]
    output: Operand
    options: tuple[str, dict[str, Any]] | None  # the schema's table, and its fields


class Held(NamedTuple):
    operand: Operand
    order: Shape  # the node's axes, as the operand has them


class Model(Writer[Held]):
    def __init__(self, table: Mapping[str, Callable[[Model, Node], Held | Node]], graph: Graph, *, half: bool) -> None:
        super().__init__("LiteRT", table)
        self.operators: list[Operator] = []
        self.needs_float32 = False  # on a GPU, whatever the examples show
        self._half = half
        self.only_returned = set(graph.outputs) - {source for node in graph.nodes() for source in node.inputs}
        # LiteRT can move narrow types about, but computes in 32 bits.
        self._only_moves = all(node.op in (*ops.LAYOUT, "input", "constant") for node in graph.nodes())
        self._forms: dict[tuple[Node, Shape], Operand] = {}

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.bool or dtype in _QUANTIZED:
            return _QUANTIZED.get(dtype, dtype)
        if self._only_moves and dtype in (torch.float16, torch.uint8, torch.int8):
            return dtype
        return torch.float32 if dtype.is_floating_point else torch.int32

    def add(
        self,
        kind: str,
        inputs: Sequence[Operand | Sequence[Any]],
        shape: Sequence[int],
        dtype: torch.dtype | None = None,
        options: tuple[str, dict[str, Any]] | None = None,
    ) -> Operand:
        """A list among the inputs is an int32 constant. Without a dtype, the result is of the first input's kind."""
        operands = [x if isinstance(x, Operand) else self.constant(torch.tensor(x, dtype=torch.int32)) for x in inputs]
        output = Operand(tuple(shape), dtype or operands[0].dtype, quantizer=None if dtype else operands[0].quantizer)
        self.operators.append(Operator(kind, operands, output, options))
        return output

    def constant(self, data: Tensor) -> Operand:
        dtype = self.dtype(data.dtype)
        data = as_int32(data) if dtype == torch.int32 else data.to(dtype)
        if self._half and dtype == torch.float32 and data.numel() > _SMALL and data.half().isfinite().all():
            return self.add("DEQUANTIZE", [Operand(tuple(data.shape), torch.float16, data.half())], data.shape, dtype)
        return Operand(tuple(data.shape), dtype, data)

    def ordered(self, node: Node, order: Sequence[int] | None = None) -> Operand:
        """The node with its axes in this order, or in torch's."""
        key = node, tuple(range(node.rank) if order is None else order)
        if key not in self._forms:
            self._forms[key] = self._reordered(*key)
        return self._forms[key]

    def _reordered(self, node: Node, order: Shape) -> Operand:
        if node.data is not None:
            return self.constant(node.data.permute(order))
        (operand, own), shape = self[node], tuple(node.shape[axis] for axis in order)
        if [axis for axis in own if node.shape[axis] > 1] == [axis for axis in order if node.shape[axis] > 1]:
            return self.reshaped(operand, shape)
        return self.add("TRANSPOSE", [operand, [own.index(axis) for axis in order]], shape)

    def reshaped(self, operand: Operand, shape: Shape) -> Operand:
        return operand if operand.shape == shape else self.add("RESHAPE", [operand, shape], shape)

    def shared_order(self, node: Node) -> Shape:
        """For an op that works in any order: that of its largest input, so that at most the others move."""
        computed = [x for x in node.inputs if x.data is None]
        return (
            self[max(computed, key=lambda x: torch.Size(x.shape).numel())].order
            if computed
            else tuple(range(node.rank))
        )

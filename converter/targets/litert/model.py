"""The tensors and operators of a LiteRT model as they are collected.

Its convolutions and pools want channels last. So a node is held with its axes in any order, and is transposed only
when an operator needs another.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from unjit.converter.targets.litert.fusing import Integers, with_fused_activations
from unjit.converter.targets.litert.lanes import with_finite_lanes
from unjit.converter.targets.litert.merges import kept_apart
from unjit.converter.targets.litert.operands import Block, Operand, Operator
from unjit.converter.targets.writer import Writer, as_int32, with_one_open
from unjit.passes.ir.sizes import Dim, example, is_free, product_of
from unjit.passes.small import make, moves
from unjit.passes.small.graph import Graph, Node, Shape
from unjit.passes.small.grids import Weight8

Order = tuple[int, ...]  # of axes

_SMALL = 64  # a constant with up to this many elements stays float32 at fp16


class Held(NamedTuple):
    operand: Operand
    order: Order  # the node's axes, as the operand has them


class Model(Writer[Held]):
    def __init__(self, table: Mapping[str, Callable[[Model, Node], Held | Node]], graph: Graph, *, half: bool) -> None:
        super().__init__(table, graph)
        self.operators: list[Operator] = []
        self.images: Sequence[Node] = ()  # the inputs that stay bytes
        self.needs_float32 = False  # on a GPU, whatever the examples show
        self._half, self._is_inner = half, False
        self.only_returned = set(graph.outputs) - {source for node in graph.nodes() for source in node.inputs}
        # LiteRT can move narrow types about, but computes in 32 bits.
        self._only_moves = all(node.op in (*make.LAYOUT, "input", "constant") for node in graph.nodes())
        self._unshaped: dict[Operand, Operand] = {}  # each RESHAPE's input, so that a second RESHAPE can skip the first
        self._forms: dict[Any, Operand] = {}

    def dtype(self, dtype: torch.dtype) -> torch.dtype:
        if dtype == torch.bool:
            return dtype
        if self._only_moves and dtype in (torch.float16, torch.uint8, torch.int8):
            return dtype
        return torch.float32 if dtype.is_floating_point else torch.int32

    def add(
        self,
        kind: str,
        inputs: Sequence[Operand | Sequence[Any]],
        shape: Sequence[Dim],
        dtype: torch.dtype | None = None,
        options: tuple[str, dict[str, Any]] | None = None,
    ) -> Operand:
        """A list among the inputs is an int32 tensor. Without a dtype, the result is of the first input's kind."""
        operands = [x if isinstance(x, Operand) else self._integers(x) for x in inputs]
        output = Operand(tuple(shape), dtype or operands[0].dtype, quantizer=None if dtype else operands[0].quantizer)
        self.operators.append(Operator(kind, operands, output, options))
        return output

    def _integers(self, rows: Sequence[Any]) -> Operand:
        if not is_free(rows):
            return self.constant(torch.tensor(rows, dtype=torch.int32))
        if not isinstance(rows[0], tuple):
            return self.ordered(self.vector(rows))
        return self.reshaped(self._integers([size for row in rows for size in row]), (len(rows), len(rows[0])))

    def stored(self, weight: Weight8) -> Operand:
        weight = weight.symmetric()
        key = id(self.weights.first_like(weight.integers)), id(self.weights.first_like(weight.scales))
        return self._forms.setdefault(key, Operand.of(weight))

    def kernel(self, data: Tensor, axis: int) -> Operand:
        """A layer's weight, whose outputs lie along this axis."""
        weight = self.graph.weights8.of(data, axis)
        return (
            self.add("DEQUANTIZE", [self.stored(weight)], data.shape, torch.float32) if weight else self.constant(data)
        )

    def constant(self, data: Tensor) -> Operand:
        dtype = self.dtype(data.dtype)
        data = as_int32(data) if dtype == torch.int32 else data.to(dtype)
        is_half = self._half and dtype == torch.float32 and data.numel() > _SMALL and data.half().isfinite().all()
        data = self.weights.first_like(data.half() if is_half else data)
        if id(data) not in self._forms:
            stored = Operand(tuple(data.shape), data.dtype, data)
            self._forms[id(data)] = self.add("DEQUANTIZE", [stored], data.shape, dtype) if is_half else stored
        return self._forms[id(data)]

    def ordered(self, node: Node, order: Sequence[int] | None = None) -> Operand:
        """The node with its axes in this order, or in torch's."""
        key = node, tuple(range(node.rank) if order is None else order)
        if key not in self._forms:
            self._forms[key] = self._reordered(*key)
        return self._forms[key]

    def behind_a_batch(self, node: Node, order: Order) -> Operand:
        """The node with its axes in this order, after one more of size 1."""
        if node.data is not None:
            return self.constant(node.data.permute(order)[None])
        operand = self.ordered(node, order)
        return self.reshaped(operand, (1, *operand.shape))

    def _reordered(self, node: Node, order: Order) -> Operand:
        if node.data is not None:
            return self.constant(node.data.permute(order))
        (operand, own), shape = self[node], tuple(node.shape[axis] for axis in order)
        if [axis for axis in own if node.shape[axis] != 1] == [axis for axis in order if node.shape[axis] != 1]:
            return self.reshaped(operand, shape)
        if node.rank <= 4:
            return self.add("TRANSPOSE", [operand, [own.index(axis) for axis in order]], shape)
        # The GPU accelerator supports four axes, so axes that stay adjacent are merged.
        held = make.transpose(Node("input", (), operand.shape, node.dtype), [own.index(axis) for axis in order])
        sizes, moved = moves.merged_axes(held)
        return self.reshaped(
            self.add("TRANSPOSE", [self.reshaped(operand, sizes), moved], [sizes[at] for at in moved]), shape
        )

    def reshaped(self, operand: Operand, shape: Shape) -> Operand:
        operand = self._unshaped.get(operand, operand) if operand.shape != shape else operand
        if operand.shape == shape:
            return operand
        result = self.copied(operand, shape)
        self._unshaped[result] = operand
        return result

    def copied(self, operand: Operand, shape: Shape) -> Operand:
        return self.add("RESHAPE", [operand, with_one_open(shape)], shape)

    def block(self) -> Block:
        """Write the whole graph. Each output gets a tensor of its own, and operators that nothing needs are dropped."""
        self.write()
        inputs, outputs = [self[node].operand for node in self.graph.inputs], []
        for operand in self.each(self.graph.outputs, self.ordered):
            is_taken = operand.data is not None or operand in outputs or (operand in inputs and not self._is_inner)
            outputs.append(self.copied(operand, operand.shape) if is_taken else operand)
        fused = Integers(with_fused_activations(_needed(self.operators, outputs), outputs), outputs)
        return Block(kept_apart(with_finite_lanes(_needed(fused.operators, outputs))), inputs, outputs)

    def inner_block(self, inputs: list[Node], outputs: list[Node]) -> Block:
        inner = Model(self._table, Graph(inputs, outputs, self.graph.guards, {}), half=self._half)
        inner.weights, inner._is_inner = self.weights, True
        return inner.block()

    def shared_order(self, node: Node) -> Order:
        """The axis order for an op that works in any order: that of its largest input, to avoid moving it."""
        computed = [x for x in node.inputs if x.data is None]
        return (
            self[max(computed, key=lambda x: example(product_of(x.shape)))].order
            if computed
            else tuple(range(node.rank))
        )


def _needed(operators: Sequence[Operator], outputs: Sequence[Operand]) -> list[Operator]:
    read = set(outputs)
    for operator in reversed(operators):
        if not read.isdisjoint((operator.output, *operator.more)):
            read.update((*operator.inputs, operator.output))
    return [operator for operator in operators if operator.output in read]

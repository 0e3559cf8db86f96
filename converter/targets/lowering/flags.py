"""Tests on values, as nodes. A flag is float32 zeros and ones, or None where the ranges show that it is never set."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TypeAlias

import torch

from unjit.converter.targets.lowering import ops
from unjit.converter.targets.lowering.evaluate import FUNCTIONS
from unjit.converter.targets.lowering.graph import Node
from unjit.converter.targets.lowering.ranges import Ranges

Flag: TypeAlias = Node | None


class Flags:
    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges

    def where(self, x: Node, test: str, number: ops.Operand) -> Flag:
        return self.of(ops.binary(test, x, number))

    def infinite(self, x: Node) -> Flag:
        return self.either(self.where(x, "eq", math.inf), self.where(x, "eq", -math.inf))

    def of(self, truth: Node) -> Flag:
        truth = self.settled(truth)
        return ops.cast(truth, torch.float32) if self._ranges[truth].high else None

    def either(self, *flags: Flag) -> Flag:
        given = list(dict.fromkeys(filter(None, flags)))
        return functools.reduce(functools.partial(ops.binary, "maximum"), given) if given else None

    def both(self, first: Flag, second: Flag) -> Flag:
        product = first and second and ops.mul(first, second)
        return product if product and self._ranges[product].high else None

    def choose(self, flag: Flag, yes: ops.Operand, no: Node) -> Node:
        if flag is None:
            return no
        was_truth = flag.op == "cast" and flag.inputs[0].dtype == torch.bool
        truth = flag.inputs[0] if was_truth else ops.binary("gt", flag, 0)
        return self.settled(ops.where(truth, ops.cast(yes, no.dtype), no))

    def settled(self, node: Node) -> Node:
        """The node, or a simpler one if the ranges decide it."""
        node = folded(node)
        if node.op in ops.COMPARISONS and (bounds := self._ranges[node]).low == bounds.high:
            return ops.expand(ops.cast(bounds.low, torch.bool), node.shape)
        if node.op == "where" and (bounds := self._ranges[node.inputs[0]]).low == bounds.high:
            return ops.expand(node.inputs[1 if bounds.low else 2], node.shape)
        return node


def folded(node: Node) -> Node:
    if node.inputs and node.op in FUNCTIONS and all(x.data is not None for x in node.inputs):
        return ops.constant(FUNCTIONS[node.op](node, *(x.data for x in node.inputs)))
    return node


def moved(node: Node, flags: list[Flag]) -> Node:
    """The flags of a layout op's operands, where the op puts their values."""
    inputs = [
        ops.expand(flag or ops.cast(0, torch.float32), x.shape) if x.dtype.is_floating_point else x
        for x, flag in zip(node.inputs, flags, strict=True)
    ]
    attrs = node.attrs | ({"value": float(math.isnan(node["value"]))} if "value" in node.attrs else {})
    return folded(replace(node, inputs=tuple(inputs), dtype=torch.float32, attrs=attrs))

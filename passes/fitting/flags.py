"""Tests on values, as nodes. A flag is float32 zeros and ones, or None where the ranges show that it is never set."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import TypeAlias

import torch

from unjit.passes.fitting.ranges import Ranges
from unjit.passes.ir.sizes import is_free
from unjit.passes.small import make
from unjit.passes.small.evaluate import FUNCTIONS
from unjit.passes.small.graph import Node

Flag: TypeAlias = Node | None


class Flags:
    def __init__(self, ranges: Ranges) -> None:
        self._ranges = ranges

    def where(self, x: Node, test: str, number: make.Operand) -> Flag:
        return self.of(make.binary(test, x, number))

    def infinite(self, x: Node) -> Flag:
        return self.either(self.where(x, "eq", math.inf), self.where(x, "eq", -math.inf))

    def of(self, truth: Node) -> Flag:
        truth = self.settled(truth)
        return make.cast(truth, torch.float32) if self._ranges[truth].high else None

    def either(self, *flags: Flag) -> Flag:
        given = list(dict.fromkeys(filter(None, flags)))
        return functools.reduce(functools.partial(make.binary, "maximum"), given) if given else None

    def both(self, first: Flag, second: Flag) -> Flag:
        product = first and second and make.mul(first, second)
        return product if product and self._ranges[product].high else None

    def choose(self, flag: Flag, yes: make.Operand, no: Node) -> Node:
        if flag is None:
            return no
        was_truth = flag.op == "cast" and flag.inputs[0].dtype == torch.bool
        truth = flag.inputs[0] if was_truth else make.binary("gt", flag, 0)
        return self.settled(make.where(truth, make.cast(yes, no.dtype), no))

    def settled(self, node: Node) -> Node:
        """The node, or a simpler one if the ranges decide it."""
        node = folded(node)
        if node.op in make.COMPARISONS and (bounds := self._ranges[node]).low == bounds.high:
            return make.expand(make.cast(bounds.low, torch.bool), node.shape)
        if node.op == "where" and (bounds := self._ranges[node.inputs[0]]).low == bounds.high:
            return make.expand(node.inputs[1 if bounds.low else 2], node.shape)
        return node


def folded(node: Node) -> Node:
    is_known = node.inputs and all(x.data is not None for x in node.inputs) and not is_free(node.shape, node.attrs)
    if is_known and node.op in FUNCTIONS:
        return make.constant(FUNCTIONS[node.op](node, *(x.data for x in node.inputs)))
    return node


def moved(node: Node, flags: list[Flag]) -> Node:
    """Apply a layout op to its operands' flags, so that the flags move with the values."""
    inputs = [
        make.expand(flag or make.cast(0, torch.float32), x.shape) if x.dtype.is_floating_point else x
        for x, flag in zip(node.inputs, flags, strict=True)
    ]
    attrs = node.attrs | ({"value": float(math.isnan(node["value"]))} if "value" in node.attrs else {})
    return folded(replace(node, inputs=tuple(inputs), dtype=torch.float32, attrs=attrs))

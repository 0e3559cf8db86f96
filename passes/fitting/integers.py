"""Integer ops in a runtime that has 32 bits, or only floats. A result is exact, or the call is rejected."""

from __future__ import annotations

from dataclasses import replace

import torch

from unjit.passes.fitting.checks import Checks
from unjit.passes.fitting.flags import Flags
from unjit.passes.fitting.ranges import Range, range_of_dtype
from unjit.passes.small import make
from unjit.passes.small.graph import Node


class Integers:
    def __init__(self, largest: int, checks: Checks) -> None:
        self._largest, self._checks = largest, checks
        self._ranges, self._flags = checks.ranges, Flags(checks.ranges)

    def lower(self, node: Node) -> Node:
        """Lower a node with an integer or boolean result, whose operands are already lowered."""
        if node.op == "bounded":
            return self._checks.within(node.inputs[0], node["low"], node["high"], node["case"])
        if node.op in ("floor_divide", "remainder"):
            # An intermediate multiple of the divisor may be as large as both operands together, so halve the limit.
            first, second = (self._fitting(x, self._largest // 2) for x in node.inputs)
            self._checks.forbid(is_zero := self._flags.where(second, "eq", 0), "a divisor of zero")
            node = replace(node, inputs=(first, self._flags.choose(is_zero, 1, second)))
        if node.op in ("minimum", "maximum"):  # drop a no-op bound, which may be too large for the runtime
            for below, above in (node.inputs, node.inputs[::-1]):
                if self._ranges[below].high <= self._ranges[above].low:
                    return make.expand(above if node.op == "maximum" else below, node.shape)
        node = self._flags.settled(node)
        if node.dtype not in make.INTEGERS or node.data is not None:
            return node
        node, own = self._fitting(node, self._largest), range_of_dtype(node.dtype)
        if self._ranges[node].is_within(own):
            return node
        shifted = make.sub(make.cast(node, torch.int32), own.low)  # a narrow integer wraps around
        wrapped = self.lower(make.binary("remainder", self.lower(shifted), own.high - own.low + 1))
        return make.cast(make.add(wrapped, own.low), node.dtype)

    def _fitting(self, node: Node, largest: int) -> Node:
        """Keep the result within `largest` in magnitude.

        An overflow cannot be seen in integers, so the check redoes the op in floats.
        """
        bounds = Range(-largest, largest)
        if self._checks.try_to_narrow(node, bounds):
            return node
        if node.op == "cast":
            shadow = make.cast(node.inputs[0], torch.float32)
        elif node.op in ("add", "sub", "mul", "sum", "cumsum", "prod", "matmul"):
            operands = [make.cast(x, torch.float32) for x in node.inputs]
            may_cancel = node.op in ("sum", "cumsum", "matmul")
            shadow = replace(
                node, inputs=tuple(make.unary("abs", x) if may_cancel else x for x in operands), dtype=torch.float32
            )
        elif node.op == "scatter":
            x, values = (make.unary("abs", make.cast(each, torch.float32)) for each in node.inputs[::2])
            shadow = replace(node, inputs=(x, node.inputs[1], values), dtype=torch.float32)
        else:
            shadow = make.cast(node, torch.float32)
        limit = largest - largest // 1024  # room for the rounding of those floats
        self._checks.limit(shadow, limit, f"an integer beyond {limit:,}")
        return self._ranges.assume(node, self._ranges[node].cut_to(bounds))

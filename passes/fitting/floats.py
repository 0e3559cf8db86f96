"""Builds float ops that give torch's results for zeros, infinities and NaN, from kernels that do not.

Whether a kernel propagates a NaN depends on the processor, so no kernel is given one. A value that may be NaN is
carried as a number and a flag, and the NaN is put back at the end. Nothing is added where the ranges rule a case out,
so a typical network stays as it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch

from unjit.passes.fitting.checks import Checks
from unjit.passes.fitting.demands import Demands, is_nan_test
from unjit.passes.fitting.flags import Flag, Flags, folded, moved
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.fitting.ranges import ANY, FINITE, LARGEST, SMALLEST, Range
from unjit.passes.small import division, make, sampling, windows
from unjit.passes.small.evaluate import FUNCTIONS
from unjit.passes.small.graph import Node
from unjit.passes.small.moves import MOVES

_LARGEST_EXPONENT = 87  # some `exp` kernels clamp their argument here


class Value(NamedTuple):
    number: Node
    is_nan: Flag = None


def with_nans(value: Value) -> Node:
    """Put the NaNs back by adding `sqrt(-flag)`, which is NaN where the flag is set and -0.0 elsewhere."""
    if value.is_nan is None:
        return value.number
    return make.add(value.number, make.cast(make.unary("sqrt", make.unary("neg", value.is_nan)), value.number.dtype))


class Floats:
    def __init__(self, kernels: Kernels, demands: Demands, checks: Checks) -> None:
        self._kernels, self._demands, self._checks = kernels, demands, checks
        self._ranges, self._flags = checks.ranges, Flags(checks.ranges)
        self._repairs: dict[str, Callable[..., Node | Value]] = {
            **dict.fromkeys(("add", "sub"), self._add),
            "mul": self._mul,
            **dict.fromkeys(("floor_divide", "remainder"), self._divide),
            **dict.fromkeys(("sqrt", "rsqrt", "log"), self._of_positives),
            **dict.fromkeys(("asin", "acos"), self._of_sines),
            **dict.fromkeys(("sin", "cos", "tan"), self._of_angles),
            "exp": self._exp,
            "pow": self._pow,
            "relu": self._relu,
            "sigmoid": lambda node, x: self._flags.choose(self._flags.where(x, "eq", -math.inf), 0, node),
            **dict.fromkeys(("amax", "amin"), self._extreme),
            **dict.fromkeys(("sum", "cumsum"), self._sum),
            "softmax": self._softmax,
            "roi_align": self._roi_align,
            "max_pool": self._max_pool,
        }

    def lower(self, old: Node, operands: list[Value]) -> Value:
        """Lower a node that has at least one float operand."""
        flags = [operand.is_nan for operand in operands]
        numbers = [operand.number for operand in operands]
        if self._demands.needs_finite(old) or (any(flags) and old.op in ("argmax", "cumsum")):
            numbers, flags = list(map(self._finite, operands)), []
        elif old.op in ("top_k", "scatter"):
            self._checks.forbid(
                self._flags.either(*(flag and make.reduce("amax", flag, range(flag.rank)) for flag in flags)), "a NaN"
            )
            flags = []
        node = replace(old, inputs=tuple(numbers))
        if old.op in make.COMPARISONS:
            return Value(self._compare(old, node, self._flags.either(*flags)))
        if math.isnan(node.attrs.get("value", 0)):
            return Value(replace(node, attrs=node.attrs | {"value": 0}), moved(node, flags))
        repair = partial(self._div, old) if old.op == "div" else self._repairs.get(old.op)
        result = repair(node, *numbers) if repair else self._flags.settled(node)
        number, own = Value(result) if isinstance(result, Node) else result
        return Value(number, self._flags.either(own, self._passed_on(node, flags) if any(flags) else None))

    def _passed_on(self, node: Node, flags: list[Flag]) -> Flag:
        if node.op in MOVES:
            return moved(node, flags)
        if node.op == "where":
            yes, no = (flag or make.cast(0, torch.float32) for flag in flags[1:])
            return self._flags.settled(make.where(node.inputs[0], yes, no))
        flag = self._flags.either(*flags)
        if flag and node.op == "max_pool":
            return windows.max_of_taps(replace(node, inputs=(make.expand(flag, node.inputs[0].shape),)), 0)
        axes = [node["axis"]] if node.op == "softmax" else node.attrs.get("axes")
        return make.reduce("amax", flag, axes) if flag and axes else flag

    def _finite(self, operand: Value) -> Node:
        if not operand.number.dtype.is_floating_point:
            return operand.number
        self._checks.forbid(operand.is_nan, "a NaN")
        self._checks.limit(operand.number, LARGEST, "an infinity")
        return operand.number

    def _compare(self, old: Node, node: Node, is_nan: Flag) -> Node:
        truth = make.expand(make.cast(old.op == "eq", torch.bool), old.shape) if is_nan_test(old) else node
        truth = self._flags.settled(truth)
        if is_nan is None:
            return truth
        either_way = make.cast(truth, torch.float32)
        return make.binary("gt", make.add(either_way, is_nan) if old.op == "ne" else make.sub(either_way, is_nan), 0)

    def _unless(self, is_nan: Flag, node: Node) -> Value:
        """Run the op with its operands replaced by 1 wherever it would give NaN, and flag those elements."""
        inputs = tuple(self._flags.choose(is_nan, 1, x) for x in node.inputs)
        return Value(folded(replace(node, inputs=inputs)), is_nan)

    def _add(self, node: Node, first: Node, second: Node) -> Value:
        where, sign = self._flags.where, -1 if node.op == "add" else 1
        if math.inf not in (self._ranges[first].size, self._ranges[second].size):
            return Value(node)
        clashes = (
            self._flags.both(where(first, "eq", end), where(second, "eq", sign * end)) for end in (math.inf, -math.inf)
        )
        return self._unless(self._flags.either(*clashes), node)

    def _mul(self, node: Node, first: Node, second: Node) -> Value:
        flags, pairs = self._flags, ((first, second), (second, first)) * (first is not second)
        clashes = (
            flags.both(flags.infinite(x), flags.where(y, "eq", 0)) for x, y in pairs if self._ranges[x].size == math.inf
        )
        return self._unless(flags.either(*clashes), node)

    def _div(self, old: Node, node: Node, first: Node, second: Node) -> Value:
        flags = self._flags
        is_zero = flags.where(second, "eq", 0)
        if is_zero and old not in self._demands.is_spared:  # the divisor is often the smaller tensor to test
            self._checks.forbid(is_zero, "a divisor of zero")
            second, is_zero = flags.choose(is_zero, 1, second), None
        infinities = flags.both(flags.infinite(first), flags.infinite(second))
        is_nan = flags.either(flags.both(is_zero, flags.where(first, "eq", 0)), infinities)
        second = flags.choose(is_nan, 1, second)
        quotient = make.div(first, second)
        if self._demands.needs_rounding(old):
            quotient = self._ranges.assume(division.rounded_correctly(first, second, quotient), self._ranges[quotient])
        if not is_zero and math.isfinite(self._ranges[first].size):
            self._ranges.assume(quotient, self._ranges[quotient].cut_to(FINITE))
        return Value(quotient, is_nan)

    def _divide(self, node: Node, first: Node, second: Node) -> Node:
        self._checks.forbid(is_zero := self._flags.where(second, "eq", 0), "a divisor of zero")
        second = self._flags.choose(is_zero, 1, second)
        if not division.is_power_of_two(second):
            largest = division.LARGEST_DIVISOR
            self._checks.limit(second, largest, f"a divisor beyond {largest:g}")
            if node.op == "remainder":
                most = division.MOST_STEPS
                self._checks.limit(make.div(first, second), most, f"a value of over {most:,.0f} times its divisor")
        return replace(node, inputs=(first, second))

    def _of_positives(self, node: Node, x: Node) -> Value:
        flags = self._flags
        node, is_nan = self._unless(flags.where(x, "lt", 0), node)
        if node.op == "sqrt" or not node.inputs or self._ranges[x].is_within(Range(SMALLEST, LARGEST)):
            return Value(node, is_nan)
        (x,) = node.inputs
        if node.op == "rsqrt":
            return Value(self._ranges.assume(make.div(1, make.unary("sqrt", x)), Range(0, math.inf)), is_nan)
        if self._kernels.is_exact("log"):
            return Value(node, is_nan)
        result = make.unary("log", make.clip(x, SMALLEST, LARGEST))
        for end, logarithm in ((0, -math.inf), (math.inf, math.inf)):
            result = flags.choose(flags.where(x, "eq", end), logarithm, result)
        return Value(result, is_nan)

    def _of_sines(self, node: Node, x: Node) -> Value:
        return self._unless(self._flags.where(make.unary("abs", x), "gt", 1), node)

    def _of_angles(self, node: Node, x: Node) -> Node:
        largest = self._kernels.largest_angle
        self._checks.limit(x, largest, f"an angle beyond {largest:,.0f}")
        return node

    def _exp(self, node: Node, x: Node) -> Node:
        if self._kernels.is_exact("exp") or self._ranges[x].size <= _LARGEST_EXPONENT:
            return node
        near = make.clip(
            x, -_LARGEST_EXPONENT, _LARGEST_EXPONENT
        )  # the product overflows and underflows where it should
        return self._ranges.assume(
            make.mul(make.unary("exp", near), make.unary("exp", make.sub(x, near))), self._ranges[node]
        )

    def _pow(self, node: Node, base: Node, exponent: Node) -> Value:
        """Kernels compute `pow` by a logarithm, so give them only a positive, finite base and fix the other cases."""
        flags, exponent = self._flags, self._finite(Value(exponent))
        size = make.unary("abs", base) if self._ranges[base].low < 0 else base
        ends = {0: flags.where(size, "eq", 0), math.inf: flags.where(size, "eq", math.inf)}
        result = make.binary("pow", flags.choose(flags.either(*ends.values()), 1, size), exponent)
        if exponent.data is not None:  # a constant power is assumed not to overflow, like a product
            self._ranges.assume(result, self._ranges[result].cut_to(FINITE))
        for end, is_there in ends.items():
            for test, power in (("gt", end), ("lt", 0 if end else math.inf)):
                result = flags.choose(flags.both(is_there, flags.where(exponent, test, 0)), power, result)
        is_negative, whole = flags.where(base, "lt", 0), make.unary("floor", exponent)
        is_odd = flags.where(make.sub(exponent, make.mul(make.unary("floor", make.mul(exponent, 0.5)), 2)), "eq", 1)
        has_sign = flags.either(is_negative, flags.where(make.div(1, base), "lt", 0))  # the second test finds -0.0
        result = flags.choose(flags.both(has_sign, is_odd), make.unary("neg", result), result)
        has_no_root = flags.both(is_negative, flags.where(base, "gt", -math.inf))
        return Value(result, flags.both(has_no_root, flags.where(exponent, "ne", whole)))

    def _relu(self, node: Node, x: Node) -> Node:
        return make.binary("maximum", x, 0) if self._ranges[x].low == -math.inf else node

    def _extreme(self, node: Node, x: Node) -> Node:
        """Fix `amax` of a row of -inf, and `amin` of +inf. A kernel may start from the largest finite number."""
        end = -math.inf if node.op == "amax" else math.inf
        is_there = self._flags.where(x, "eq", end)
        return self._flags.choose(is_there and make.reduce("amin", is_there, node["axes"]), end, node)

    def _sum(self, node: Node, x: Node) -> Node:
        """Require finite terms only if both infinities can occur, since infinities of one sign give no NaN."""
        if self._ranges[x] == ANY:
            self._finite(Value(x))
        return node

    def _softmax(self, node: Node, x: Node) -> Value:
        """A row is NaN if it has plus infinity, or nothing but minus infinity."""
        flags, axis = self._flags, [node["axis"]]
        is_high, is_low = flags.where(x, "eq", math.inf), flags.where(x, "eq", -math.inf)
        is_low = None if node.attrs.get("is_alive") or self._has_finite_places(x, node["axis"]) else is_low
        is_nan = flags.either(
            is_high and make.reduce("amax", is_high, axis), is_low and make.reduce("amin", is_low, axis)
        )
        return self._unless(is_nan, node)

    def _has_finite_places(self, x: Node, axis: int) -> bool:
        """Whether a constant mask, such as a causal one, leaves a finite element in every row."""
        if x.op not in ("add", "where") or (x.op == "where" and x.inputs[0].data is None):
            return False
        lowest = (
            y if y.data is not None else make.expand(make.cast(self._ranges[y].low, y.dtype), [1] * y.rank)
            for y in x.inputs
        )
        least = FUNCTIONS[x.op](x, *(y["data"] for y in lowest))
        return bool((least.amax(axis) > -math.inf).all())

    def _roi_align(self, node: Node, x: Node, boxes: Node) -> Node:
        for axis in (2, 3) if not node["samples"] else ():
            _, length = sampling.extent_of_boxes(boxes, axis, node["scale"], is_aligned=node["is_aligned"])
            self._checks.forbid(
                self._flags.where(length, "gt", 2 * x.shape[axis]), "a box over twice as long as its image"
            )
        return node

    def _max_pool(self, node: Node, x: Node) -> Node:
        lowest = self._ranges[x].low
        if "dilation" in node.attrs or lowest < self._kernels.lowest_pooled:
            return windows.max_of_taps(node, lowest)
        return node

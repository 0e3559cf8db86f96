"""Computes quotients and remainders exactly as torch does, on a runtime whose division is slightly inexact.

The operands must be finite, and the divisor not zero. Without a correction, `2 // 2` could come out as 0.
"""

from __future__ import annotations

import torch

from unjit.passes.ir.limit import Limit
from unjit.passes.small import make
from unjit.passes.small.graph import Node
from unjit.passes.small.make import add, binary, div, mul, sub, unary

MOST_STEPS = 2.0**22  # the largest quotient for which the remainder is correct
LARGEST_DIVISOR = 1e30  # above this, `_halves` overflows


def is_power_of_two(x: Node) -> bool:
    """Whether the node is a constant of powers of two. Dividing by those is exact in any runtime."""
    return x.data is not None and bool((torch.frexp(x.data.double()).mantissa.abs() == 0.5).all())


def rounded_correctly(first: Node, second: Node, quotient: Node) -> Node:
    """Correct the rounding of a quotient. If the operands are too large or not finite, it stays as it is."""
    size = unary("abs", second)
    is_usual = binary(
        "lt", binary("maximum", mul(unary("abs", quotient), LARGEST_DIVISOR / 2**24), size), LARGEST_DIVISOR
    )
    first, second, usual = (
        make.where(is_usual, x, make.cast(other, x.dtype)) for x, other in ((first, 0), (second, 1), (quotient, 0))
    )
    return add(quotient, div(_residual(first, usual, second), second))


def divided(first: Node, second: Node) -> tuple[Node, Node]:
    """The quotient, rounded down, and the remainder. The remainder holds for a quotient up to `MOST_STEPS`."""
    steps = unary("floor", div(first, second))
    if is_power_of_two(second):
        return steps, sub(first, mul(steps, second))
    few = make.clip(steps, -2 * MOST_STEPS, 2 * MOST_STEPS)
    # Only the sign of a residual is reliable, since a residual just below the divisor rounds up to the divisor.
    rest, next_rest, sign = _residual(first, few, second), _residual(first, add(few, 1), second), _sign(second)
    is_over, is_under = binary("lt", mul(rest, sign), 0), binary("ge", mul(next_rest, sign), 0)
    steps = add(steps, sub(make.cast(is_under, steps.dtype), make.cast(is_over, steps.dtype)))
    return steps, make.where(is_over, add(rest, second), make.where(is_under, next_rest, rest))


def floor_divide_as_floats(node: Node) -> Node:
    """Floor division of integers, for a runtime that has only floats. The products involved are exact."""
    first, second = (make.cast(x, torch.float32) for x in _integers(node))
    steps = unary("floor", div(first, second))
    return steps if is_power_of_two(second) else add(steps, _correction(sub(first, mul(steps, second)), second))


def floor_divide_by_truncating(node: Node) -> Node:
    """Floor division of integers, for a runtime whose `div` rounds towards zero."""
    first, second = _integers(node)
    steps = div(first, second)
    return add(steps, _correction(sub(first, mul(steps, second)), second))


def _integers(node: Node) -> tuple[Node, ...]:
    if node.dtype.is_floating_point:
        raise Limit("floats")
    return node.inputs


def _correction(rest: Node, divisor: Node) -> Node:
    """The -1, 0 or 1 to add to the quotient, so that the remainder lies between zero and the divisor."""
    sign = _sign(divisor)
    rest, size = mul(rest, sign), mul(divisor, sign)
    return sub(make.cast(binary("ge", rest, size), rest.dtype), make.cast(binary("lt", rest, 0), rest.dtype))


def _sign(divisor: Node) -> Node:
    return sub(mul(make.cast(binary("gt", divisor, 0), divisor.dtype), 2), 1)


def _residual(first: Node, quotient: Node, second: Node) -> Node:
    """`first - quotient * second` with one rounding, by Dekker's product: halves of 12 bits multiply exactly."""
    product = mul(quotient, second)
    (high, low), (other_high, other_low) = _halves(quotient), _halves(second)
    error = add(
        add(add(sub(mul(high, other_high), product), mul(high, other_low)), mul(low, other_high)), mul(low, other_low)
    )
    return sub(sub(first, product), error)


def _halves(x: Node) -> tuple[Node, Node]:
    spread = mul(x, 2**12 + 1)
    high = sub(spread, sub(spread, x))
    return high, sub(x, high)

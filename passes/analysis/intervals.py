"""The least and the greatest value that arithmetic on whole numbers can give, if nothing overflows."""

from __future__ import annotations

import itertools
import operator
from typing import NamedTuple


class Interval(NamedTuple):
    low: int
    high: int

    @property
    def magnitude(self) -> int:
        return max(-self.low, self.high)

    def holds(self, other: Interval) -> bool:
        return self.low <= other.low and other.high <= self.high


INT64 = Interval(-(2**63), 2**63 - 1)


def around(*intervals: Interval) -> Interval:
    return Interval(min(each.low for each in intervals), max(each.high for each in intervals))


def result_of(name: str, first: Interval, second: Interval = INT64) -> Interval | None:
    """The bounds of the result of TorchScript's int op `name`, or None for an unknown op."""
    match name:
        case "neg":
            return Interval(-first.high, -first.low)
        case "abs":
            return Interval(0, first.magnitude)
        case "add" | "sub" | "mul" | "min" | "max":
            function = {"min": min, "max": max}.get(name) or getattr(operator, name)
        case "floordiv" if second.low > 0:
            function = operator.floordiv
        case "floordiv":
            is_positive = first.low >= 0 and second.low >= 0
            return Interval(0 if is_positive else -first.magnitude, first.magnitude)
        case "remainder":
            return Interval(min(second.low + 1, 0), max(second.high - 1, 0))
        case "__rshift__":
            return around(first, Interval(0, 0))
        case "__lshift__":
            function, second = operator.lshift, Interval(0, min(max(second.high, 0), 64))
        case "__and__" if max(first.low, second.low) >= 0:
            return Interval(0, min(each.high for each in (first, second) if each.low >= 0))
        case "__and__" | "__or__" | "__xor__":
            bits = max(max(~each.low, each.high).bit_length() for each in (first, second))
            return Interval(0 if min(first.low, second.low) >= 0 else -(2**bits), 2**bits - 1)
        case _:
            return None
    corners = list(itertools.starmap(function, itertools.product(first, second)))
    return Interval(min(corners), max(corners))

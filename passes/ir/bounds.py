"""The least and the greatest value that a size can take."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Mapping
from fractions import Fraction
from typing import Any, TypeAlias

from unjit.passes.ir.sizes import ROUNDINGS, Dim, Product, Term, parts_of

Bounds: TypeAlias = tuple[Any, Any]  # whole numbers, or infinities

ANY: Bounds = (-math.inf, math.inf)
_MOST_STEPS = 6  # how many terms `_least` may expand, one after the other


def of_size(size: Dim, of_term: Callable[[Term], Bounds]) -> Bounds:
    low, high = (_least(parts_of(each), of_term, _MOST_STEPS) for each in (size, -size))
    return low if math.isinf(low) else math.ceil(low), -high if math.isinf(high) else math.floor(-high)


def of_result(term: Term, of_operand: Callable[[Dim], Bounds]) -> Bounds:
    """The bounds of an integer term that is not a leaf."""
    if term.op == "int":
        return 0, 1
    if term.op in ROUNDINGS:
        return (0, math.inf) if _is_never_negative(term.args[0], of_operand) else ANY
    first, second = map(of_operand, term.args)
    if term.op != "floordiv":
        return tuple(map(min if term.op == "min" else max, first, second))
    if isinstance(divisor := term.args[1], int):
        return tuple(bound if math.isinf(bound) else bound // divisor for bound in first)
    return (0, first[1]) if min(first[0], second[0]) >= 0 else ANY


def _is_never_negative(x: Any, of_operand: Callable[[Dim], Bounds]) -> bool:
    if not isinstance(x, Term):
        return of_operand(x)[0] >= 0 if not isinstance(x, float) else x >= 0
    keeps_sign = x.op in ("float", "float32", "add", "mul", "truediv", "sqrt", "pow")
    return keeps_sign and all(_is_never_negative(own, of_operand) for own in x.args)


def _least(parts: Mapping[Product, Any], of_term: Callable[[Term], Bounds], steps: int) -> Any:
    """A lower bound of a sum.

    Taken term by term, `h - 2 * (h // 2)` has no bound. So a quotient is also tried as (dividend - remainder) /
    divisor, and a `min` or `max` as each of its operands.
    """
    plain = sum(min(_times((factor, factor), *map(of_term, product))) for product, factor in parts.items())
    lone = [product[0] for product in parts if len(product) == 1 and _is_linear(product[0])]
    if not steps or not lone or sum(map(bool, parts)) < 2:
        return plain
    term = max(lone, key=lambda each: each.serial)
    factor = parts[(term,)]

    def with_instead(size: Dim, share: Any) -> Any:
        changed = {product: own for product, own in parts.items() if product != (term,)}
        for product, own in parts_of(size).items():
            changed[product] = changed.get(product, 0) + own * share
        return _least({product: own for product, own in changed.items() if own}, of_term, steps - 1)

    if term.op == "floordiv":
        dividend, divisor = term.args
        return max(plain, with_instead(dividend - (divisor - 1) * (factor > 0), Fraction(factor) / divisor))
    either = [with_instead(operand, factor) for operand in term.args]
    return max(plain, min(either) if (term.op == "min") == (factor > 0) else max(either))


def _is_linear(term: Term) -> bool:
    return term.op in ("min", "max") or (term.op == "floordiv" and isinstance(term.args[1], int))


def _times(bounds: Bounds, *others: Bounds) -> Bounds:
    for other in others:
        corners = [0 if 0 in pair else pair[0] * pair[1] for pair in itertools.product(bounds, other)]
        bounds = min(corners), max(corners)
    return bounds

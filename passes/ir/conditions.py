"""Sizes and guards as a person reads them, in Python's syntax."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from unjit.passes.ir.guards import Guard, Guards
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import LEAF, Dim, Size, Term, apply, parts_of, substituted, value_of

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "truediv": "/", "floordiv": "//", "mod": "%", "pow": "**"}
_OPERATORS |= {"eq": "==", "ne": "!=", "lt": "<", "le": "<=", "gt": ">", "ge": ">=", "and": "and", "or": "or"}
_LONGEST_PERIOD = 4096
_LONGEST_FORMULA = 60  # characters


class Wording:
    """Prints sizes, and names long formulas. Written out in full, a formula would double with every layer."""

    def __init__(self) -> None:
        self.formulas: dict[str, str] = {}  # by name; a formula comes after the formulas that it uses
        self._texts: dict[Term, str] = {}

    def text(self, number: Any) -> str:
        if isinstance(number, Size):
            return _sum(self._with_remainders(number))
        if not isinstance(number, Term):
            return repr(number)
        if number not in self._texts:
            words = self._texts[number] = self._of_term(number)
            if len(words) > _LONGEST_FORMULA and number.kind is not bool and number.op != LEAF:
                self._texts[number] = f"s{len(self.formulas) + 1}"
                self.formulas[self._texts[number]] = words
        return self._texts[number]

    def _of_term(self, term: Term) -> str:
        if term.op == LEAF:
            return term.args[0]
        if term.op in ("eq", "ne", "ge") and isinstance(term.args[0], Size):
            return _comparison(term.op, self._with_remainders(term.args[0]))
        if term.op == "float":
            return self.text(term.args[0])
        if term.op in _OPERATORS:
            return f" {_OPERATORS[term.op]} ".join(map(self._operand, term.args))
        return f"{'-' if term.op == 'neg' else term.op}({', '.join(map(self.text, term.args))})"

    def _operand(self, number: Any) -> str:
        term, words = number.term if isinstance(number, Size) else number, self.text(number)
        is_call = isinstance(term, Term) and term.op not in (*_OPERATORS, "float", "neg", "not")
        return words if words.isalnum() or words.isidentifier() or is_call else f"({words})"

    def _with_remainders(self, size: Size) -> dict[str, int]:
        """The factor of each product, keyed by the product's text. `h - 4 * (h // 4)` is written as `h % 4`."""
        rest: Dim = size
        found = {}
        for product, factor in size.parts.items():
            if len(product) == 1 and product[0].op == "floordiv" and isinstance(step := product[0].args[1], int):
                dividend = product[0].args[0]
                shorter = rest + (dividend - value_of(product[0]) * step) * (factor // step)
                if not factor % step and sum(map(bool, parts_of(shorter))) < sum(map(bool, parts_of(rest))) - 1:
                    rest, found[f"{self._operand(dividend)} % {step}"] = shorter, -factor // step
        for product, factor in sorted(parts_of(rest).items(), key=lambda item: (not item[0], item[1] < 0)):
            is_alone = len(product) == 1 and abs(factor) == 1
            found[self.text(product[0]) if is_alone else " * ".join(map(self._operand, product))] = factor
        return found


def _sum(parts: Mapping[str, int]) -> str:
    words = ""
    for product, factor in parts.items():
        needs_brackets = (" % " in product and factor != 1) or (factor < 0 and not words and " " in product)
        factors = [str(abs(factor))] * (abs(factor) != 1 or not product)
        factors += [f"({product})" if needs_brackets else product] * bool(product)
        words += ((" - " if factor < 0 else " + ") if words else "-" * (factor < 0)) + " * ".join(factors)
    return words or "0"


def _comparison(op: str, parts: Mapping[str, int]) -> str:
    """Write the comparison of a sum with 0, with the negative terms moved to the other side."""
    if all(factor < 0 for product, factor in parts.items() if product):
        op, parts = {"ge": "le"}.get(op, op), {product: -factor for product, factor in parts.items()}
    left = {product: factor for product, factor in parts.items() if product and factor > 0}
    right = {product: -factor for product, factor in parts.items() if product not in left}
    return f"{_sum(left)} {_OPERATORS[op]} {_sum(right)}"


def summarised(guards: Sequence[Guard]) -> list[Guard]:
    """Merge the equalities on one size into a test of its remainder.

    For example, a U-Net has an equality on the height for each of its four levels. They become `h % 16 == 0`.
    """
    result = list(guards)
    for leaf in dict.fromkeys(
        leaf for guard in guards for leaf in sorted(guard.condition.leaves, key=lambda x: x.serial)
    ):
        own = [each for each in result if each.condition.op == "eq" and each.condition.leaves == {leaf}]
        longest = math.lcm(*(step for each in own for step in _divisors(each.condition)))
        for period in (each for each in range(2, min(longest, _LONGEST_PERIOD) + 1) if not longest % each):
            rest = leaf.values[0] % period
            if _all_hold_for(own, leaf, period, rest):
                condition = apply("eq", value_of(leaf) % period, rest)
                if isinstance(condition, Term) and all(condition.values):
                    result = [each for each in result if each not in own]
                    result.append(Guard(condition, any(each.is_choice for each in own), own[0].origin))
                break
    return result


def _all_hold_for(guards: Sequence[Guard], leaf: Term, period: int, rest: int) -> bool:
    """Whether the guards hold whenever `leaf % period == rest`. The check adds no guards to the graph."""
    scratch = Guards(leaf.guards.examples)
    instead = value_of(scratch.leaf("", [value // period for value in leaf.values])) * period + rest
    try:
        return all(substituted(each.condition, lambda _: instead, {}) is True for each in guards)
    except Limit:
        return False


def _divisors(number: Term) -> Iterator[int]:
    pending: list[Any] = [number]
    seen = set()
    while pending:
        if isinstance(part := pending.pop(), Size):
            pending += (term for product in part.parts for term in product)
        elif isinstance(part, Term) and part not in seen:
            seen.add(part)
            pending += part.args
            if part.op == "floordiv" and isinstance(part.args[1], int):
                yield part.args[1]

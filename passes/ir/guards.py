"""What a graph assumes of its free sizes.

Whatever is decided from the examples is noted as a guard, and a target rejects the sizes that break one. Where the
examples disagree, the size cannot stay free, and a `Limit` is raised.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from unjit.passes.ir import bounds, identity
from unjit.passes.ir.bounds import Bounds
from unjit.passes.ir.limit import READS_VALUES, Limit
from unjit.passes.ir.sizes import FUNCTIONS, LEAF, Dim, Size, Symbolic, Term, apply, substituted, value_of


class Guard(NamedTuple):
    condition: Term
    is_choice: bool  # at sizes that break the guard, the source does not fail but takes another path
    origin: Any


class Guards:
    def __init__(self, examples: int) -> None:
        self.examples = examples
        self.from_data: set[Term] = set()
        self.origin: Any = None  # recorded as the origin of the next guards
        self.replaced: dict[Term, Dim] = {}  # the leaves that follow from others
        self.decisions: list[Guard] = []  # every decision in order, even if its guard was later dropped
        self._guards: dict[Any, Guard] = {}  # keyed by condition, or by (leaf, sign) for a bound on a leaf
        self._bounds: dict[Term, Bounds] = {}  # of the leaves
        self._terms: dict[Any, Term] = {}
        self._serials = itertools.count()
        self._forget()

    def leaf(self, name: str, values: Sequence[Any], *, is_length: bool = True, from_data: bool = False) -> Term:
        leaf = Term(self, LEAF, (name,), tuple(values), next(self._serials))
        self._bounds[leaf] = (0, math.inf) if is_length else bounds.ANY
        self.from_data.update([leaf] * from_data)
        return leaf

    def term(self, op: str, args: tuple[Any, ...]) -> Term:
        key = op, identity(args)
        if key not in self._terms:
            columns = zip(*(x.values if isinstance(x, Symbolic) else [x] * self.examples for x in args), strict=True)
            try:
                values = tuple(itertools.starmap(FUNCTIONS[op], columns))
            except (ArithmeticError, ValueError) as error:
                raise Limit(str(error), args) from error
            self._terms[key] = Term(self, op, args, values, next(self._serials))
        return self._terms[key]

    def bounds(self, size: Dim) -> Bounds:
        if size not in self._found:
            self._found[size] = bounds.of_size(size, self._bounds_of_term)
        return self._found[size]

    def _bounds_of_term(self, term: Term) -> Bounds:
        if term not in self._found:
            self._found[term] = self._bounds[term] if term.op == LEAF else bounds.of_result(term, self.bounds)
        return self._found[term]

    def current(self, number: Any) -> Any:
        """The number, simplified by the guards recorded so far."""
        result = substituted(number, self._current_leaf, self._current)
        return True if isinstance(result, Term) and result in self._guards else result

    def _current_leaf(self, leaf: Term) -> Any:
        return self.current(self.replaced[leaf]) if leaf in self.replaced else value_of(leaf)

    def require(self, condition: Any, *, is_choice: bool = False) -> None:
        """Record a guard, which must hold on every example. A guard on tensor values is checked at run time."""
        given, condition = condition, self.current(condition)
        # The values in a tensor are known only for the first example.
        if condition is False or (condition is not True and not all(condition.values[: condition.from_data or None])):
            raise Limit("", given)
        if condition is not True and not self._solve(condition, is_choice):
            self._guards[condition] = Guard(condition, is_choice, self.origin)

    def decide(self, condition: Any) -> bool:
        if isinstance(condition := self.current(apply("bool", condition)), bool):
            return condition
        if condition.from_data:
            raise Limit(READS_VALUES, condition)
        taken = condition if condition.values[0] else apply("not", condition)
        self.require(taken, is_choice=True)
        self.decisions.append(Guard(taken, True, self.origin))
        return condition.values[0]

    def _solve(self, condition: Term, is_choice: bool) -> bool:
        """Try to record the condition in a simpler form, such as `h // 2 >= 4` as a bound on `h`."""
        size = condition.args[0]
        if condition.op == "and":
            return self._require_all(condition.args, is_choice)
        if condition.op not in ("eq", "ge") or not isinstance(size, Size) or size.from_data:
            return False
        if condition.op == "eq":
            return self._solve_equality(size, is_choice)
        offset = size.parts.get((), 0)
        (product, sign), *others = (item for item in size.parts.items() if item[0])
        if others:
            return False
        if len(product) > 1:
            is_about_zero = (sign, offset) == (1, -1) and all(self._bounds_of_term(x)[0] >= 0 for x in product)
            return is_about_zero and self._require_all([apply("ge", value_of(x), 1) for x in product], is_choice)
        (term,), test, bound = product, "ge" if sign > 0 else "le", -offset * sign
        if term.op == "floordiv" and isinstance(step := term.args[1], int):
            return self._require_all([apply(test, term.args[0], bound * step + (step - 1) * (sign < 0))], is_choice)
        if term.op in ("min", "max"):
            both = [apply(test, operand, bound) for operand in term.args]
            return self._require_all(both if (term.op == "min") == (sign > 0) else [apply("or", *both)], is_choice)
        if term.op == LEAF:
            low, high = self._bounds[term]
            self._bounds[term] = (bound, high) if sign > 0 else (low, bound)
            self._guards[term, sign] = Guard(condition, is_choice, self.origin)
            self._forget()
        return term.op == LEAF

    def _solve_equality(self, size: Size, is_choice: bool) -> bool:
        lone = [product[0] for product in size.parts if len(product) == 1]
        for term in sorted(lone, key=lambda each: -each.serial):
            factor = size.parts[(term,)]
            rest = size - value_of(term) * factor
            for chosen, other in itertools.permutations(term.args) if term.op in ("min", "max") else ():
                if rest + chosen * factor == 0:
                    return self._require_all([apply("le" if term.op == "min" else "ge", chosen, other)], is_choice)
            if term.op == LEAF and abs(factor) == 1 and term not in getattr(rest, "leaves", ()):
                low, high = self._bounds[term]
                self.replaced[term] = instead = -rest * factor
                self._forget()
                limits = [apply("ge", instead, low), *([apply("le", instead, high)] if high < math.inf else [])]
                return self._require_all(limits, any(self._guards.pop((term, s), (0, 0))[1] for s in (1, -1)))
        return False

    def _require_all(self, conditions: Sequence[Any], is_choice: bool) -> bool:
        for condition in conditions:
            self.require(condition, is_choice=is_choice)
        return True

    def _forget(self) -> None:
        self._found: dict[Any, Bounds] = {}
        self._current: dict[Any, Any] = {}

    def listed(self) -> list[Guard]:
        """The guards that do not plainly follow from other guards. The equalities in `replaced` are not included."""
        found: dict[Any, Guard] = {}
        for key, guard in self._guards.items():
            if isinstance(key, Term):
                guard = guard._replace(condition=substituted(key, self._current_leaf, self._current))
            if isinstance(guard.condition, Term) and not (isinstance(key, tuple) and key[0] in self.replaced):
                found.setdefault((guard.condition, getattr(guard.origin, "scope", ())), guard)
        return list(found.values())

    @contextmanager
    def within(self, assumed: Any) -> Iterator[None]:
        """Assume a condition inside a branch. Guards on tensor values from the branch are not assumed after it."""
        before = set(self._guards)
        if isinstance(assumed, Term):
            self._guards.setdefault(assumed, Guard(assumed, True, None))
        try:
            yield
        finally:
            for key in [key for key in self._guards if key not in before and isinstance(key, Term) and key.from_data]:
                guard = self._guards.pop(key)
                if key is not assumed:
                    self._guards[guard.origin.scope, key] = guard

    def drop(self, leaves: Collection[Term]) -> None:
        """Forget the guards on leaves that turned out not to be needed."""
        self._guards = {key: each for key, each in self._guards.items() if each.condition.leaves.isdisjoint(leaves)}

    def mark(self) -> None:
        self._marked = dict(self.replaced), dict(self._guards), dict(self._bounds)

    def rewind(self) -> None:
        """Forget what was assumed since `mark`, for example before writing another target."""
        self.replaced, self._guards, self._bounds = (dict(part) for part in self._marked)  # type: ignore[assignment]
        self._forget()


def require(test: str, first: Any, second: Any) -> None:
    """Assume a comparison that must hold for torch to accept the op."""
    if isinstance(condition := apply(test, first, second), Term):
        condition.guards.require(condition)
    elif not condition:
        raise Limit("sizes that do not fit together", first, second)


def decide(test: str, first: Any, second: Any) -> bool:
    condition = apply(test, first, second)
    return condition.guards.decide(condition) if isinstance(condition, Term) else condition


def is_certain(test: str, first: Any, second: Any) -> bool:
    """Whether the comparison holds at every size, with no further guard."""
    condition = apply(test, first, second)
    return (condition.guards.current(condition) if isinstance(condition, Term) else condition) is True


def pinned(number: Any) -> Any:
    """Return the number as a plain Python number, and add a guard that it keeps that value."""
    if not isinstance(number, Symbolic):
        return number
    if not number.guards.decide(apply("eq", number, number.values[0])):
        raise Limit("", number)
    return number.values[0]


def bounds_of(size: Dim) -> Bounds:
    return size.guards.bounds(size.guards.current(size)) if isinstance(size, Size) else (size, size)

"""Numbers that depend on a model's free sizes. Each knows its value on every example.

An integer is a `Size`: a sum of products of terms, so that `(h - 1) // 2 + 1` and `(h + 1) // 2` are the same value.
Floats, booleans, and the parts of an integer that are neither sums nor products, are `Term`s.

`==` only says whether two numbers are the same expression, and adds no guard. Any question about their values goes
through `guards.py`. Using such a number as a plain int raises a `Limit`. `if size:` only tests that the size is not the
constant 0.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from fractions import Fraction
from typing import TYPE_CHECKING, Any, NoReturn, TypeAlias

import numpy as np

from unjit.passes.ir.limit import Limit

if TYPE_CHECKING:
    from unjit.passes.ir.guards import Guards

LEAF = "leaf"  # a term that is read from a tensor: the length of an axis, or the value of its one element
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
ROUNDINGS = ("floor", "ceil", "trunc", "round")
FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{op: getattr(operator, op) for op in ("add", "sub", "mul", "neg", "truediv", "floordiv", "mod", "pow")},
    **{op: getattr(operator, op) for op in COMPARISONS},
    **{op: getattr(math, op) for op in ("floor", "ceil", "trunc", "sqrt", "exp", "log", "sin", "cos", "tanh")},
    **{function.__name__: function for function in (min, max, abs, round, int, float, bool)},
    "and": operator.and_,
    "or": operator.or_,
    "not": operator.not_,
    "float32": lambda x: float(np.float32(x)),
}
_SHORT_FRACTION = 2**10  # with a denominator up to this, a float times a size is exact
_EXACT_IN_FLOAT32 = 2**22


class Symbolic:
    guards: Guards
    kind: type
    values: tuple[Any, ...]
    leaves: frozenset[Term]

    @property
    def from_data(self) -> bool:
        """Whether it depends on the values in the inputs, and not only on their sizes."""
        return not self.guards.from_data.isdisjoint(self.leaves)

    def _refuse(self, *_: object) -> NoReturn:
        raise Limit("", self)

    __index__ = __int__ = __float__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


class Term(Symbolic):
    """An op applied to numbers, or a leaf. `Guards` creates the terms, and reuses them for equal ops and operands."""

    def __init__(self, guards: Guards, op: str, args: tuple[Any, ...], values: tuple[Any, ...], serial: int) -> None:
        self.guards, self.op, self.args, self.values, self.serial = guards, op, args, values, serial
        self.kind = type(values[0])
        self.leaves = frozenset([self]) if op == LEAF else _leaves(args)

    def __bool__(self) -> bool:
        return self.kind is not bool or self._refuse()


Product: TypeAlias = tuple[Term, ...]  # sorted by the terms' order of creation


class Size(Symbolic):
    kind = int

    def __init__(self, parts: dict[Product, int]) -> None:
        self.parts = parts  # the factor of each product
        self.guards = next(term for product in parts for term in product).guards
        self._hash = hash(frozenset(parts.items()))

    @functools.cached_property
    def values(self) -> tuple[int, ...]:  # type: ignore[override]
        return tuple(
            sum(factor * math.prod(term.values[at] for term in product) for product, factor in self.parts.items())
            for at in range(self.guards.examples)
        )

    @functools.cached_property
    def leaves(self) -> frozenset[Term]:  # type: ignore[override]
        return _leaves(term for product in self.parts for term in product)

    @property
    def term(self) -> Term | None:
        """The size as a single term, or None if it is a sum or a product."""
        (product, factor), *others = self.parts.items()
        return product[0] if not others and factor == len(product) == 1 else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Size) and self.parts == other.parts

    def __hash__(self) -> int:
        return self._hash

    def __add__(self, other: Dim) -> Dim:
        return summed([*self.parts.items(), *parts_of(other).items()])

    def __mul__(self, other: Dim) -> Dim:
        return summed(
            (tuple(sorted(ours + theirs, key=_serial)), factor * more)
            for ours, factor in self.parts.items()
            for theirs, more in parts_of(other).items()
        )

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _by_constant(self, other) if isinstance(other, int) else _by_size(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return _by_size(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: Dim) -> Dim:
        return other - self * (other // self)


Dim: TypeAlias = int | Size


def _serial(term: Term) -> int:
    return term.serial


def _leaves(operands: Iterable[Any]) -> frozenset[Term]:
    return frozenset().union(*(x.leaves for x in operands if isinstance(x, Symbolic)))


def parts_of(size: Dim) -> Mapping[Product, int]:
    return size.parts if isinstance(size, Size) else {(): operator.index(size)} if size else {}


def summed(parts: Iterable[tuple[Product, int]]) -> Dim:
    total: dict[Product, int] = {}
    for product, factor in parts:
        total[product] = total.get(product, 0) + factor
    total = {product: factor for product, factor in total.items() if factor}
    return Size(total) if any(total) else total.get((), 0)


def product_of(sizes: Iterable[Dim]) -> Dim:
    return functools.reduce(operator.mul, sizes, 1)


def value_of(term: Term) -> Any:
    """The term as callers use it: an integer term is wrapped in a `Size`."""
    return Size({(term,): 1}) if term.kind is int else term


def _term(op: str, *args: Any) -> Any:
    return value_of(next(x for x in args if isinstance(x, Symbolic)).guards.term(op, args))


def _by_constant(size: Size, divisor: int) -> Dim:
    if divisor <= 0:
        return -size // -divisor if divisor else size.values[0] // 0
    rest = {product: factor for product, factor in size.parts.items() if product and factor % divisor}
    if rest and max(rest.values()) < 0:
        return -((divisor - 1 - size) // divisor)
    whole = summed((product, factor // divisor) for product, factor in size.parts.items() if product not in rest)
    if not rest:
        return whole
    shared = math.gcd(divisor, *rest.values())
    dividend, offset = (
        Size({key: own // shared for key, own in rest.items()}),
        size.parts.get((), 0) % divisor // shared,
    )
    divisor //= shared
    if (inner := dividend.term) and inner.op == "floordiv" and isinstance(inner.args[1], int):
        return whole + (inner.args[0] + offset * inner.args[1]) // (inner.args[1] * divisor)
    low, high = size.guards.bounds(dividend + offset)
    if high - low < divisor and low // divisor == high // divisor:
        return whole + int(low // divisor)
    return whole + _term("floordiv", dividend + offset, divisor)


def _by_size(size: Dim, divisor: Size) -> Dim:
    """Divide by polynomial long division, so that `n * (h + 1) * 4 // (h + 1)` becomes `n * 4`."""

    def leading(parts: Mapping[Product, int]) -> Product:
        return max(parts, key=lambda product: (len(product), [term.serial for term in reversed(product)]))

    lead, rest = leading(divisor.parts), size
    quotient: Dim = 0
    while rest:
        product = list(top := leading(parts := parts_of(rest)))
        if parts[top] % divisor.parts[lead] or any(product.count(term) < lead.count(term) for term in lead):
            divisor.guards.require(apply("ne", divisor, 0))
            return _term("floordiv", size, divisor)
        for term in lead:
            product.remove(term)
        step = summed([(tuple(product), parts[top] // divisor.parts[lead])])
        quotient, rest = quotient + step, rest - step * divisor
    return quotient


def kind_of(number: Any) -> type:
    return number.kind if isinstance(number, Symbolic) else type(number)


def apply(op: str, *args: Any) -> Any:
    """One of `FUNCTIONS`, on any mix of plain and symbolic numbers."""
    if not any(isinstance(x, Symbolic) for x in args):
        return FUNCTIONS[op](*args)
    kinds = set(map(kind_of, args))
    if op in ("and", "or", "not", "bool"):
        return _logical(op, *(x if kind_of(x) is bool else apply("ne", x, 0) for x in args))
    if op == "int" and kinds == {bool}:
        return _term(op, *args)
    if bool in kinds:
        return apply(op, *(apply("int", x) if kind_of(x) is bool else x for x in args))
    if kinds == {int} and (result := _of_integers(op, *args)) is not NotImplemented:
        return result
    if op == "float" and kinds == {float}:
        return args[0]
    if op in ("int", *ROUNDINGS):
        return _rounded("trunc" if op == "int" else op, args[0])
    return _term(op, *(apply("float", x) if op != "float" else x for x in args))


def _of_integers(op: str, first: Any, second: Any = None) -> Any:
    if op in ("add", "sub", "mul", "floordiv", "mod"):
        return FUNCTIONS[op](first, second)
    if op in ("min", "max"):
        is_less, is_more = (apply(test, first, second) is True for test in ("le", "ge"))
        if is_less or is_more:
            return first if is_less == (op == "min") else second
        return _term(op, *sorted((first, second), key=lambda x: (isinstance(x, int), example(x))))
    if op in COMPARISONS:
        difference = second - first if op in ("le", "lt") else first - second
        return _compared(op, difference) if op in ("eq", "ne") else _compared("ge", difference - (op in ("gt", "lt")))
    if op == "pow" and isinstance(second, int) and second >= 0:
        return product_of([first] * second)
    if op in ("neg", "abs"):
        return -first if op == "neg" else apply("max", first, -first)
    return first if op in ("int", *ROUNDINGS) else NotImplemented


def _compared(op: str, size: Dim) -> Any:
    """The comparison of a size with 0."""
    if isinstance(size, int):
        return FUNCTIONS[op](size, 0)
    low, high = size.guards.bounds(size)
    if op == "ge" and (low >= 0 or high < 0):
        return low >= 0
    shared = math.gcd(*(factor for product, factor in size.parts.items() if product))
    if op != "ge" and (low > 0 or high < 0 or size.parts.get((), 0) % shared):
        return op == "ne"
    if op != "ge" and low == high:
        return op == "eq"
    if op == "ne" and 0 in (low, high):
        return _compared("ge", (size if high else -size) - 1)
    newest = max(size.parts, key=lambda product: list(map(_serial, reversed(product))))
    sign = -1 if op != "ge" and size.parts[newest] < 0 else 1
    return _term(op, summed((product, sign * factor // shared) for product, factor in size.parts.items()), 0)


def _logical(op: str, first: Any, second: Any = None) -> Any:
    if op == "bool":
        return first
    if op == "not":
        if not isinstance(first, Term):
            return not first
        if first.op in ("eq", "ne", "ge") and kind_of(first.args[0]) is int:
            return apply({"eq": "ne", "ne": "eq", "ge": "lt"}[first.op], *first.args)
        return first.args[0] if first.op == "not" else _term(op, first)
    for known, other in ((first, second), (second, first)):
        if isinstance(known, bool):
            return other if known == (op == "and") else known
    return _term(op, first, second)


def _rounded(op: str, x: Term) -> Any:
    """Round in integer arithmetic where possible: `ceil(h / 7)` becomes `(h + 6) // 7`, which needs no floats."""
    limits: list[Dim] = []
    ratio = _ratio(x, limits)
    if ratio is None or op == "round" or x.from_data:
        return _term(op, x)
    for size in limits:
        x.guards.require(apply("le", size, _EXACT_IN_FLOAT32))
    above, below, _ = ratio
    rounds_down = op == "floor" or (op == "trunc" and x.guards.decide(apply("ge", above * below, 0)))
    return above // below if rounds_down else -(-above // below)


def _ratio(x: Any, limits: list[Dim]) -> tuple[Dim, Dim, bool] | None:
    """A numerator and denominator that round to the same integer as the float, and whether they equal it exactly."""
    if isinstance(x, float):
        fraction = Fraction(x) if math.isfinite(x) else None
        return (
            (*fraction.as_integer_ratio(), True)
            if fraction is not None and fraction.denominator <= _SHORT_FRACTION
            else None
        )
    if x.op == "float":
        return x.args[0], 1, True
    operands = [x.op in ("float32", "neg", "add", "sub", "mul", "truediv") and _ratio(own, limits) for own in x.args]
    if not operands or not all(operands):
        return None
    (a, b, is_exact), (c, d, is_exact_too) = operands[0], operands[-1]  # type: ignore[misc]
    if x.op in ("float32", "neg"):
        limits += [a] * (x.op == "float32")
        return -a if x.op == "neg" else a, b, is_exact
    if x.op in ("add", "sub") and (is_exact or is_exact_too):
        return FUNCTIONS[x.op](a * d, c * b), b * d, is_exact and is_exact_too
    if is_exact and is_exact_too:
        return (a * c, b * d, True) if x.op == "mul" else (a * d, b * c, isinstance(c, int) and c.bit_count() == 1)
    return None


def least(first: Dim, second: Dim) -> Dim:
    return apply("min", first, second)


def most(first: Dim, second: Dim) -> Dim:
    return apply("max", first, second)


def mapped(change: Callable[[Symbolic], Any], value: Any) -> Any:
    """The value with each symbolic number changed, inside tuples, lists and dicts too."""
    if isinstance(value, Symbolic):
        return change(value)
    if isinstance(value, dict):
        return {key: mapped(change, item) for key, item in value.items()}
    if isinstance(value, tuple | list) and is_free(value):
        items = [mapped(change, item) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    return value


def symbolic_in(value: Any) -> Iterator[Symbolic]:
    if isinstance(value, Symbolic):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from symbolic_in(item)


def leaves_in(value: Any) -> frozenset[Term]:
    return _leaves(symbolic_in(value))


def is_free(*values: Any) -> bool:
    return next(symbolic_in(values), None) is not None


def example(value: Any) -> Any:
    """The value as it is on the first example."""
    return mapped(lambda number: number.values[0], value)


def substituted(number: Any, leaf: Callable[[Term], Any], known: dict[Any, Any]) -> Any:
    """Recompute the number with each leaf replaced by `leaf(term)`. `known` caches the results."""
    if not isinstance(number, Symbolic):
        return number
    if number not in known:
        if isinstance(number, Size):
            products = (own * product_of(substituted(x, leaf, known) for x in key) for key, own in number.parts.items())
            known[number] = sum(products)
        else:
            assert isinstance(number, Term)
            operands = (substituted(x, leaf, known) for x in number.args)
            known[number] = leaf(number) if number.op == LEAF else apply(number.op, *operands)
    return known[number]

"""Symbols for dynamic sizes. Two sizes with one symbol are equal, so a module can read either.

A symbol is `name#serial`, or `name#serial<512` for the lesser of that size and 512.
"""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce

from onnx import TypeProto

from unjit.converter.sources.onnx.terms import Dim, reshaped, shape_of


class Symbols:
    """Makes symbols. The size names in a file are not used as symbols, since nothing makes a caller obey them."""

    def __init__(self) -> None:
        self._serials = itertools.count(1)

    def complete(self, type: TypeProto, like: Sequence[Dim] | None) -> TypeProto:
        """The type with a symbol for each unknown size. New ones are named after those in `like`."""
        shape = shape_of(type)
        if shape is None or all(isinstance(size, int) for size in shape):
            return type
        like = like if like and len(like) == len(shape) else [None] * len(shape)
        return reshaped(type, list(map(self._symbol, shape, like)))

    def _symbol(self, known: Dim, like: Dim) -> Dim:
        return f"{name_of(like) or ''}#{next(self._serials)}" if known is None else known


def name_of(size: Dim) -> str | None:
    """What the author called the size. Exporters make up names such as `s77`."""
    name = size.partition("#")[0] if isinstance(size, str) else ""
    return name if name.isidentifier() and not name[-1].isdigit() else None


def lesser(size: Dim, bound: Dim) -> Dim:
    """The length of `x[:size]` for an axis as long as `bound`."""
    is_plain = isinstance(size, str) and "<" not in size
    return size if size == bound else f"{size}<{bound}" if is_plain and isinstance(bound, int) and bound else None


def broadcast(*shapes: Sequence[Dim]) -> list[Dim]:
    columns = itertools.zip_longest(*map(reversed, shapes), fillvalue=1)
    return [reduce(_broadcast, column) for column in columns][::-1]


def _broadcast(first: Dim, second: Dim) -> Dim:
    for one, other in ((first, second), (second, first)):
        if other in (1, one) or (isinstance(one, int) and one != 1) or str(other).startswith(f"{one}<"):
            return one
    return None


def with_rest(wanted: Sequence[Dim], before: Sequence[Dim] | None) -> list[Dim]:
    """The shape after a reshape, with its one unknown size worked out where the symbols cancel."""
    if before is None or None in before or wanted.count(None) != 1:
        return list(wanted)
    old, new = (Counter(size for size in shape if isinstance(size, str)) for shape in (before, wanted))
    whole, part = (math.prod(size for size in shape if isinstance(size, int)) for shape in (before, wanted))
    left, rest = list((old - new).elements()), None
    if part and not new - old and (not left or (len(left) == 1 and whole == part)):
        rest = left[0] if left else whole // part
    return [rest if size is None else size for size in wanted]

"""Free sizes in ncnn's own language, such as `+(//(1w,2),-1)`, where `1w` is the width of a layer's second input.

An expression has at most 255 characters, and can name only the first ten inputs. So a layer gets rulers as further
inputs: rows of ones, each as long as one of the model's free sizes, or as a part that would make the text too long.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from unjit.converter.targets.writer import SizeInFloats
from unjit.passes.ir.guards import bounds_of, is_certain
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import LEAF, Dim, Size, Term, value_of

T = TypeVar("T")

_LONGEST, _LONGEST_PART, _MOST_RULERS = 255, 40, 9


def expressions(lists: Mapping[int, Sequence[Dim]], ruler: Callable[[Term, Dim], T]) -> tuple[dict[int, str], list[T]]:
    """The text of each list, and the rulers that they read. `ruler` makes one for a term, of the given length."""
    writer = _Writer(ruler)
    return writer.finished({key: ",".join(map(writer.size, sizes)) for key, sizes in lists.items()}, lists)


def own_expression(term: Term, length: Dim, ruler: Callable[[Term, Dim], T]) -> tuple[dict[int, str], list[T]]:
    """For the ruler of a term, which is longer than the term by a constant."""
    writer = _Writer(ruler)
    return writer.finished({9: f"+({writer.spelled_out(term)},{length - value_of(term)})"}, length)


class _Writer(Generic[T]):
    def __init__(self, ruler: Callable[[Term, Dim], T]) -> None:
        self._ruler = ruler
        self._measured: list[tuple[Term, Dim]] = []
        self._texts: dict[Term, str] = {}

    def finished(self, texts: dict[int, str], sizes: Any) -> tuple[dict[int, str], list[T]]:
        read = list(dict.fromkeys(re.findall(r"(\d+)w", ",".join(texts.values()))))
        texts = {key: re.sub(r"(\d+)w", lambda at: f"{read.index(at[1]) + 1}w", text) for key, text in texts.items()}
        if len(read) > _MOST_RULERS or max(map(len, texts.values())) > _LONGEST:
            raise Limit("a size formula that is too long for ncnn", sizes)
        return texts, [self._ruler(*self._measured[int(at)]) for at in read]

    def size(self, size: Dim) -> str:
        size = size.guards.current(size) if isinstance(size, Size) else size
        if not isinstance(size, Size):
            return str(size)
        products = (
            _nested("*", [*map(self._term, product), *[str(factor)] * (factor != 1 or not product)])
            for product, factor in size.parts.items()
        )
        return _nested("+", list(products))

    def _term(self, term: Term) -> str:
        if term not in self._texts:
            text, (low, _) = "" if term.op == LEAF else self.spelled_out(term), bounds_of(value_of(term))
            if not text or (len(text) > _LONGEST_PART and low > -math.inf):
                shift = max(1 - int(low), 0) * (term.op != LEAF)
                text = f"-({len(self._measured)}w,{shift})" if shift else f"{len(self._measured)}w"
                self._measured.append((term, value_of(term) + shift))
            self._texts[term] = text
        return self._texts[term]

    def spelled_out(self, term: Term) -> str:
        """Its `//` rounds towards zero."""
        if term.op not in ("floordiv", "min", "max"):
            raise SizeInFloats(term)
        operands = ",".join(map(self.size, term.args))
        if term.op != "floordiv":
            return f"{term.op}({operands})"
        return f"//({operands})" if all(is_certain("ge", x, 0) for x in term.args) else f"floor(/({operands}))"


def _nested(op: str, operands: Sequence[str]) -> str:
    return functools.reduce(lambda first, second: f"{op}({first},{second})", operands)

"""Sets of possible ranks and dtypes, and the relations that narrow them."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import torch

Choices: TypeAlias = frozenset[Any]

RANKS: Choices = frozenset(range(65))
FLOATING: Choices = frozenset({torch.float16, torch.bfloat16, torch.float32, torch.float64})
COMPLEX: Choices = frozenset({torch.complex32, torch.complex64, torch.complex128})
WHOLE: Choices = frozenset({torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64})
UNUSUAL = torch.quint8  # stands for all other dtypes: the quantized ones, float8, and uint16 to uint64
DTYPES: Choices = FLOATING | COMPLEX | WHOLE | {UNUSUAL}

_MOST_ROUNDS = 4  # stopping early only leaves the sets wider


@dataclass(eq=False, slots=True)
class Cell:
    choices: Choices

    def narrow(self, allowed: Iterable[Any]) -> None:
        self.choices = self.choices.intersection(allowed)


@dataclass(eq=False, slots=True)
class Form:
    """What is possible for one tensor in one call of its method."""

    rank: Cell = field(default_factory=lambda: Cell(RANKS))
    dtype: Cell = field(default_factory=lambda: Cell(DTYPES))

    def is_of(self, dtype: torch.dtype) -> None:
        self.dtype.narrow([dtype if dtype in DTYPES else UNUSUAL])


class Network:
    def __init__(self) -> None:
        self._links: list[tuple[Sequence[Cell], Callable[..., Sequence[Choices]]]] = []

    def same(self, first: Cell, second: Cell) -> None:
        self._links.append(((first, second), _same))

    def one_of(self, result: Cell, *sources: Cell) -> None:
        """Limit the result to the sources' choices. The sources are not narrowed in return."""
        self._links.append(((result, *sources), _one_of))

    def relate(self, result: Cell, function: Callable[..., Any], *sources: Cell, given: Hashable = ()) -> None:
        """`function(*sources, *given)` is the result, or a set of results. It is None where the op raises."""
        self._links.append(((result, *sources), lambda *choices: _supported(function, given, *choices)))

    def solve(self) -> None:
        for _ in range(_MOST_ROUNDS):
            changed = False
            for cells, narrowed in (*self._links, *reversed(self._links)):
                for cell, choices in zip(cells, narrowed(*[cell.choices for cell in cells]), strict=False):
                    if choices is not cell.choices and not cell.choices <= choices:
                        cell.choices, changed = cell.choices & choices, True
            if not changed:
                break


def _same(first: Choices, second: Choices) -> Sequence[Choices]:
    return second, first


def _one_of(_result: Choices, first: Choices, *others: Choices) -> Sequence[Choices]:
    return (first.union(*others) if others else first,)


@cache
def _supported(
    function: Callable[..., Any], given: tuple[Any, ...], results: Choices, *sources: Choices
) -> Sequence[Choices]:
    """Narrow the result and each source to the choices that occur in some valid call of the op."""
    made: set[Any] = set()
    runs = []
    for picked in itertools.product(*sources):
        found = function(*picked, *given)
        if type(found) is frozenset:
            made |= found
            if not found.isdisjoint(results):
                runs.append(picked)
        elif found in results:
            made.add(found)
            runs.append(picked)
    return [frozenset(made), *(map(frozenset, zip(*runs, strict=True)) if runs else [frozenset()] * len(sources))]

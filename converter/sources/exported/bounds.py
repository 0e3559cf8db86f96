"""Shorten a program's conditions on its sizes.

torch records each question that any op asked, so most say only that some inner size is above 1, in a long formula.
They give way to a least value for each size. A condition stays if it fails at any size that is tried above those.
"""

from __future__ import annotations

import random
import re
from collections.abc import Iterator

from unjit.converter.sources.exported.sizes import TakenSizes, value_of_formula

_SCANNED, _DRAWN, _LARGEST = 130, 300, 2**16


def shortened_conditions(sizes: TakenSizes) -> list[str]:
    conditions = sorted(dict.fromkeys(sizes.conditions), key=len)
    if not conditions:
        return []
    lower = [each for each in conditions if "%" not in each or "== 0" not in each]  # a multiple is no least value
    least = {name: _least(name, sizes.example, lower) for name in sizes.example}
    trials = list(_trials(sizes.example, least, conditions))
    kept: dict[tuple[bool, ...], str] = {}
    for condition in conditions:
        outcomes = tuple(bool(value_of_formula(condition, trial)) for trial in trials)
        if not all(outcomes):
            kept.setdefault(outcomes, condition)
    return [*(f"{name} >= {size}" for name, size in least.items() if size > 1), *kept.values()]


def _least(name: str, example: dict[str, int], conditions: list[str]) -> int:
    """Only a condition on this size alone rules a value out for all the others."""
    own = [each for each in conditions if set(re.findall(r"in\d+_\d*", each)) == {name}]
    sizes = range(1, min(example[name], _LARGEST))
    return next((n for n in sizes if all(value_of_formula(each, {name: n}) for each in own)), example[name])


def _trials(example: dict[str, int], least: dict[str, int], conditions: list[str]) -> Iterator[dict[str, int]]:
    numbers = {int(number) for each in conditions for number in re.findall(r"(?<![\w.])\d{1,9}\b", each)}
    notable = {number + step for number in (*numbers, *example.values()) for step in (-1, 0, 1)}
    draw = random.Random(0)
    for name, low in least.items():
        yield from (example | {name: n} for n in (*range(low, low + _SCANNED), *notable) if n >= low)
    yield from ({name: max(n, low) for name, low in least.items()} for n in (*range(2, _SCANNED), *notable) if n > 1)
    for _ in range(_DRAWN):
        reach = draw.choice((8, 100, _LARGEST))
        yield {name: max(low, 2) + draw.randrange(reach) for name, low in least.items()}

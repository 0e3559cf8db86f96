"""Shortened conditions allow exactly the sizes that the long ones do."""

import itertools
import random
from types import SimpleNamespace

from unjit.converter.sources.exported.bounds import shortened_conditions
from unjit.converter.sources.exported.sizes import value_of_formula

EXAMPLE = {"in0_0": 9, "in0_1": 12}


def formula(draw, depth):
    if not depth or draw.random() < 0.2:
        return draw.choice([*EXAMPLE, *EXAMPLE, "1", "2", "7", "-3"])
    form = draw.choice(["({} + {})", "({} - {})", "({} * {})", "({} // {})", "({} % {})", "max({}, {})", "min({}, {})"])
    return form.format(formula(draw, depth - 1), formula(draw, depth - 1))


def is_defined(condition, sizes):
    return value_of_formula(f"({condition}) or 1", sizes)


def test_random_conditions():
    draw, dropped = random.Random(0), 0
    for _ in range(300):
        tests = draw.choices(["==", "!=", "!=", "<", "<=", ">", ">="], k=4)
        conditions = [f"{formula(draw, 3)} {test} {formula(draw, 1)}" for test in tests]
        conditions = [each for each in conditions if value_of_formula(each, EXAMPLE)]
        short = shortened_conditions(SimpleNamespace(example=EXAMPLE, conditions=conditions))
        dropped += len(short) < len(conditions)
        for sizes in (dict(zip(EXAMPLE, pair, strict=True)) for pair in itertools.product(range(14), repeat=2)):
            if not all(is_defined(each, sizes) for each in conditions):
                continue  # the model itself fails there
            before, after = (all(value_of_formula(each, sizes) for each in own) for own in (conditions, short))
            assert before == after, (conditions, short, sizes)
    assert dropped > 30

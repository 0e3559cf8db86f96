"""Whatever the algebra makes of a formula, it is the same number at every size that meets the guards."""

import itertools
import operator
import random

import pytest

from unjit.converter.targets.running.shapes import Sizes
from unjit.passes.ir.conditions import Wording, summarised
from unjit.passes.ir.guards import Guards, bounds_of, decide, is_certain, require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Symbolic, apply, substituted, value_of

SIZES = list(itertools.product([0, 1, 2, 3, 5, 8, 12, 17, 64], repeat=2))


def free(*examples):
    guards = Guards(len(examples[0]))
    return guards, *(value_of(guards.leaf(name, own)) for name, own in zip("hw", examples, strict=False))


def formula(draw, depth):
    """As a function of the two sizes, which may be plain or free."""
    if not depth:
        constant = draw.randint(-4, 9)
        return draw.choice([lambda h, w: h, lambda h, w: w, lambda h, w: constant])
    first, second, step = formula(draw, depth - 1), formula(draw, draw.randrange(depth)), draw.choice([2, 3, 4, 7, -2])
    op = draw.choice(["add", "sub", "mul", "min", "max", "floordiv", "mod", "ceil", "trunc"])
    if op in ("ceil", "trunc"):
        return lambda h, w: apply(op, apply("truediv", first(h, w), step))
    return lambda h, w: apply(op, first(h, w), step if op in ("floordiv", "mod") else second(h, w))


@pytest.mark.parametrize("seed", range(4))
def test_formulas_keep_their_values_their_bounds_and_their_text(seed):
    draw, compared = random.Random(seed), 0
    for _ in range(120):
        (guards, h, w), function, test = free([12], [17]), formula(draw, 4), formula(draw, 2)
        number, comparison = function(h, w), draw.choice(["eq", "ne", "le", "gt"])
        outcome = decide(comparison, test(h, w), 5)
        wording, conditions = Wording(), [guard.condition for guard in summarised(guards.listed())]
        number, (low, high) = guards.current(number), bounds_of(number)
        texts = wording.text(number), *map(wording.text, conditions)
        for sizes in SIZES:
            names = Sizes(wording.formulas)
            names.update(zip("hw", sizes, strict=True))
            value, *truths = map(names.value, texts)
            ties = (names[leaf.args[0]] == names.value(wording.text(size)) for leaf, size in guards.replaced.items())
            if all(truths) and all(ties):
                assert getattr(operator, comparison)(test(*sizes), 5) == outcome
                assert value == function(*sizes) == substituted(number, lambda leaf, at=names: at[leaf.args[0]], {})
                assert low <= value <= high
                compared += isinstance(number, Symbolic)
    assert compared > 2000


def test_the_same_size_is_the_same_value():
    _, h, w = free([12], [17])
    assert (h - 1) // 2 + 1 == (h + 1) // 2 == apply("ceil", apply("truediv", h, 2))
    assert h // 2 // 4 == h // 8
    assert (h * w * 6) // (w * 3) == h * 2


def test_a_decision_becomes_a_guard_that_later_ones_use():
    guards, h = free([12, 20])
    assert decide("gt", h // 2, 3)
    assert is_certain("ge", h, 8)
    assert [(Wording().text(guard.condition), guard.is_choice) for guard in guards.listed()] == [("h >= 8", True)]


def test_examples_that_disagree_cannot_be_decided():
    _, h = free([12, 21])
    with pytest.raises(Limit):
        decide("eq", h % 2, 0)
    with pytest.raises(Limit):
        range(h)


def test_the_levels_of_a_unet_make_one_condition():
    guards, h = free([32, 48])
    for level in range(4):
        require("eq", h // 2**level, h // 2 ** (level + 1) * 2)
    assert [Wording().text(guard.condition) for guard in summarised(guards.listed())] == ["h % 16 == 0"]


def test_one_target_leaves_no_guard_for_the_next():
    guards, h = free([12])
    guards.mark()
    require("le", h, 100)
    guards.rewind()
    assert not guards.listed()
    assert not is_certain("le", h, 100)


def test_the_text_of_a_deep_formula_stays_short():
    _, h = free([1000])
    for step in range(30):
        h = apply("max", h * 3 // 2 - h // 3, h + step)
    wording = Wording()
    assert len(wording.text(h)) + sum(map(len, wording.formulas.values())) < 20_000

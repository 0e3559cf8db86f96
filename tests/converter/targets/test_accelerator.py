"""What LiteRT's GPU accelerator would get silently wrong, if unjit wrote each op in the plainest way."""

import itertools
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.converter.targets.devices import in_float32
from tests.converter.targets.together import Apply, Together
from unjit.converter.verify.comparison import Comparison, Tolerance


def with_constant(x, constant):
    return x * constant, constant - x, x.maximum(constant), x > constant


def padded(x, axis):
    amounts = (0, 0) * (x.dim() - 1 - axis) + (1, 2)
    return F.pad(x, amounts), F.pad(x, amounts, value=0.5)


def in_eighths(layer):
    layer.weight.data = torch.randint(-16, 16, layer.weight.shape) / 8


def cases_for(shape):
    """Eighths are exact in float16, which is how a larger constant is stored at that precision."""
    for number, sizes in enumerate(itertools.product(*({1, size if size > 1 else 3} for size in shape))):
        yield f"constant{number}", partial(with_constant, constant=torch.randint(-16, 16, sizes) / 8)
    yield from ((f"pad{axis}", partial(padded, axis=axis)) for axis in range(len(shape)))
    yield "linear", nn.Linear(shape[-1], 3).apply(in_eighths)
    yield "softmax", lambda x: x.softmax(-1)


@pytest.mark.device
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("shape", [(70,), (9, 8), (1, 9, 8), (3, 5, 6), (1, 2, 5, 7), (3, 1, 5, 6)], ids=str)
def test_any_axis_may_come_first(exported, delivered, installed, shape, precision):
    """A transpose changes only the order in which the next operator gets its axes."""
    cases, inputs = {}, {}
    for turn in range(min(len(shape), 2)):
        for name, function in cases_for(shape):
            cases[f"{name}_{turn}"] = nn.Sequential(Apply(lambda x, turn=turn: x.transpose(0, turn)), Apply(function))
            inputs[f"{name}_{turn}"] = [torch.randn(shape).transpose(0, turn).contiguous()]
    model = Together(cases, inputs)
    result = exported(installed("litert"), model, call := model.flat(inputs), precision=precision, static=True)
    assert result.status == "verified", result.problems
    (got,) = delivered("litert", call.values(), options=in_float32("litert"))
    expected = model(call)
    assert not Comparison(Tolerance()).compare(dict(zip(expected, got, strict=True)), expected, "").differences


@pytest.mark.device
@pytest.mark.parametrize(
    "shape", [(1, 1), (7,), (1, 3), (3, 3), (5, 1), (2, 5, 6), (1, 3, 5, 3), (3, 3, 3, 3)], ids=str
)
def test_a_sum_does_not_see_the_lanes_that_fill_a_group_of_four(exported, delivered, installed, shape):
    divisor = torch.rand(shape[-1]) + 1
    firsts = {"log": torch.log, "inverse": torch.reciprocal, "quotient": lambda x: x / divisor, "root": torch.rsqrt}
    sums = {"sum": Apply(lambda x: x.sum(-1)), "mean": Apply(lambda x: x[..., None].mean(-2))}
    sums |= {"linear": nn.Linear(shape[-1], 2), "product": Apply(lambda x: x[None] @ x[None].mT)}
    if len(shape) == 4:
        sums["convolution"] = nn.Sequential(Apply(lambda x: x.permute(0, 3, 1, 2)), nn.Conv2d(3, 2, 1))
    cases = {f"{a}_{b}": nn.Sequential(Apply(firsts[a]), sums[b]) for a in firsts for b in sums}
    inputs = {name: [torch.rand(shape) + 1.5] for name in cases}
    model = Together(cases, inputs)
    result = exported(installed("litert"), model, call := model.flat(inputs), static=True)
    assert result.status == "verified", result.problems
    (got,) = delivered("litert", call.values(), options=in_float32("litert"))
    expected = model(call)
    assert not Comparison(Tolerance()).compare(dict(zip(expected, got, strict=True)), expected, "").differences


@pytest.mark.device
@pytest.mark.parametrize("shape", [(6,), (3, 6), (1, 3, 6), (2, 3, 6), (1, 2, 3, 6)], ids=str)
def test_integers_meet_constants_and_pads(exported, delivered, installed, shape):
    """With no option set, and with more digits than float16 has."""
    row, whole = torch.randint(3000, 9000, shape[-1:]), torch.randint(3000, 9000, shape)

    def function(x):
        results = [F.pad(x, (1, 2)), F.pad(x, (2, 0), value=5001)]
        return [*results, *(y for c in (row, whole) for y in (c - x, x - c, c + x, c < x, c >= x, c // (x % 7 + 1)))]

    x = torch.randint(3000, 9000, shape)
    assert exported(installed("litert"), function, x).status == "verified"
    assert [y.tolist() for y in delivered("litert", (x,))[0]] == [y.tolist() for y in function(x)]


@pytest.mark.device
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8], ids=str)
def test_bytes_are_padded(exported, delivered, installed, dtype):
    def function(x):
        return F.pad(x, (1, 2)), F.pad(x[0], (1, 2, 0, 1), value=7), F.pad(x, (0, 0, 0, 0, 0, 0, 1, 0))

    result = exported(installed("litert"), function, x := torch.randint(100, (1, 2, 3, 6), dtype=dtype))
    assert result.status == "verified"
    assert any("off the GPU accelerator" in duty for duty in result.duties)
    assert [y.tolist() for y in delivered("litert", (x,))[0]] == [y.tolist() for y in function(x)]


@pytest.mark.device
def test_a_long_sum_of_integers(exported, delivered, installed):
    x = torch.randint(5, (1100, 2))
    assert exported(installed("litert"), lambda x: x.cumsum(0), x).status == "verified"
    assert delivered("litert", (x,))[0][0].equal(x.cumsum(0))

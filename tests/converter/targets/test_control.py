"""Branches and loops on values stay in an ONNX file, and are right on the paths that no example took."""

import onnx
import pytest
import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from unjit.converter.verify.comparison import Comparison, Tolerance


def two_sides(x):
    return x.relu() if x.sum() > 0 else x.tanh() * 2


def sizes_differ(x):
    return x[:1] if x.sum() > 0 else torch.cat([x, x])


def early_return(x):
    if x.sum() > 0:
        return x + 1, 1
    y = x * 2
    if y.max() > 3:
        return y, 2
    return y - 1, 3


def writes_in_a_branch(x):
    y, seen = x.clone(), torch.zeros(3)
    if x.sum() > 0:
        y[0] += 1
        seen[1] = 5
    else:
        y.mul_(2)
    return y, seen


def guarded_extreme(x):
    kept = x[x > 1]
    if kept.numel() == 0:
        return torch.zeros(1)
    return kept.max()[None] + kept[-1]


def halving(x):
    turns = 0
    while bool(x.abs().max() > 1):
        x = x * 0.5
        turns += 1
    return x, turns


def in_place(x):
    y = x.abs()
    while bool(y.max() > 1):
        y -= 1
    return y


def growing(x):
    rows = x[:1]
    for turn in range(20):
        rows = torch.cat([rows, rows[-1:] * 0.5 + turn / 100])
        if bool(rows[-1].abs().max() < 0.4):
            break
    return rows


def over_values(x):
    marks = torch.zeros(12)
    for place in (x.flatten() > 0).nonzero():
        if bool(place[0] % 2 == 0):
            marks[place] = 1
        else:
            marks[place] = x.flatten()[place]
    return marks


def nested(x):
    total = torch.zeros(4)
    for _ in range(int((x[0] > 0).sum())):
        step = x[1]
        while bool(step.abs().sum() > 1):
            step = step / 3
        total = total + step
    return total


def calls():
    return [(torch.randn(3, 4) * scale + shift,) for scale in (0.1, 2, 50) for shift in (-2, 0, 2)]


def kinds_in(graph):
    inner = [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
    return {node.op_type for node in graph.node}.union(*map(kinds_in, inner))


def assert_agrees(function, answers, given):
    for answer, call in zip(answers, given, strict=True):
        assert not isinstance(answer, str), answer
        expected = list(map(torch.as_tensor, pytree.tree_leaves(function(*call))))
        assert not Comparison(Tolerance()).compare(answer, expected, "").differences


@pytest.mark.parametrize(
    "function",
    [
        two_sides,
        sizes_differ,
        early_return,
        writes_in_a_branch,
        guarded_extreme,
        halving,
        in_place,
        growing,
        over_values,
        nested,
    ],
)
def test_every_path_is_in_the_file(exported, delivered, folder, function):
    result = exported("onnx", torch.jit.script(function), torch.randn(3, 4) + 1.5)
    assert result.status == "verified", result.problems
    assert kinds_in(onnx.load(folder / "model.onnx").graph) & {"If", "Loop"}
    given = calls()
    assert_agrees(function, delivered("onnx", *given), given)


def test_a_loop_over_a_free_axis_stays_a_loop(exported, delivered, folder):
    def running(x):
        state = torch.zeros(4)
        for step in range(x.size(0)):
            state = (state * 0.5 + x[step]).tanh()
        return state

    result = exported("onnx", torch.jit.script(running), torch.randn(3, 4))
    assert result.inputs[0].shape == ["x_0", 4]
    given = [(torch.randn(length, 4),) for length in (1, 7, 40)]
    assert_agrees(running, delivered("onnx", *given), given)


def test_a_check_inside_a_branch_holds_only_there(exported, delivered):
    def checked(x):
        if x[0, 0] > 0:
            assert x[1, 1] > 0
            return x * 2
        return x

    assert exported("onnx", torch.jit.script(checked), torch.ones(3, 4)).status == "verified"
    breaking = torch.ones(3, 4) - 2 * torch.eye(3, 4) * torch.tensor([0, 1, 0, 0])
    passed, rejected = delivered("onnx", (-torch.ones(3, 4),), (breaking,))
    assert torch.equal(passed[0], -torch.ones(3, 4))
    assert "gets values that it accepts" in rejected


def appends(x):
    rows: list[Tensor] = [x]
    while bool(rows[-1].abs().max() > 1):
        rows.append(rows[-1] / 2)
    return torch.stack(rows)


def writes_to_either(x):
    y = x + 1
    either = y if x.sum() > 0 else x * 2
    either += 1
    return y


def ranks_differ(x):
    return x if x.sum() > 0 else x[0]


@pytest.mark.parametrize(
    ("function", "reason"),
    [(appends, "a change to a list"), (writes_to_either, "shares its memory"), (ranks_differ, "number of axes")],
)
def test_is_refused(exported, function, reason):
    result = exported("onnx", torch.jit.script(function), torch.randn(3, 4) + 3)
    assert result.status == "unsupported"
    assert reason in result.problems[1]


def same_on_one_side(x):
    if x.sum() > 0:
        first, second = x * 2, x * 3
    else:
        first = x * 4
        second = first[:1]
    first.add_(10)
    return first, second


def same_after_a_turn(x):
    first, second = x * 1, x * 2
    for _ in range(int(-x[0, 0])):
        first = first + 1
        second = first
    first.add_(1)
    return first, second


def older_after_a_turn(x):
    doubled, best = x * 2, torch.zeros(3, 4)
    for _ in range(int(-x[0, 0])):
        best = doubled
    doubled.add_(10)
    return best, doubled


@pytest.mark.parametrize("function", [same_on_one_side, same_after_a_turn, older_after_a_turn])
def test_a_write_to_tensors_that_are_one_for_some_values_is_refused(exported, function):
    result = exported("onnx", torch.jit.script(function), torch.rand(3, 4))
    assert result.status == "unsupported"
    assert "for some input values, shares its memory" in result.problems[1]


def test_an_error_on_a_side_that_the_example_leaves_out_is_no_crash(exported):
    def centred(x):
        if x.sum() < 0:
            assert x.size(0) > 1
            return x - x.mean(0)
        return x

    result = exported("onnx", torch.jit.script(centred), torch.rand(1, 4))
    assert result.status == "unsupported"
    assert "is raised for some values" in result.problems[1]


class RareState(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        if x.abs().max() > 100:
            self.total.add_(x)
        return x + self.total


def test_a_state_that_few_inputs_change_is_kept_or_refused(exported, delivered):
    x = torch.ones(3)
    refused = exported("onnx", torch.jit.script(RareState()), x)
    assert "self.total changes for some inputs, but for none of the examples" in refused.problems
    kept = exported("onnx", torch.jit.script(RareState()), x, examples=[(x,), (x * 2,), (x * 200,)])
    assert kept.status == "verified", kept.problems
    ((y, total),) = delivered("onnx", (x * 300, x))
    assert (y.tolist(), total.tolist()) == ([601] * 3, [301] * 3)

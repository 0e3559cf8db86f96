"""What a runtime cannot compute is rejected with the reason, and what it can is not."""

import json
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.converter.targets.together import Apply

IDS = torch.tensor([[0, 3, 2]])


@pytest.mark.parametrize(
    "model",
    [
        nn.Embedding(5, 2),
        nn.Sequential(Apply(lambda ids: ids.flip(1) + 0 * ids), nn.Embedding(5, 2)),
        lambda ids: torch.arange(10.0).view(2, 5).gather(1, ids),
        lambda ids: torch.arange(10.0).view(2, 5).index_select(1, ids[0]),
    ],
)
def test_an_index_beyond_its_table_is_rejected(exported, delivered, target, model):
    assert exported(target, model, IDS, static=True)
    last, beyond, negative = delivered(target, [IDS + 1], [IDS + 2], [IDS - 1])
    torch.testing.assert_close(last[0], model(IDS + 1).detach())
    assert isinstance(beyond, str)
    assert isinstance(negative, str)


def test_a_negative_index_counts_from_the_end_as_in_torch(exported, delivered, edge_target):
    table = torch.arange(5.0)
    assert exported(edge_target, lambda ids: table[ids], IDS).inputs[0].range == [-5, 4]
    inside, outside = delivered(edge_target, [IDS - 5], [IDS - 6])
    assert inside[0].tolist() == [[0, 3, 2]]
    assert "must be from -5 to 4" in outside


def test_a_product_beyond_the_runtimes_integers_is_rejected(exported, delivered, edge_target):
    assert exported(edge_target, nn.Sequential(Apply(lambda ids: ids * 92821 % 1000)), IDS)
    small, large = delivered(edge_target, [IDS + 80], [IDS + 25000])
    assert torch.equal(small[0], (IDS + 80) * 92821 % 1000)
    assert "gets an integer beyond" in large


def test_an_input_is_narrowed_where_that_spares_an_alarm(exported):
    result = exported("ncnn", lambda mask: (1 - mask).sum(1), IDS)
    assert (result.inputs[0].range, result.alarm) == ([-(2**22), 2**22], None)


def test_integers_that_only_become_floats_may_use_32_bits(exported):
    samples = torch.tensor([2**31 - 1, -(2**31), 12345], dtype=torch.int32)
    assert exported("ncnn", lambda x: x.float() / 2**31, samples).inputs[0].range is None


@pytest.mark.parametrize(
    ("function", "example", "reason"),
    [
        (lambda x: x * 92821, IDS + 25000, "aten::mul in Model.forward, line 9 of model.py: an integer beyond"),
        (lambda x: x + 1, IDS + 2**40, "an example outside the integers that it can take"),
        (
            lambda x: F.conv1d(x.log(), torch.ones(1, 1, 2)),
            torch.zeros(1, 1, 3),
            "aten::conv1d in Model.forward, line 10 of model.py: an infinity",
        ),
    ],
)
def test_an_example_that_would_be_rejected_refuses_the_target(exported, function, example, reason):
    result = exported("litert", function, example)
    assert result.status == "unsupported"
    assert reason in result.problems[1]


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (lambda x: F.pad(x, (1, 1)) * 2 + 1, None),
        (lambda x: x.relu(), "free of NaN"),
        (lambda x: x.softmax(1), "finite or -inf"),
        (nn.Linear(3, 2), "finite"),
    ],
)
def test_a_port_says_which_floats_it_takes(exported, delivered, function, values):
    result = exported("ncnn", function, torch.randn(1, 3))
    assert (result.inputs[0].values, result.alarm) == (values, None)
    answers = delivered("ncnn", *([torch.tensor([[0, 1, odd]])] for odd in (-math.inf, math.inf, math.nan)))
    taken = [None, "free of NaN", "finite or -inf", "finite"].index(values)
    assert [answer == f"ValueError: in0 must be {values}" for answer in answers] == [taken > 2, taken > 1, taken > 0]


@pytest.mark.parametrize("name", ["mnn", "litert"])
def test_a_model_that_looks_for_nan_gets_it(exported, delivered, name):
    model, x = nn.Sequential(Apply(lambda x: x.nan_to_num(2, 3, 4)), nn.Linear(4, 2)), torch.randn(1, 4)
    assert exported(name, model, x).inputs[0].values is None
    odd = torch.tensor([[math.nan, math.inf, -math.inf, 1]])
    torch.testing.assert_close(delivered(name, [odd])[0][0], model(odd).detach())


def test_made_up_values_that_the_model_cannot_use_do_not_refuse_the_target(exported):
    model = nn.Sequential(Apply(torch.log), nn.Linear(3, 2), nn.ReLU())
    assert exported("ncnn", model, torch.rand(4, 3), examples=[]).status == "verified"


def causal(x):
    return (x @ x.mT).masked_fill(torch.ones(3, 3).triu(1).bool(), -math.inf).softmax(-1) @ x


@pytest.mark.parametrize(
    "function",
    [
        causal,
        lambda x: x * ((x * x).mean(-1, keepdim=True) + 1e-6).rsqrt(),
        lambda x: (x.square() @ torch.ones(3, 3) + 1e-6).log(),
        lambda x: F.normalize(x, dim=-1),
        lambda x: x.log_softmax(-1),
        lambda x: x / (x.std() + 1e-5),
    ],
)
def test_usual_code_before_a_layer_needs_no_alarm(exported, edge_target, function):
    result = exported(edge_target, nn.Sequential(Apply(function), nn.Linear(3, 2)), torch.randn(1, 3, 3))
    assert (result.status, result.alarm) == ("verified", None)


def test_the_summary_the_report_and_the_script_explain_an_alarm(saved, cli, delivered, folder):
    model = nn.Sequential(Apply(lambda x: x / x.sum()), nn.Linear(3, 2))
    run = cli("convert", saved(model, torch.ones(1, 3)), "-o", folder, "--to", "ncnn")
    assert "an app must keep in0 finite" in run.out
    assert "an app must discard the results unless the output out1 is all zeros" in run.out
    (row,) = json.loads((folder / "report.json").read_text())["targets"]
    assert (len(row["outputs"]), row["alarm"]["alarms"]) == (1, ["aten::div in 0 gets a divisor of zero"])
    fine, rejected = delivered("ncnn", [torch.ones(1, 3)], [torch.zeros(1, 3)])
    assert len(fine) == 1
    assert rejected.endswith("since aten::div in 0 gets a divisor of zero")
    assert cli("check", folder).status == 0

"""Models that are given to `convert` as they are in memory."""

import dataclasses
from typing import NamedTuple

import pytest
import torch
import transformers
from torch import Tensor, nn

import unjit


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.utils.weight_norm(nn.Conv1d(2, 3, 3)), nn.BatchNorm1d(3), nn.Dropout())
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x, gain: float = 2.0):
        self.calls += 1
        return self.body(x) * gain / x.size(2) + self.calls


def test_a_module_converts_and_stays_as_it_was(tmp_path, imported, monkeypatch):
    source, x = Counting(), torch.rand(4, 2, 30)
    monkeypatch.delattr(torch.jit, "trace")
    result = unjit.convert(source, tmp_path / "out", examples=[(torch.rand(1, 2, 8),)], to=["ncnn"])
    assert result.verdict.tolerance is None
    assert (result.targets[0].status, str(result.source)) == ("verified", "Counting")
    assert (source.training, source.calls, source.body[1].num_batches_tracked) == (True, 0, 0)
    model = imported(tmp_path / "out").load()
    assert model.state_dict().keys() == source.state_dict().keys()
    assert torch.equal(model(x), source.eval()(x))
    assert unjit.check(tmp_path / "out")


class Choosy(nn.Module):
    def forward(self, x, flip=False):
        x = x / 255 if x.dtype == torch.uint8 else x
        x = x[None] if x.dim() == 1 else x
        return x.flip(1) if flip or x.size(1) > 20 else x + 1


@pytest.mark.parametrize(
    "args",
    [(torch.ones(2, 4).byte(), False), (torch.ones(4), False), (torch.ones(2, 21), False), (torch.ones(2, 4), True)],
)
def test_what_the_call_did_not_show_is_rejected(tmp_path, imported, args):
    unjit.convert(Choosy(), tmp_path / "out", examples=[(torch.rand(2, 4), False)])
    with pytest.raises((TypeError, ValueError), match=r"exported only|unpack"):
        imported(tmp_path / "out").load()(*args)
    with pytest.raises(unjit.InputError, match="rejects"):
        unjit.convert(Choosy(), tmp_path / "both", examples=[(torch.rand(2, 4), False), args])


class Pair(NamedTuple):
    first: Tensor
    second: Tensor


class Structured(nn.Module):
    def forward(self, pair: Pair, *rest):
        return Pair(pair.first + rest[0], pair.second), pair.first.max(0)


def test_named_tuples_and_unnamed_arguments(tmp_path, imported):
    x = torch.rand(3)
    unjit.convert(Structured(), tmp_path / "out", examples=[(Pair(x, x + 1), x + 2)])
    assert torch.equal(imported(tmp_path / "out").load()((x, x), x)[0].first, x + x)


def test_a_model_of_transformers_gives_a_dict(tmp_path, imported):
    config = transformers.BertConfig(vocab_size=50, hidden_size=24, num_hidden_layers=2, intermediate_size=16)
    source, ids = transformers.BertModel(config).eval(), torch.randint(50, (3, 9))
    unjit.convert(source, tmp_path / "out", examples=[(ids[:1, :5], torch.ones(1, 5).long())])
    got = imported(tmp_path / "out").load()(ids, (ids > 9).long())
    assert torch.equal(got["pooler_output"], source(ids, (ids > 9).long()).pooler_output)


def test_an_exported_program_converts(tmp_path):
    program = torch.export.export(Counting().eval(), (torch.rand(1, 2, 8),))
    assert unjit.convert(program, tmp_path / "out").verdict
    assert program.example_inputs
    assert program.module()(torch.rand(1, 2, 8)).shape == (1, 3, 6)


class Net(nn.Module):
    def __init__(self, body, layer=None):
        super().__init__()
        self.body, self.layer = body, layer

    def forward(self, x):
        return self.body(self.layer, x)


@dataclasses.dataclass
class Result:
    value: Tensor


@pytest.mark.parametrize(
    ("body", "other"),
    [
        (lambda _, x: x + ((x.size(0) // 16) * (x.size(1) // 16) == 196), torch.ones(224, 224)),
        (lambda _, x: x.mean(0) if x.numel() else x.new_zeros(x.size(1)), torch.ones(0, 4)),
        (lambda _, x: x + (1 if x.size(0) > 1 else 2), torch.ones(1, 4)),
        (lambda _, x: x + (1 if x.is_contiguous() else 2), torch.ones(3, 4).T),
    ],
)
def test_a_rare_branch_that_the_call_did_not_take_is_rejected(tmp_path, imported, body, other):
    unjit.convert(Net(lambda _, x: body(_, x) * 1.0), tmp_path / "out", inputs=["256x256"])
    try:
        got = imported(tmp_path / "out").load()(other)
    except ValueError as error:
        assert "exported" in str(error)
    else:
        assert torch.equal(got, body(None, other))


@pytest.mark.parametrize(
    ("body", "layer"),
    [
        (lambda _, x: x.contiguous().view(-1), None),
        (lambda _, x: x.contiguous().add_(1) + x, None),
        (lambda layer, x: layer(x)[0], nn.LSTM(4, 3, batch_first=True)),
        (lambda layer, x: layer(x)[0], nn.GRU(4, 3, bidirectional=True)),
        (lambda layer, x: layer(x), nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
        (lambda _, x: Result(x + 1), None),
    ],
)
def test_it_takes_other_sizes_and_strides(tmp_path, imported, body, layer):
    source, x = Net(body, layer).eval(), torch.rand(7, 3, 4).transpose(0, 1)
    unjit.convert(source, tmp_path / "out", inputs=["2x5x4"])
    got, expected = imported(tmp_path / "out").load()(x.clone()), source(x.clone())
    torch.testing.assert_close(got, vars(expected) if isinstance(expected, Result) else expected)


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Unknown:
    def __init__(self, value):
        self.value = value


class Counter(nn.Module):
    count = 0

    def forward(self, x):
        self.count += 1
        return x * (self.count > 10)


class Boxing(nn.Module):
    def forward(self, x):
        return Unknown(x)


@pytest.mark.parametrize(
    ("model", "options", "error", "message"),
    [
        (
            nn.Sequential(Gate()),
            {"inputs": ["2"]},
            unjit.UnsupportedError,
            r"values.* in 0 \(Gate\), line \d+ of test_",
        ),
        (Boxing(), {"inputs": ["2"]}, unjit.UnsupportedError, "a result of class .*Unknown"),
        (Counter(), {"inputs": ["2"]}, unjit.UnsupportedError, r"self.count changes .*\n.*register_buffer"),
        (Gate(), {}, unjit.InputError, "examples="),
        (nn.Linear(3, 3), {"inputs": ["2"]}, unjit.InputError, "Linear rejects"),
        (torch.relu, {"inputs": ["2"]}, unjit.InputError, "this is a builtin"),
    ],
)
def test_says_why_it_cannot(tmp_path, capfd, model, options, error, message):
    with pytest.raises(error, match=message):
        unjit.convert(model, tmp_path / "out", **options)
    assert capfd.readouterr() == ("", "")
    assert not (tmp_path / "out").exists()

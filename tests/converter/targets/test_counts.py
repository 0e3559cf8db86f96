"""Results whose size depends on values, in every target: for none, some and all of the elements."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import nms

from tests.converter.targets.devices import in_float32
from tests.converter.targets.together import Apply, Together
from unjit.converter.verify.comparison import Comparison, Tolerance


def suppressed(x):
    boxes, scores = torch.cat([x[:, :2], x[:, :2] + x[:, 2:3] + 1], 1), x[:, 3]  # some of them inverted
    boxes, scores = boxes[scores > 0], scores[scores > 0]
    kept = nms(boxes, scores, 0.3)
    return boxes[kept], scores[kept[:3]]


def written_back(x):
    result = torch.zeros_like(x)
    result[x[:, 0] > 0] = x[x[:, 0] > 0] * 2
    return result


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), nn.ReLU())

    def forward(self, x):
        return self.layers(x[x[:, 0] > 0])


CASES = {
    "elements": lambda x: x[x > 0],
    "places": lambda x: (x.view(5, 4, 4) > 0).nonzero(),
    "columns": lambda x: x.T[:, x[:, 0] > 0].flatten(),
    "joined": lambda x: torch.cat([x[x[:, 0] > 0], x[:2], x[x[:, 1] > 0]]),
    "reduced": lambda x: (lambda y: (y.sum(0), y.cumsum(0), y.T @ y, F.pad(y, (0, 0, 1, 2)).amax(0)))(x[x[:, 0] > 0]),
    "ordered": lambda x: (lambda y: (y.sort(0), y.flip(0), y[1::2], y[-2:]))(x[x[:, 0] > 0] - 9),
    "counted": lambda x: (lambda y: y / y.size(0) + torch.arange(y.size(0)))(x[x > 0]),
    "suppressed": suppressed,
    "written_back": written_back,
}


def drawn(shift):
    return torch.randn(20, 4) + shift


@pytest.mark.device
def test_it_gives_as_many_results_as_the_source(exported, delivered, target):
    cases = CASES | {"layers": Layers()}
    model = Together(cases, dict.fromkeys(cases, (None,))).eval()
    calls = [model.flat({name: [drawn(shift)] for name in cases}) for shift in (0, -9, -1.5, 0.5, 9)]
    result = exported(target, model, calls[0])
    assert result.status == "verified", "\n".join(result.problems)
    assert (result.counts is None) == (target == "onnx")
    answers = delivered(target, *(call.values() for call in calls), options=in_float32(target))
    for call, answer in zip(calls, answers, strict=True):
        assert not isinstance(answer, str), answer
        with torch.no_grad():
            expected = model(call)
        assert (
            not Comparison(Tolerance(1e-3)).compare(dict(zip(expected, answer, strict=True)), expected, "").differences
        )


def test_an_app_is_told_where_the_results_end(exported, edge_target):
    result = exported(edge_target, lambda x: (x + 1, x[x[:, 0] > 0]), drawn(0))
    assert [(port.shape, port.counted) for port in result.outputs] == [([20, 4], None), ([20, 4], [[0, 0]])]
    assert (
        f"cut axis 0 of {result.outputs[1].name} to {result.counts.name}[0], since the rest is filler" in result.duties
    )


def test_what_the_source_cannot_do_with_nothing_is_rejected(exported, delivered, target):
    model = Apply(lambda x: (lambda y: (y.max(), y.mean(0), y.softmax(0), y[2]))(x[x[:, 0] > 0]))
    assert exported(target, model, drawn(0)).status == "verified"
    some, none = delivered(target, (x := drawn(0.3),), (drawn(-9),))
    assert not Comparison(Tolerance()).compare(tuple(some), model(x), "").differences
    assert isinstance(none, str)


def test_a_long_chain_of_overlapping_boxes_is_right_or_rejected(exported, delivered, target):
    def chain(step):
        starts = torch.arange(100.0)[:, None] * torch.tensor([step, 0])
        return torch.cat([starts, starts + 10], 1), -torch.arange(100.0)

    assert exported(target, lambda boxes, scores: nms(boxes, scores, 0.5), *chain(20)).status == "verified"
    (answer,) = delivered(target, chain(3))
    if target in ("onnx", "litert"):
        assert torch.equal(answer[0], torch.arange(0, 100, 2))
    else:
        assert "a chain of over 32 boxes" in answer


def test_a_mask_beside_a_free_size(exported, delivered, target):
    examples = [(torch.randn(length, 4),) for length in (9, 14)]
    result = exported(target, suppressed, *examples[0], examples=examples)
    assert result.status == "verified", result.problems
    (answer,) = delivered(target, (x := torch.randn(50, 4),))
    assert not Comparison(Tolerance()).compare(tuple(answer), suppressed(x), "").differences


class Packed(nn.Module):
    def __init__(self, layer, total_length):
        super().__init__()
        self.layer, self.total_length = layer(4, 5, 2, bidirectional=True), total_length

    def forward(self, x, lengths):
        outputs, state = self.layer(nn.utils.rnn.pack_padded_sequence(x, lengths, enforce_sorted=False))
        return *nn.utils.rnn.pad_packed_sequence(outputs, padding_value=-1, total_length=self.total_length), *state


@pytest.mark.parametrize(("layer", "total_length"), [(nn.LSTM, None), (nn.GRU, 8)])
def test_a_packed_sequence_takes_other_lengths(exported, delivered, target, layer, total_length):
    model = Packed(layer, total_length).requires_grad_(False)
    first, *others = [(torch.randn(6, 3, 4), torch.tensor(own)) for own in ([6, 2, 4], [1, 1, 3], [5, 6, 6], [0, 2, 2])]
    result = exported(target, model, *first)
    assert result.status == "verified", result.problems
    *answers, rejected = delivered(target, *others)
    for call, answer in zip(others, answers, strict=False):
        assert not Comparison(Tolerance(1e-3)).compare(tuple(answer), model(*call), "").differences
    assert isinstance(rejected, str)


def test_a_float64_model_is_computed_in_float32(exported, delivered, target):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.GELU(), nn.Upsample(7, mode="bilinear"), nn.Linear(7, 2)).double()
    result = exported(target, model, torch.randn(1, 3, 6, 6).double())
    assert result.status == "verified", result.problems
    assert any("float32" in note for note in result.notes)
    (answer,) = delivered(target, (x := torch.randn(1, 3, 6, 6).double(),))
    assert not Comparison(Tolerance(1e-3)).compare(answer[0], model(x).detach(), "").differences


def test_filler_neither_wins_among_bytes_nor_rejects_a_call(exported, delivered, target):
    def chosen(levels, numbers):
        kept = levels[levels > 50]
        return kept.sort(descending=True)[0], kept.argmax(), 100 // numbers[numbers != 0]

    levels = torch.tensor([60, 200, 70, 90], dtype=torch.uint8)
    assert exported(target, chosen, levels, torch.arange(1, 4)).status == "verified"
    (answer,) = delivered(target, (levels.index_fill(0, torch.tensor(2), 7), torch.zeros(3, dtype=torch.int64)))
    assert [x.tolist() for x in answer] == [[200, 90, 60], 1, []]

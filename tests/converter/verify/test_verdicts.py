"""What a conversion's verdict covers, and what it admits to not covering."""

import enum
from typing import NamedTuple

import pytest
import torch
from torch import Tensor, nn

import unjit


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("model", "shape", "second"),
    [
        (nn.Tanh(), (2, 5, 5), "3x6x8"),
        (nn.Conv2d(3, 2, 3), (1, 3, 64, 64), "2x3x49x51"),
        (nn.Linear(4, 2), (1, 6, 4), "2x7x4"),
        (nn.Sequential(nn.LSTM(3, 4)), (5, 2, 3), "6x3x3"),  # its kernel would take any number of features
        (nn.PixelUnshuffle(8), (1, 1, 64, 64), "2x1x32x32"),
        (nn.Sequential(nn.Flatten(), nn.Linear(12, 2)), (1, 3, 4), "2x3x4"),
        (Apply(lambda x: x.squeeze(0).t() @ torch.ones(3)), (1, 3, 4), "1x3x5"),
    ],
)
def test_finds_a_second_size_that_the_source_accepts(converted, model, shape, second):
    first = "x".join(map(str, shape))
    assert converted(model, torch.randn(shape)).verdict.checked == {"forward": [first, first, second]}


def test_a_model_of_one_size_is_called_twice(converted):
    assert converted(Apply(lambda x: x.view(6) * 2), torch.randn(2, 3)).verdict.checked == {"forward": ["2x3"] * 2}


@pytest.mark.parametrize(
    ("function", "weakness"),
    [(lambda x: x[:0] + 1, "empty"), (lambda x: x.abs() * 0, "constant"), (lambda x: x * torch.nan, "all NaN")],
)
def test_flags_an_output_that_proves_little(converted, function, weakness):
    verdict = converted(Apply(lambda x: (x + 1, function(x))), torch.randn(4)).verdict
    assert verdict.warnings == [f"output 2 of forward is {weakness} in every call, which proves little"]


@pytest.mark.parametrize("function", [torch.log, torch.bernoulli])
def test_makes_up_tamer_values_where_the_first_are_out_of_range(saved, tmp_path, function):
    unjit.convert(saved(Apply(function), torch.rand(50)), tmp_path / "out")
    calls = torch.load(tmp_path / "out" / "reference.pt")["calls"]
    assert any(call["result"].isfinite().all() for call in calls)


def test_says_when_only_the_optimising_executor_agrees(converted):
    verdict = converted(Apply(lambda x: x * 1.0), torch.arange(4)).verdict
    assert (verdict.agrees, verdict.executor) == (True, "optimising")


class Meter(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x: Tensor, gain: int):
        self.calls += 1
        if gain < 0:
            raise ValueError("the gain is negative")
        return self.amplify(x, gain) + self.calls

    def amplify(self, x: Tensor, gain: int):
        return x * gain

    @torch.jit.export
    def reset(self):
        self.calls = 0

    @torch.jit.export
    def invert(self, y: Tensor):
        return y - self.calls


def test_lists_the_methods_and_branches_that_never_ran(converted):
    result = converted(torch.jit.script(Meter()), torch.randn(3), 2)
    assert list(result.verdict.checked) == ["forward", "reset"]
    assert result.verdict.methods_not_run == ["invert"]
    (line,) = result.verdict.branches_not_run
    assert "raise ValueError" in (result.folder / "model.py").read_text().splitlines()[line - 1]


def test_further_examples_close_the_gaps(converted):
    x = torch.randn(3)
    result = converted(torch.jit.script(Meter()), examples=[(x, 2), (x, -1), {"invert": (x,)}])
    assert "(3, -1) (raises)" in result.verdict.checked["forward"]
    assert (result.verdict.methods_not_run, result.verdict.branches_not_run) == ([], [])
    assert unjit.check(result.folder)
    assert unjit.check(result.folder, result.source)


def test_a_source_that_raises_on_the_only_example_is_bad_input(converted):
    with pytest.raises(unjit.InputError, match=r"source rejects the example\s+.*ValueError: the gain is negative"):
        converted(torch.jit.script(Meter()), torch.randn(3), -1)


def test_a_rejected_input_is_traced_to_its_module(saved, tmp_path):
    path = saved(Apply(nn.Sequential(nn.Embedding(2, 3))), torch.ones(4, dtype=torch.int64))
    with pytest.raises(unjit.InputError, match=r"in function\.0 \(Embedding\): aten::embedding: index out of range"):
        unjit.convert(path, tmp_path / "out", inputs=["4:i64:5..9"])


@pytest.mark.parametrize(
    ("inputs", "message"), [(["2x5x9", "2x2x4", "2x2x4"], "takes 3 features"), (["7x5x3", "2x2x4", "2x2x4"], "states")]
)
def test_a_traced_lstm_rejects_what_its_kernel_would_read_past(saved, tmp_path, inputs, message):
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm = nn.LSTM(3, 4, batch_first=True, bidirectional=True)

        def forward(self, x, h, c):
            return self.lstm(x, (h, c))

    path = saved(Recurrent(), torch.rand(2, 5, 3), torch.rand(2, 2, 4), torch.rand(2, 2, 4))
    assert unjit.convert(path, tmp_path / "out").verdict
    with pytest.raises(unjit.InputError, match=message):
        unjit.convert(path, tmp_path / "out", inputs=inputs)


class Side(enum.Enum):
    LEFT = 1
    RIGHT = 2


class Span(NamedTuple):
    low: Tensor
    high: Tensor


class Box:
    def __init__(self, content: Tensor):
        self.content = content


class Everything(nn.Module):
    def forward(self, span: Span):
        side = Side.LEFT if bool(span.low.sum() > 0) else Side.RIGHT
        return Span(span.high + 1, span.low * 2), side, Box(span.low + 1), {"name": "x"}, None, span.low.to_sparse()


def test_named_tuples_enums_and_objects_are_compared(converted):
    result = converted(torch.jit.script(Everything()), (torch.rand(3), torch.rand(3)))
    assert unjit.check(result.folder)
    code = result.folder / "model.py"
    code.write_text(code.read_text().replace("self.content = content", "self.content = -content"))
    assert "result[2].content" in unjit.check(result.folder).differences[0]


def asks_for_its_device(x):
    return x * 2 if x.device == torch.device("cuda") else x + 1


def test_a_source_that_asks_for_an_accelerator_gets_the_true_answer(converted, imported):
    conversion = converted(torch.jit.script(asks_for_its_device), torch.randn(3))
    assert conversion.verdict and imported(conversion.folder).load()(torch.zeros(1)).item() == 1


def test_a_trace_may_write_to_a_constant_of_its_graph(converted):
    def accumulate(x):
        total = torch.tensor(0.0)
        total += x.sum()
        return total * 1

    assert converted(accumulate, torch.randn(3)).verdict

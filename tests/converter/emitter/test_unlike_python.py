"""Where TorchScript and Python part, the module agrees or raises, and ordinary code stays as it was written."""

import math
from typing import Dict, List, NamedTuple, Optional, Tuple

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.passes.conftest import Net

X = torch.arange(24.0).view(2, 3, 4)
BYTES = torch.tensor([0, 100, 200, 255], dtype=torch.uint8)


def border(x):
    return x[..., 1:-1, 1:-1]


@pytest.mark.parametrize("level", ["none", "exact", "fast"])
def test_an_ellipsis_counts_from_the_end_at_every_rank(write, level):
    assert "x[..., 1:-1, 1:-1]" in write(torch.jit.script(border), X, X[0], X.expand(5, 2, 3, 4), level=level)


def test_a_traced_slice_counts_from_the_front_at_every_rank(write):
    write(lambda x: F.pad(x[..., 1:], (1, 0))[..., :3], X[None], X[None, ..., None], X[None, None])


def test_a_cast_stays_unless_the_dtype_is_proven(write):
    assert "float()" in write(lambda x: (x.float() - 128) / 128, torch.rand(4), BYTES)
    assert "float()" not in write(Net(lambda m, x: m.fc(x) + x.float(), fc=nn.Linear(4, 4)), X, X[0])


def guarded_sizes(x):
    rows = x.size(0)
    if x.dim() < 3:
        return x * rows
    return x * rows * x.size(2)


def test_a_size_is_not_read_before_the_test_for_its_axis(write):
    write(torch.jit.script(guarded_sizes), X, X[0])


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x):
        return self.fc(x.float() * 2).view(x.size(0), x.size(1), 4)


@pytest.mark.parametrize("level", ["exact", "none"])
def test_blocks_stay_one_class_if_only_the_first_input_is_open(write, level):
    written = write(nn.Sequential(Block(), Block(), Block()), X, X.long(), level=level)
    assert written.code.count("(nn.Module):") == 1


@pytest.mark.parametrize(
    ("layer", "example", "other"),
    [
        (lambda: nn.InstanceNorm2d(4, affine=True), (4, 4, 4, 4), (4, 4, 4)),
        (lambda: nn.AdaptiveAvgPool2d((None, 2)), (2, 4, 6, 5), (4, 6, 5)),
        (lambda: nn.LocalResponseNorm(3), (4, 4, 4, 4), (4, 4, 4, 4, 1)),
        (lambda: nn.RNNCell(4, 4), (3, 4), (4,)),
    ],
)
def test_a_traced_layer_runs_the_ops_of_its_trace_at_another_rank(write, layer, example, other):
    for model in (layer(), nn.Sequential(layer())):
        write(model, torch.rand(example), torch.rand(other))


def test_a_traced_recurrent_layer_does_not_take_a_sequence_for_another_one(write):
    written = write(Net(lambda m, x: m.rnn(x)[0], rnn=nn.RNN(4, 5)), X)
    assert "nn.RNN(4, 5)" in written
    with pytest.raises(RuntimeError, match="unbatched"):
        written.model(X[0])


def test_a_traced_constant_promotes_as_the_file_does(write):
    assert "torch.tensor(2" in write(lambda x: x // 2.5, X, BYTES)
    assert "// 2" in write(lambda x: x.argmax(0) // 2, X, X[0, 0])


def scaled_in_place(x):
    x *= 0.1
    return x


def test_a_factor_in_place_is_rounded_as_in_the_source(write):
    for source in (torch.jit.script(scaled_in_place), scaled_in_place):
        write(source, X, X.bfloat16() * 1.3, X.half() * 1.3, X.double(), X.sum() / 7)


def same_padding(x):
    return F.pad(x, (0, ((x.size(3) / 2).ceil() - 1).long() * 2 + 3 - x.size(3)))


def test_a_size_that_float32_would_round_is_refused(write):
    written = write(same_padding, torch.rand(1, 1, 2, 5), torch.rand(1, 2, 1, 8), torch.ones(0, 1, 1, 15_999_999))
    assert "math.ceil(" in written
    with pytest.raises(ValueError, match="16777217 is too large"):
        written.model(torch.ones(0, 1, 1, 2**24 + 1))


def test_the_size_of_a_signal_stays_a_tensor(write):
    write(lambda x: x.new_ones(0, (x.size(1) / 1).ceil().long()), torch.ones(0, 5), torch.ones(0, 2**24 + 1))


def row_is_written(x, index):
    row = x[index]
    row += 1
    return x.sum(0) + row


def base_is_written(x, index):
    row = x[:, index]
    x.zero_()
    return row + 1


def row_is_viewed(x, index):
    return x[:, index].view(-1)


def indices_lie_apart(x, index):
    last = torch.tensor([0, 3])
    y = x.clone()
    y[index, :, last] = x[index, :, last] * 2
    return x[index, :, last], y


@pytest.mark.parametrize("function", [row_is_written, base_is_written, row_is_viewed, indices_lie_apart])
@pytest.mark.parametrize("scripted", [False, True])
def test_a_0d_index_is_no_number(write, function, scripted):
    calls = (X.clone(), torch.tensor([1, 0])), (X.clone(), torch.tensor(1))
    write(torch.jit.script(function) if scripted else function, *calls)


def test_a_returned_row_shares_no_memory_with_the_input(write):
    row = write(lambda x, index: x[index], (X, torch.tensor([1]))).model(X, torch.tensor(1))
    assert row.untyped_storage().data_ptr() != X.untyped_storage().data_ptr()


def plain_indexing(x):
    return x[x > 3].relu_(), x[torch.arange(2), x.sum(2).argmax(1)], x[x.argmin()].relu() > 0


def test_other_indices_need_no_copy(write):
    assert "clone" not in write(torch.jit.script(plain_indexing), X)


class Range(NamedTuple):
    low: float
    count: int


def takes_floats(
    x,
    scale: float,
    maybe: Optional[float],
    many: List[float],
    pair: Tuple[float, int],
    named: Dict[str, float],
    span: Range,
):
    y = x * scale if maybe is None else x * maybe
    return y, x * many[0], x * pair[0], x * pair[1], x * named["a"], x * span.low, x * span.count, scale


@pytest.mark.parametrize("maybe", [None, 3])
def test_an_int_that_is_passed_for_a_float_becomes_one(write, maybe):
    write(torch.jit.script(takes_floats), (BYTES, 2, maybe, [2, 3.5], (2, 2), {"a": 2}, Range(2, 2)))


class Tempered(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(4, 4)

    def forward(self, x, gain: float, slope: float, limit: float):
        y = F.leaky_relu(self.fc(x) * gain, slope / 2)
        return F.layer_norm(y, [4], eps=slope) if limit > 1 else y * (limit * 0.5)


def test_but_not_where_nothing_could_tell(write):
    assert "float(" not in write(torch.jit.script(Tempered()), (X, 2, 1, 1), (X, 2, 1, 2))


class Generator(nn.Module):
    def __init__(self):
        super().__init__()
        self.state = 1

    def forward(self, x):
        self.state = self.state * 6364136223846793005 + 1442695040888963407
        return x * (self.state % 1000), self.state >> 33


def test_state_wraps_around(write):
    written = write(torch.jit.script(Generator()), *[X] * 5)
    assert written.code.partition("def forward")[2].count("wrap_around(") == 1


def fibonacci(x):
    older, newer = 0, 1
    for _ in range(x.numel() * 5):
        older, newer = newer, older + newer
    return older


def growth(x):
    total = 2
    for _ in range(x.numel() * 9):
        total += total // 2
    return total


def hashed(x):
    codes = [7]
    for size in x.shape * 9:
        codes.append(codes[-1] * 31 + size)
    return codes[-1] % 1000003


@pytest.mark.parametrize("function", [fibonacci, growth, hashed])
def test_what_grows_in_a_loop_wraps_around(write, function):
    write(torch.jit.script(function), X)


def test_a_traced_size_wraps_around(write):
    write(lambda x: x * (x.size(0) * 2**62 // 2**61), X, X.expand(3, 2, 3, 4))


def window(x, start: int, hop: int):
    return x[..., start * hop : (start + 1) * hop + 2]


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.steps, self.hop = 0, 160

    def forward(self, x, times: int):
        self.steps += 1
        batch, rows, columns = x.shape
        total, offset, left = x.sum() / (batch * rows * columns), 0, columns
        for index in range(times):
            total = total + window(x, index, self.hop).sum() + x[:, index * rows : (index + 1) * rows].sum()
            offset += columns
        for start in range(1, columns, 2):
            total = total * (start - 1)
        while left > 0:
            left -= 2
        return total * (math.ceil(columns / 3) * 3), self.steps * 2, offset, left, x.new_ones(times * times)


def test_sizes_and_counters_do_not(write):
    written = write(torch.jit.script(Counting()), (X, 2), (X, 3))
    assert "wrap_around" not in written


def sorted_down(numbers: List[float]):
    numbers.sort(reverse=True)
    return numbers


def test_a_nan_that_cannot_be_sorted_alike_is_refused(write):
    written = write(torch.jit.script(sorted_down), ([1.0, 3.0, 2.0],))
    with pytest.raises(ValueError, match="NaN"):
        written.model([1.0, math.nan, 2.0])

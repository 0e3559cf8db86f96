"""Traced computations: sizes, numbers, indexing, the order of writes, and devices."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

IMAGES = torch.randn(1, 4, 8, 10), torch.randn(2, 4, 9, 5)


def body_of(written):
    return written.code.partition("def forward")[2].partition("\n\n")[0]


def test_sizes_are_python_numbers(write):
    def function(x):
        n, c, h, w = x.shape
        return F.pad(x, (0, -w % 3))[:, :, : -(-h // 4)].reshape(n, c // 2, -1) / (h * w)

    written = write(function, *IMAGES)
    assert ", w = x.shape" in written
    assert "torch.tensor" not in body_of(written)
    assert "int(" not in body_of(written)


def test_a_rounded_quotient_of_image_sizes_is_a_number(write):
    written = write(lambda x: F.pad(x, (0, ((x.size(3) / 2).ceil() * 2 - x.size(3)).clamp(min=0).long())), *IMAGES)
    assert "math.ceil(" in written


def test_a_quotient_that_float32_may_round_stays_a_tensor(write):
    written = write(lambda x: x[: (x.size(0) / 3).ceil().long()], torch.zeros(7))
    written.agree(torch.zeros(1).expand(3 * 2**24 + 1))


def test_a_power_of_a_size_keeps_its_float32_rounding(write):
    write(lambda x: x.double() * x.size(-1) ** -0.5, *IMAGES)


def test_a_size_that_is_changed_in_place(write):
    def function(x):
        width = x.size(3)
        half = width // 2
        width -= half
        width += 1
        return x[..., :width], x[..., half:], width

    write(function, *IMAGES)


def test_sizes_cross_modules_as_numbers(write):
    class Tokens(nn.Module):
        def forward(self, x):
            return x.flatten(2), x.size(2), x.size(3)

    class Image(nn.Module):
        def forward(self, x, height, width):
            return x.view(x.size(0), -1, width, height + 0)

    class Both(nn.Module):
        def __init__(self):
            super().__init__()
            self.tokens, self.image = Tokens(), Image()

        def forward(self, x):
            return self.image(*self.tokens(x))

    written = write(Both(), *IMAGES)
    assert "height: int" in written
    assert "torch.tensor" not in written


@pytest.mark.parametrize(
    "number", [0.1, 1 / 3, 1e-300, -2.5, 2**53 + 1, math.pi, math.inf, -math.inf, math.nan, 1 - 2j]
)
def test_numbers_keep_every_bit(write, number):
    write(lambda x: (x * number, number**x, number - x), torch.randn(5, dtype=torch.float64))


@pytest.mark.parametrize(
    "index",
    ["x[:, 1:, ::2]", "x[0, :, None, -1]", "x[..., 2:-1]", "x[:, :, 0, 1:]", "x[None, :, None]", "x[:, 1][:, 2:][0]"],
)
@pytest.mark.parametrize("level", ["none", "exact"])
def test_indexing_is_one_expression(write, index, level):
    written = write(eval(f"lambda x: {index}"), *IMAGES, level=level)
    assert body_of(written).count("x[") == 1


def test_writes_through_indexes(write):
    def function(x):
        y = x.clone()
        y[:, 0] = 3
        y[:, 1:3] += x[:, :2]
        y[y > 2] = -1
        y[:, :, 0] = x[:, :, 1]
        y += 1
        return y[:, 1:]

    written = write(function, *IMAGES)
    for line in ("y[:, 0] = 3", "y[:, 1:3] += x[:, :2]", "y[y > 2] = -1", "y += 1"):
        assert line in written


def test_a_read_is_not_moved_across_a_write(write):
    def function(x):
        before = x * 2
        view = x[:, :2]
        view.add_(1)
        return torch.cat([x.mul_(3) + before, x.sin() + x.cos_()])

    write(function, *IMAGES)


def test_a_size_is_not_moved_across_a_change_of_shape(write):
    def function(x):
        x = x.clone()
        rows = x.size(0)
        x.transpose_(0, 1)
        return x.reshape(rows, -1)

    write(function, *IMAGES)


def test_random_ops_keep_their_order(write):
    def function(x):
        first, _, third = torch.rand_like(x), torch.rand_like(x), torch.randn_like(x)
        return third - first

    write(function, *IMAGES)


def test_long_chains_are_broken_into_lines(write):
    def function(x):
        for _ in range(600):
            x = x.sin() * 0.5
        return x

    assert max(line.count("(") for line in body_of(write(function, *IMAGES)).splitlines()) <= 4


class Placed(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(4, 4, 1)
        self.table = torch.randn(4, 1, 1)

    def forward(self, x):
        ramp = torch.arange(x.size(-1), device=x.device)
        return self.conv(x.to("cpu", torch.float32) + ramp + torch.ones(1)) * self.table.to(x.device)


@pytest.mark.parametrize("scripted", [False, True])
def test_no_device_is_baked_in(write, scripted):
    written = write(torch.jit.script(Placed()) if scripted else Placed(), *IMAGES)
    result = written.python.load("meta")(IMAGES[1].to("meta"))
    assert (result.device.type, result.shape) == ("meta", IMAGES[1].shape)

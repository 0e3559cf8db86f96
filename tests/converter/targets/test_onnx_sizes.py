"""A file with free axes is right at every size that a plain onnxruntime session accepts."""

import math
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.converter.targets.onnx_files import Function, Rejected, session


def unseen_sizes():
    draw = random.Random(0)
    small = [(draw.randint(1, 3), 3, draw.randint(1, 14), draw.randint(1, 14)) for _ in range(40)]
    large = [(draw.randint(1, 2), 3, draw.randint(10, 70), draw.randint(10, 70)) for _ in range(40)]
    return [(1, 3, 1, 1), (1, 3, 1, 7), (2, 3, 14, 14), (1, 3, 10, 30), (2, 3, 90, 100), *small, *large]


@pytest.fixture
def rejected(converted):
    """Fail if the file is wrong at any size. Returns the sizes that only the file rejects."""

    def run(model):
        examples = [(torch.randn(2, 3, 12, 14),), (torch.randn(3, 3, 16, 18),)]
        file = session(converted(model, *examples[0], examples=examples, to=["onnx"]))
        sizes = []
        for size in unseen_sizes():
            x = torch.randn(size)
            try:
                expected = model(x)
            except (RuntimeError, ValueError, IndexError):
                with pytest.raises(Rejected):
                    file(x)
                continue
            try:
                results = file(x)
            except Rejected:
                sizes.append(size)
                continue
            for number, pair in enumerate(zip(results, expected, strict=True)):
                torch.testing.assert_close(*pair, rtol=1e-4, atol=1e-4, msg=f"output {number} is wrong at {size}")
        return sizes

    return run


def pools(x):
    return [
        F.adaptive_avg_pool2d(x, (3, 5)),
        F.adaptive_avg_pool2d(x, 2),
        F.adaptive_max_pool2d(x, (3, 5), return_indices=True)[1],
        F.adaptive_max_pool1d(x.flatten(2), 4),
        F.avg_pool2d(x, x.shape[2:]),
        F.max_pool2d(x, x.shape[2:]),
        F.max_pool2d(x, 2, 2, 1, ceil_mode=True),
        F.avg_pool2d(x, 4, 4, 2, ceil_mode=True),
        F.max_pool1d(x.flatten(2), 3, 2, 1).flatten(1),
    ]


def resizes(x):
    return [
        F.interpolate(x, size=[16, 46]),
        F.interpolate(x, size=[22, 46], mode="nearest-exact"),
        F.interpolate(x, scale_factor=0.7),
        F.interpolate(x, scale_factor=0.7, mode="bilinear"),
        F.interpolate(x, scale_factor=0.7, mode="bicubic", align_corners=True),
        F.interpolate(x, scale_factor=2.0),
    ]


def layouts(x):
    return [
        x[:, :, :, :10].sum(3) / x[:, :, :, :10].size(3),
        x[:, :, :, 2:-2].flatten(1),
        x.roll(13, 3),
        x.transpose(2, 3).contiguous().view(x.size(0), -1),
        x[:, :2].clone().transpose(2, 3).sigmoid_(),
        x.squeeze(1),
        x @ x.transpose(2, 3),
        x.diagonal(1, 2, 3),
    ]


def arithmetic_on_sizes(x):
    return [x[:, :, :, : math.ceil(x.size(3) * 1.1) - x.size(3)], torch.arange(0, x.size(3) * 0.1, 0.1)]


def scaled(x):
    return [F.scaled_dot_product_attention(x, x, x, scale=1 / x.size(2))]


@pytest.mark.parametrize("function", [pools, resizes, layouts, arithmetic_on_sizes, scaled])
def test_it_is_right_at_every_size(rejected, function):
    assert rejected(torch.jit.script(function)) == []


class Sequences(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(3, 8, 3, 2, 1), nn.GroupNorm(2, 8)
        self.encoder, self.lstm = nn.TransformerEncoderLayer(8, 2, 16), nn.LSTM(8, 4, bidirectional=True)

    def forward(self, x):
        features = F.hardswish(self.norm(self.conv(x)), inplace=True)
        return features.mean((2, 3)), self.lstm(self.encoder(features.mean(2).permute(2, 0, 1)))[0][-1]


def test_ordinary_layers_take_every_size(rejected):
    assert rejected(Sequences()) == []


def branch(x):
    return [x[:, :, :, ::2] if x.size(3) > 40 else -x]


def remainder(x):
    return [x if x.size(3) % 8 == 7 else -x]


def single(x):
    return [x.transpose(2, 3).contiguous() * (2 if x.size(0) == 1 else 3)]


def squeezed(x):
    return [x.mean((2, 3), keepdim=True).squeeze()]


def last_chunk(x):
    return [x.chunk(4, 2)[-1]]


def broadcast(x):
    total = x[:, :, :, :8:4] + x[:, :, :, 1:-1][:, :, :, :2]
    return [total / total.size(3)]


def enlarged(x):
    return [F.interpolate(x, scale_factor=1.1, mode=mode) for mode in ("nearest", "bicubic")]


def only_the_size(x):
    return [torch.full([2], 1.0 if x.size(3) > 40 else 2.0)]


@pytest.mark.parametrize(
    "function", [branch, remainder, single, squeezed, last_chunk, broadcast, enlarged, only_the_size]
)
def test_it_rejects_the_sizes_at_which_it_does_not_hold(rejected, function):
    assert 0 < len(rejected(torch.jit.script(function))) < len(unseen_sizes()) * 2 // 3


def kernel(x):
    return [F.avg_pool2d(x, (x.size(2) // 2, 1))]


def pieces(x):
    return [torch.stack([piece.sum() for piece in x.split(5, 3)])]


@pytest.mark.parametrize("function", [kernel, pieces])
def test_a_size_that_becomes_a_setting_or_a_count_is_fixed(rejected, function):
    assert len(rejected(torch.jit.script(function))) > len(unseen_sizes()) // 2


def test_inputs_whose_sizes_were_taken_to_be_equal_must_be(converted):
    model = Function(lambda x, y: (x + y).sum() / (x + y).size(0))
    examples = [(torch.rand(size), torch.rand(size)) for size in (4, 6)]
    file = session(converted(model, *examples[0], examples=examples, to=["onnx"]))
    torch.testing.assert_close(file(torch.ones(9), torch.ones(9))[0], torch.tensor(2.0))
    for sizes in (1, 5), (5, 1):
        with pytest.raises(Rejected):
            file(*map(torch.ones, sizes))


def test_the_mean_of_nothing_is_nan(converted):
    (mean,) = session(converted(Function(lambda x: x.mean(1)), torch.rand(2, 3), to=["onnx"]))(torch.rand(2, 0))
    assert mean.isnan().tolist() == [True, True]


def test_squeezing_a_batch_of_one_fixes_the_batch(converted):
    conversion = converted(Function(lambda x: x.squeeze(0) * 2), torch.rand(1, 3, 4), to=["onnx"])
    assert (conversion.targets[0].status, conversion.targets[0].inputs[0].shape[0]) == ("verified", 1)


def test_the_script_names_the_input_and_the_condition(converted, tmp_path):
    folder = converted(torch.jit.script(branch), torch.rand(2, 3, 12, 14), to=["onnx"]).folder
    np.save(tmp_path / "wide.npy", np.ones((1, 3, 2, 41), np.float32))
    run = subprocess.run(
        [sys.executable, folder / "run_onnx.py", tmp_path / "wide.npy"], check=False, capture_output=True, text=True
    )
    assert run.returncode == 2
    assert run.stderr.endswith("the model requires that x_3 <= 40 (x has the shape [1, 3, 2, 41])\n")

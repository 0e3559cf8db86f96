"""The files are right in an app that sets no option, which on ARM and on a GPU means float16."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from tests.converter.targets.together import Apply, Case
from unjit.converter.targets.judging import DEFAULTS_TOLERANCE
from unjit.converter.verify.comparison import Comparison, Tolerance


def image(scale=1.0):
    return lambda: (torch.randn(1, 4, 6, 8) * scale,)


def masked_attention(x, keep):
    return (x @ x.mT + (1.0 - keep[:, None].float()) * torch.finfo(torch.float32).min).softmax(-1) @ x


def rms_norm(x):
    return x * ((x * x).mean(1, keepdim=True) + 1e-5).rsqrt()


def large_kernels():
    return nn.Sequential(nn.Conv1d(1, 66, 128, 32), nn.ReLU(), nn.Conv1d(66, 48, 3, 2, 1, 2), nn.Conv1d(48, 4, 1))


def distinct():
    return (torch.randperm(60).view(3, 4, 5) / 8,)


def mask():
    return torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]])


# A model, and a function that draws a call. LiteRT's GPU accelerator can compute the first ones in float16.
FIT_FLOAT16 = {
    "ids": lambda: (nn.Sequential(nn.Embedding(5000, 8), nn.Linear(8, 8)), lambda: (torch.randint(5000, (1, 16)),)),
    "bytes": lambda: (
        nn.Sequential(Apply(lambda x: x.float() / 255), nn.Conv2d(3, 8, 3)),
        lambda: (torch.randint(256, (1, 3, 8, 8), dtype=torch.uint8),),
    ),
    "integers": lambda: (lambda x: (x * 7 + 1, x // 49, x % 64, x > 2049), lambda: (torch.randint(9000, (2, 8)),)),
    "strided_transposed": lambda: (nn.ConvTranspose1d(4, 2, 2, 3), lambda: (torch.randn(1, 4, 5),)),
    "grouped_transposed": lambda: (nn.ConvTranspose1d(4, 4, 4, 2, groups=2), lambda: (torch.randn(1, 4, 5),)),
    "many_rows": lambda: (
        nn.Sequential(nn.Linear(21, 64), nn.ReLU(), nn.Linear(64, 32), nn.Linear(32, 13), nn.Linear(13, 1)),
        lambda: (torch.randn(1, 24, 21),),
    ),
    "large_kernels": lambda: (large_kernels(), lambda: (torch.randn(1, 1, 900),)),
    "pad_of_three_axes": lambda: (lambda x: F.pad(x, (1, 2, 2, 0)), distinct),
    "pad_of_one_number": lambda: (lambda x: F.pad(x, (1, 2), value=1), lambda: (torch.randn(1, 1),)),
    "square_of_one_number": lambda: (lambda x: x @ x.mT, lambda: (torch.rand(1, 1) + 1,)),
    "padded_average": lambda: (nn.Sequential(nn.Conv2d(4, 4, 1), nn.AvgPool2d(3, 2, 1)), image()),
    "zeros_before_a_maximum": lambda: (nn.Sequential(nn.Conv2d(4, 4, 1), nn.ZeroPad2d(1), nn.MaxPool2d(2)), image()),
    "filled_convolution": lambda: (
        nn.Sequential(nn.Conv2d(4, 4, 1), nn.ConstantPad2d(1, 0.7), nn.Conv2d(4, 4, 3)),
        image(),
    ),
    "filled_channels": lambda: (
        nn.Sequential(
            nn.Conv2d(4, 4, 1), Apply(lambda x: F.pad(x, (0, 0, 0, 0, 0, 4), value=2) + x.repeat(1, 2, 1, 1))
        ),
        image(),
    ),
    "odd_planes": lambda: (lambda x: (x.mT, x.permute(0, 3, 1, 2), x[:, 0].mT), lambda: (torch.randn(4, 3, 5, 5),)),
    "dilated_pool": lambda: (nn.MaxPool2d(2, 1, 1, 2), image()),
    "argmax": lambda: (lambda x: (x.argmax(0), x.argmax(), x.argmin(2)), distinct),
    "power_of_two": lambda: (lambda x: 2**x, image()),
    "usual_mask": lambda: (masked_attention, lambda: (torch.randn(3, 4, 8), mask())),
    "filled_mask": lambda: (
        lambda x, keep: (x @ x.mT).masked_fill(keep[:, None] == 0, -1e9).softmax(-1) @ x,
        lambda: (torch.randn(3, 4, 8), mask()),
    ),
    "masked_rows": lambda: (
        lambda x, keep: F.scaled_dot_product_attention(x, x, x, keep[:, None].bool()),
        lambda: (torch.randn(3, 4, 8), mask()),
    ),
}
NEED_FLOAT32 = {
    "squares": lambda: (nn.Sequential(nn.Conv2d(4, 8, 3), Apply(rms_norm)), image(400)),
    "nearly_squares": lambda: (rms_norm, image(30)),
    "large_activations": lambda: (nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU()), image(1e5)),
    "small_activations": lambda: (nn.Conv2d(4, 8, 3, bias=False), image(1e-7)),
    "two_masks": lambda: (
        lambda x, keep: ((x @ x.mT).masked_fill(keep[:, None] == 0, -1e9) + torch.full((4, 4), -1e9).triu(1)).softmax(
            -1
        ),
        lambda: (torch.randn(3, 4, 8), mask().flip(1)),
    ),
    "cancellation": lambda: (lambda x: (x + 200) - 200, image(0.1)),
}


@pytest.mark.device
@pytest.mark.parametrize(("target", "precision"), [("ncnn", "fp32"), ("ncnn", "fp16"), ("litert", "fp32")])
@pytest.mark.parametrize("name", [*FIT_FLOAT16, *NEED_FLOAT32])
def test_is_right_with_no_option_set(exported, delivered, installed, target, name, precision):
    model, draw = (FIT_FLOAT16 | NEED_FLOAT32)[name]()
    result = exported(installed(target), Case(model), *draw(), precision=precision)
    assert result.status == "verified", result.problems
    assert any("enforce_f32" in duty for duty in result.duties) == (target == "litert" and name in NEED_FLOAT32)
    calls = [draw() for _ in range(3)]
    tolerance = Tolerance(None if (target, precision) == ("ncnn", "fp32") else DEFAULTS_TOLERANCE)
    for call, got in zip(calls, delivered(target, *calls), strict=True):
        with torch.no_grad():
            assert not Comparison(tolerance).compare(tuple(got), Case(model)(*call), "output").differences


def marks(folder):
    lines = [line.split() for line in (folder / "model.ncnn.param").read_text().splitlines()[2:]]
    return [(words[0], "31=23" in words) for words in lines if words[0] != "Input"]


def test_ncnn_marks_the_layers_that_need_float32(exported, folder):
    model = nn.Sequential(nn.Conv2d(4, 8, 3), nn.ReLU(), Apply(lambda x: (x * x).sqrt()), nn.Conv2d(8, 4, 1))
    assert exported("ncnn", model, *image()()).defaults is None
    assert {is_marked for _, is_marked in marks(folder)} == {True}
    assert exported("ncnn", model, *image()(), precision="fp16").defaults.agrees
    squares = [("Split", True), ("BinaryOp", True), ("UnaryOp", True)]
    assert marks(folder) == [("Convolution", False), ("DeepCopy", False), *squares, ("Convolution", False)]


@pytest.mark.parametrize(
    ("model", "shapes", "kinds"),
    [
        (lambda: nn.Linear(5, 7), [(1, 7, 5)], ["InnerProduct"]),
        (lambda: nn.Linear(5, 7), [(2, 4, 5)], ["Gemm"]),
        (lambda: nn.Linear(5, 7), [(1, 3, 5), (1, 6, 5)], ["Gemm"]),
        (large_kernels, [(1, 1, 900), (1, 1, 500)], ["Convolution", "Convolution", "Convolution1D"]),
    ],
    ids=["few rows", "many rows", "free rows", "large kernels"],
)
def test_ncnn_takes_the_faster_of_two_layers(exported, folder, model, shapes, kinds):
    calls = [(torch.randn(shape),) for shape in shapes]
    assert exported("ncnn", model(), *calls[0], examples=calls).status == "verified"
    assert [kind for kind, _ in marks(folder) if kind != "Reshape"] == kinds


def test_mnn_is_also_verified_with_winograd(exported):
    result = exported("mnn", nn.Conv2d(32, 32, 3, padding=1), torch.randn(1, 32, 32, 32))
    assert result.error < result.defaults.error < result.defaults.tolerance == DEFAULTS_TOLERANCE


def test_paddle_lite_names_the_ops_that_its_default_library_lacks(exported, installed, folder):
    result = exported(installed("paddle-lite"), lambda x: F.pad(x, (1, 1, 0, 0, 2, 0)).exp(), *image()())
    assert "link a library built with --with_extra=ON, for exp" in result.duties
    assert b"assign" not in (folder / "model.nb").read_bytes()

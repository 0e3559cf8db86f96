"""Every op that the edge runtimes take, in families. The cases of a family make one model."""

import math

import torch
import torch.nn.functional as F
from torch import nn
from torchvision.ops import DeformConv2d, roi_align


def rand(*shape):
    return torch.rand(shape) * 4 - 2


def written(x):
    result = torch.zeros(2, 3, 8)
    result[:, 1:, 2:7] = x[:, :2]
    result[0, 0, ::2] = x[1, 1, :4]
    result[:, [2, 0], 1] = x[:, 1, :2]
    result[result < -1] = 5
    row = result[1]
    result.transpose(0, 1)[2].mul_(3)
    result.view(-1)[3] += 1
    return row.unsqueeze_(0) + result


def norm(layer):
    for name, tensor in layer.state_dict().items():
        tensor.copy_(torch.rand(tensor.shape) + (0.5 if "var" in name else -0.3))
    return layer


class AfterConvolution(nn.Module):
    """A runtime may keep a convolution's result in a layout of its own, which what follows has to mind."""

    def __init__(self, axes):
        super().__init__()
        self.conv, self.each = getattr(nn, f"Conv{axes}d")(2, 8, 2), torch.arange(8.0).view(-1, *[1] * axes) / 8

    def forward(self, x):
        y = self.conv(x)
        with_numbers = 1 - y, 2 / (y.abs() + 1), y.clamp(max=0), torch.where(y < 0.1, y, y * 2), y != 0.1
        return *with_numbers, self.each - y, self.each > y, x.mean() - y, x.amax() > y


class Deformable(nn.Module):
    def __init__(self, groups):
        super().__init__()
        self.conv = DeformConv2d(4, 8, (3, 2), (2, 1), 1, (1, 2), groups)

    def forward(self, x, offset, mask):
        return self.conv(x, offset.sin() * 4, mask.sigmoid())


# A case is a function or a layer, then the shape or the value of each input.
FAMILIES = {
    "functions": lambda: {
        name: (function, (2, 3, 7))
        for name, function in {
            **{name: getattr(F, name) for name in "relu relu6 elu selu celu gelu silu mish softplus softsign".split()},
            **{name: getattr(F, name) for name in "hardswish hardsigmoid hardtanh leaky_relu logsigmoid".split()},
            **{name: getattr(F, name) for name in "tanhshrink softshrink hardshrink".split()},
            **{name: getattr(torch, name) for name in "abs neg floor ceil round trunc frac sign reciprocal".split()},
            **{name: getattr(torch, name) for name in "exp exp2 expm1 log log2 log10 log1p sqrt rsqrt square".split()},
            **{name: getattr(torch, name) for name in "sin cos tan asin acos atan sigmoid erf erfc".split()},
            **{name: getattr(torch, name) for name in "sinh cosh tanh asinh acosh atanh isinf".split()},
            **{f"power_{at}": lambda x, to=to: x**to for at, to in enumerate([0, 3, -2, 9, 10, 0.5, 0.3, -1.5])},
            "power_of_two": lambda x: 2**x,
            "gelu_tanh": nn.GELU("tanh"),
            "prelu": norm(nn.PReLU(3)),
            "threshold": nn.Threshold(0.3, -1.0),
            "clamp": lambda x: (
                x.clamp(-0.5, 1.25),
                x.clamp(min=0.1),
                x.clamp(max=0.1),
                x.clamp_min(1),
                x.clamp_max(1),
            ),
            "at_a_bound": lambda x: (x.clamp(0, 0.1) >= 0.1, x.clamp(0, 1) / 3 == 1 / 3, x.clamp(-0.7, 0) * 10 > -7),
            "decibels": lambda x: (10 * (x * x).log10()).clamp_min(-80),
            "of_a_nan": lambda x: (lambda y: (y.relu(), y.tanh(), y.exp(), y > 0, y != y, y.isnan()))(x.sqrt()),
            "without_nans": lambda x: x.log().nan_to_num(3, 4, 5),
            "steps": lambda x: (x // 0.7, x // 3, (x / 49).floor(), (x / 3).ceil(), x % 1),
            "cast": lambda x: torch.where(x.abs() < 1e15, x * 3, 0).long(),  # beyond int64, torch has no one result
        }.items()
    },
    "pairs": lambda: {
        name: (function, (3, 37), (3, 37))
        for name, function in {
            **{name: getattr(torch, name) for name in "add sub rsub mul div pow maximum minimum atan2".split()},
            **{name: getattr(torch, name) for name in "floor_divide remainder fmod logaddexp".split()},
            **{name: getattr(torch, name) for name in "eq ne lt le gt ge logical_and logical_or logical_xor".split()},
            "truths": lambda x, y: ((x > 0) | (y > 0), (x > 0) ^ (y > 0), x.logical_not(), x.max(y), x.min(y)),
            "truncated": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
            "whole_quotient": lambda x, y: (x * y / y).floor(),
            "guarded_division": lambda x, y: torch.where(y != 0, x / y, 0),
            "guarded_root": lambda x, y: torch.where(x > 0, x.sqrt(), y),
        }.items()
    },
    "integers": lambda: {
        name: (function, torch.randint(1, 9, (3, 7)), torch.randint(1, 9, (3, 7)))
        for name, function in {
            **{name: getattr(torch, name) for name in "add sub mul maximum minimum eq lt ge".split()},
            **{name: getattr(torch, name) for name in "floor_divide remainder fmod true_divide".split()},
            "truncated": lambda x, y: torch.div(x, y, rounding_mode="trunc"),
            "by_constants": lambda x, y: (x // 49, x % 64, y // -3, y % -7, (y / 49).long()),
            "hashed": lambda x, y: (x * 92821 + y) % 1000,
            "single": lambda x, y: (x.abs(), -x, x.clamp(-3, 2**62), x.sign(), y**2, y.relu(), y.floor()),
            "along_axes": lambda x, y: (x.sum(1), x.cumsum(1), y.amax(1), y.amin(0), y.argmax(1)),
            "chosen": lambda x, y: torch.cat([torch.where(x > 0, x, y), F.pad(x, (1, -1)).flip(0)]),
            "narrow": lambda x, y: (x.byte(), x.to(torch.int8), y.short(), x.byte() * y.byte() - 1),
            "power": lambda x, y: (x % 7 - 3) ** (y % 9),
            "pooled": lambda x, y: F.max_pool2d(x.byte()[None], 2, 1),
            "as_floats": lambda x, y: x.float() * y.float(),
        }.items()
    },
    "arithmetic": lambda: {
        "broadcast": (lambda x, y: (x + y, y - x, x * y, y / (x.abs() + 1), x.maximum(y)), (2, 1, 4, 5), (3, 1, 5)),
        "five_axes": (lambda x, y: (x - y, y.minimum(x)), (2, 3, 1, 2, 3), (1, 3, 4, 1, 3)),
        "numbers": (lambda x: (1 - x, 2 / (x.abs() + 1), x.add(x, alpha=3), x // 0.7, x % 0.7), (1, 7)),
        "scalar": (lambda x, y: (x * y, y + 1), (3, 4), ()),
        "comparisons": (lambda x, y: (x > y, x <= 0.5, x.floor() == y.floor(), (x < 0) & ~(y >= 1)), (3, 4), (4,)),
        "negative_bounds": (lambda x: [getattr(x.floor(), name)(-1) for name in "lt le gt ge eq ne".split()], (5, 7)),
        "where": (lambda x, y: (torch.where(x > 0, x, y), x.masked_fill(y < 0, -math.inf)), (2, 3, 4), (3, 1)),
        "integers": (lambda x: (x * 3 - 1, x != 2, x.float() / 2, x.clamp(1, 3)), torch.arange(-3, 9).view(3, 4)),
        "glu": (nn.GLU(0), (2, 3, 5)),
        "mask": (lambda x, keep: x * keep, (2, 4), torch.tensor([True, False, True, True])),
        "writes": (written, (2, 3, 5)),
    },
    "reductions": lambda: {
        "axes": (lambda x: (x.sum(1), x.mean((0, 2)), x.amax(-1, True), x.amin((1, 3)), x.prod(2)), (2, 3, 4, 5)),
        "whole": (lambda x: (x.sum(), x.mean(), x.max(), x.min()), (1, 3, 4)),
        "five_axes": (lambda x: (x.sum((1, 3)), x.softmax(2), x.cumsum(3)), (2, 3, 2, 4, 2)),
        "places": (lambda x: (x.max(1), x.argmin(0), x.argmax()), (3, 7)),
        "spread": (lambda x: (x.var(1), x.std((0, 2), correction=0), x.norm(dim=1), x.logsumexp(2)), (2, 3, 4)),
        "softmax": (lambda x: (x.softmax(1), x.softmax(-1), x.log_softmax(2), F.normalize(x)), (1, 3, 4, 5)),
        "truth": (lambda x: ((x > 1).any(1), (x > -1.5).all(0)), (3, 4)),
        "cumsum": (lambda x: x.cumsum(1), (2, 7)),
    },
    "shapes": lambda: {
        "pieces": (lambda x: (x.chunk(3, 1), x.split([1, 3], 2), x.unbind(0), x[:, ::2, 1::3]), (2, 5, 4)),
        "joins": (lambda x, y: (torch.cat([x, y, x], 1), torch.stack([x, y], -1)), (2, 3, 4, 2), (2, 3, 4, 2)),
        "copies": (lambda x: (x.expand(2, 3, 4), x.repeat(2, 1, 2), x.repeat_interleave(2, 0)), (3, 1)),
        "moves": (lambda x: (x.flip(0, 2), x.roll((1, -2), (1, 2)), x.tril(), x.diagonal(0, 1, 2)), (2, 4, 4)),
        "six_axes": (lambda x: x.permute(1, 0, 3, 5, 2, 4), (2, 3, 2, 2, 3, 2)),
        "shuffles": (lambda x: (F.pixel_shuffle(x, 2), F.pixel_unshuffle(x, 2), F.channel_shuffle(x, 2)), (1, 8, 4, 6)),
        "fixed_indices": (lambda x: (x[:, [2, 0, -1]], x[[0, 1], [3, 1]]), (2, 4, 3)),
        "gather": (lambda x, at: (x.gather(1, at), x[at]), (4, 4), torch.tensor([[0, 3, 1], [2, 2, 0]])),
        "embedding": (nn.Embedding(5000, 6), torch.randint(5000, (2, 7))),
        "rows": (lambda x, at: x.index_select(1, at), (2, 4), torch.tensor([3, 0, 3])),
        "pads": (lambda x: [F.pad(x, (2, 1, 0, 1), mode) for mode in "reflect replicate circular".split()], (2, 3, 4)),
        "aliases": (
            lambda x: (x.t(), x.detach() * 2, x.clone().fill_(x[0, 0]), x.unsafe_split_with_sizes([1, 1])),
            (2, 3),
        ),
        "unfold": (nn.Unfold(2, padding=1), (1, 2, 4, 5)),
        "untouched": (lambda x: (x, x, torch.arange(3.0)), (2, 3)),
    },
    "convolutions": lambda: {
        "one_axis": (nn.Conv1d(4, 6, 3, 2, 2, 2, groups=2), (1, 4, 13)),
        "batch": (nn.Conv2d(3, 5, (3, 2), (2, 1), (1, 2), (1, 2)), (2, 3, 9, 8)),
        "same": (nn.Conv2d(3, 4, 4, padding="same", bias=False), (3, 6, 7)),
        "depthwise": (nn.Conv2d(4, 8, 3, 2, 1, groups=4), (1, 4, 8, 9)),
        "grouped": (nn.Conv2d(8, 4, 3, padding=1, groups=2, padding_mode="circular"), (1, 8, 5, 6)),
        "three_axes": (nn.Conv3d(2, 4, (2, 3, 2), (2, 1, 2), (1, 0, 1)), (1, 2, 5, 6, 7)),
        "three_axes_grouped": (nn.Conv3d(4, 4, 2, dilation=(2, 1, 1), groups=2), (1, 4, 5, 4, 3)),
        "transposed_one_axis": (nn.ConvTranspose1d(4, 2, 3, 2, 1, 1), (1, 4, 5)),
        "transposed": (nn.ConvTranspose2d(3, 4, (3, 2), 2, 0, (1, 0)), (2, 3, 4, 5)),
        "transposed_grouped": (nn.ConvTranspose2d(4, 6, 3, 2, 1, groups=2, dilation=2), (1, 4, 4, 3)),
        "transposed_three_axes": (nn.ConvTranspose3d(2, 3, 2, (2, 1, 2)), (1, 2, 3, 4, 2)),
        "then_elementwise": (AfterConvolution(1), (1, 2, 9)),
        "then_elementwise_on_images": (AfterConvolution(2), (2, 2, 5, 4)),
        "block": (
            nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(3, 8, 3), norm(nn.BatchNorm2d(8)), nn.ReLU6()),
            (1, 3, 6, 7),
        ),
    },
    "pools_and_resizing": lambda: {
        "max_one_axis": (nn.MaxPool1d(3, 2, 1), (1, 3, 10)),
        "max_of_masked": (lambda x: F.max_pool1d(x.sqrt().masked_fill(x > 0.5, -math.inf), 2), (1, 3, 10)),
        "max_ceil": (nn.MaxPool2d((3, 2), 2, (1, 0), ceil_mode=True), (2, 3, 8, 7)),
        "max_dilated": (nn.MaxPool2d(2, 1, 1, 2), (3, 6, 7)),
        "max_three_axes": (nn.MaxPool3d((2, 3, 2), (2, 1, 2), 1), (1, 2, 5, 6, 7)),
        "mean_one_axis": (nn.AvgPool1d(3, 2, 1), (1, 3, 10)),
        "mean_without_padding": (nn.AvgPool2d(3, 2, 1, True, count_include_pad=False), (1, 3, 8, 7)),
        "mean_three_axes": (nn.AvgPool3d(2, ceil_mode=True), (1, 2, 5, 4, 3)),
        "adaptive": (
            lambda x: [
                pool(x, size) for pool in (F.adaptive_avg_pool2d, F.adaptive_max_pool2d) for size in (1, 2, (3, 5))
            ],
            (1, 3, 8, 6),
        ),
        **{
            f"{mode}_{len(shape)}": (
                lambda x, mode=mode: [F.interpolate(x, scale_factor=scale, mode=mode) for scale in (2, 1.5, 0.7)],
                shape,
            )
            for modes, shape in (
                ("nearest nearest-exact linear", (1, 2, 7)),
                ("nearest nearest-exact bilinear bicubic", (1, 2, 6, 4)),
                ("nearest nearest-exact trilinear", (1, 2, 3, 4, 5)),
            )
            for mode in modes.split()
        },
        "adaptive_one_axis": (lambda x: (F.adaptive_avg_pool1d(x, 3), F.adaptive_max_pool1d(x, 2)), (1, 2, 7)),
        "adaptive_three_axes": (lambda x: (F.adaptive_avg_pool3d(x, 2), F.adaptive_max_pool3d(x, 2)), (1, 2, 4, 3, 4)),
        "antialiased": (
            lambda x: [F.interpolate(x, (3, 4), mode=mode, antialias=True) for mode in ("bilinear", "bicubic")],
            (1, 2, 7, 6),
        ),
        "corners": (nn.Upsample((7, 9), mode="bilinear", align_corners=True), (2, 3, 4, 5)),
    },
    "norms_and_products": lambda: {
        "batch_norm": (norm(nn.BatchNorm1d(3)), (2, 3, 5)),
        "layer_norm": (norm(nn.LayerNorm((4, 5))), (2, 3, 4, 5)),
        "group_norm": (norm(nn.GroupNorm(2, 4)), (2, 4, 3, 5)),
        "instance_norm": (norm(nn.InstanceNorm2d(3, affine=True)), (1, 3, 4, 5)),
        "rms_norm": (norm(nn.RMSNorm(5)), (2, 3, 5)),
        "local_response_norm": (nn.LocalResponseNorm(3), (1, 5, 3, 4)),
        "linear": (nn.Linear(5, 7), (2, 3, 5)),
        "one_column": (lambda x, y: x @ y + 1.5, (3, 6), (6, 1)),
        "linear_of_many_rows": (nn.Linear(5, 7), (3, 3, 5)),
        "vectors": (lambda x, y: (x.mm(x.T), x.mv(y), y.dot(y)), (3, 4), (4,)),
        "matmul": (lambda x, y: (x @ y, x[0, 0, 0] @ y, torch.einsum("abij,bjk->aik", x, y)), (2, 3, 4, 5), (3, 5, 2)),
    },
    "sequences": lambda: {
        "lstm": (nn.LSTM(4, 5, 2, bidirectional=True), (6, 1, 4)),
        "lstm_batch": (nn.LSTM(4, 3, batch_first=True, bias=False), (2, 3, 4)),
        "gru": (nn.GRU(4, 5, bidirectional=True), (5, 2, 4), (2, 2, 5)),
        "rnn": (nn.RNN(4, 5), (3, 4)),
        "rnn_relu": (nn.RNN(4, 5, nonlinearity="relu"), (3, 4)),
        "cells": (nn.LSTMCell(4, 3), (2, 4)),
        "encoder": (nn.TransformerEncoderLayer(8, 2, 16, activation="gelu", batch_first=True), (2, 5, 8)),
        "causal": (lambda x: F.scaled_dot_product_attention(x, x, x, is_causal=True), (2, 5, 4)),
        "masked": (
            lambda x, mask: F.scaled_dot_product_attention(x, x, x, mask),
            (2, 2, 3, 4),
            torch.ones(3, 3).tril(-1).bool(),
        ),
        "added_mask": (
            lambda x, mask: F.scaled_dot_product_attention(x, x[:, :1], x[:, :1], mask, enable_gqa=True),
            (2, 2, 3, 4),
            (3, 3),
        ),
        "usual_mask": (
            lambda x, keep: (x @ x.mT + (1.0 - keep[:, None].float()) * torch.finfo(torch.float32).min).softmax(-1) @ x,
            (3, 4, 2),
            torch.tensor([[1, 1, 0, 0], [0, 0, 0, 0], [1, 1, 1, 1]]).bool(),
        ),
    },
    "ordering": lambda: {
        "few": (lambda x: (x.sort(dim=0, stable=True), x.sort(dim=2, descending=True, stable=True)), (5, 2, 7)),
        "many": (lambda x: x.sort(stable=True), (2, 150)),
        "best": (lambda x: (x.topk(5).values, x.topk(33, largest=False).values, x.topk(1).values), (2, 300)),
        "integers": (lambda x: x.sort(stable=True), torch.randint(9, (3, 6))),
        "few_writes": (lambda x, at, y: x.scatter(1, at % 6, y), (3, 6), torch.randint(6, (2, 3)), (2, 3)),
        "writes": (lambda x, at, y: x.scatter(0, at % 7, y), (7, 3), torch.randint(7, (9, 3)), (9, 3)),
        "combined": (
            lambda x, at, y: [x.scatter_reduce(1, at % 5, y, how) for how in ("sum", "amax", "amin")],
            (2, 5),
            torch.randint(5, (2, 11)),
            (2, 11),
        ),
        "rows": (lambda x, at, y: x.index_copy(1, at % 6, y), (2, 6, 3), torch.tensor([4]), (2, 1, 3)),
        "unpooled": (
            lambda x: torch.ops.aten.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), [4, 6]),
            (1, 2, 4, 6),
        ),
    },
    "sampling": lambda: {
        **{
            f"{mode}_{padding}": (
                lambda x, grid, how=(mode, padding): [
                    F.grid_sample(x, grid.sin() * 3, *how, at) for at in (False, True)[: 1 + (how[0] == "bilinear")]
                ],
                (2 - (padding == "zeros"), 3, 4, 5),
                (2 - (padding == "zeros"), 2, 6, 2),
            )
            for mode in ("bilinear", "nearest", "bicubic")
            for padding in ("zeros", "border", "reflection")
        },
        "far_away": (
            lambda x, grid: F.grid_sample(x, grid.clamp(-1e6, 1e6), align_corners=False),
            (1, 4, 3, 3),
            (1, 2, 5, 2),
        ),
        "volume": (lambda x, grid: F.grid_sample(x, grid.sin(), align_corners=False), (1, 2, 3, 4, 3), (1, 2, 2, 3, 3)),
        "deformable": (Deformable(groups=1), (1, 4, 5, 6), (1, 12, 3, 6), (1, 6, 3, 6)),
        "deformable_grouped": (Deformable(groups=2), (2, 4, 5, 6), (2, 24, 3, 6), (2, 12, 3, 6)),
        "boxes": (
            lambda x, corners: [
                roi_align(
                    x,
                    torch.cat([torch.tensor([[1.0], [0], [1]]), corners.sin().add(1).cumsum(1) * 3 - 2], 1),
                    (2, 3),
                    0.7,
                    *how,
                )
                for how in ((2, False), (-1, True))
            ],
            (2, 3, 6, 7),
            (3, 4),
        ),
        "like_a_shuffle": (lambda x: x.view(1, 3, 2, 4, 5).transpose(1, 2).reshape(2, 3, 4, 5), (3, 2, 4, 5)),
        "computed_kernel": (lambda x, w: F.conv2d(x, w, None, (1, 2), 1, (2, 1), 2), (1, 4, 6, 7), (6, 2, 2, 3)),
        "computed_kernel_transposed": (
            lambda x, w: F.conv_transpose1d(x, w, None, 2, 1, groups=2),
            (2, 4, 5),
            (4, 3, 3),
        ),
    },
    "spectra": lambda: {
        "fft": (lambda x: torch.view_as_real(torch.fft.rfft2(x)), (2, 6, 10)),
        "long": (lambda x: torch.fft.irfft(torch.fft.rfft(x) * 1j, 200), (2, 200)),
        "stft": (lambda x: torch.stft(x, 16, 5, 12, torch.hann_window(12), return_complex=True).abs(), (2, 50)),
        "istft": (lambda x: torch.istft(torch.view_as_complex(x), 16, 5, window=torch.hamming_window(16)), (9, 7, 2)),
        "fold": (nn.Fold((4, 5), 2, padding=1), (1, 8, 30)),
    },
}

"""One file takes every size that its conditions allow, in one running process, and rejects the others."""

import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unjit
from tests.converter.targets.devices import DEVICE
from tests.converter.targets.families import norm, rand
from tests.converter.targets.together import Case, Together
from unjit.converter.targets.interface import named
from unjit.converter.verify.comparison import Comparison, Tolerance

# Neighbours with the same area show a runtime that keeps a shape from the call before.
UNSEEN = [(1, 8, 12), (1, 12, 8), (2, 6, 8), (1, 6, 16), (3, 7, 7), (1, 33, 18), (2, 16, 41)]


def written(x):
    y = x * 2
    y[:, 1, 1:-2] = x[:, 0, 2:-1]
    y[..., ::2] += 1
    return y


def windows(x):
    height, width = x.shape[2:]
    padded = F.pad(x, (0, -width % 4, 0, -height % 4)).roll((-2, -2), (2, 3))
    tiles = padded.view(x.size(0), 4, -1, 4, padded.size(3) // 4, 4).permute(0, 2, 4, 3, 5, 1).reshape(-1, 16, 4)
    back = tiles.softmax(1).view(x.size(0), -1, padded.size(3) // 4, 4, 4, 4).permute(0, 5, 1, 3, 2, 4)
    return back.reshape(padded.shape)[:, :, :height, :width]


def tokens(x):
    return x.flatten(2).transpose(1, 2)


class OnRows(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x.mean(2).transpose(1, 2))


FAMILIES = {
    "layout": lambda: {
        "slices": lambda x: (x[:, :, 1:-2, ::2], x[..., -3:], x[:, :, -1], x[..., x.size(3) // 3 : x.size(3) // 2 + 1]),
        "halves": lambda x: x.chunk(2, 3),
        "reshapes": lambda x: x.flatten(2).softmax(-1).view(x.shape).transpose(1, 3).flatten(1, 2),
        "pads": lambda x: [F.pad(x, (2, 1, 0, 3), mode) for mode in ("constant", "reflect", "replicate", "circular")],
        "pads_by_size": lambda x: [
            F.pad(x, (x.size(3) % 3, 0, 1, -x.size(2) % 4), mode) for mode in ("constant", "reflect", "replicate")
        ],
        "moves": lambda x: (x.flip(2), x.roll(3, 3), x.tril(1), x.repeat(1, 1, 2, 1)),
        "copies": lambda x: (x[:, :, :1].expand_as(x), torch.cat([x, x[:, :, :2]], 2), torch.ones_like(x)),
        "shuffles": lambda x: (F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2), F.unfold(x, 2, padding=1, stride=2)),
        "writes": written,
        "windows": windows,
    },
    "arithmetic": lambda: {
        "sizes": lambda x: (x / x.size(2), x.sum() / x.numel(), x * (x.size(3) // 2 - x.size(2))),
        "grid": lambda x: x + torch.arange(x.size(3)) * torch.linspace(0, 1, x.size(2))[:, None],
        "table": lambda x: x + torch.arange(100.0).sin()[: x.size(3)],
        "along": lambda x: (x.mean((2, 3)), x.sum(2), x.amax(3), x.argmax(2), x.var(3), x.cumsum(3), x.softmax(2)),
        "chosen": lambda x: torch.where(x[:, :1, :, :1] > x[:, :1, :1], x, x.amin(2, True)),
        "products": lambda x: (x @ x.mT, F.cosine_similarity(x, x.flip(1) + 1)),
        "causal": lambda x: F.scaled_dot_product_attention(*[tokens(x)[:, None]] * 3, is_causal=True),
    },
    "images": lambda: {
        "conv": nn.Sequential(nn.Conv2d(4, 8, 3, 2, 1), nn.Conv2d(8, 16, 3)),
        "depthwise": nn.Conv2d(4, 4, (3, 5), padding="same", groups=4, padding_mode="reflect"),
        "transposed": nn.ConvTranspose2d(4, 3, 3, 2, 1, 1),
        "spread": nn.ConvTranspose2d(4, 4, 2, 3, groups=2),
        "pools": lambda x: (F.max_pool2d(x, 3, 2, 1, ceil_mode=True), F.avg_pool2d(x, 3, 2, 1, True, False)),
        "adaptive": lambda x: (F.adaptive_avg_pool2d(x, (2, 3)), F.adaptive_max_pool2d(x, 2)),
        "doubled": lambda x: [F.interpolate(x, scale_factor=2, mode=mode) for mode in ("nearest", "bilinear")],
        "to_a_size": lambda x: [
            F.interpolate(F.max_pool2d(x, 2), x.shape[2:], mode=mode) for mode in ("nearest", "bilinear", "bicubic")
        ],
        "corners": lambda x: F.interpolate(x, (9, 5), mode="bilinear", align_corners=True),
        "norms": nn.Sequential(norm(nn.GroupNorm(2, 4)), norm(nn.InstanceNorm2d(4, affine=True))),
    },
    "sequences": lambda: {
        "lstm": OnRows(nn.LSTM(4, 5, 2, batch_first=True, bidirectional=True)),
        "gru": OnRows(nn.GRU(4, 5, batch_first=True)),
        "rnn": OnRows(nn.RNN(4, 5, batch_first=True)),
        "encoder": OnRows(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True)),
        "one_axis": nn.Sequential(nn.Flatten(2), nn.Conv1d(4, 3, 5, 2), nn.MaxPool1d(2)),
    },
}


class Side(nn.Module):
    def __init__(self, cases):
        super().__init__()
        self.cases = nn.ModuleDict({name: Case(case) for name, case in cases.items()})

    def forward(self, x):
        return Together.flat({name: case(x) for name, case in self.cases.items()})


@pytest.mark.device
@pytest.mark.parametrize("batch", [1, 2], ids=["one sample", "free batch"])
@pytest.mark.parametrize("family", FAMILIES)
def test_the_family_is_right_at_sizes_that_it_never_saw(exported, delivered, target, family, batch):
    model, examples = Side(FAMILIES[family]()).eval(), [(rand(1, 4, 9, 14),), (rand(batch, 4, 12, 11),)]
    result = exported(target, model, *examples[0], examples=examples)
    assert result.status == "verified", "\n".join(result.problems)
    assert set(result.checked) > {"1x4x9x14", f"{batch}x4x12x11"}

    calls = [[rand(count if batch > 1 else 1, 4, height, width)] for count, height, width in UNSEEN]
    tolerance = Tolerance(1e-3 if target in DEVICE.coarse else None)
    for (x,), got in zip(calls, delivered(target, *calls), strict=True):
        assert not isinstance(got, str), got
        comparison = Comparison(tolerance)
        for ours, (name, theirs) in zip(got, model(x).items(), strict=True):
            comparison.compare(ours, theirs.detach(), f"{name} at {list(x.shape)}")
        assert not comparison.differences, "\n".join(comparison.differences)


def test_only_the_axes_that_differ_are_free(exported, edge_target):
    result = exported(edge_target, nn.Conv2d(3, 2, 3), rand(1, 3, 8, 8), examples=[(rand(1, 3, 8, n),) for n in (8, 9)])
    assert (result.inputs[0].shape, result.inputs[0].example) == ([1, 3, 8, "input_3"], [1, 3, 8, 8])
    assert result.outputs[0].shape == [1, 2, 6, "input_3 - 2"]
    assert result.conditions[0] == "input_3 >= 3"


class Halving(nn.Module):
    def forward(self, image):
        return image + F.interpolate(F.max_pool2d(image, 4), scale_factor=4.0)


def test_a_size_that_breaks_a_guard_is_named(exported, delivered, target):
    result = exported(target, Halving(), rand(1, 2, 8, 8), examples=[(rand(1, 2, 8, n),) for n in (8, 12)])
    assert "image_3 % 4 == 0" in result.conditions
    assert int(result.checked[-1].rpartition("x")[2]) not in (8, 12)
    wide, odd = delivered(target, [rand(1, 2, 8, 40)], [rand(1, 2, 8, 10)])
    assert wide[0].shape == (1, 2, 8, 40)
    assert (
        odd
        == f"ValueError: the model requires that image_3 % 4 == 0 ({result.inputs[0].name} has the shape [1, 2, 8, 10])"
    )


class Step(nn.Module):
    def forward(self, token, keys, values, mask):
        keys, values = torch.cat([keys, token], 2), torch.cat([values, token], 2)
        return F.scaled_dot_product_attention(token, keys, values, mask[:, None, None]), keys, values


def step(length):
    return rand(1, 2, 1, 4), rand(1, 2, length, 4), rand(1, 2, length, 4), rand(1, length + 1)


def test_axes_that_move_together_are_found_from_one_example(exported, delivered):
    result = exported("onnx", Step(), *step(5))
    assert [port.shape[-2] for port in result.inputs[1:3]] == ["keys_2", "keys_2"]
    assert "mask_1 == keys_2 + 1" in result.conditions
    calls = [step(0), step(40), (*step(3)[:2], *step(4)[2:]), (*step(3)[:3], rand(1, 1))]
    *answers, unequal, short = delivered("onnx", *calls)
    for call, got in zip(calls, answers, strict=False):
        torch.testing.assert_close(tuple(got), Step()(*call))
    assert unequal.startswith("ValueError: values must have the shape")
    assert short.startswith("ValueError: the model requires that mask_1 == keys_2 + 1")


class Pooling(nn.Module):
    def forward(self, x):
        return F.avg_pool2d(x, (x.size(2) // 2, 1))


def test_what_needs_a_fixed_size_is_refused_with_its_axis(exported, edge_target):
    model, examples = nn.Sequential(nn.ReLU(), Pooling()), [(rand(1, 2, n, n),) for n in (4, 6)]
    result = exported(edge_target, model, *examples[0], examples=examples)
    assert result.status == "unsupported"
    assert result.problems[1].startswith("aten::avg_pool2d in 1 (Pooling.forward, line ")
    assert result.problems[1].endswith("axis 2 of input would have to be fixed")


def test_a_circular_pad_may_take_the_whole_axis(exported, delivered, target):
    def wrapped(x, y):
        return F.pad(x, [y.size(2), y.size(2)], mode="circular")

    examples = [(rand(1, 1, 8), rand(1, 1, 2)), (rand(1, 1, 10), rand(1, 1, 3))]
    assert exported(target, torch.jit.script(wrapped), *examples[0], examples=examples)
    x = rand(1, 1, 4)
    torch.testing.assert_close(delivered(target, [x, x])[0][0], x.repeat(1, 1, 3))


def test_a_pnnx_graph_reads_a_size_on_which_the_examples_agree_by_chance(exported, folder):
    def strided(x):
        y = x[:, ::8]
        return y.sum(1) / y.size(1), y.reshape(y.size(1), 1) if x.size(1) > 4 else x

    result = exported("pnnx", torch.jit.script(strided), rand(1, 10), examples=[(rand(1, 10),), (rand(1, 12),)])
    assert result.duties == ["keep to sizes where x_1 >= 5"]
    x = rand(1, 20)
    torch.testing.assert_close(named("pnnx").runtime.run(folder, [[x]]).outputs[0], list(strided(x)))


def test_input2_gives_the_second_size(saved, cli, tmp_path):
    path = saved(nn.Embedding(10, 4), torch.tensor([[1, 2]]))
    run = cli("convert", path, "--input", "1x5:i64:0..10", "--input2", "1x8", "--to", "ncnn")
    assert "it has free sizes: in0 [1, input_1]" in run.out
    (row,) = json.loads((tmp_path / "model/report.json").read_text())["targets"]
    assert (row["inputs"][0]["runtime_shape"], len(set(row["checked"]))) == (["input_1"], 3)
    assert len(set(unjit.check(tmp_path / "model").targets[0].checked)) == 2


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--input2", "1x3x4"], "only in the sizes of its tensors"),
        (["--input2", "1x4", "--input2", "1x4"], "takes 1 argument, and --input2 gives 2"),
        (["--input2", "1x4", "--static"], "--static fixes all sizes"),
    ],
)
def test_a_second_size_that_does_not_fit_is_bad_usage(saved, cli, flags, message):
    run = cli("convert", saved(nn.ReLU(), rand(1, 3)), *flags)
    assert run.status == 2
    assert message in run.err


def weights_in(result, folder):
    return max((folder / name).stat().st_size for name in result.files)


def test_a_long_sequence_stays_a_loop(exported, folder, target):
    layer = nn.LSTM(32, 128)
    result = exported(target, layer, rand(500, 1, 32), static=True)
    assert result.status == "verified", result.problems
    assert weights_in(result, folder) < 1.3 * sum(weight.nbytes for weight in layer.parameters())


class Cells(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell, self.conv = nn.GRUCell(32, 256), nn.Conv1d(64, 64, 15, padding=7)

    def forward(self, x):
        state = torch.zeros(1, 256)
        for row in x.unbind(0):
            state = self.conv(self.cell(row, state).view(1, 64, 4)).tanh().view(1, 256)
        return state


def test_a_loop_that_is_written_out_stores_each_weight_once(exported, folder, target):
    model = Cells()
    result = exported(target, torch.jit.script(model), rand(12, 1, 32), static=True)
    assert result.status == "verified", result.problems
    assert weights_in(result, folder) < 1.2 * sum(weight.nbytes for weight in model.parameters())

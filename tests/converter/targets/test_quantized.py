"""A quantized source keeps its scales, and runs in the runtimes' integer kernels."""

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.ao import quantization
from torch.ao.quantization import quantize_fx

import unjit
from tests.converter.targets.kernels import integer_layers
from unjit.converter.targets.int8 import distance_of
from unjit.passes.small.grids import Grid, Weights8


@pytest.fixture(params=["onnx", "ncnn", "mnn", "litert"])
def integer_target(request, installed):
    return installed(request.param)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 16, 3, padding=1), nn.ReLU(), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(16, 16, 3, padding=1, groups=16), nn.ReLU6(), nn.Conv2d(16, 16, 1))
        self.mix, self.head = nn.Conv2d(32, 64, 3, groups=2), nn.Linear(64, 100)

    def forward(self, x):
        x = self.stem(x)
        return self.head(F.adaptive_avg_pool2d(self.mix(torch.cat([x + self.block(x), x], 1)), 1).flatten(1))


def image(size=16):
    return torch.randn(1, 3, size, size)


def quantized(model, make=image):
    prepared = quantize_fx.prepare_fx(model.eval(), quantization.get_default_qconfig_mapping("x86"), (make(),))
    for _ in range(8):
        prepared(make())
    return quantize_fx.convert_fx(prepared)


@pytest.mark.device
def test_a_static_model_runs_in_integers(exported, delivered, folder, integer_target):
    model = quantized(Network())
    result = exported(integer_target, model, image(), examples=[(image(),), (image(21),)])
    assert (result.status, result.measure) == ("verified", "rms"), result.problems
    assert result.tolerance < 0.1
    integers, floats = integer_layers(integer_target, folder)
    assert (integers >= 5, floats) == (True, 0)
    calls = [(image(size),) for size in (12, 30, 16)]
    got = [each[0] for each in delivered(integer_target, *calls)]
    assert distance_of(got, [model(*call) for call in calls]) < 0.04


def test_litert_has_the_sources_own_scales_and_fits_nnapi(exported, folder, installed):
    from ai_edge_litert.interpreter import Interpreter

    model = quantized(
        nn.Sequential(nn.Conv2d(3, 8, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(8, 5))
    )
    result = exported(installed("litert"), model, image())
    conv = model.get_submodule("0")
    found = [each["quantization_parameters"] for each in Interpreter(str(folder / "model.tflite")).get_tensor_details()]
    found = [(each["scales"].tolist(), each["zero_points"].tolist()) for each in found]
    assert (conv.weight().q_per_channel_scales().float().tolist(), [0] * 8) in found
    assert ([float(np.float32(conv.scale))], [conv.zero_point - 128]) in found
    assert result.nnapi.level == 4


def test_paddle_lite_rounds_in_floats(exported, installed):
    result = exported(installed("paddle-lite"), quantized(Network()), image())
    assert result.status == "verified"
    assert any("computes floats" in note for note in result.notes)


@pytest.mark.device
def test_a_dynamic_model_keeps_its_integer_weights(exported, delivered, folder, integer_target):
    class Tagger(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 64))

        def forward(self, x):
            return self.layers(x)

    model = quantization.quantize_dynamic(Tagger(), {nn.Linear})
    result = exported(integer_target, model, torch.randn(1, 5, 256))
    assert result.status == "verified", result.problems
    assert integer_layers(integer_target, folder) == (2, 0)
    assert sum(path.stat().st_size for path in folder.glob("model.*") if path.suffix != ".py") < 100_000
    ((got,),) = delivered(integer_target, (x := torch.randn(1, 5, 256) * 30,))
    assert distance_of([got], [model(x)]) < 0.05


def test_the_other_quantized_ops(exported, target):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.first = nn.Sequential(nn.Conv1d(4, 8, 3), nn.Hardswish(), nn.LayerNorm(14), nn.LeakyReLU(0.2))
            self.second = nn.Sequential(
                nn.BatchNorm2d(8), nn.ELU(), nn.Upsample(scale_factor=2), nn.AvgPool2d(2), nn.Sigmoid()
            )

        def forward(self, x):
            y = self.first(x).view(1, 8, 2, 7)
            return (self.second(y) * y + 1).permute(0, 2, 3, 1)

    result = exported(target, quantized(Mixed(), lambda: torch.randn(1, 4, 16)), torch.randn(1, 4, 16))
    assert result.status == "verified", result.problems
    assert result.tolerance < 0.15


def test_a_dynamic_lstm(exported, target):
    model = quantization.quantize_dynamic(nn.Sequential(nn.LSTM(8, 16)), {nn.LSTM})
    result = exported(target, model, torch.randn(5, 1, 8))
    assert result.status == "verified", result.problems


@pytest.mark.parametrize(("weights", "per_channel"), [("QInt8", True), ("QUInt8", False)])
def test_a_file_with_pairs_of_quantize_and_dequantize(tmp_path, folder, integer_target, weights, per_channel):
    from onnxruntime import quantization as tool

    class Reader(tool.CalibrationDataReader):
        calls = iter([{"x": image().numpy()} for _ in range(8)])

        def get_next(self):
            return next(self.calls, None)

    model = Network().eval()
    model.head = nn.Linear(64, 4000)
    torch.onnx.export(model, (image(),), tmp_path / "float.onnx", input_names=["x"], dynamo=False, opset_version=17)
    source = tmp_path / "model.onnx"
    tool.quantize_static(
        tmp_path / "float.onnx",
        source,
        Reader(),
        per_channel=per_channel,
        reduce_range=True,
        weight_type=tool.QuantType[weights],
        activation_type=tool.QuantType.QUInt8,
    )
    assert "QuantizeLinear" in {node.op_type for node in onnx.load(source).graph.node}
    (result,) = unjit.convert(source, folder, to=[integer_target]).targets
    assert (result.status, result.measure) == ("verified", "rms")
    assert integer_layers(integer_target, folder)[1] == 0
    assert (
        sum((folder / name).stat().st_size for name in result.files if name.startswith("model."))
        < 1.5 * source.stat().st_size
    )


def test_a_wrong_scale_fails(exported, monkeypatch, installed):
    add = Weights8.add
    monkeypatch.setattr(
        Weights8, "add", lambda self, integers, scales, *rest, **more: add(self, integers, scales * 1.2, *rest, **more)
    )
    result = exported(installed("litert"), quantized(nn.Sequential(nn.Conv2d(3, 8, 3))), image())
    assert result.status == "failed"
    assert "on average" in result.problems[0]


def test_a_view_of_a_weight_finds_its_integers():
    weights8, integers = Weights8(), torch.randint(-127, 128, (4, 3, 2), dtype=torch.int8)
    weight = weights8.add(integers, torch.tensor([1.0, 2, 3, 4]), torch.zeros(1), 0)
    view = weight.permute(1, 2, 0)[..., 1:3]
    assert torch.equal(weights8.of(view, 2).floats, view)
    assert weights8.of(view, 0) is None
    assert weights8.of(weight.clone()) is None


def test_a_channel_that_is_nearly_dead_keeps_its_bias():
    weights8, given = Weights8(), Grid(0.01, 0, torch.int8)
    weight = weights8.add(torch.full((2, 3), 127, dtype=torch.int8), torch.tensor([1e-12, 0.1]), torch.zeros(1), 0)
    found, steps = weights8.of(weight).with_bias(torch.tensor([5.0, 5.0]), given)
    assert torch.allclose(steps * found.scales * given.scale, torch.tensor(5.0))

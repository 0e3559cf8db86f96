"""Models that draw random numbers or amplify a last bit get a real verdict, which a fault still fails."""

import runpy

import numpy as np
import pytest
import torch
from onnxruntime.quantization import quantize_dynamic
from torch import nn

import unjit

DRAWS = {
    "uniform": "y = RandomUniformLike <low = 2.0, high = 5.0> (x)",
    "normal": "n = RandomNormal <shape = [3], mean = 1.0, scale = 5.0> ()  y = Mul(x, n)",
    "bernoulli": "p = Sigmoid(x)  y = Bernoulli(p)",
    "multinomial": "i = Multinomial <sample_size = 9> (x)  y = Cast <to = 1> (i)",
    "in_a_branch": """s = ReduceSum <keepdims = 0> (x)  a = Abs(s)  c = GreaterOrEqual(a, s)
        y = If(c) <then_branch = t () => (r) { r = RandomNormalLike <scale = 5.0> (x) },
                   else_branch = e () => (q) { q = Neg(x) }>""",
}


def verdicts(folder, source):
    standalone = runpy.run_path(str(folder / "check.py"))["main"]
    return [
        bool(unjit.check(folder)),
        bool(unjit.check(folder, source)),
        not standalone([]),
        not standalone([str(source)]),
    ]


def edit(folder, old, new):
    code = (folder / "model.py").read_text()
    assert old in code
    (folder / "model.py").write_text(code.replace(old, new))


@pytest.mark.parametrize("draw", DRAWS)
def test_a_random_op_is_verified_on_fixed_noise(written, tmp_path, imported, draw):
    path, folder = written(f"(float[n, 3] x) => (float[?, ?] y) {{ {DRAWS[draw]} }}"), tmp_path / "out"
    assert unjit.convert(path, folder, inputs=["40x3"]).verdict
    assert verdicts(folder, path) == [True] * 4
    model, x = imported(folder).load(), torch.randn(40, 3)
    assert not torch.equal(model(x), model(x))
    edit(
        folder,
        *{"bernoulli": ("sigmoid(x)", "sigmoid(-x)"), "multinomial": ("x.softmax", "x.neg().softmax")}.get(
            draw, ("* 3.0", "* 3.1") if draw == "uniform" else ("5.0", "5.1")
        ),
    )
    assert verdicts(folder, path) == [False] * 4


@pytest.mark.parametrize("flags", [[], ["--no-verify"]])
def test_a_random_op_stays_random_in_an_onnx_target(written, cli, tmp_path, flags):
    path = written(f"(float[n, 3] x) => (float[n, 3] y) {{ {DRAWS['uniform']} }}")
    assert cli("convert", path, "-o", "out", "--to", "onnx", *flags).status == 0
    model, x = runpy.run_path(str(tmp_path / "out/run_onnx.py"))["load"](), np.zeros((400, 3), np.float32)
    (first,), (second,) = model(x), model(x)
    assert 2 <= first.min() < 2.1 and 4.9 < first.max() < 5 and (first != second).any()


def test_a_deep_dynamically_quantized_model(exported, tmp_path):
    layers = [part for _ in range(8) for part in (nn.Linear(256, 256), nn.LayerNorm(256), nn.GELU())]
    quantize_dynamic(exported(nn.Sequential(*layers), torch.randn(2, 9, 256)), path := tmp_path / "small.onnx")
    conversion = unjit.convert(path, folder := tmp_path / "out", inputs=["40x9x256"], to=["onnx"])
    assert conversion.verdict.executor == "onnxruntime at the roundings"
    assert (folder / "model.onnx").stat().st_size < 1.2 * path.stat().st_size
    assert verdicts(folder, path) == [True] * 4
    edit(folder, "(x / scale).round()", "(x / scale).floor()")
    assert verdicts(folder, path) == [False] * 4


class Chaotic(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            x = (layer(x).tanh() * 40).sin()
        return x


def test_a_model_that_amplifies_last_bits_is_compared_layer_by_layer(exported, tmp_path):
    path, folder = exported(Chaotic(), torch.randn(4, 64)), tmp_path / "out"
    conversion = unjit.convert(path, folder, inputs=["50x64"], to=["onnx"])
    assert conversion.verdict.executor == "onnxruntime at the layers"
    assert verdicts(folder, path) == [True] * 4
    edit(folder, "* 40.0", "* 40.02")
    assert verdicts(folder, path) == [False] * 4


def test_a_float64_result_of_float32_layers_has_only_their_digits(exported, tmp_path):
    class Widened(nn.Linear):
        def forward(self, x):
            return super().forward(x).tanh().double().exp()

    assert unjit.convert(exported(Widened(64, 32), torch.randn(2, 64)), tmp_path / "out", to=["onnx"]).verdict


@pytest.mark.parametrize(
    ("function", "old", "new"),
    [
        (lambda y: y.relu().clamp(min=1e-5).log(), ".clamp(min=1e-05)", ""),
        (lambda y: (y.relu() + 1e-6).log(), "1e-06", "1.1e-06"),
        (lambda y: ((y * 30).softmax(-1) + 1e-7).log(), " + 1e-07", ""),
    ],
)
def test_steering_does_not_make_up_for_a_missing_epsilon(exported, tmp_path, function, old, new):
    class Logged(nn.Linear):
        def forward(self, x):
            return function(super().forward(x))

    path, folder = exported(Logged(16, 64), torch.randn(4, 16)), tmp_path / "out"
    unjit.convert(path, folder, inputs=["8x16"])
    edit(folder, old, new)
    assert verdicts(folder, path) == [False] * 4


def test_noise_has_the_dtype_of_an_early_file(written, tmp_path):
    path = written("(float16[n, 4] x) => (float16[n, 4] y) { a = RandomNormalLike(x)  y = Add(x, a) }", 13)
    assert unjit.convert(path, tmp_path / "out").verdict

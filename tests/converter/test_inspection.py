import json

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import unjit
from samples import masked_transformer, residual_cnn


def test_describes_a_traced_file(saved, cli):
    model = residual_cnn.traced()
    path = saved(model, _extra_files={"labels.txt": "cat"})
    found = unjit.inspect(path)
    assert found.methods == ["forward(image: Tensor) -> Tensor"]
    assert (found.recorded_inputs, found.extra_files) == ({"forward": ["1x3x32x32"]}, ["labels.txt"])
    assert found.modules[0].parameters == sum(parameter.numel() for parameter in model.parameters())
    assert (found.ops["aten::batch_norm"], found.obstacles) == (8, [])
    assert "--input 1x3x32x32" in cli("inspect", path).out
    assert json.loads(cli("inspect", path, "--json").out)["modules"][1]["path"] == "stem"


class Mixed(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.ConvTranspose1d(4, 6, 3, stride=2, groups=2)

    def forward(self, x):
        y = self.up(x)
        return torch.einsum("bct,bdt->bcd", y, y), F.linear(y, y[0])


@pytest.mark.parametrize(
    ("make", "args"),
    [
        (residual_cnn.ResidualCNN, (torch.rand(2, 3, 9, 9),)),
        (masked_transformer.MaskedTransformer, (torch.ones(2, 7).long(),) * 2),
        (Mixed, (torch.rand(2, 4, 5),)),
    ],
)
def test_counts_flops_as_torch_does(saved, make, args):
    model = make().eval()
    with FlopCounterMode(display=False) as counter:
        model(*args)
    assert unjit.inspect(saved(model, *args), inputs=args).modules[0].flops == counter.get_total_flops()


class Layers(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(nn.Conv1d(2, 4, 3), nn.ConvTranspose1d(4, 5, 2), nn.Linear(4, 6))
        self.gru = nn.GRU(6, 3, bidirectional=True)
        self.attention = nn.MultiheadAttention(6, 2)
        self.encoder = nn.TransformerEncoderLayer(6, 2, 8)
        self.whole = nn.Transformer(6, 2, 1, 1, 4, batch_first=True)

    def forward(self, x):
        y = self.gru(self.front(x))[0]
        return self.whole(self.encoder(self.attention(y, y[:2], y[:2])[0]), y[:, :2])


def test_a_scripted_model_has_the_flops_of_its_trace(saved):
    model, x = Layers().eval(), torch.rand(3, 2, 5)
    traced, scripted = (unjit.inspect(saved(each, x), inputs=[x]).modules for each in (model, torch.jit.script(model)))
    flops = {module.path: module.flops for module in traced}
    assert all(flops[path] for path in ("front", "gru", "attention", "encoder", "whole"))
    assert {module.path: module.flops for module in scripted if "out_proj" not in module.path}.items() <= flops.items()


def test_counts_quantized_weights(saved):
    model = torch.ao.quantization.quantize_dynamic(nn.Sequential(nn.Linear(4, 3)))
    assert unjit.inspect(saved(model, torch.rand(2, 4)), inputs=["2x4"]).modules[0].parameters == 4 * 3 + 3


def test_an_input_gives_each_module_its_shape(saved):
    modules = {each.path: each for each in unjit.inspect(saved(residual_cnn.traced()), inputs=["2x3x8x8"]).modules}
    assert [modules[path].output for path in ("", "down", "coarse.1")] == ["2x10", "2x16x4x4", "2x16x4x4"]
    assert modules["head"].flops == 2 * 2 * 16 * 10


class Loud(nn.Module):
    def forward(self, x):
        print("forward ran")
        return x + 1


class LoudWhenLoaded(Loud):
    @torch.jit.export
    def __getstate__(self):
        return self.training

    @torch.jit.export
    def __setstate__(self, state: bool):
        print("loading ran")
        self.training = state


@pytest.mark.parametrize("model", [Loud, LoudWhenLoaded])
def test_without_inputs_none_of_the_code_runs(saved, capfd, model):
    path = saved(torch.jit.script(model()))
    capfd.readouterr()
    assert unjit.inspect(path).methods == ["forward(x: Tensor) -> Tensor"]
    assert capfd.readouterr().out == ""
    unjit.inspect(path, inputs=["3"])
    assert "forward ran" in capfd.readouterr().out

"""Whole networks on small inputs. `make target-matrix` runs them at full size, and in ONNX too."""

import functools

import pytest
import torch
import torchvision
import transformers
from torch import nn

from benchmarks.unet import UNet
from unjit.converter.targets.judging import DEFAULTS_TOLERANCE
from unjit.converter.verify.comparison import Comparison, Tolerance


@functools.cache
@torch.no_grad()
def classifier(name):
    """Its batch norms have seen a batch, so that its result depends on its input."""
    model = torchvision.models.get_model(name, num_classes=10)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.5, 1.0)
            layer.bias.normal_(0.3, 0.2)
    model(torch.rand(8, 3, 64, 64))
    return model


@pytest.mark.parametrize("name", ["mobilenet_v3_small", "shufflenet_v2_x0_5", "efficientnet_b0"])
def test_a_classifier(exported, edge_target, name):
    result = exported(edge_target, classifier(name), torch.rand(1, 3, 64, 64))
    assert result.status == "verified", result.problems
    assert result.error < 1e-4
    assert result.alarm is None
    assert not any("with_extra" in duty for duty in result.duties)  # Paddle-Lite's default library is enough


class Bert(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
        self.bert = transformers.BertModel(transformers.BertConfig(**sizes, attn_implementation="eager"))

    def forward(self, ids, mask):
        return self.bert(ids, mask).last_hidden_state


NETWORKS = {
    "resnet18": lambda: (classifier("resnet18"), lambda length: (torch.rand(1, 3, 64, 64),)),
    "bert": lambda: (Bert(), lambda length: (torch.randint(30522, (1, 16)), (torch.arange(16) < length).long()[None])),
}


@pytest.mark.device
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("network", NETWORKS)
def test_a_network_is_right_with_no_option_set(exported, delivered, edge_target, network, precision):
    model, call = NETWORKS[network]()
    result = exported(edge_target, model, *call(12), precision=precision)
    assert result.status == "verified", result.problems
    assert result.defaults is None or result.defaults.agrees
    assert not any("enforce_f32" in duty or "Winograd" in duty for duty in result.duties)
    calls = [call(16), call(3), call(0)]
    for inputs, (got,) in zip(
        calls, delivered(edge_target, *calls, options=["defaults"] * (edge_target == "mnn")), strict=True
    ):
        comparison = Comparison(Tolerance(DEFAULTS_TOLERANCE)).compare(got, model(*inputs).detach(), "output")
        assert not comparison.differences


def test_a_converted_unet(converted, target):
    (result,) = converted(UNet(4), torch.rand(1, 3, 36, 44), to=[target]).targets
    assert result.error < 1e-4
    assert len(set(result.checked)) == (3 if target == "onnx" else 1)


def test_ncnn_gets_one_layer_for_a_convolution_with_its_pad_norm_and_activation(exported, folder):
    block = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    assert exported("ncnn", block, torch.rand(1, 3, 5, 6))
    layers = (folder / "model.ncnn.param").read_text().splitlines()[2:]
    assert [line.split()[0] for line in layers] == ["Input", "Convolution"]
    assert layers[1].split()[4:6] == ["in0", "out0"]

"""Whole networks on small inputs. `make target-matrix` runs them at full size, and in ONNX too."""

import functools

import pytest
import torch
import torchvision
from torch import nn

from benchmarks.unet import UNet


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


@pytest.mark.parametrize(
    "name", ["resnet18", "mobilenet_v2", "mobilenet_v3_small", "shufflenet_v2_x0_5", "efficientnet_b0"]
)
def test_a_classifier(exported, edge_target, name):
    result = exported(edge_target, classifier(name), torch.rand(1, 3, 64, 64))
    assert result.status == "verified", result.problems
    assert result.error < 1e-4


def test_a_converted_unet(converted, target):
    (result,) = converted(UNet(4), torch.rand(1, 3, 36, 44), to=[target]).targets
    assert result.error < 1e-4
    assert len(set(result.checked)) == (2 if target == "onnx" else 1)


def test_ncnn_gets_one_layer_for_a_convolution_with_its_pad_norm_and_activation(exported, tmp_path):
    block = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    assert exported("ncnn", block, torch.rand(1, 3, 5, 6))
    layers = (tmp_path / "model.ncnn.param").read_text().splitlines()[2:]
    assert [line.split()[0] for line in layers] == ["Input", "Convolution"]
    assert layers[1].split()[4:6] == ["in0", "out0"]

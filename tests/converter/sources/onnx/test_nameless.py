"""A graph without module names comes back in blocks, with its attention and norms as ops."""

import re

import onnx
import pytest
import torch
import torch.nn.functional as F
import torchvision
from torch import nn


def without_names(path, *, keeps_weights=False):
    model, new = onnx.load(path), {}
    kept = {
        each.name for each in (*model.graph.input, *model.graph.output, *list(model.graph.initializer) * keeps_weights)
    }

    def renamed(name):
        return name if not name or name in kept else new.setdefault(name, str(len(new)))

    for tensor in model.graph.initializer:
        tensor.name = renamed(tensor.name)
    for node in model.graph.node:
        node.name, node.input[:], node.output[:] = "", list(map(renamed, node.input)), list(map(renamed, node.output))
    onnx.save(model, path)
    return path


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(16, 16) for _ in range(4))
        self.first, self.second = nn.Parameter(torch.randn(16)), nn.LayerNorm(16)
        self.up, self.down = nn.Linear(16, 32), nn.Linear(32, 16)
        self.second.weight.data.normal_(), self.second.bias.data.normal_()

    def forward(self, x, mask):
        batch, length, _ = x.shape
        y = x * (x.pow(2).mean(-1, keepdim=True) + 1e-6).rsqrt() * self.first
        query, key, value = (
            each(y).view(batch, length, 2, 8).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        y = (query @ key.transpose(2, 3) / 8**0.5 + mask).softmax(-1) @ value
        x = x + self.out(y.transpose(1, 2).reshape(batch, length, 16))
        return x + self.down(F.gelu(self.up(self.second(x))))


class Encoder(nn.Module):
    def __init__(self, depth):
        super().__init__()
        self.embed, self.stack = nn.Linear(4, 16), nn.ModuleList(Layer() for _ in range(depth))

    def forward(self, x, mask):
        x, mask = self.embed(x), (1 - mask[:, None, None]) * -1e4
        for layer in self.stack:
            x = layer(x, mask)
        return x


@pytest.fixture
def encoder(exported):
    return lambda depth: exported(
        Encoder(depth), torch.randn(2, 5, 4), torch.ones(2, 5), dynamic=(0, 1), opset_version=13
    )


def test_a_transformer_is_one_class_in_a_loop_whatever_its_depth(encoder, code_of):
    short, long = (code_of(without_names(encoder(depth))) for depth in (3, 7))
    assert short.count("\n") == long.count("\n") < 110
    assert "[TransformerLayer() for _ in range(7)]" in long
    assert [
        long.count(text) for text in ("scaled_dot_product_attention", "nn.RMSNorm(16", "nn.LayerNorm(16", "gelu")
    ] == [1] * 4
    assert not re.search(r"softmax|sqrt|torch\.tensor\(|torch\.cat", long)


def test_weights_that_have_names_keep_their_paths(encoder, code_of, imported):
    path = without_names(encoder(3), keeps_weights=True)
    assert "for _ in range(3)]" in code_of(path)
    assert {"stack.2.query.bias", "stack.0.second.weight"} <= imported(path.with_suffix("")).load().state_dict().keys()


def test_a_resnet_has_its_residual_blocks(exported, code_of):
    code = code_of(without_names(exported(torchvision.models.resnet34(), torch.randn(1, 3, 32, 32))))
    assert "class ResidualBlock" in code
    assert code.count("nn.Conv2d(") <= 8


class Affine(nn.Conv2d):
    def __init__(self):
        super().__init__(4, 4, 1)
        self.numbers = torch.rand(2).tolist()

    def forward(self, x):
        return F.hardswish(super().forward(x) * self.numbers[0] + self.numbers[1])


def test_learnt_numbers_become_weights_and_no_arguments(exported, code_of):
    code = code_of(without_names(exported(nn.Sequential(*(Affine() for _ in range(8))), torch.randn(1, 4, 3, 3))))
    assert "ConvBlock() for _ in range(8)" in code
    assert "self.scale = nn.Parameter(" in code


def test_a_table_that_an_input_indexes_is_an_embedding(exported, code_of):
    assert "nn.Embedding(50, 8)" in code_of(without_names(exported(nn.Embedding(50, 8), torch.randint(50, (2, 3)))))


def test_a_graph_that_repeats_nothing_stays_one_class(exported, code_of):
    model = nn.Sequential(nn.Conv2d(3, 4, 1), nn.ReLU(), nn.Flatten(), nn.Linear(36, 2))
    assert code_of(without_names(exported(model, torch.randn(1, 3, 3, 3)))).count("(nn.Module)") == 1


class Branches(nn.Module):
    """Each branch prepares the input in its own way, before layers that are alike."""

    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(
            nn.Sequential(*(part for _ in range(2) for part in (nn.Linear(4, 4), nn.Tanh(), nn.ReLU())))
            for _ in range(4)
        )

    def forward(self, x):
        prepared = x.sin(), x.cos().exp(), x.abs().sqrt().neg(), x.floor()
        return [branch(each) for branch, each in zip(self.branches, prepared, strict=True)]


def test_no_class_is_made_for_one_instance(exported, code_of):
    code = code_of(without_names(exported(Branches(), torch.randn(2, 4))))
    blocks = re.findall(r"class (\w*Block\d*)\(", code)
    assert len(blocks) <= 1, code

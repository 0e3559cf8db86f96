"""The module tree, recovered from the names."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.query, self.key, self.value = (nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, mask):
        query, key, value = (
            layer(x).view(x.size(0), x.size(1), 2, 4).transpose(1, 2) for layer in (self.query, self.key, self.value)
        )
        scores = query @ key.transpose(2, 3) + (1 - mask[:, None, None]) * -1e4
        return (scores.softmax(-1) @ value).transpose(1, 2).reshape(x.size(0), x.size(1), 8)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(8)
        self.attention = Attention()
        self.mlp = nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Dropout(), nn.Linear(16, 8))
        self.gain = nn.Parameter(torch.randn(8))

    def forward(self, x, mask):
        x = x + self.attention(self.norm(x), mask)
        return x + self.gain * self.mlp(x)


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(20, 8)
        self.layers = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, ids, mask):
        x = self.embed(ids)
        for layer in self.layers:
            x = layer(x, mask)
        return x


@pytest.mark.parametrize("options", [{"opset_version": 11}, {"dynamo": True}], ids=["TorchScript", "dynamo"])
def test_a_transformer_gets_its_classes_its_loop_and_its_state_dict_back(options, exported, code_of, imported):
    model, args = Encoder(), (torch.randint(20, (2, 5)), torch.rand(2, 5).round())
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.3)
    path = exported(model, *args, dynamic=(0, 1), **options)
    code = code_of(path, args)

    assert code.count("(nn.Module):") == 3 and "for layer in self.layers:" in code
    assert "nn.Sequential(nn.Linear(8, 16), nn.GELU(), nn.Identity(), nn.Linear(16, 8))" in code
    assert "nn.LayerNorm(8)" in code and "converted from ONNX" in code
    assert "torch.tensor" not in code and "torch.cat" not in code and ": int" not in code
    state = imported(path.with_suffix("")).load().state_dict()
    torch.testing.assert_close(dict(state), dict(model.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("dynamo", [False, True])
def test_a_resnet_has_one_class_for_its_blocks(dynamo, exported, code_of):
    from torchvision.models.resnet import BasicBlock

    shortcut = nn.Sequential(nn.Conv2d(4, 8, 1, 2, bias=False), nn.BatchNorm2d(8))
    model = nn.Sequential(BasicBlock(4, 4), BasicBlock(4, 8, 2, shortcut), BasicBlock(8, 8), nn.AdaptiveAvgPool2d(1))
    code = code_of(exported(model, torch.randn(2, 4, 8, 8), dynamo=dynamo))
    assert code.count("(nn.Module):") == 1 and "class Model(nn.Sequential)" in code
    assert code.count("nn.ReLU()") == 1 and "self.conv1 = nn.Conv2d(" in code and "nn.AdaptiveAvgPool2d(1)" in code


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.block_1 = nn.Sequential(nn.Linear(4, 4), nn.Tanh())
        self.table = nn.Embedding(6, 4)

    def forward(self, ids):
        x = self.block_1(self.block(self.table(ids)))
        return F.linear(x, self.table.weight)


def test_a_name_that_only_looks_like_a_second_call_is_kept(exported, code_of):
    code = code_of(exported(Shared(), torch.randint(6, (3,))))
    assert "self.block_1 = nn.Sequential(" in code and "self.block = nn.Sequential(" in code


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.block = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Tanh())

    def forward(self, x):
        return self.block(self.block(x) + 1)


def test_a_module_that_runs_twice_is_one_module(exported, code_of):
    code = code_of(exported(Twice(), torch.randn(1, 2, 3)))
    assert code.count("nn.Conv1d(") == 1 and code.count("self.block(") == 2


def test_without_node_names_the_weights_keep_their_paths(written, code_of, imported):
    path = written(
        """(float[n, 2] x) => (float[n, 2] y)
        <float[2, 2] "head.0.weight" = {1, 2, 3, 4}, float[2] "head.0.bias" = {5, 6}, float[2] gain = {7, 8},
         float[2, 2] val_3 = {1, 0, 2, 1}>
        { a = Gemm <transB = 1> (x, "head.0.weight", "head.0.bias")  b = Mul(a, gain)  y = MatMul(b, val_3) }"""
    )
    code_of(path)
    keys = set(imported(path.with_suffix("")).load().state_dict())
    assert keys == {"head.0.weight", "head.0.bias", "gain", "linear1.weight"}


def test_names_that_python_or_a_module_cannot_have(written, code_of):
    path = written(
        """(float[2] "class", float[2] "input.1", float[2] "a/b:0") => (float[2] "1", float[2] "torch")
        <float[2] "training.forward" = {1, 2}>
        { ["/forward/if/Add"] a = Add("class", "training.forward")  ["/x y/-/Mul"] b = Mul(a, "input.1")
          ["/forward/Sub"] "1" = Sub(b, "a/b:0")  ["/forward/if/Neg"] "torch" = Neg("1") }"""
    )
    assert "def forward(self, class_: Tensor, x: Tensor, a_b_0: Tensor)" in code_of(path)


def test_a_graph_that_was_sorted_across_modules_has_one_call_of_each(written, code_of):
    path = written(
        """(float[2] x) => (float[2] y)
        { ["/left/Neg"] a = Neg(x)  ["/right/Abs"] b = Abs(x)  ["/left/Exp"] c = Exp(a)  d = Sin(b)
          ["/right/Cos"] e = Cos(d)  ["/Add"] y = Add(c, e) }"""
    )
    assert "return self.left(x) + self.right(x)" in code_of(path)


class Containers(nn.Module):
    def __init__(self):
        super().__init__()
        self.gains = nn.ParameterList(torch.randn(4) for _ in range(2))
        self.heads = nn.ModuleDict({"left": nn.Linear(4, 2), "right": nn.Linear(4, 3)})

    def forward(self, x):
        return self.heads["left"](x * self.gains[0]), self.heads["right"](x + self.gains[1])


def test_containers_that_are_never_called_keep_their_keys(exported, code_of, imported):
    path = exported(model := Containers(), torch.randn(2, 4))
    assert "self.gains[1]" in code_of(path)
    assert set(imported(path.with_suffix("")).load().state_dict()) == set(model.state_dict())

"""A message says what to do next, and each command in it works as it is printed."""

import re
import shlex
import subprocess
import sys

import onnx
import pytest
import torch
from torch import Tensor, nn

from unjit.converter.sources.onnx.ops import RULES
from unjit.converter.targets.ncnn.table import TABLE


@pytest.fixture
def followed(cli):
    """Run a command, and then each that it suggests. Returns its status, and the last option of each of those."""

    def run(*words):
        first = cli(*words)
        commands = [shlex.split(line) for line in re.findall(r": ((?:unjit|python) .*)", first.out + first.err)]
        for program, *arguments in commands:
            if program == "python":
                subprocess.run([sys.executable, *arguments], check=True)
            else:
                assert (again := cli(*arguments)).status == 0, (arguments, again.out, again.err)
        return first.status, [next((word for word in each[::-1] if word[:2] == "--"), each[1]) for each in commands]

    return run


def layers():
    return nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 2)).eval()


@pytest.fixture
def graph(tmp_path):
    torch.onnx.export(layers(), (torch.randn(3, 4),), path := tmp_path / "my graph.onnx", dynamo=False)
    return path


def test_after_an_unverified_conversion(followed, saved, graph):
    for source in (saved(torch.jit.script(layers())), graph):
        assert followed("convert", source, "--no-verify") == (0, ["check"])


def test_after_an_inspection(followed, saved, graph):
    for source in (saved(layers(), torch.randn(1, 4)), graph):
        assert followed("inspect", source) == (0, ["--input"])


def test_after_a_difference(followed, graph, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", lambda b, n: b.op("mul.Scalar", b.op("tanh", n.x), 1.002))
    assert followed("convert", graph, "-o", "a b") == (1, ["--rtol", "--no-verify"])


def test_after_a_target_differs(followed, saved, monkeypatch):
    monkeypatch.setitem(TABLE, "tanh", TABLE["sigmoid"])
    assert followed("convert", saved(layers(), torch.randn(1, 4)), "--to", "ncnn") == (1, ["--to", "model/check.py"])


@pytest.mark.parametrize("flags", [[], ["--no-verify", "--to", "onnx"]])
def test_where_no_runtime_takes_the_source(followed, tmp_path, flags):
    text = '<ir_version: 9, opset_import: ["" : 18, "com.microsoft" : 1]> g (double[2] x) => (double[2] y)'
    onnx.save(onnx.parser.parse_model(text + "{ y = com.microsoft.Gelu(x) }"), path := tmp_path / "model.onnx")
    assert followed("convert", path, *flags) == (3, ["--no-verify"])


def test_a_refused_model_is_told_a_way_on(cli, saved, tmp_path):
    def hashed(x: Tensor, name: str) -> Tensor:
        return x * hash(name)

    assert "or trace it" in cli("convert", saved(torch.jit.script(hashed))).err
    text = '<ir_version: 9, opset_import: ["" : 18, "own" : 1]> g (float[2] x) => (float[2] y) { y = own.Magic(x) }'
    onnx.save(onnx.parser.parse_model(text), path := tmp_path / "model.onnx")
    assert "onnx.utils.extract_model" in cli("convert", path).err

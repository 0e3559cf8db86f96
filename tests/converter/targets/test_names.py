"""An ONNX source's names and free axes reach the targets, and an ONNX target has the opset that it needs."""

import json
import re

import numpy as np
import onnx
import pytest
import torch
import torch.nn.functional as F
from onnx import TensorProto, helper
from torch import nn

import unjit
from tests.converter.targets.onnx_files import Function, session

INPUTS, OUTPUTS = ["input.1", "attention/mask:0"], ["191", "pooled output"]


@pytest.fixture
def source(tmp_path):
    def port(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    nodes = [helper.make_node("Mul", INPUTS, OUTPUTS[:1]), helper.make_node("Tanh", INPUTS[:1], OUTPUTS[1:])]
    inputs, outputs = ([port(name, [2, "length", 3]) for name in names] for names in (INPUTS, OUTPUTS))
    body = helper.make_graph(nodes, "names", inputs, outputs)
    onnx.save(helper.make_model(body, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def test_the_names_reach_the_target_and_are_taken_in_an_example(source, delivered, folder, tmp_path, target):
    x, mask = torch.rand(2, 2, 4, 3)
    np.savez(tmp_path / "call.npz", **{INPUTS[1]: mask, INPUTS[0]: x})
    (result,) = unjit.convert(source, folder, examples=[tmp_path / "call.npz"], to=[target]).targets
    assert [port.name for port in result.inputs] == INPUTS
    assert [port.name for port in result.outputs] == ["191", "pooled_output" if target == "ncnn" else "pooled output"]
    torch.testing.assert_close(delivered(target, [x, mask])[0], [x * mask, x.tanh()])
    assert unjit.check(folder)


def test_an_export_keeps_the_names_unless_the_arguments_have_changed(source, folder):
    def names(result):
        return [port.name for port in result.targets[0].inputs + result.targets[0].outputs]

    converted = unjit.convert(source, folder, to=["litert"])
    assert names(unjit.export(folder, to=["litert"])) == names(converted) == [*INPUTS, "191", "pooled output"]
    first = json.loads((folder / "report.json").read_text())["ports"]["parameters"][0]
    (folder / "model.py").write_text(re.sub(rf"\b{first}\b", "renamed", (folder / "model.py").read_text()))
    assert names(unjit.export(folder, to=["litert"]))[0] == "renamed"


def test_a_wrong_name_in_an_example_gets_the_right_ones(source, folder, tmp_path):
    np.savez(tmp_path / "call.npz", first=np.ones(1), second=np.ones(1))
    with pytest.raises(unjit.InputError, match=r"Its inputs are input\.1, attention/mask:0"):
        unjit.convert(source, folder, examples=[tmp_path / "call.npz"])


def test_a_declared_axis_stays_free_although_its_example_is_one_long(source, folder):
    conversion = unjit.convert(source, folder, inputs=["2x1x3", "2x1x3"], to=["onnx"])
    assert [type(size) for size in conversion.targets[0].inputs[0].shape] == [int, str, int]
    x = torch.rand(2, 9, 3)
    torch.testing.assert_close(session(conversion)(x, x)[0], x * x)


def versions(conversion):
    model = onnx.load(conversion.folder / "model.onnx")
    return [opset.version for opset in model.opset_import], model.ir_version


def mixed_bits(x):
    return x ^ x.flip(0)


def warp(x):
    return F.grid_sample(x, x[:, :2].permute(0, 2, 3, 1), align_corners=False)


@pytest.mark.parametrize(
    ("model", "expected"),
    [
        (nn.Sequential(nn.Conv2d(3, 4, 3), nn.Hardswish(), nn.LayerNorm(4), nn.GELU(), nn.Softmax(1)), ([11], 6)),
        (Function(warp), ([16], 8)),
        (Function(lambda x: (x * 9).long() & 5), ([18], 8)),
    ],
)
def test_the_opset_is_the_lowest_that_the_model_needs(converted, model, expected):
    assert versions(converted(model, torch.rand(1, 3, 6, 6), to=["onnx"])) == expected


@pytest.mark.parametrize("opset", [11, 12, 13, 14, 17, 18, 19, 20, 23])
def test_any_opset_can_be_asked_for(converted, opset):
    def several(x):
        pooled = F.interpolate(F.hardswish(x), scale_factor=2).mean(1).sum(1).reshape(x.size(3), 2, x.size(0))
        return pooled, x.amax(2) >= 0.9, F.gelu(x).softmax(1), torch.fft.rfft(x).real if opset >= 17 else x

    model = nn.Sequential(nn.LayerNorm(6), Function(several))
    assert versions(converted(model, torch.rand(2, 3, 6, 6), to=["onnx"], opset=opset))[0] == [opset]


def test_an_op_beyond_the_opset_is_named_with_the_one_that_it_needs(saved, cli):
    run = cli("convert", saved(Function(mixed_bits), torch.arange(5)), "--to", "onnx", "--opset", "13")
    assert run.status == 3
    assert "xor__ in Model.forward, line " in run.out
    assert "it needs opset 18" in run.out


@pytest.mark.parametrize(
    ("flags", "message"), [(["--opset", "13"], "Add --to onnx"), (["--to=onnx", "--opset", "9"], "from 11 to 23")]
)
def test_an_opset_that_cannot_be_meant_is_bad_usage(saved, cli, flags, message):
    run = cli("convert", saved(nn.ReLU(), torch.rand(3)), *flags)
    assert run.status == 2
    assert message in run.err

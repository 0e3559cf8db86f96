"""The files of `unjit pnnx`, its keys, and what is left when something fails."""

import runpy
import sys

import ncnn
import numpy as np
import onnxruntime
import pytest
import torch
from torch import nn
from torch.testing import assert_close

from tests.converter.pnnx.families import Net, drawn
from unjit.converter.pnnx import command

SHAPES = "[1,3,8,8],[1,5]i64"
EVERYTHING = ("pnnx", "ncnn")


@pytest.fixture
def model():
    convolution = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
    return Net(lambda layers, x, ids: [layers[0](x), layers[1](ids)], convolution, nn.Embedding(10, 4))


def files(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def run_onnx(path, inputs):
    feed = {f"in{index}": tensor.numpy() for index, tensor in enumerate(inputs)}
    return tuple(map(torch.from_numpy, onnxruntime.InferenceSession(path).run(["out0", "out1"], feed)))


def test_writes_pnnxs_files_which_work_from_anywhere(model, pnnx, traced, loaded, tmp_path, monkeypatch):
    run = pnnx(traced(model, SHAPES), also=EVERYTHING)
    assert run.status == 0
    endings = ".pt .pnnx.param .pnnx.bin _pnnx.py _pnnx.safetensors .pnnx.onnx .ncnn.param .ncnn.bin _ncnn.py"
    assert {path.name for path in tmp_path.iterdir()} == {f"model{ending}" for ending in endings.split()}

    monkeypatch.chdir(tmp_path.parent)
    expected = torch.no_grad()(model)(*drawn(SHAPES))
    assert_close(loaded()["test_inference"](), expected, rtol=0, atol=0)
    assert_close(loaded("model_ncnn.py")["test_inference"](), expected, rtol=0, atol=1e-2)  # float16 weights
    assert_close(run_onnx(tmp_path / "model.pnnx.onnx", drawn(SHAPES)), expected)


def test_each_path_key_moves_its_file_and_fp16_can_be_turned_off(model, pnnx, traced, loaded, tmp_path):
    places = {"pnnxparam": "a/g", "pnnxbin": "w", "pnnxpy": "a/b/net.py", "ncnnparam": "c/g", "ncnnbin": "d/w"}
    places["ncnnpy"] = "e/run.py"
    assert pnnx(traced(model, SHAPES), "fp16=0", *map("=".join, places.items())).status == 0
    assert files(tmp_path).keys() == {"model.pt", "a/b/net.safetensors", *places.values()}
    for script in ("a/b/net.py", "e/run.py"):
        assert_close(loaded(script)["test_inference"](), model(*drawn(SHAPES)))


def test_without_the_runtimes_their_files_are_written_with_a_warning(model, pnnx, traced, tmp_path, monkeypatch):
    for package in ("ncnn", "onnxruntime", "onnxscript"):
        monkeypatch.setitem(sys.modules, package, None)
    run = pnnx(traced(model, SHAPES), also=EVERYTHING)
    assert run.status == 0
    assert "ncnn: not verified, since ncnn is not installed" in run.err
    assert "onnx: not verified, since onnxruntime is not installed" in run.err
    assert {"model.ncnn.param", "model_ncnn.py", "model.pnnx.onnx"} < files(tmp_path).keys()


def test_the_exports_of_the_python_file(model, pnnx, traced, loaded, tmp_path):
    pnnx(traced(model, SHAPES))
    names, expected = loaded(), model(*drawn(SHAPES))
    names["export_torchscript"]()
    with pytest.warns(DeprecationWarning):
        names["export_onnx"]()
    assert_close(torch.jit.load(tmp_path / "model_pnnx.py.pt")(*drawn(SHAPES)), expected)
    assert_close(run_onnx(tmp_path / "model_pnnx.py.onnx", drawn(SHAPES)), expected)


@pytest.mark.parametrize(
    ("keys", "in_python", "in_graph"),
    [([], True, False), (["optlevel=0"], True, True), (["optlevel=1"], True, True), (["optlevel=2"], False, False)],
)
def test_where_optlevel_leaves_a_batch_norm(keys, in_python, in_graph, model, pnnx, traced, loaded, tmp_path):
    assert pnnx(traced(model, SHAPES), *keys).status == 0
    assert ("BatchNorm2d" in (tmp_path / "model_pnnx.py").read_text()) is in_python
    assert ("BatchNorm2d" in (tmp_path / "model.pnnx.param").read_text()) is in_graph
    assert_close(loaded()["test_inference"](), model(*drawn(SHAPES)))


def test_a_second_shape_leaves_axes_open(model, pnnx, traced, tmp_path):
    run = pnnx(traced(model, SHAPES), "inputshape2=[1,3,12,8],[1,7]i64")
    assert run.status == 0
    assert "(1x3x12x8, 1x7)" in run.out
    graph = (tmp_path / "model.pnnx.param").read_text()
    assert "=(1,3,?,8)f32" in graph
    assert "=(1,?,4)f32" in graph


def test_a_second_shape_frees_the_ncnn_files(pnnx, traced, loaded, tmp_path):
    model = Net(lambda layers, x: [layers[0](x).flatten(2).softmax(2).view(1, 2, x.size(2), -1)], nn.Conv2d(3, 2, 1))
    assert pnnx(traced(model, "[1,3,8,8]"), "inputshape2=[1,3,12,10]", "fp16=0", also="ncnn").status == 0
    x = torch.rand(1, 3, 31, 5)
    with ncnn.Net() as net:
        net.load_param(str(tmp_path / "model.ncnn.param"))
        net.load_model(str(tmp_path / "model.ncnn.bin"))
        with net.create_extractor() as extractor:
            extractor.input("in0", ncnn.Mat(x[0].numpy()).clone())
            got = torch.from_numpy(np.array(extractor.extract("out0")[1]))
    torch.testing.assert_close(got, model(x)[0][0])
    assert loaded("model_ncnn.py")["test_inference"]().shape == (1, 2, 8, 8)


def test_the_ncnn_script_heeds_the_alarm(pnnx, saved, loaded, tmp_path):
    model = Net(lambda layers, x: [(x * 1e3).long() // (x * 2).long()])
    np.save(tmp_path / "x.npy", np.ones((4, 4), np.float32))
    assert pnnx(saved(model, torch.ones(4, 4)), "input=x.npy", also="ncnn").status == 0
    with pytest.raises(ValueError, match="a divisor of zero"):
        loaded("model_ncnn.py")["test_inference"]()


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(4, 4)

    def forward(self, x):
        return self.linear(x).sin()


def test_moduleop_keeps_a_module_as_one_node(pnnx, traced, loaded, tmp_path):
    model, name = Net(lambda layers, x: [layers[0](x) + 1], Block()), f"{Block.__module__}.Block"
    run = pnnx(traced(model, "[2,4]"), f"moduleop={name},Missing")
    assert "moduleop names Missing" in run.err
    lines = [line.split() for line in (tmp_path / "model.pnnx.param").read_text().splitlines()[2:]]
    assert lines[1][:2] == [name, "layers.0"]
    assert "@linear.weight=(4,4)f32" in lines[1]
    assert not any(line[0] == "nn.Linear" for line in lines)
    assert_close(loaded()["test_inference"](), torch.no_grad()(model)(*drawn("[2,4]")), rtol=0, atol=0)


def test_real_values_come_from_npy_files(pnnx, saved, loaded, tmp_path):
    model = Net(lambda _, x, rows: [x[rows - 100]])
    x, rows = torch.rand(3, 4), torch.tensor([102, 100])
    np.save(tmp_path / "x.npy", np.asfortranarray(x.numpy()))
    np.save(tmp_path / "rows.npy", rows.numpy())
    path = saved(model, x, rows)
    assert pnnx(path).status == 2  # no made-up row is in range
    assert pnnx(path, "input=x.npy,rows.npy").status == 0
    assert_close(loaded()["Model"]()(x, rows), model(x, rows), rtol=0, atol=0)


def test_an_embedding_too_small_for_the_drawn_integers_still_converts(pnnx, saved, loaded):
    model, ids = Net(lambda layers, ids: [layers[0](ids)], nn.Embedding(2, 4)), torch.tensor([[0, 1, 1, 0, 1, 0]])
    assert pnnx(saved(model, ids), "inputshape=[1,6]i64").status == 0
    assert_close(loaded()["Model"]()(ids), model(ids), rtol=0, atol=0)


class Halving(nn.Module):
    def forward(self, x):
        while bool(x.abs().sum() > 1):
            x = x / 2
        return x


def test_without_its_ncnn_files_the_command_fails_and_leaves_no_stale_ones(pnnx, saved, loaded, tmp_path):
    path = saved(torch.jit.script(Halving()))
    (tmp_path / "model.ncnn.param").write_text("old")
    run = pnnx(path, "inputshape=[3,4]", also=EVERYTHING)
    assert run.status == 3
    for start in ("model.pnnx.param", "model.ncnn.param"):
        assert f"warning: did not write {tmp_path / start}" in run.err
    assert "model.ncnn.param was from an earlier run" in run.err
    assert files(tmp_path).keys() == {"model.pt", "model_pnnx.py", "model.pnnx.onnx", "model.ncnn.param.old"}
    assert (tmp_path / "model.ncnn.param.old").read_text() == "old"
    assert pnnx(path, "inputshape=[3,4]").status == 0  # the ncnn files are not asked for
    assert_close(loaded()["test_inference"](), Halving()(*drawn("[3,4]")), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("inputshape=[1,3,8,8]", "gives 1 tensor, which does not fit forward("),
        ("inputshape=[1,5,8,8],[1,5]i64", "the source rejects the input made from inputshape=[1,5,8,8]"),
        ("inputshape2=[1,3,1,1],[1,5]i64", "the source rejects the input made from inputshape2="),
        ("inputshape=[100000,3,100000,8000],[1,5]i64", "too large"),
        ("input=no.npy,no.npy", "cannot read no.npy"),
        ("customop=no.so", "no.so"),
        ("pnnxpy=model.pt/net.py", "cannot write"),
    ],
)
def test_bad_input_changes_nothing(key, message, model, pnnx, traced, tmp_path):
    path = traced(model, SHAPES)
    (tmp_path / "model_pnnx.py").write_text("earlier")
    before = files(tmp_path)
    run = pnnx(path, key)
    assert run.status == 2
    assert message in run.err
    assert files(tmp_path) == before


@pytest.mark.parametrize("root", [lambda: nn.Linear(4, 2), lambda: nn.Sequential(nn.Linear(4, 2), nn.Dropout())])
@pytest.mark.parametrize("scripted", [False, True])
def test_the_model_may_itself_be_a_layer(root, scripted, pnnx, traced, loaded):
    model = root().eval()
    run = pnnx(traced(torch.jit.script(model) if scripted else model, "[3,4]"), "inputshape=[3,4]")
    assert (run.status, run.err) == (0, "")
    assert_close(loaded()["test_inference"](), torch.no_grad()(model)(*drawn("[3,4]")), rtol=0, atol=0)


def test_a_scripted_file_needs_shapes(pnnx, saved):
    run = pnnx(saved(torch.jit.script(Halving())))
    assert run.status == 2
    assert "inputshape=[1,3,224,224]" in run.err


def test_a_result_that_differs_is_not_written(pnnx, traced, tmp_path, monkeypatch):
    """The fault shows only on negative values, which `test_inference` never draws."""
    from unjit.converter.emitter import printer

    formatted = printer._formatted
    monkeypatch.setattr(printer, "_formatted", lambda code: formatted(code).replace("abs", "relu"))
    run = pnnx(traced(Net(lambda _, x: [x.abs() + 1]), "[3,4]"))
    assert run.status == 1
    assert "the results differ" in run.out
    assert list(files(tmp_path)) == ["model.pt"]


def test_the_adapted_file_is_checked_too(model, pnnx, traced, tmp_path, monkeypatch):
    adapted = command.adapted
    monkeypatch.setattr(command, "adapted", lambda *args: adapted(*args).replace("load_weights(self)", "pass"))
    assert pnnx(traced(model, SHAPES)).status == 70
    assert list(files(tmp_path)) == ["model.pt"]


def test_the_python_file_runs_as_a_program(pnnx, traced, tmp_path, capsys):
    pnnx(traced(Net(lambda _, x: [x * 0 + 7]), "[1]"))
    runpy.run_path(str(tmp_path / "model_pnnx.py"), run_name="__main__")
    assert capsys.readouterr().out == "(tensor([7.]),)\n"

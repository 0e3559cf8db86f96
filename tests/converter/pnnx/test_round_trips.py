"""Trace a model, convert it with pnnx's command line, and compare `test_inference()` with the model itself."""

import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

from samples.pad_chains import PadChains
from tests.converter.pnnx.families import FAMILIES, Net, drawn


def assert_same(got, expected):
    assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


def test_pad_chains_as_a_script_would_run_it(tmp_path):
    shapes = "[1,16],[12,2,16],[1,3,12,16],[1,5,7,9,11]"
    model = PadChains().eval()
    torch.jit.trace(model, drawn(shapes)).save(str(tmp_path / "test_F_pad.pt"))

    unjit = Path(sysconfig.get_path("scripts"), "unjit")
    subprocess.run([unjit, "pnnx", "test_F_pad.pt", f"inputshape={shapes}"], cwd=tmp_path, check=True)
    script = "import torch, test_F_pad_pnnx; torch.save(test_F_pad_pnnx.test_inference(), 'results.pt')"
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)

    results = torch.load(tmp_path / "results.pt")
    assert len(results) == 4
    assert all(map(torch.equal, results, model(*drawn(shapes))))


@pytest.mark.parametrize("name", FAMILIES)
def test_the_python_is_the_model_and_the_graph_verifies(name, pnnx, traced, loaded):
    model, shapes = FAMILIES[name].build(), FAMILIES[name].shapes
    run = pnnx(traced(model, shapes), f"inputshape={shapes}")
    assert run.status == 0
    assert not [line for line in run.err.splitlines() if "nearly zero in every call" not in line]
    assert "pnnx         verified" in run.out
    with torch.no_grad():  # as in test_inference: with gradients, recurrent layers take other kernels
        expected = model(*drawn(shapes))
    assert_same(loaded()["test_inference"](), expected)


def test_draws_each_dtype_as_scripts_do(pnnx, traced, loaded):
    shapes = "[2,3],[3]f64,[3]f16,[3]bf16,[9]u8,[9]i8,[9]i16,[9]i32,[9]i64,[3]c32,[3]c64,[3]c128,[9]bool,[]"
    model = Net(lambda _, *inputs: [x.clone() for x in inputs])
    assert pnnx(traced(model, shapes), f"inputshape={shapes}").status == 0
    for got, expected in zip(loaded()["test_inference"](), drawn(shapes), strict=True):
        assert got.dtype == expected.dtype
        assert got.tolist() == expected.tolist()


class Returning(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(lambda x: x, id="its input"),
        pytest.param(lambda x: (x + 1,), id="a tuple of one"),
        pytest.param(lambda x: (x + 1, (x * 2, [x, x - 1])), id="nested"),
        pytest.param(lambda x: {"a b": x + 1, "c": x}, id="a dict"),
        pytest.param(lambda x: (torch.ones(2), (x - 5).log(), x[:0]), id="constant, NaN and empty"),
        pytest.param(lambda x: x.mul_(2).relu_(), id="a written input"),
        pytest.param(lambda x: F.dropout(x + torch.rand_like(x)), id="random"),
    ],
)
def test_returns_what_the_model_does(function, pnnx, traced, loaded):
    assert pnnx(traced(Returning(function), "[3,4]")).status == 0
    got, expected = loaded()["test_inference"](), function(*drawn("[3,4]"))
    assert type(got) is type(expected)
    assert_same(got, expected)


def test_a_model_may_return_memory_that_it_never_wrote(pnnx, traced, loaded):
    model = Net(lambda _, x: [x.new_empty(40, 50), torch.empty_like(x)])
    assert pnnx(traced(model, "[30,4]")).status == 0
    assert [result.shape for result in loaded()["test_inference"]()] == [(40, 50), (30, 4)]
    assert not torch.are_deterministic_algorithms_enabled()


@pytest.mark.parametrize("recorded", [True, False])
def test_tensors_in_containers_are_listed_flat(recorded, pnnx, saved, loaded):
    model = Net(lambda _, x, pair, items: [x + pair[0] * pair[1], items[0] - items[1] * items[2]])
    flat = drawn("[2],[2],[2],[2],[2],[2]")
    nested = flat[0], flat[1:3], list(flat[3:])
    path = saved(torch.jit.trace(model, nested, _store_inputs=recorded))
    assert pnnx(path, "inputshape=[2],[2],[2],[2],[2],[2]").status == 0
    names = loaded()
    for got in (names["test_inference"](), names["Model"]()(*flat), names["Model"]()(*nested)):
        assert_same(got, model(*nested))


def test_an_onnx_file_is_a_source_too(pnnx, tmp_path, loaded):
    model, shapes = Net(lambda layers, x, y: [layers[0](x).relu(), y * 2], nn.Conv2d(3, 4, 3)), "[1,3,8,8],[5]"
    with pytest.warns(DeprecationWarning):
        torch.onnx.export(model, drawn(shapes), tmp_path / "model.onnx", dynamo=False)
    run = pnnx("model.onnx", f"inputshape={shapes}")
    assert (run.status, run.err) == (0, "")
    assert_close(loaded()["test_inference"](), model(*drawn(shapes)))
    assert "nn.Conv2d" in (tmp_path / "model.pnnx.param").read_text()

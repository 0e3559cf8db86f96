"""The commands, on good and bad ONNX files."""

import json
import runpy
import shutil

import onnx
import pytest
import torch
from torch import nn

import unjit


@pytest.fixture
def model(exported):
    return exported(nn.Sequential(nn.Linear(3, 400), nn.ReLU()), torch.randn(2, 3))


def with_external_data(model, location):
    """Save the weights in weights.bin beside the model, and let the model name `location` for them."""
    onnx.save(onnx.load(model), model, save_as_external_data=True, location="weights.bin")
    proto = onnx.load(model, load_external_data=False)
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        entry.value = location if entry.key == "location" else entry.value
    model.write_bytes(proto.SerializeToString())


def test_convert_and_both_checks_see_an_edit(model, cli, tmp_path, capsys):
    with_external_data(model, "weights.bin")
    run = cli("convert", model, "-o", "out", "--json")
    verdict = json.loads(run.out)["verdict"]
    assert (run.status, verdict["executor"], verdict["tolerance"]["rtol"]["float32"]) == (0, "onnxruntime", 1e-4)
    assert verdict["checked"] == {"forward": ["1x3", "1x3", "2x3"]}
    standalone = runpy.run_path(str(tmp_path / "out/check.py"))["main"]
    assert (cli("check", "out").status, cli("check", "out", model).status, standalone([str(model)])) == (0, 0, 0)

    code = tmp_path / "out/model.py"
    code.write_text(code.read_text().replace("nn.ReLU()", "nn.LeakyReLU()"))
    assert (cli("check", "out").status, standalone([str(model)])) == (1, 1)
    assert unjit.check("out", model).fault.module == "1"


def test_inspect_gives_the_declared_inputs_the_tree_and_flops(model):
    found = unjit.inspect(model, inputs=["5x3"])
    assert found.kind.startswith("ONNX, opset") and found.recorded_inputs == {"forward": ["x: float32[batch, 3]"]}
    assert found.ops == {"onnx::Gemm": 1, "onnx::Relu": 1}
    linear = found.modules[1]
    assert (linear.class_name, linear.parameters, linear.output, linear.flops) == ("Linear", 1600, "5x400", 12000)


def test_an_input_of_the_wrong_size_is_refused(model, cli):
    run = cli("convert", model, "--input", "2x4")
    assert run.status == 2 and "x is 2x4, and the model takes ?x3" in run.err


@pytest.mark.parametrize("kind", ["parent", "absolute", "link"])
def test_external_data_is_read_only_from_the_models_folder(kind, model, cli, tmp_path):
    location = {"parent": "../weights.bin", "absolute": str(tmp_path / "weights.bin"), "link": "weights.bin"}[kind]
    with_external_data(model, location)
    (folder := tmp_path / "inner").mkdir()
    shutil.move(model, folder)
    (folder / "weights.bin").symlink_to(tmp_path / "weights.bin")
    run = cli("convert", folder / model.name)
    assert run.status == 2 and "outside its folder" in run.err


@pytest.mark.parametrize(("keep", "message"), [(None, "missing"), (100, "cannot read the external data")])
def test_missing_or_short_external_data(keep, message, model, cli):
    with_external_data(model, "weights.bin")
    data = model.with_name("weights.bin")
    data.write_bytes(data.read_bytes()[:keep]) if keep else data.unlink()
    run = cli("convert", model)
    assert run.status == 2 and message in run.err


def test_a_truncated_file(model, cli):
    model.write_bytes(model.read_bytes()[:2000])
    run = cli("convert", model)
    assert run.status == 2 and "truncated or damaged" in run.err


@pytest.mark.parametrize("nodes", ["y = Add(x, nowhere)", "y = Add(x)", "y = Relu <slope = 1> (x)"])
def test_an_invalid_graph(nodes, written, cli):
    run = cli("convert", written(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))
    assert run.status == 2 and "not valid ONNX" in run.err


def test_all_unsupported_ops_are_listed_with_their_modules(written, cli, tmp_path):
    path = written(
        """(float[2, 2] x, bool c) => (float[2, 2] y)
        { ["/encoder/Magic"] a = custom.Magic(x)  ["/encoder/Relu"] b = Relu(a)
          ["/head/If"] y = If(c) <then_branch = t () => (float[2, 2] r) { ["/head/pick/Hardmax"] r = custom.Pick(b) },
                                  else_branch = e () => (float[2, 2] s) { s = custom.Other(b) }> }""",
        more=', "custom" : 1',
    )
    run = cli("convert", path, "-o", "out")
    assert run.status == 3 and not (tmp_path / "out").exists()
    expected = ["custom::Magic in encoder", "custom::Pick in head.pick", "custom::Other in head"]
    assert unjit.inspect(path).obstacles[1:] == expected and all(line in run.err for line in expected)


def in_a_hub_cache(model, root):
    """Move the model and its weights.bin as Hugging Face's cache has them. Returns the link to the model."""
    (blobs := root / "models--a--b/blobs").mkdir(parents=True)
    (snapshot := blobs.with_name("snapshots") / "f00d/onnx").mkdir(parents=True)
    for path, digest in ((model, "11"), (model.with_name("weights.bin"), "22")):
        path.rename(blobs / digest)
        (snapshot / path.name).symlink_to(f"../../../blobs/{digest}")
    return snapshot / model.name


def test_external_data_is_read_through_the_links_of_a_hub_cache(model, cli, tmp_path):
    with_external_data(model, "weights.bin")
    link = in_a_hub_cache(model, tmp_path)
    assert cli("convert", link, "-o", "out", "--to", "onnx").status == 0
    assert runpy.run_path(str(tmp_path / "out/check.py"))["main"]([str(link)]) == 0


@pytest.mark.parametrize("place", ["secret", "models--a--b/refs", "models--other/blobs/22"])
def test_a_link_in_a_hub_cache_leads_only_to_the_repositorys_own_files(model, cli, tmp_path, place):
    with_external_data(model, "weights.bin")
    link = in_a_hub_cache(model, tmp_path)
    (tmp_path / place).parent.mkdir(parents=True, exist_ok=True)
    shutil.copy(data := link.with_name("weights.bin"), tmp_path / place)
    data.unlink()
    data.symlink_to(tmp_path / place)
    run = cli("convert", link)
    assert run.status == 2 and "outside its folder" in run.err


def test_a_link_to_a_model_gives_no_right_to_its_neighbours(model, cli, tmp_path):
    with_external_data(model, "weights.bin")
    real = in_a_hub_cache(model, tmp_path).resolve()
    (folder := tmp_path / "unpacked").mkdir()
    (folder / "model.onnx").symlink_to(real)
    (folder / "weights.bin").symlink_to(real.with_name("22"))
    assert "outside its folder" in cli("convert", folder / "model.onnx").err


def test_the_reference_evaluator_stands_in_where_onnxruntime_cannot_run(written, tmp_path):
    path = written("(bfloat16[n] x) => (bfloat16[n] y) { y = Add(x, x) }")
    assert unjit.convert(path, tmp_path / "out").verdict.executor == "onnx.reference"


def test_the_branches_of_support_functions_are_not_the_models(written, tmp_path):
    path = written('(float[n] x) => (float[?] y) <int64[2] p = {9, 1}> { y = Pad <mode = "wrap"> (x, p) }', 19)
    conversion = unjit.convert(path, tmp_path / "out")
    assert "    if mode" in (conversion.folder / "model.py").read_text() and conversion.verdict.branches == 0

import json

import pytest
import safetensors.torch
import torch

import unjit
from samples import residual_cnn
from unjit.converter import build
from unjit.converter.sources.interface import open_source
from unjit.converter.verify.reference import Reference
from unjit.converter.verify.verifier import Verifier
from unjit.passes import pipeline


@pytest.fixture
def source(saved):
    return saved(residual_cnn.traced())


@pytest.fixture
def folder(source, tmp_path):
    return unjit.convert(source, tmp_path / "out").folder


def edit(folder, old, new):
    code = (folder / "model.py").read_text()
    assert old in code
    (folder / "model.py").write_text(code.replace(old, new, 1))


def line_of(folder, fault):
    return (folder / "model.py").read_text().splitlines()[fault.line - 1]


def test_a_changed_weight_is_found_in_its_layer(source, folder, cli):
    weights = {key: value.clone() for key, value in safetensors.torch.load_file(folder / "weights.safetensors").items()}
    weights["coarse.0.conv2.weight"][0, 0, 1, 1] += 0.1
    safetensors.torch.save_file(weights, folder / "weights.safetensors")
    fault = unjit.check(folder, source).fault
    assert (fault.module, fault.class_name) == ("coarse.0.conv2", "Conv2d")
    assert "self.conv2(" in line_of(folder, fault)
    assert "instead of" in fault.difference
    assert [layer.error > 0 for layer in fault.layers[:4]] == [False, False, True, True]
    assert fault.layers[-1].module == ""
    run = cli("check", folder, source)
    assert run.status == 1
    assert f"coarse.0.conv2 (Conv2d), line {fault.line} of model.py" in run.out


def test_an_edit_between_two_layers_is_blamed_on_their_caller(source, folder):
    edit(folder, ".mean(", ".amax(")
    fault = unjit.check(folder, source).fault
    assert fault.module == ""
    assert fault.difference.startswith("what it passes to head")


def test_an_edit_that_raises_is_found_at_its_line(source, folder):
    edit(folder, ".mean(", ".meant(")
    fault = unjit.check(folder, source).fault
    assert "raises AttributeError" in fault.difference
    assert ".meant(" in line_of(folder, fault)


def test_an_edit_that_does_not_load_is_reported(source, folder):
    edit(folder, "class Model(", "class Model((")
    assert "model.py does not load: SyntaxError" in unjit.check(folder, source).differences[0]


def test_an_edit_may_move_code_into_another_file(source, folder):
    (folder / "my_pooling.py").write_text("def same(x):\n    return x\n")
    edit(folder, "import torch\n", "import torch\nfrom my_pooling import same\n")
    edit(folder, "return self.head(", "return same(self.head)(")
    assert unjit.check(folder, source)


def test_a_change_in_the_last_bits_is_called_that(source, folder):
    edit(folder, "return self.head(", "return 1.000001 * self.head(")
    assert "only the last bits differ" in unjit.check(folder, source).warnings[0]
    assert unjit.check(folder, source, rtol=1e-5)


def relu_to_tanh(method, context):
    relus = [op for op in method.walk("aten::relu") if op.layer is None]
    for op in relus:
        op.become("aten::tanh", op.args)
    return len(relus)


def add_twice(method, context):
    sums = list(method.walk("aten::add.Tensor"))
    for op in sums:
        op.set("alpha", 2)
    return len(sums)


@pytest.mark.parametrize(
    ("faulty", "note"),
    [
        ((relu_to_tanh,), "the pass relu_to_tanh changed the results, so it was left out"),
        ((relu_to_tanh, add_twice), "several passes changed the results, so all of them were left out"),
    ],
)
def test_a_faulty_pass_is_left_out(source, tmp_path, monkeypatch, faulty, note):
    monkeypatch.setitem(pipeline.LEVELS, "exact", (*faulty, *pipeline.LEVELS["exact"]))
    result = unjit.convert(source, tmp_path / "out")
    assert result.verdict
    assert result.notes == [note]
    assert "relu_to_tanh" in json.loads((result.folder / "report.json").read_text())["options"]["skip"]


def test_a_wrong_result_goes_beside_the_good_one(source, folder, monkeypatch):
    def emit_wrongly(program, emit=build.emit, **options):
        weight = program.root.children["down"].attributes["weight"]
        weight.value = weight.value.detach() * 2
        return emit(program, **options)

    good = (folder / "weights.safetensors").read_bytes()
    monkeypatch.setattr(build, "emit", emit_wrongly)
    with pytest.raises(unjit.MismatchError) as failure:
        unjit.convert(source, folder)
    result = failure.value.conversion
    assert result.folder == folder.with_name("out.failed")
    assert result.verdict.fault.module == "down"
    assert json.loads((result.folder / "report.json").read_text())["verdict"]["agrees"] is False
    assert (folder / "weights.safetensors").read_bytes() == good


def test_tells_whether_the_source_repeats_its_own_results(source, folder):
    recording = Reference.read(folder / "reference.pt").recording
    assert Verifier(open_source(source), recording, None).source_repeats_itself()
    recording[0][1].result += torch.finfo().eps
    assert not Verifier(open_source(source), recording, None).source_repeats_itself()

"""`export`, `record` and `save_weights`: the way from an edited folder to its targets."""

import json
import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unjit


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU())
        self.mix, self.mix_again, self.head = nn.Linear(4, 4), nn.Linear(4, 4), nn.Linear(4, 10)
        self.mix_again.weight, self.table = self.mix.weight, torch.rand(100, 4)

    def forward(self, x):
        x = self.body(F.pad(F.pad(x, (1, 0, 0, 1)), (0, 2, 0, 0), mode="reflect")).flatten(2).mean(2)
        return self.head(self.mix_again(self.mix(x)) + (self.table * x.mean()).sum(0) + x.sum() / 50)


@pytest.fixture
def folder(converted):
    return converted(Classifier(), torch.rand(1, 3, 8, 8), to=["onnx"]).folder


def edit(folder, old, new, name="model.py"):
    text = (folder / name).read_text()
    assert old in text
    (folder / name).write_text(text.replace(old, new))


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if path.is_file()}


def run(folder, target, *args):
    results = runpy.run_path(folder / f"run_{target}.py")["load"]()(*(x.numpy() for x in args))
    return list(map(torch.from_numpy, results))


def test_replace_the_head_fine_tune_and_export(folder, imported, cli):
    model, x = imported(folder).load().train(), torch.rand(2, 3, 11, 9)
    model.head = nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    model(x).square().sum().backward()
    optimizer.step()
    unjit.save_weights(model, folder)
    assert "save_weights" in cli("export", folder, "--to", "ncnn").err
    edit(folder, "nn.Linear(4, 10)", "nn.Linear(4, 3)")
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    done = cli("export", folder, "--to", "litert", "--input", "1x3x8x8", "--input2", "2x3x9x12")
    assert done.status == 0
    assert "the onnx target is older than the model" in done.out
    torch.testing.assert_close(run(folder, "litert", x)[0], model.eval()(x), rtol=1e-4, atol=1e-5)
    assert {name for name, data in before.items() if contents(folder)[name] != data} == {"report.json", "report.html"}

    assert "unjit record" in cli("check", folder).out
    assert cli("record", folder).status == 0
    assert [each.status for each in unjit.check(folder).targets] == ["verified", "failed"]
    assert cli("export", folder, "--to", "onnx").status == cli("check", folder).status == 0
    edit(folder, "/ 50", "/ 0.5")
    assert not unjit.check(folder)


@pytest.mark.parametrize("target", ["onnx", "ncnn", "mnn", "litert", "paddle-lite", "pnnx"])
def test_an_edit_reaches_every_target(folder, target):
    edit(folder, "nn.ReLU()", "nn.SiLU()")
    (result,) = unjit.export(folder, to=[target], inputs=["1x3x8x8"], inputs2=["1x3x12x9"]).targets
    assert result.status == "verified"
    assert result.inputs[0].shape[1:] == [3, "x_2", "x_3"]


def test_the_options_of_a_target(folder):
    calls = [(x,) for x in torch.rand(12, 1, 3, 8, 8)]
    (result,) = unjit.export(
        folder, to=["litert"], examples=calls, precision="int8", until="body", image="unit"
    ).targets
    assert (result.inputs[0].shape, result.outputs[0].shape) == ([1, 8, 8, 3], [1, 4, 7, 9])
    assert result.calibration
    assert unjit.check(folder)


def test_the_sizes_of_the_conversion_stay_free(converted):
    calls = [(torch.rand(1, 3, 8, 8),), (torch.rand(1, 3, 8, 12),)]
    folder = converted(Classifier(), *calls[0], examples=calls).folder
    assert unjit.export(folder, to="ncnn").targets[0].inputs[0].shape == [1, 3, 8, "x_3"]


class Positions(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.rand(50, 4))
        self.register_buffer("ids", torch.arange(50)[None])

    def forward(self, x):
        return x + self.table[: x.size(1)] * self.ids[:, : x.size(1), None]


def test_a_weight_can_be_cut_to_a_free_size(converted):
    model, x = Positions(), torch.rand(1, 33, 4)
    folder = converted(model, torch.rand(1, 5, 4)).folder
    unjit.export(folder, to=["ncnn", "onnx"], inputs=["1x5x4"], inputs2=["1x9x4"])
    torch.testing.assert_close([run(folder, target, x)[0] for target in ("ncnn", "onnx")], [model(x).detach()] * 2)


class Averaging(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(4))

    def forward(self, x):
        self.level = self.level / 2 + x.mean(0)
        return x - self.level, x.size(0)


@pytest.mark.parametrize("target", ["onnx", "pt2"])
def test_state_becomes_the_callers(converted, target):
    folder = converted(torch.jit.script(Averaging()), torch.rand(2, 4)).folder
    assert unjit.export(folder, to=[target]).targets[0].status == "verified"
    x, level = torch.rand(5, 4), torch.ones(4)
    torch.testing.assert_close(run(folder, target, x, level), [x - 0.5 - x.mean(0), torch.tensor(5), 0.5 + x.mean(0)])


class TwoStates(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("late", torch.zeros(4))
        self.early = torch.ones(4)

    def forward(self, x):
        self.early, self.late = self.early + x, self.late * x + 1
        return self.early * self.late


def test_the_state_keeps_its_order_for_all_targets(converted):
    result = converted(torch.jit.script(TwoStates()), torch.rand(4), to=["onnx"])
    (later,) = unjit.export(result.folder, to=["litert"]).targets
    assert [port.name for port in later.inputs] == [port.name for port in result.targets[0].inputs]
    assert unjit.check(result.folder)
    assert unjit.record(result.folder)
    assert unjit.check(result.folder)


def test_a_quantized_folder_is_saved_and_exported(converted, imported):
    model = nn.Sequential(torch.ao.quantization.QuantStub(), nn.Conv2d(3, 4, 3), torch.ao.quantization.DeQuantStub())
    model.qconfig, x = torch.ao.quantization.get_default_qconfig(), torch.rand(1, 3, 8, 8)
    torch.ao.quantization.prepare(model.eval(), inplace=True)(x)
    folder = converted(torch.ao.quantization.convert(model), x).folder
    unjit.save_weights(imported(folder).load(), folder)
    assert unjit.check(folder)
    assert unjit.export(folder, to=["litert"]).targets[0].measure == "rms"


@pytest.mark.parametrize("statement", ["from helper import scale", "from .helper import scale"])
def test_a_helper_file_is_read_as_it_is_now(folder, statement):
    edit(folder, "import torch\n", f"import torch\n{statement}\n")
    edit(folder, "return self.head(", "return scale * self.head(")
    results, x = [], torch.rand(1, 3, 8, 8)
    for scale, target in ((1, "litert"), (5, "onnx")):
        (folder / "helper.py").write_text(f"scale = {scale}")
        notes = unjit.export(folder, to=[target]).notes
        results += run(folder, target, x)
    torch.testing.assert_close(5 * results[0], results[1], rtol=1e-4, atol=1e-4)
    assert "litert target is older" in notes[0]


def test_a_counter_that_an_edit_adds_is_refused(folder):
    edit(folder, "return self.head(", "self.n = getattr(self, 'n', 0) + 1\n        return (self.n < 30) * self.head(")
    with pytest.raises(unjit.TargetError, match=r"self\.n changes from call to call"):
        unjit.export(folder, to=["onnx"])


def untie(model):
    model.mix.weight = nn.Parameter(torch.rand(4, 4))
    return model


@pytest.mark.parametrize(
    ("change", "message"), [(untie, r"would not load .*mix"), (lambda _: nn.ReLU(), "not the model")]
)
def test_weights_that_would_not_come_back_are_not_saved(folder, imported, change, message):
    before = contents(folder)
    with pytest.raises(unjit.InputError, match=message):
        unjit.save_weights(change(imported(folder).load()), folder)
    assert contents(folder) == before


@pytest.mark.parametrize("wrap", [nn.DataParallel, lambda model: torch.compile(model, backend="eager")])
def test_a_wrapped_model_is_saved_with_its_unsaved_buffers(folder, imported, wrap):
    model, x = imported(folder).load(), torch.rand(1, 3, 8, 8)
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data += 1
    unjit.save_weights(wrap(model), folder)
    assert torch.equal(imported(folder).load()(x), model(x))


def test_a_failed_export_leaves_the_earlier_target(folder, cli):
    edit(folder, "return self.head(", "return self.head(-x if x.sum() > 0 else x) + self.head(")
    before = contents(folder)
    done = cli("export", folder, "--to", "onnx")
    assert done.status == 3
    assert "a branch in Model.forward, line" in done.out
    assert contents(folder) == before


def test_an_edited_script_is_replaced_only_by_force(folder, cli):
    edit(folder, "import argparse", "import argparse  # mine", "run_onnx.py")
    before = contents(folder)
    assert "run_onnx.py is in the way" in cli("export", folder, "--to", "onnx").err
    assert contents(folder) == before
    assert cli("export", folder, "--to", "onnx", "--force").status == 0


def test_an_edit_still_counts_as_one_after_export_and_record(folder, cli):
    edit(folder, "nn.ReLU()", "nn.SiLU()")
    assert cli("export", folder, "--to", "onnx").status == cli("record", folder).status == 0
    assert "model.py has been changed" in cli("convert", "model.pt", "-o", folder).err


def test_a_model_that_takes_other_arguments_is_recorded_on_those(folder, cli):
    edit(
        folder,
        "x: Tensor) -> Tensor:\n        x =",
        "x: Tensor, gain: float) -> Tensor:\n        x = x * gain\n        x =",
    )
    before = contents(folder)
    assert "rejects its recorded call" in cli("record", folder).err
    assert contents(folder) == before
    assert cli("record", folder, "--input", "1x3x8x8", "--input", "2").status == 0
    assert cli("export", folder, "--to", "onnx").status == cli("check", folder).status == 0


def test_a_model_that_does_not_repeat_itself_is_not_recorded(folder):
    edit(folder, "/ 50", "* __import__('random').random()")
    before = contents(folder)
    assert not unjit.record(folder)
    assert contents(folder) == before


def test_a_report_of_format_1_lacks_the_later_fields(folder):
    report = json.loads((folder / "report.json").read_text())
    del report["sizes_given"], report["targets"][0]["edition"]
    (folder / "report.json").write_text(json.dumps(report))
    assert [each.name for each in unjit.export(folder, to=["mnn"]).kept] == ["onnx"]


@pytest.mark.parametrize("words", [(".", "--to", "onnx"), ("model",), ("model", "--to", "coreml")])
def test_bad_usage(folder, cli, words):
    assert cli("export", *words).status == 2

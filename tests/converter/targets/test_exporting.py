"""What a user sees of a target: its files, its verdict, and each way in which it can fail."""

import dataclasses
import json
import re
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import unjit
from unjit.converter.targets import ncnn
from unjit.converter.targets.ncnn.table import TABLE
from unjit.passes.small import make


def small_net():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16 * 12, 64))


IMAGE = torch.linspace(-1, 1, 90).view(1, 3, 5, 6)


def test_the_summary_and_the_report_give_error_and_latency(saved, cli, tmp_path):
    run = cli("convert", saved(small_net(), IMAGE), "--to", "ncnn", "--to", "litert", "--to", "ncnn")
    assert run.status == 0
    assert run.out.count("verified at 1x3x5x6: error") == run.out.count("and the source takes") == 2
    assert "NNAPI, by a static check: feature level 2; its values fit float16" in run.out
    report = json.loads((tmp_path / "model/report.json").read_text())
    first = report["targets"][0]
    assert 0 < first["error"] < first["tolerance"] == 1e-4
    assert min(first["milliseconds"], first["source_milliseconds"]) > 0
    assert first["inputs"][0].items() >= {"name": "in0", "batch_axis": 0, "runtime_shape": [3, 5, 6]}.items()
    assert {"model.ncnn.param", "model.ncnn.bin", "run_ncnn.py", "model.tflite"} < report["files"].keys()
    assert cli("convert", "model.pt").status == 0  # nothing in the folder counts as somebody's work


def test_the_script_stands_alone(exported, folder, tmp_path):
    model = small_net()
    assert exported("ncnn", model, IMAGE)
    np.save(tmp_path / "x.npy", IMAGE.flip(3).double())
    np.save(tmp_path / "wrong.npy", IMAGE[0])
    script, saved = [sys.executable, folder / "run_ncnn.py"], tmp_path / "new/folder/y.npz"
    subprocess.run([*script, tmp_path / "x.npy", "-o", saved], check=True, cwd="/")
    np.testing.assert_allclose(np.load(saved)["out0"], model(IMAGE.flip(3)).detach(), atol=1e-5)
    for words, message in (
        ([tmp_path / "wrong.npy"], "in0 must have the shape [1, 3, 5, 6], not [3, 5, 6]"),
        (["-o", saved / "y.npz"], "File exists"),
    ):
        wrong = subprocess.run([*script, *words], capture_output=True, text=True, check=False)
        assert (wrong.returncode, "Traceback" in wrong.stderr) == (2, False)
        assert message in wrong.stderr
    assert not any(word in script[1].read_text() for word in ("converter", "import torch"))


def test_the_script_refuses_integers_that_the_runtime_would_truncate(exported, delivered):
    assert exported("litert", lambda x: x.flip(0), torch.tensor([1, 2]))
    large, fraction = delivered("litert", [[1, 2**40]], [[1, 2.5]])
    assert "must be from -2147483647 to 2147483647" in large
    assert "int64 cannot hold" in fraction


def test_half_precision_halves_the_weights_and_reports_its_error(exported, target, folder):
    result = exported(target, small_net(), IMAGE, precision="fp16", static=True)
    assert result.status == "verified", result.problems
    assert 1e-5 < result.error < 2e-3
    if target != "paddle-lite":
        assert max((folder / name).stat().st_size for name in result.files) < 0.6 * 4 * 16 * 12 * 64


class BoxesAndScores(nn.Module):
    def __init__(self):
        super().__init__()
        self.head = nn.Linear(64, 5)
        self.head.weight.data[4] = torch.tensor([2049.0, -2048.0]).repeat(32) / 4  # which float16 makes cancel

    def forward(self, x):
        return self.head(x.expand(-1, 64)).sigmoid() * torch.tensor([640, 640, 640, 640, 1])


def test_wrong_scores_beside_boxes_fail_a_target(exported):
    result = exported("litert", BoxesAndScores(), torch.randn(50, 1) / 50, precision="fp16")
    assert result.status == "failed"
    assert result.error > result.tolerance == 1e-2


def test_wrong_data_fails_the_target_and_leaves_the_python(saved, cli, tmp_path, monkeypatch):
    monkeypatch.setitem(TABLE, "tanh", TABLE["sin"])
    run = cli("convert", saved(small_net(), IMAGE), "--to", "ncnn", "--to", "litert")
    assert run.status == 1
    assert "failed: call 1: output[" in run.out
    assert not list(tmp_path.glob("model/*ncnn*"))
    assert (tmp_path / "model/model.tflite").exists()
    assert unjit.check(tmp_path / "model")


def with_runtime(monkeypatch, **changes):
    runtime = dataclasses.replace(ncnn.TARGET.runtime, **changes)
    monkeypatch.setattr(ncnn, "TARGET", dataclasses.replace(ncnn.TARGET, runtime=runtime))


def test_a_crash_fails_the_target(exported, monkeypatch, tmp_path):
    (tmp_path / "start.py").write_text('"""Crash."""\nimport os\ndef start(*_):\n    os.abort()')
    with_runtime(monkeypatch, starter=tmp_path / "start.py")
    result = exported("ncnn", small_net(), IMAGE)
    assert (result.status, result.files) == ("failed", [])
    assert result.problems[0].startswith("ncnn crashed (Abort")


def test_a_bug_in_a_writer_leaves_the_python(converted, monkeypatch):
    monkeypatch.setitem(TABLE, "tanh", None)
    with pytest.raises(unjit.TargetError, match="TypeError") as caught:
        converted(small_net(), IMAGE, to=["ncnn"])
    assert caught.value.exit_status == 70
    assert unjit.check(caught.value.conversion.folder)


def test_a_missing_runtime_gets_the_command_that_installs_it(saved, cli, monkeypatch):
    with_runtime(monkeypatch, package="ncnn_under_another_name")
    monkeypatch.setenv("UNJIT_PADDLE_PYTHON", sys.executable)
    run = cli("convert", saved(small_net(), IMAGE), "--to", "ncnn", "--to", "paddle-lite")
    assert run.status == 2
    assert "pip install '.[ncnn]'" in run.out
    assert "make paddle" in run.out


def test_a_runtime_that_is_too_old_is_named(saved, cli, monkeypatch, tmp_path):
    (tmp_path / "ai_edge_litert-1.4.0.dist-info").mkdir()
    (tmp_path / "ai_edge_litert-1.4.0.dist-info/METADATA").write_text("Name: ai-edge-litert\nVersion: 1.4.0\n")
    monkeypatch.syspath_prepend(tmp_path)
    run = cli("convert", saved(small_net(), IMAGE), "--to", "litert")
    assert run.status == 2
    assert "ai-edge-litert 1.4.0 is too old" in run.out


def test_without_verification_ncnn_needs_no_runtime(converted, monkeypatch):
    with_runtime(monkeypatch, package="ncnn_under_another_name")
    (result,) = converted(small_net(), IMAGE, to=["ncnn"], verify=False).targets
    assert (result.status, result.error, len(result.files)) == ("not verified", None, 6)


class Gammas(nn.Module):
    def forward(self, x):
        return x.digamma().lgamma()


def test_missing_ops_are_named_with_their_module(saved, cli, tmp_path):
    run = cli("convert", saved(nn.Sequential(nn.ReLU(), nn.Sequential(Gammas())), IMAGE), "--to", "mnn")
    assert run.status == 3
    lines = (tmp_path / "model/model.py").read_text().splitlines()
    for op in "digamma", "lgamma":
        line = re.search(rf"aten::{op} in 1.0 \(Gammas.forward, line (\d+) of model.py\)", run.out)[1]
        assert op in lines[int(line) - 1]


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--to", "coreml"], "a target is one of onnx"), (["--precision", "fp16"], "Add one with --to")],
)
def test_bad_usage(saved, cli, options, message):
    run = cli("convert", saved(small_net(), IMAGE), *options)
    assert run.status == 2
    assert message in run.err


class Running(nn.Module):
    """One state is updated in place, and the other is made by the first call."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.ones(3))
        self.last = torch.zeros(0)

    def forward(self, x, gain: float):
        if self.last.numel() == 0:
            self.last = torch.zeros_like(x)
        self.level.mul_(0.5).add_(x.mean(0))
        change, self.last = x - self.last, x.clone()
        return {"y": change * self.level * gain}


@pytest.mark.parametrize("name", ["onnx", "litert"])
def test_state_becomes_inputs_and_outputs(converted, name):
    conversion = converted(torch.jit.script(Running()), torch.rand(2, 3), 2.0, to=[name], static=True)
    (result,) = conversion.targets
    assert sorted(port.name for port in result.outputs) == ["next_last", "next_level", "output_y"]
    assert "it is valid only for gain=2.0" in result.notes
    model, reference = runpy.run_path(conversion.folder / f"run_{name}.py")["load"](), Running()
    state = list(np.load(conversion.folder / "initial_state.npz").values())
    for x in torch.rand(4, 2, 3):
        y, *state = model(x, *state)
        np.testing.assert_allclose(y, reference(x, 2.0)["y"], atol=1e-6)


def test_an_argument_that_is_no_number_is_named_as_fixed_too(converted):
    def pooled(x, mode: str, mask: torch.Tensor | None):
        return x.amax(1) if mode == "max" or mask is not None else x.mean(1)

    (result,) = converted(torch.jit.script(pooled), IMAGE, "max", None, to=["ncnn"]).targets
    assert "it is valid only for mode='max', mask=None" in result.notes


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls < 100 else -x


def test_state_that_is_no_tensor_is_refused(exported):
    result = exported("ncnn", torch.jit.script(Counting()), IMAGE)
    assert result.problems[0].startswith("self.calls changes from call to call")


class Growing(nn.Module):
    """Its state keeps its size for two calls."""

    def __init__(self):
        super().__init__()
        self.seen, self.count = torch.zeros(1), torch.zeros(())

    def forward(self, x):
        self.count += 1
        self.seen = torch.cat([self.seen, self.seen]) if self.count > 2 else self.seen + 1
        return x + self.seen.sum()


def test_state_that_changes_its_size_later_is_refused(exported):
    result = exported("onnx", torch.jit.script(Growing()), IMAGE, examples=[(IMAGE,), (IMAGE,)])
    assert result.problems == ["the model's state changes its kind or its size from call to call"]


class OddNames(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("file", torch.zeros(3))
        self.register_buffer("allow_pickle", torch.ones(3))

    def forward(self, alarms):
        self.file.add_(self.allow_pickle.mul_(2))
        return {"__kind__": (alarms + self.file).sin()}


def test_names_that_mean_something_to_numpy_or_to_unjit_are_only_names(exported, folder):
    result = exported("litert", torch.jit.script(OddNames()), torch.rand(3))
    assert (result.status, result.outputs[0].name, result.alarm.name) == ("verified", "output_kind", "_alarms")
    assert sorted(np.load(folder / "initial_state.npz")) == ["allow_pickle", "file"]


def test_a_write_to_an_argument_becomes_an_output(exported):
    result = exported("litert", lambda x: x.add_(1) * 2, IMAGE.clone())
    assert (result.status, [port.name for port in result.outputs]) == ("verified", ["output", "written_0"])


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(("offset", "status"), [(2048.0, "verified"), (131072.0, "failed")])
def test_a_little_of_the_sources_own_rounding_is_not_held_against_a_target(exported, offset, status, static):
    """The source rounds its sum, where a target folds the norm into the bias."""
    layer, norm, last = nn.Conv2d(3, 1, 1), nn.BatchNorm2d(1, eps=1e-30), nn.Conv2d(1, 1, 1)
    last.weight.data.fill_(1)
    last.bias.data.zero_()
    nn.init.constant_(layer.weight, 0.8)
    nn.init.constant_(layer.bias, offset)
    norm.running_mean.fill_(offset)
    result = exported("ncnn", nn.Sequential(layer, norm, last).eval(), IMAGE, static=static)
    assert result.status == status
    assert (result.error < result.tolerance) == any("float64" in note for note in result.notes) == bool(result)


def test_the_same_error_in_the_target_fails_it(exported, monkeypatch):
    monkeypatch.setitem(TABLE, "neg", lambda net, node: make.mul(node.inputs[0], -1.0004))
    assert exported("ncnn", torch.neg, IMAGE).status == "failed"

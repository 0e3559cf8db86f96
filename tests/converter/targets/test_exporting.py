"""What a user sees of a target: its files, its verdict, and each way in which it can fail."""

import dataclasses
import json
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import unjit
from converter.targets import ncnn
from converter.targets.ncnn.table import TABLE


def small_net():
    return nn.Sequential(nn.Conv2d(3, 16, 3), nn.Tanh(), nn.Flatten(), nn.Linear(16 * 12, 64))


IMAGE = torch.linspace(-1, 1, 90).view(1, 3, 5, 6)


def test_the_summary_and_the_report_give_error_and_latency(saved, cli, tmp_path):
    run = cli("convert", saved(small_net(), IMAGE), "--to", "ncnn", "--to", "litert", "--to", "ncnn")
    assert run.status == 0
    assert run.out.count("verified at 1x3x5x6: error") == run.out.count("ms, the source") == 2
    assert "NNAPI, by a static check: feature level 2; its values fit float16" in run.out
    report = json.loads((tmp_path / "model/report.json").read_text())
    first = report["targets"][0]
    assert 0 < first["error"] < first["tolerance"] == 1e-4
    assert min(first["milliseconds"], first["source_milliseconds"]) > 0
    assert first["inputs"][0].items() >= {"name": "in0", "batch_axis": 0, "runtime_shape": [3, 5, 6]}.items()
    assert {"model.ncnn.param", "model.ncnn.bin", "run_ncnn.py", "model.tflite"} < report["files"].keys()
    assert cli("convert", "model.pt").status == 0  # nothing in the folder counts as somebody's work


def test_the_script_stands_alone(exported, tmp_path):
    model = small_net()
    assert exported("ncnn", model, IMAGE)
    np.save(tmp_path / "x.npy", IMAGE.flip(3).double())
    np.save(tmp_path / "wrong.npy", IMAGE[0])
    script = [sys.executable, tmp_path / "run_ncnn.py"]
    subprocess.run([*script, tmp_path / "x.npy", "-o", tmp_path / "y.npz"], check=True, cwd="/")
    np.testing.assert_allclose(np.load(tmp_path / "y.npz")["out0"], model(IMAGE.flip(3)).detach(), atol=1e-5)
    wrong = subprocess.run([*script, tmp_path / "wrong.npy"], capture_output=True, text=True, check=False)
    assert wrong.returncode == 2
    assert "in0 must have the shape [1, 3, 5, 6], not [3, 5, 6]" in wrong.stderr
    assert not any(word in script[1].read_text() for word in ("converter", "import torch"))


def test_the_script_refuses_integers_that_the_runtime_would_truncate(exported, tmp_path):
    assert exported("litert", lambda x: x + 1, torch.tensor([1, 2]))
    with pytest.raises(ValueError, match="int32 cannot hold"):
        runpy.run_path(tmp_path / "run_litert.py")["load"]()(np.array([1, 2**40]))


def test_half_precision_halves_the_weights_and_reports_its_error(exported, target, tmp_path):
    result = exported(target, small_net(), IMAGE, precision="fp16")
    assert result.status == "verified", result.problems
    assert 1e-5 < result.error < 2e-3
    if target != "paddle-lite":
        assert max((tmp_path / name).stat().st_size for name in result.files) < 0.6 * 4 * 16 * 12 * 64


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


def test_without_verification_ncnn_needs_no_runtime(converted, monkeypatch):
    with_runtime(monkeypatch, package="ncnn_under_another_name")
    (result,) = converted(small_net(), IMAGE, to=["ncnn"], verify=False).targets
    assert (result.status, result.error, len(result.files)) == ("not verified", None, 3)


class Sorter(nn.Module):
    def forward(self, x):
        return x.sort().values.lgamma()


def test_missing_ops_are_named_with_their_module(saved, cli, tmp_path):
    run = cli("convert", saved(nn.Sequential(nn.ReLU(), nn.Sequential(Sorter())), IMAGE), "--to", "mnn")
    assert run.status == 3
    assert "aten::sort in 1.0" in run.out
    assert "aten::lgamma in 1.0" in run.out
    assert (tmp_path / "model/model.py").exists()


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
    assert "it holds only for gain=2.0" in result.notes
    model, reference = runpy.run_path(conversion.folder / f"run_{name}.py")["load"](), Running()
    state = list(np.load(conversion.folder / "initial_state.npz").values())
    for x in torch.rand(4, 2, 3):
        y, *state = model(x, *state)
        np.testing.assert_allclose(y, reference(x, 2.0)["y"], atol=1e-6)


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        return x if self.calls < 100 else -x


def test_state_that_is_no_tensor_is_refused(exported):
    assert exported("ncnn", Counting(), IMAGE).problems[0].startswith("self.calls changes from call to call")


def test_a_write_to_an_argument_becomes_an_output(exported):
    result = exported("litert", lambda x: x.add_(1) * 2, IMAGE)
    assert (result.status, [port.name for port in result.outputs]) == ("verified", ["output", "written_0"])


@pytest.mark.parametrize(("lost", "status"), [(4e-4, "verified"), (5e-3, "failed")])
def test_a_little_of_the_sources_own_rounding_is_not_held_against_a_target(exported, lost, status):
    def rounds_badly(x):  # when it is recorded, and neither for an exporter nor in float64
        return x * (1 + lost if x.dtype == torch.float32 and not torch.compiler.is_compiling() else 1.0)

    result = exported("ncnn", rounds_badly, IMAGE)
    assert result.status == status
    assert (result.error < result.tolerance) == bool(result)
    assert any("float64" in note for note in result.notes) == bool(result)


def test_the_same_error_in_the_target_fails_it(exported):
    result = exported("ncnn", lambda x: x * (1.0004 if torch.compiler.is_compiling() else 1.0), IMAGE)
    assert result.status == "failed"

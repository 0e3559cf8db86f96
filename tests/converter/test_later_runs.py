"""What a second `convert` and a `check` do with the targets that a folder already holds."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn

import unjit

X = torch.linspace(-1, 1, 8).view(2, 4)
WRONG_ON_LARGE_VALUES = """
def load(*args, right=load, **options):
    return lambda x: [y + (x.max() > 50) for y in right(*args, **options)(x)]
"""


@pytest.fixture
def source(saved):
    return saved(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), X)


def targets_in(folder):
    return [row["name"] for row in json.loads((folder / "report.json").read_text())["targets"]]


def test_a_second_convert_keeps_the_earlier_targets(source, cli, tmp_path):
    assert cli("convert", source, "--to", "tflite", "--precision", "fp16").status == 0
    first = (tmp_path / "model/model.tflite").read_bytes()
    assert "litert       kept" in cli("convert", source, "--to", "NCNN").out
    assert cli("convert", source, "--no-verify").status == cli("convert", source).status == 0
    assert targets_in(tmp_path / "model") == ["ncnn", "litert"]
    assert (tmp_path / "model/model.tflite").read_bytes() == first
    run = cli("check", "model")
    assert (run.status, run.out.count("verified at 2x4")) == (0, 2)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("source", "another source"),
        ("--flat", "other options"),
        ("version", "unjit 0.1.0 wrote it"),
        ("--force", "model.ncnn.bin has been changed"),
    ],
)
def test_a_target_that_no_longer_holds_is_named_as_it_is_dropped(source, saved, cli, tmp_path, change, reason):
    assert cli("convert", source, "--to", "ncnn").status == 0
    if change == "--force":
        (tmp_path / "model/model.ncnn.bin").write_text("mine")
    if change == "version":
        report = json.loads((tmp_path / "model/report.json").read_text())
        (tmp_path / "model/report.json").write_text(json.dumps(report | {"versions": {"unjit": "0.1.0"}}))
    words = {"source": [saved(nn.Linear(4, 3), X)], "version": [source]}.get(change, [source, change])
    run = cli("convert", *words, "-o", "model")
    assert "dropped the earlier ncnn target, since" in run.out
    assert reason in run.out
    assert targets_in(tmp_path / "model") == []
    assert [path.name for path in tmp_path.glob("model/*ncnn*")] == ["model.ncnn.bin"] * (change == "--force")


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
def test_other_inputs_cost_no_target(saved, cli, tmp_path, precision):
    source = saved(nn.Sequential(nn.Conv2d(3, 8, 3), nn.Flatten()), torch.rand(1, 3, 6, 6))
    calls = [(torch.rand(1, 3, 6, 6),) for _ in range(4)]
    unjit.convert(source, "model", examples=calls, to=["litert"], precision=precision, image="unit")
    first = (tmp_path / "model/model.tflite").read_bytes()
    assert [target.status for target in unjit.check("model").targets] == ["verified"]
    for size in ("1x3x6x6", "1x3x7x7"):
        assert "kept from the earlier conversion, verified at 1x6x6x3" in cli("convert", source, "--input", size).out
        assert unjit.check("model")
    assert (tmp_path / "model/model.tflite").read_bytes() == first
    (tmp_path / "model/model.tflite").write_text("junk")
    assert not unjit.check("model")


@pytest.mark.parametrize("image", ["imagenet", "bytes", "signed"])
def test_a_replaced_target_is_named_with_the_options_that_write_it_again(saved, cli, tmp_path, image):
    source = saved(nn.Conv2d(3, 8, 3), torch.rand(1, 3, 6, 6))
    assert cli("convert", source, "--to", "onnx", "--precision", "fp16", "--image", image).status == 0
    first = (tmp_path / "model/model.onnx").read_bytes()
    flags = cli("export", "model", "--to", "onnx").out.partition("target, which was written with ")[2].split()
    assert cli("convert", source, *flags).status == 0
    assert (tmp_path / "model/model.onnx").read_bytes() == first


@pytest.mark.parametrize(
    ("target", "file"),
    [("litert", "model.tflite"), ("ncnn", "model.ncnn.bin"), ("mnn", "model.mnn"), ("pnnx", "model.pnnx.bin")],
)
@pytest.mark.parametrize("damage", ["junk", "another model", "missing"])
def test_check_runs_each_target(source, saved, cli, tmp_path, target, file, damage):
    folder = unjit.convert(source, "model", to=[target]).folder
    if damage == "junk":
        (folder / file).write_bytes(b"junk" * 50)
    elif damage == "missing":
        (folder / file).unlink()
    else:
        other = unjit.convert(saved(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), X), "other", to=[target]).folder
        shutil.copy(other / file, folder)
    run = cli("check", "model", *[source] * (damage == "missing"))
    assert run.status == 1
    assert f"differs      {target}: " in run.out


def test_check_runs_the_targets_on_the_given_example(saved, cli):
    source = saved(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), X)
    unjit.convert(source, "model", to=["litert"])
    script = Path("model/run_litert.py")
    script.write_text(script.read_text() + WRONG_ON_LARGE_VALUES)
    assert unjit.check("model", source)
    assert unjit.check("model", source, examples=[(X * 99,)]).targets[0].status == "failed"
    assert "litert was not run on the given inputs" in cli("check", "model", source, "--input", "5x4").out


def test_check_says_which_target_it_could_not_run(source, cli, tmp_path, monkeypatch):
    assert cli("convert", source, "--to", "ncnn").status == 0
    monkeypatch.setitem(sys.modules, "ncnn", None)
    (tmp_path / "model/model.ncnn.bin").write_text("junk")
    run = cli("check", "model")
    assert run.status == 0
    assert "not run, since ncnn is not installed" in run.out
    assert "have changed since it was written: model.ncnn.bin" in run.out


def test_a_target_that_was_removed_whole_is_not_missed(source, tmp_path):
    conversion = unjit.convert(source, tmp_path / "out", to=["ncnn"])
    for name in conversion.targets[0].files:
        (conversion.folder / name).unlink()
    verdict = unjit.check(conversion.folder)
    assert (verdict.agrees, verdict.targets) == (True, [])


class Total(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.ones(2, 4))

    def forward(self, x):
        return self.total.add_(x) * 2


def test_targets_share_one_initial_state_which_is_checked_too(saved, tmp_path):
    source, folder = saved(torch.jit.script(Total())), tmp_path / "out"
    for target in ("litert", "ncnn"):
        unjit.convert(source, folder, examples=[(X,)], to=[target])
        assert list(np.load(folder / "initial_state.npz")) == ["total"]
    for name in ("model.tflite", "run_litert.py"):
        (folder / name).unlink()
    assert unjit.check(folder)
    np.savez(folder / "initial_state.npz", total=np.zeros((2, 4), np.float32))
    assert unjit.check(folder).differences == ["ncnn: initial_state.npz does not hold the model's initial state"]


def test_a_script_that_ends_early_fails_its_target(source, tmp_path):
    folder = unjit.convert(source, tmp_path / "out", to=["ncnn"]).folder
    (folder / "run_ncnn.py").write_text("raise SystemExit(0)")
    assert "ended before" in unjit.check(folder).differences[0]

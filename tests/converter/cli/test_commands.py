import hashlib
import json
import re
import shutil
import subprocess
import sys

import pytest
import torch
from torch import nn

from samples import masked_transformer, pad_chains, residual_cnn
from unjit.converter import build

FILES = ["check.py", "model.py", "reference.pt", "report.html", "report.json", "weights.safetensors"]


@pytest.fixture
def source(saved):
    return saved(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.rand(2, 4))


@pytest.mark.parametrize("sample", [pad_chains, residual_cnn, masked_transformer])
def test_each_sample_converts_with_no_options(cli, saved, tmp_path, sample):
    run = cli("convert", saved(sample.traced()).name)
    assert (run.status, run.err) == (0, "")
    assert re.match(r"Converted model.pt to model/ in [\d.]+ s: identical, bit for bit\n", run.out)
    assert "forward, on 3 calls in a row" in run.out
    assert sorted(path.name for path in (tmp_path / "model").iterdir()) == FILES
    assert cli("check", "model").status == 0
    assert "identical, bit for bit" in cli("check", "model", "model.pt").out


def test_json_and_the_report_hold_the_verdict(cli, source, tmp_path):
    printed = json.loads(cli("convert", source, "--optimize", "fast", "--json").out)
    report = json.loads((tmp_path / "model" / "report.json").read_text())
    assert printed["verdict"] == report["verdict"]
    assert report["verdict"]["tolerance"]["rtol"]["float32"] == 1e-4
    assert (report["format"], report["source"]["sha256"]) == (1, hashlib.sha256(source.read_bytes()).hexdigest())
    assert str(tmp_path) not in json.dumps(report)


@pytest.mark.parametrize(
    ("new", "message"),
    [(r"\1.double()", "float64 tensor instead of"), (r"\1[None]", "1x2x3 float32"), (r"\1 + 0.01", "elements differ")],
)
def test_check_fails_on_a_changed_dtype_shape_or_value(cli, source, tmp_path, new, message):
    cli("convert", source)
    with (tmp_path / "model" / "model.py").open("a") as file:
        changed = new.replace(r"\1", "_forward(self, x)")
        file.write(f"_forward = Model.forward\nModel.forward = lambda self, x: {changed}\n")
    for against in ([], [source]):
        run = cli("check", "model", *against)
        assert run.status == 1
        assert message in run.out


def test_an_unverified_result_needs_no_input_and_can_be_checked_later(cli, saved):
    source = saved(torch.jit.script(nn.Linear(4, 3)))
    assert "not verified" in cli("convert", source, "--no-verify").out
    assert cli("check", "model").status == 2
    assert cli("check", "model", source, "--input", "5x4").status == 0


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["convert", "absent.pt"], "No such file"),
        (["convert", "model.pt", "--input", "2x5"], "the source rejects the input made from --input 2x5"),
        (["convert", "model.pt", "--example", "model.pt"], "model.pt"),
        (["convert", "model.pt", "--optimize", "more"], "--optimize"),
        (["check", "."], "not a folder that unjit wrote"),
        (["check", ".", "--rtol", "nan"], "finite"),
    ],
)
def test_bad_input_is_status_2_and_leaves_nothing(cli, source, tmp_path, args, message):
    run = cli(*args)
    assert (run.status, run.out) == (2, "")
    assert message in run.err
    assert "Traceback" not in run.err
    assert list(tmp_path.iterdir()) == [source]


def test_a_bug_is_status_70_with_a_traceback_only_on_request(cli, source, monkeypatch):
    monkeypatch.setattr(build, "emit", None)
    run = cli("convert", source, "--json")
    assert (run.status, json.loads(run.out)["exit_status"]) == (70, 70)
    assert "a bug in unjit: TypeError" in run.err
    assert "Traceback" not in run.err
    monkeypatch.setenv("UNJIT_TRACEBACK", "1")
    assert "Traceback" in cli("convert", source).err


def test_a_model_that_prints_does_not_spoil_the_json(cli, saved):
    def talk(x):
        print("hello")
        return x + 1

    assert json.loads(cli("convert", saved(torch.jit.script(talk)), "--input", "3", "--json").out)["verdict"]["agrees"]


def python(code, *args, blocked=()):
    prelude = f"import sys; sys.modules.update(dict.fromkeys({blocked!r}))\n"
    return subprocess.run([sys.executable, "-c", prelude + code, *args], capture_output=True, text=True, check=False)


@pytest.mark.parametrize("args", [["--help"], ["--version"], ["convert", "--help"]])
def test_help_and_version_need_no_torch(args):
    run = python("from unjit.converter.cli import main; main()", *args, blocked=["torch"])
    assert run.returncode == 0
    assert "unjit" in run.stdout


def test_converting_imports_nothing_slow(source, tmp_path):
    blocked = ["torch._dynamo", "onnx", "sympy", "torchvision"]
    run = python(
        "from unjit.converter.cli import main; main()", "convert", source, "-o", tmp_path / "out", blocked=blocked
    )
    assert (run.returncode, run.stderr) == (0, "")


def test_check_py_works_moved_and_without_the_project(cli, source, saved, tmp_path):
    cli("convert", source)
    script = shutil.move(tmp_path / "model", tmp_path / "moved") / "check.py"
    other = saved(nn.Sequential(nn.Linear(4, 3), nn.Tanh()), torch.rand(2, 4))
    code = "import runpy; main = runpy.run_path(sys.argv[1])['main']; print([main(a.split()) for a in sys.argv[2:]])"
    run = python(code, script, "", source, other, "absent.pt", blocked=["unjit", "converter", "passes", "numpy"])
    assert run.stdout.endswith("[0, 0, 1, 2]\n")
    assert "identical, bit for bit" in run.stdout

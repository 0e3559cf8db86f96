"""A seeded share of the full measurement, and proof that its comparison can fail."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.op_coverage import trial


def test_a_share_of_the_databases_agrees():
    command = [sys.executable, "-W", "ignore", "-m", "tests.op_coverage.measure", "--sample", "200", "--jobs", "1"]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"in 1\d\d forms: \{'agrees': \d+\}", done.stdout), done.stdout


@pytest.mark.parametrize(
    "wrong",
    [
        lambda x: torch.nextafter(x * 2, x),
        lambda x: (x * 2).double(),
        lambda x: (x * 2)[None],
        lambda x: [x * 2],
        lambda x: (x * 2).abs(),
        lambda x: x.mul_(2),
    ],
    ids=["one bit", "dtype", "shape", "container", "sign of zero", "write to the input"],
)
def test_a_wrong_conversion_is_noticed(monkeypatch, wrong):
    model = torch.nn.Module()
    model.forward = wrong
    monkeypatch.setattr(trial, "convert", lambda *_: (model, ""))
    args = (torch.tensor([1.0, -0.0]),)
    assert trial.trial(torch.jit.trace(lambda x: x * 2, args), args).status == "differs"

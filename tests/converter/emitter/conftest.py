import copy
import io
import itertools
import subprocess
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import pytest
import torch
from ruff import find_ruff_bin
from torch.utils import _pytree as pytree

from unjit.converter.emitter import emit
from unjit.converter.sources.interface import open_source
from unjit.converter.sources.torchscript.running.as_python import ScriptText
from unjit.converter.sources.torchscript.running.jit import Script
from unjit.converter.values import plain
from unjit.converter.verify.comparison import identical
from unjit.passes.pipeline import optimize


def outcome(function, args):
    """All that a caller sees: the result or the error's text, and the arguments afterwards."""
    args = copy.deepcopy(args)
    torch.manual_seed(0)
    try:
        with torch.no_grad():
            result = function(*args)
    except Exception as error:
        return f"raised {str(error).strip().splitlines()[-1].rpartition(': ')[2]}", args
    return result, args


def assert_identical(got, want):
    (got, got_tree), (want, want_tree) = pytree.tree_flatten(got), pytree.tree_flatten(want)
    assert str(got_tree) == str(want_tree)
    for ours, theirs in zip(got, want, strict=True):
        if isinstance(theirs, torch.Tensor):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        else:
            assert (type(ours), ours) == (type(theirs), theirs)


@dataclass
class Written:
    """A generated module beside its source, compared here and not by unjit's own check."""

    folder: Path
    python: ModuleType
    model: torch.nn.Module
    script: Script
    text: torch.nn.Module  # the source again, run as Python

    @property
    def code(self):
        return (self.folder / "model.py").read_text()

    def __contains__(self, text):
        """Whether the code has these lines in a row, however they are indented."""

        def flat(lines):
            return "\n".join(line.strip() for line in lines.strip().splitlines())

        return flat(text) in flat(self.code)

    def agree(self, *args, method="forward", or_with=None):
        with self.script.running():
            want = outcome(getattr(self.script.module, method), args)
        got, as_python = (outcome(getattr(model, method), args) for model in (self.model, self.text))
        # On some loops, TorchScript's interpreter is itself wrong.
        assert self.model.training or any(identical(plain(as_python), plain(other)) for other in (want, got))
        try:
            assert_identical(got, want)
        except AssertionError:
            if or_with is None:
                raise
            assert_identical(got, outcome(or_with, args))
        return want[0]

    def lint(self):
        command = [find_ruff_bin(), "check", "--isolated", "--no-cache", "--quiet", self.folder / "model.py"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout


@pytest.fixture
def write(tmp_path, imported):
    """Convert a module, traced on the first call unless it is scripted, and check that it agrees on all calls."""
    numbers = itertools.count()

    def convert(module, *calls, level="exact"):
        folder = tmp_path / str(next(numbers))
        folder.mkdir()
        calls = [call if isinstance(call, tuple) else (call,) for call in calls]
        if not isinstance(module, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            module = module.eval() if isinstance(module, torch.nn.Module) else module
            module = torch.jit.trace(module, copy.deepcopy(calls[0]), check_trace=False, strict=False)
        torch.jit.save(module, buffer := io.BytesIO())
        (path := folder / "source.pt").write_bytes(buffer.getvalue())
        script = Script(path)
        program = open_source(path).program()
        optimize(program, level=level, examples=calls[:1])
        emitted = emit(program)
        (folder / "model.py").write_text(emitted.code)
        emitted.write_weights(folder / "weights.safetensors")
        python = imported(folder)
        written = Written(folder, python, python.load(), script, ScriptText(path).loaded().model)
        assert set(script.module.state_dict()) <= set(written.model.state_dict())
        for call in calls:
            written.agree(*call)
        return written

    return convert

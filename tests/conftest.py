import importlib.util
import itertools
import sys
from dataclasses import dataclass

import pytest
import torch
from hypothesis import settings

import unjit
from unjit.converter.cli import main

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)
    yield
    was_enabled = torch.is_grad_enabled()
    torch.set_grad_enabled(True)
    assert was_enabled, "gradients were left switched off"
    modes = [torch.overrides._pop_mode() for _ in range(torch._C._len_torch_function_stack())]
    assert (torch.ones(1, requires_grad=True) * 2).requires_grad, "autograd was left switched off"
    assert not modes, "a mode was left switched on, which changes what later tests trace"


@pytest.fixture
def saved(tmp_path):
    """Save a module as TorchScript, traced on `args` if it is not yet scripted, and return the path."""
    numbers = itertools.count()

    def save(module, *args, **options):
        if not isinstance(module, torch.jit.ScriptModule | torch.jit.ScriptFunction):
            module = module.eval() if isinstance(module, torch.nn.Module) else module
            module = torch.jit.trace(module, args, check_trace=False, strict=False)
        path = tmp_path / f"model{next(numbers) or ''}.pt"
        torch.jit.save(module, str(path), **options)
        return path

    return save


@pytest.fixture
def converted(saved):
    """Convert a module, with `args` as the example, and return the `Conversion`."""

    def convert(module, *args, **options):
        path = saved(module, *args)
        return unjit.convert(path, path.with_suffix(""), **{"examples": [args], **options})

    return convert


@pytest.fixture
def imported(monkeypatch):
    """Import the model.py of a folder."""

    def load(folder):
        spec = importlib.util.spec_from_file_location("model", folder / "model.py")
        module = importlib.util.module_from_spec(spec)
        monkeypatch.setitem(sys.modules, "model", module)
        spec.loader.exec_module(module)
        return module

    return load


@dataclass
class Run:
    status: int
    out: str
    err: str


@pytest.fixture
def cli(tmp_path, monkeypatch, capsys):
    """Run the command in this process, in the test's folder."""
    monkeypatch.chdir(tmp_path)

    def run(*args):
        monkeypatch.setattr(sys, "argv", ["unjit", *map(str, args)])
        with pytest.raises(SystemExit) as stop:
            main()
        return Run(stop.value.code or 0, *capsys.readouterr())

    return run

import runpy

import pytest
import torch

from tests.converter.pnnx.families import drawn


@pytest.fixture
def pnnx(cli):
    """Run `unjit pnnx` in the test's folder. The slower files are left out unless their keys are in `also`."""

    def run(*args, also=()):
        keys = ("pnnxonnx", "ncnnparam", "ncnnbin", "ncnnpy")
        return cli("pnnx", args[0], *(f"{key}=" for key in keys if not key.startswith(also)), *args[1:])

    return run


@pytest.fixture
def traced(saved):
    """Trace a module on the inputs that a script for pnnx would draw, and return the path."""
    return lambda module, shapes: saved(module, *drawn(shapes))


@pytest.fixture
def loaded(tmp_path):
    """The names in a generated file. Whatever was seeded before must not matter to it."""

    def load(name="model_pnnx.py"):
        torch.manual_seed(123)
        return runpy.run_path(str(tmp_path / name), run_name="generated")

    return load

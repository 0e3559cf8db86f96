import os
import pickle
import subprocess
from pathlib import Path

import pytest
import torch
from torch import nn

import unjit
from tests.converter.targets.caller import packed, unpacked
from tests.converter.targets.devices import DEVICE
from tests.converter.targets.together import Apply
from unjit.converter.errors import InputError
from unjit.converter.targets.interface import named

EDGE_TARGETS = ["ncnn", "mnn", "litert", "paddle-lite"]


@pytest.fixture
def installed():
    """Skip the test unless the target's runtime is there."""

    def require(name):
        if name not in DEVICE.targets:
            pytest.skip(f"{name} does not run on this device")
        try:
            named(name).runtime.require()
        except InputError as error:
            pytest.skip(f"{name}: {error.message}; {error.details[0]}")
        return name

    return require


@pytest.fixture(params=EDGE_TARGETS)
def edge_target(request, installed):
    return installed(request.param)


@pytest.fixture(params=["onnx", *EDGE_TARGETS])
def target(request, installed):
    return installed(request.param)


@pytest.fixture
def exported(saved, tmp_path):
    """Trace a module or a function, convert it, and return what became of the target. Its files are in `folder`."""

    def run(name, model, *args, **options):
        model = model if isinstance(model, nn.Module | torch.jit.ScriptFunction) else Apply(model)
        options.setdefault("examples", [args])
        try:
            return unjit.convert(saved(model, *args), tmp_path / "out", to=[name], **options).targets[0]
        except unjit.TargetError as error:
            return error.conversion.targets[0]

    return run


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def delivered(folder):
    """Call a target through its script, on the device. Gives each call's outputs, or why it was rejected."""

    def call(name, *calls, options=()):
        runtime = named(name).runtime
        if name == "litert" and "gpu" in DEVICE.options and '"example": [' in (folder / runtime.script).read_text():
            pytest.skip("LiteRT's GPU accelerator takes only fixed sizes")
        (folder / "calls.pickle").write_bytes(pickle.dumps([list(map(packed, arrays)) for arrays in calls]))
        words = [Path(__file__).with_name("caller.py"), folder / runtime.script, folder, *DEVICE.options, *options]
        command = [*(DEVICE.python or [runtime.python()]), "-B", *words]
        child = subprocess.run(
            command, cwd=folder, env=os.environ | DEVICE.environment, capture_output=True, timeout=600, check=False
        )
        assert child.returncode == 0, child.stderr.decode()[-2000:]
        results = pickle.loads((folder / "results.pickle").read_bytes())
        return [each if isinstance(each, str) else [torch.from_numpy(unpacked(x)) for x in each] for each in results]

    return call

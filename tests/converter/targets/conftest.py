import pytest
import torch
from torch import nn

from converter.errors import InputError
from converter.targets.exporting import export
from converter.targets.interface import named
from converter.verify import standalone
from converter.verify.standalone import Call, Subject

EDGE_TARGETS = ["ncnn", "mnn", "litert", "paddle-lite"]


@pytest.fixture
def installed():
    """Skip the test unless the target's runtime is there."""

    def require(name):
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


class Apply(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y=None, z=None, w=None):
        return self.function(*(arg for arg in (x, y, z, w) if arg is not None))


@pytest.fixture
def exported(tmp_path, monkeypatch):
    """Export an eager module or a function as if it were a folder's model, which saves converting it first."""

    def run(name, model, *args, also=(), **options):
        model = (model if isinstance(model, nn.Module) else Apply(model)).eval()
        monkeypatch.setattr(standalone, "load_model", lambda folder: model)
        subject, first = Subject(model), Call("forward", args)
        calls = [first, standalone.refreshed(first, torch.Generator().manual_seed(1))]
        calls += [Call("forward", other) for other in also]
        recording = [(call, subject.run(call)) for call in calls]
        assert subject.error is None, subject.error
        return export(tmp_path, recording, [name], **options)[0]

    return run

"""`--to pt2` and `--to executorch`."""

import runpy

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unjit


class Skip(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1)

    def forward(self, image):
        skip = self.first(F.pad(F.pad(image, (1, 1)), (1, 0, 2, 2), mode="replicate"))
        return skip + F.interpolate(self.second(F.max_pool2d(skip, 2)), size=skip.shape[2:]), skip.argmax(1)


def test_both_run_at_sizes_that_they_never_saw(converted):
    source, calls = Skip().eval(), [(torch.rand(1, 3, 16, 16),), (torch.rand(1, 3, 21, 27),)]
    result = converted(source, *calls[0], examples=calls, to=["pt2", "executorch"])
    assert [target.status for target in result.targets] == ["verified"] * 2
    assert len(set(result.targets[1].checked)) > 2
    assert b"XnnpackBackend" in (result.folder / "model.pte").read_bytes()
    program = torch.export.load(result.folder / "model.pt2")
    assert (program.state_dict.keys(), program.graph_signature.user_inputs) == (source.state_dict().keys(), ("image",))
    x = torch.rand(1, 3, 70, 12)
    for name in ("pt2", "executorch"):
        model = runpy.run_path(result.folder / f"run_{name}.py")["load"]()
        torch.testing.assert_close(tuple(map(torch.from_numpy, model(x.numpy()))), source(x), rtol=1e-4, atol=1e-5)
    with pytest.raises(ValueError, match="image_2 <= 128"):
        model(torch.rand(1, 3, 129, 12).numpy())


class Gate(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Rows(nn.Module):
    def forward(self, x):
        for row in x:
            x = x + row
        return x


class Rare(nn.Module):
    def forward(self, x):
        return torch.special.bessel_j0(x)


@pytest.mark.parametrize(
    ("part", "options", "message"),
    [
        (Gate, {"to": ["pt2"]}, r"a branch in 0 \(Gate.forward, line \d+ of model.py\): .* values"),
        (Rows, {"to": ["pt2"], "inputs2": ["3x4"]}, "cannot leave axis 0 of input free"),
        (Rare, {"to": ["pt2"], "precision": "fp16"}, "not in fp16"),
        (Rare, {"to": ["executorch"]}, r"aten::special_bessel_j0 in 0 .*: ExecuTorch has no kernel"),
    ],
)
def test_a_refusal_says_what_and_where(converted, part, options, message):
    with pytest.raises(unjit.TargetError, match=message) as caught:
        converted(torch.jit.script(nn.Sequential(part())), torch.rand(2, 4), **options)
    assert caught.value.exit_status == 3

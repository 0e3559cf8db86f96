import runpy

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from converter.targets import ncnn


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 6, 3, 2, 1)

    def forward(self, x):
        x = F.interpolate(self.conv(x[:, :, 1:, :-1]), scale_factor=2)
        return x.view(1, 2, 3, x.size(2), x.size(3)).permute(0, 1, 3, 4, 2).reshape(1, -1, 3), x[..., -2:]


def test_one_model_serves_the_recorded_sizes_and_others(exported, tmp_path):
    model = Detector()
    result = exported(("ncnn", ncnn.FREE_SIZES), model, torch.rand(1, 3, 8, 10), also=[(torch.rand(1, 3, 13, 6),)])
    assert (result.status, result.checked[-1]) == ("verified", "1x3x13x6"), result.problems
    x = torch.rand(1, 3, 20, 17)
    for got, expected in zip(runpy.run_path(tmp_path / "run_ncnn.py")["load"]()(x), model(x), strict=True):
        np.testing.assert_allclose(got, expected.detach(), atol=1e-5, strict=True)


def test_layers_that_depend_on_the_size_keep_the_first(exported):
    def pad_to_sixteen(x):
        return F.pad(x, (0, 16 - x.size(1)))

    result = exported(("ncnn", ncnn.FREE_SIZES), pad_to_sixteen, torch.rand(1, 5), also=[(torch.rand(1, 7),)])
    assert (result.status, result.inputs[0].shape) == ("verified", [1, 5])
    assert "only the first size" in result.notes[0]

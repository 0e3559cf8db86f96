import pytest
import torch
import torch.nn.functional as F
from torch import nn

IMAGE = torch.ones(1, 2, 4, 4)


@pytest.mark.parametrize(
    ("model", "x", "level", "obstacles"),
    [
        (nn.Linear(4, 2), torch.ones(3, 4), 1, []),
        (nn.ZeroPad2d(1), IMAGE, 2, []),
        (nn.ConstantPad2d(1, 1.3), IMAGE, 3, []),
        (nn.Conv2d(2, 3, 2, dilation=2), IMAGE, 3, []),
        (nn.Hardswish(), IMAGE, 4, []),
        (nn.ReflectionPad2d(1), IMAGE, 7, []),
        (nn.ZeroPad2d(1), IMAGE.int(), None, ["PAD on int32"]),
        (nn.ZeroPad2d(1), IMAGE[None], None, ["PAD on 5 axes"]),
        (lambda x: F.gelu(x).cos(), IMAGE, None, ["GELU", "COS"]),
    ],
)
def test_the_lowest_feature_level(exported, model, x, level, obstacles):
    nnapi = exported("litert", model, x, verify=False).nnapi
    assert (nnapi.level, nnapi.obstacles, nnapi.fits_float16) == (level, obstacles, True)


@pytest.mark.parametrize("model", [lambda x: x * 300 * 300 / 300 / 300, lambda x: x / 70_000])
def test_an_activation_or_a_weight_beyond_float16_is_flagged(exported, model):
    assert not exported("litert", model, IMAGE, verify=False).nnapi.fits_float16

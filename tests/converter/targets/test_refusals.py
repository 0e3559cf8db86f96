"""What would hold only for the example is refused, although verification could not tell."""

import pytest
import torch
import torch.nn.functional as F

VALUES = "depends on the values in a tensor"


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x + 1 if x.sum() > 0 else x, VALUES),
        (lambda x: x * (x.amax().item() > -1), VALUES),
        (lambda x: x * (x.flatten().tolist()[0] > -1), VALUES),
        (lambda x: x * (x.flatten().tolist()[0] != -1), VALUES),
        (lambda x: x * torch.tensor([x.amax() > -1]), VALUES),
        (lambda x: x.tensor_split(x[0, :1].long() + 1), VALUES),
        (lambda x: x[x > -1], VALUES),
        (lambda x: x + torch.rand_like(x) * 0, "random numbers"),
        (lambda x: x + torch.randn(3) * 0, "random numbers"),
        (lambda x: F.dropout(x, 1e-9, training=True), "random numbers"),
        (lambda x: x.byte() + 1, "arithmetic on uint8"),
        (lambda x: x.double() * 2, "float64"),
        (lambda x: x.isnan(), "a test for NaN"),
        (lambda x: F.pad(x, x[0, :2].long().tolist()) + 1, "whose result is not just returned"),
    ],
)
def test_is_refused(exported, function, reason):
    result = exported("ncnn", function, torch.rand(2, 3))
    assert result.status == "unsupported", result.problems
    assert reason in result.problems[1]

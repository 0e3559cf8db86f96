"""What would hold only for the example is refused, although verification could not tell."""

import pytest
import torch
import torch.nn.functional as F

VALUES = "depends on the values in a tensor"


def branch(x):
    return x + 1 if x.sum() > 0 else x


def item(x):
    return x * int(x.amax().item() > -1)


def ordered_item(x):
    numbers: list[float] = x.flatten().tolist()
    return x * int(numbers[0] > -1)


def unequal_item(x):
    numbers: list[float] = x.flatten().tolist()
    return x * int(numbers[0] != -1)


def copied(x):
    return x * torch.tensor([bool(x.amax() > -1)])


def scaled(x):
    return x * (x.amax() + 1).item()


def padded(x):
    amounts: list[int] = x[0, :2].long().tolist()
    return F.pad(x, amounts) + 1


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        *((scripted, VALUES) for scripted in (branch, item, ordered_item, unequal_item)),
        (padded, VALUES),
        (lambda x: x.unique(), VALUES),
        (lambda x: x + torch.rand_like(x) * 0, "random numbers"),
        (lambda x: x + torch.randn(3) * 0, "random numbers"),
        (lambda x: F.dropout(x, 1e-9, training=True), "random numbers"),
        (lambda x: (x.double() * 2).float(), "float64"),
        (lambda x: x.isnan(), "a test for NaN"),
    ],
)
def test_is_refused(exported, function, reason):
    model = function if function.__name__ == "<lambda>" else torch.jit.script(function)
    result = exported("ncnn", model, torch.rand(2, 3))
    assert result.status == "unsupported", result.problems
    assert reason in result.problems[1]


@pytest.mark.parametrize("function", [copied, scaled])
def test_a_number_that_is_read_from_a_tensor_is_not_the_examples(exported, delivered, function):
    result = exported("ncnn", torch.jit.script(function), torch.rand(2, 3))
    assert result.status == "verified", result.problems
    assert not delivered("ncnn", (-torch.ones(2, 3),))[0][0].any()


def test_places_from_a_tensor_are_refused(exported):
    @torch.jit.script
    def split(x):
        return x.tensor_split(x[0, :1].long() + 1)

    assert VALUES in exported("ncnn", split, torch.rand(2, 3)).problems[1]

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from unjit.passes.layout.cancel import cancel_transposes
from unjit.passes.layout.compose import compose_layout
from unjit.passes.layout.symmetric import recognize_symmetric_pads


def four_pads(x):
    x = F.pad(F.pad(x, (3, 4, 3, 4), "reflect"), (2, 1, 2, 0), "replicate")
    return F.pad(F.pad(x, (1, 0, 2, 0), value=1.3), (3, 3, 3, 3))


def around(x):
    return F.pad(x.permute(0, 2, 3, 1), (0, 0, 1, 1, 2, 2)).permute(0, 3, 1, 2)


@pytest.mark.parametrize(
    ("function", "ops"),
    [
        (four_pads, ["CallPython"]),
        (lambda x: F.pad(F.pad(x, (1, 2)), (3, 0, 1, 1)), ["pad"]),
        (lambda x: F.pad(F.pad(x, (1, 2, 0, 0), "replicate"), (3, 0, 1, 1), "replicate"), ["pad"]),
        (lambda x: F.pad(x, (3, 3, 1, 1), "reflect")[..., 1:-2], ["pad"]),
        (lambda x: F.pad(F.pad(x, (1, 2, 1, 0), "circular"), (2, 1, 0, 2), "circular"), ["CallPython"]),
        (lambda x: x[..., 1::2][..., 1:4].narrow(-1, 1, 1), ["slice"]),
        (lambda x: F.pad(x, (-1, -1))[..., 1:] != 0, ["slice", "ne"]),
        (lambda x: F.pad(F.pad(x, (-1, 0)), (0, -2)), ["slice", "clone"]),
        (lambda x: x.permute(1, 2, 0, 3).transpose(-1, 1).movedim(0, 2).swapaxes(0, 3).mT, ["permute"]),
        (lambda x: x.permute(0, 2, 3, 1).permute(0, 3, 1, 2).sum(), ["sum"]),
        (lambda x: x.mT[..., 1:].mT.sum(), ["slice", "sum"]),
        (around, ["pad"]),
        (nn.Sequential(nn.ZeroPad2d(1), nn.ConstantPad2d(2, 0.0)), ["pad"]),
    ],
)
def test_a_chain_becomes_one_op(rewrite, function, ops):
    assert rewrite(compose_layout, function).ops == ops


def test_transposes_around_a_pad_stay_where_arithmetic_sees_the_strides(rewrite):
    assert rewrite(compose_layout, lambda x: around(x).sigmoid()).ops == ["permute", "pad", "permute", "sigmoid"]


def test_a_crop_after_a_pad_stays_a_view_where_arithmetic_sees_the_strides(rewrite):
    assert rewrite(compose_layout, lambda x: F.pad(x, (2, 2))[..., 1:].sum()).ops == ["pad", "slice", "sum"]


def test_a_view_still_gets_the_copy_that_it_needs(rewrite):
    result = rewrite(compose_layout, lambda x: F.pad(F.pad(x.mT, (1, 1)), (-1, -1)).view(-1))
    assert result.ops == ["transpose", "cat", "view"]


def test_a_second_reader_ends_the_chain(rewrite):
    def function(x):
        middle = F.pad(x, (1, 1))
        return F.pad(middle, (1, 1)), middle

    assert not rewrite(compose_layout, function).changed


def test_the_input_is_read_before_a_write_in_the_middle(rewrite):
    def function(x):
        middle = F.pad(x, (1, 1))
        x.mul_(2)
        return F.pad(middle, (1, 1))

    assert rewrite(compose_layout, function).ops == ["pad", "mul_"]


def test_a_copy_that_is_written_stays_a_copy(rewrite):
    assert "clone" in rewrite(compose_layout, lambda x: F.pad(x, (-1, 0))[1:].relu_() != 0).ops


def test_amounts_computed_at_run_time_end_the_chain(rewrite):
    assert not rewrite(compose_layout, lambda x: F.pad(F.pad(x, (0, x.size(3) % 5)), (1, 1))).changed


def test_the_pad_of_a_convolution_stays_in_its_layer(rewrite):
    model = nn.Sequential(nn.ZeroPad2d(1), nn.Conv2d(3, 2, 3, padding=1, padding_mode="reflect"))
    assert not rewrite(compose_layout, model).changed


def test_a_crop_to_nothing_does_not_reach_a_reflection(rewrite):
    def function(x):
        return F.pad(F.pad(x, (1, 1, 1, 1), "reflect")[:, 2:], (1, 1))

    assert rewrite(compose_layout, function, other=(2, 2, 5, 5)).changed


def test_without_a_rank_axes_from_both_ends_stay_apart(rewrite):
    class Scripted(nn.Module):
        def forward(self, x):
            return F.pad(F.pad(x[1:], [1, 1]), [2, 0]) if x.dim() else x

    assert rewrite(compose_layout, torch.jit.script(Scripted()), other=(5,), fixed_forms=False).ops[-2:] == [
        "slice",
        "pad",
    ]


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x[:, :2].flip(1), x, x[:, -3:].flip(1)], 1),
        lambda x: torch.cat([x, x.flip(-1)[..., :2]], -1),
        lambda x: torch.cat([x[:4].flip(0), x]),
    ],
)
def test_flips_and_a_cat_become_a_symmetric_pad(rewrite, function):
    assert rewrite(recognize_symmetric_pads, function).ops == ["CallPython"]


def written_in_between(x):
    front = x[:2].flip(0)
    x.add_(1)
    return torch.cat([front, x])


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.cat([x[-2:].flip(0), x]),
        lambda x: torch.cat([x[:2].flip(1), x]),
        lambda x: torch.cat([x[1:3].flip(0), x]),
        lambda x: torch.cat([x[:2].flip(0), x, x[-2:]]),
        lambda x: torch.cat([(x + 1)[:2].flip(0), x]),
        written_in_between,
    ],
)
def test_other_cats_stay(rewrite, function):
    assert not rewrite(recognize_symmetric_pads, function).changed


def test_transposes_cancel_across_elementwise_ops(rewrite):
    result = rewrite([cancel_transposes, compose_layout], lambda x: (x.transpose(1, 2).relu() * 2).transpose(1, 2))
    assert result.ops == ["relu", "mul"]


def test_transposes_cancel_on_both_sides_of_a_sum(rewrite):
    assert rewrite([cancel_transposes, compose_layout], lambda x: (x.mT + (-x).mT[1:][:1]).mT).ops[-1] == "add"


@pytest.mark.parametrize(
    "function",
    [
        lambda x: F.gelu(x.mT).mT,
        lambda x: x.mT.relu().mT.sum(),
        lambda x: (x.mT + x[0, 0, :, 0]).mT,
        lambda x: x.mT.relu_().mT,
        lambda x: x.relu().mT,
    ],
)
def test_transposes_stay_where_something_could_tell(rewrite, function):
    assert not rewrite(cancel_transposes, function).changed

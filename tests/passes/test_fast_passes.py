"""The passes that are equal within rounding, each with the cases in which it must not fire."""

import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from unjit.passes.exact.merge_duplicates import merge_duplicates
from unjit.passes.fast.activate_in_place import activate_in_place
from unjit.passes.fast.drop_dropouts import drop_dropouts
from unjit.passes.fast.fold_batch_norm import fold_batch_norm
from unjit.passes.fast.fold_pads import fold_pads
from unjit.passes.fast.fuse_activations import fuse_activations
from unjit.passes.fast.fuse_attention import fuse_attention
from unjit.passes.fast.fuse_norms import fuse_norms
from unjit.passes.fast.fuse_shuffles import fuse_shuffles
from unjit.passes.fast.transpose_weights import transpose_weights
from unjit.passes.fast.use_channels_last import use_channels_last


@pytest.fixture
def fast(rewrite):
    return lambda *args, **options: rewrite(*args, fast=True, **options)


@torch.no_grad()
def trained(norm):
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.3, 3.0)
    if norm.affine:
        norm.weight.normal_()
        norm.bias.normal_()
    return norm


class TestFoldBatchNorm:
    @pytest.mark.parametrize(
        "layer",
        [
            lambda: nn.Conv2d(3, 6, 3, bias=False),
            lambda: nn.Conv2d(3, 6, 3, groups=3, padding="same"),
            lambda: nn.ConvTranspose2d(3, 6, 3, stride=2, groups=3),
            lambda: nn.Sequential(nn.Conv2d(3, 4, 1), nn.ConvTranspose2d(4, 6, 2, groups=2)),
        ],
    )
    @pytest.mark.parametrize("affine", [True, False])
    def test_folds_into_a_convolution(self, fast, layer, affine):
        result = fast(fold_batch_norm, nn.Sequential(layer(), trained(nn.BatchNorm2d(6, eps=0.1, affine=affine))))
        assert "batch_norm" not in result.ops
        assert not result.program.root.children["1"].attributes

    def test_folds_into_a_linear_layer_only_on_its_features(self, fast):
        model = nn.Sequential(nn.Linear(5, 4), trained(nn.BatchNorm1d(4)))
        assert fast(fold_batch_norm, model, (2, 5), (3, 5)).ops == ["linear"]
        assert not fast(fold_batch_norm, model, (2, 4, 5), (3, 4, 5)).changed

    def test_the_examples_rank_does_not_say_where_the_features_are(self, fast):
        layers = nn.Linear(4, 4), trained(nn.BatchNorm1d(4))
        assert not fast(fold_batch_norm, nn.Sequential(*layers), (2, 4), (2, 4, 4), fixed_forms=False).changed
        assert fast(fold_batch_norm, nn.Sequential(nn.Flatten(), *layers), (2, 4), (2, 2, 2), fixed_forms=False).changed

    @pytest.mark.parametrize("scripted", [False, True])
    def test_a_convolution_and_its_norm_prove_their_rank(self, fast, scripted):
        model = nn.Sequential(nn.Conv2d(3, 4, 1), trained(nn.BatchNorm2d(4))).eval()
        assert fast(fold_batch_norm, torch.jit.script(model) if scripted else model, fixed_forms=False).changed

    def test_folds_across_modules(self, fast, net):
        norm = net(lambda m, x: m.norm(x).relu(), norm=trained(nn.BatchNorm2d(4)))
        assert fast(fold_batch_norm, nn.Sequential(nn.Conv2d(3, 4, 3), norm)).changed

    @pytest.mark.parametrize(
        "body",
        [
            lambda m, x: m.norm(y := m.conv(x)) + y,
            lambda m, x: m.conv(m.norm(m.conv(x))),
            lambda m, x: m.norm(m.conv(x)) * m.conv.weight.sum(),
            lambda m, x: F.batch_norm(m.conv(x), None, None, training=True),
        ],
        ids=["read twice", "called twice", "weight read", "batch statistics"],
    )
    def test_keeps(self, fast, net, body):
        assert not fast(fold_batch_norm, net(body, conv=nn.Conv2d(3, 3, 1), norm=trained(nn.BatchNorm2d(3)))).changed

    def test_folds_into_a_weight_whose_size_is_read(self, fast, net):
        def body(m, x):
            return m.norm(m.conv(F.pad(x, (0, m.conv.weight.size(3)))))

        assert fast(fold_batch_norm, net(body, conv=nn.Conv2d(3, 3, 2), norm=trained(nn.BatchNorm2d(3)))).changed

    def test_leaves_a_tied_weight_alone(self, fast):
        model = nn.Sequential(nn.Conv2d(3, 3, 1), trained(nn.BatchNorm2d(3)), nn.Conv2d(3, 3, 1))
        model[2].weight = model[0].weight
        assert fast(fold_batch_norm, model).ops == ["conv2d", "conv2d"]


class TestFoldPads:
    @pytest.mark.parametrize(
        "body",
        [
            lambda m, x: m.conv(F.pad(F.pad(x, (1, 1, 2, 2)), (1, 1))),
            lambda m, x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, 2, count_include_pad=False),
            lambda m, x: F.max_pool2d(F.pad(x, (1, 1, 1, 1), value=-math.inf), 3, 2),
            lambda m, x: F.max_pool2d(F.pad(x.relu(), (1, 1)), 3),
        ],
    )
    def test_folds(self, fast, net, body):
        assert "pad" not in fast(fold_pads, net(body, conv=nn.Conv2d(3, 2, 3, padding=1))).ops

    @pytest.mark.parametrize(
        "body",
        [
            lambda m, x: m.conv(F.pad(x, (0, 1, 0, 1))),
            lambda m, x: m.conv(F.pad(x, (-1, -1))),
            lambda m, x: m.conv(F.pad(x, (1, 1), value=1.0)),
            lambda m, x: m.conv(F.pad(x, (1, 1, 1, 1), "reflect")),
            lambda m, x: m.conv(F.pad(x[:, :1], (0, 0, 0, 0, 1, 1))),
            lambda m, x: m.conv(y := F.pad(x, (1, 1))).sum() + y,
            lambda m, x: m.conv((F.pad(x, (1, 1)), x.add_(1))[0]),
            lambda m, x: F.max_pool2d(F.pad(x, (1, 1, 1, 1)), 3),
            lambda m, x: F.max_pool2d(F.pad(x, (2, 2), value=-math.inf), 3),
            lambda m, x: F.avg_pool2d(F.pad(x, (1, 1)), 5, padding=1, count_include_pad=False),
            lambda m, x: F.avg_pool2d(F.pad(x, (1, 1, 1, 1)), 3, ceil_mode=True),
        ],
    )
    def test_keeps(self, fast, net, body):
        assert not fast(fold_pads, net(body, conv=nn.Conv2d(3, 2, 3))).changed


class TestFuseActivations:
    @pytest.mark.parametrize(
        ("function", "op"),
        [
            (lambda x: x * x.sigmoid(), "silu"),
            (lambda x: x.sigmoid() * x, "silu"),
            (lambda x: x * F.relu6(x + 3, inplace=True) / 6, "hardswish"),
            (lambda x: x * ((x + 3).clamp(0, 6) / 6), "hardswish"),
            (lambda x: x * F.hardsigmoid(x), "hardswish"),
            (lambda x: x * 0.5 * (1.0 + torch.erf(x / math.sqrt(2))), "gelu"),
            (lambda x: 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3)))), "gelu"),
            (lambda x: 0.5 * x * (1 + torch.tanh(x * 0.7978845608 * (1 + 0.044715 * x * x))), "gelu"),
        ],
    )
    def test_fuses(self, fast, function, op):
        assert fast(fuse_activations, function).ops == [op]

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x * (1.702 * x).sigmoid(),
            lambda x: x * F.relu6(x + 3) / 5,
            lambda x: x * (x + 3).clamp(0, 5) / 6,
            lambda x: x * 0.5 * (1.0 + torch.erf(x / 1.5)),
            lambda x: (x * (gate := x.sigmoid()), gate),
            lambda x: (x.sigmoid(), x.add_(1))[0] * x,
            lambda x: (n := x.long()) * n.sigmoid(),
        ],
    )
    def test_keeps(self, fast, function):
        assert not fast(fuse_activations, function).changed

    def test_keeps_it_where_the_input_may_be_whole_numbers(self, fast):
        assert not fast(fuse_activations, lambda x: x * x.sigmoid(), other=torch.arange(3), fixed_forms=False).changed


def centered(x, dim=-1):
    return x - x.mean(dim, keepdim=True)


def mean_square(x, dim=-1):
    return x.pow(2).mean(dim, keepdim=True)


class TestFuseNorms:
    def fuse(self, fast, net, body):
        weights = {"weight": nn.Parameter(torch.randn(8)), "bias": nn.Parameter(torch.randn(8))}
        model = net(lambda m, x: body(m, m.fc(x)), fc=nn.Linear(8, 8), **weights)
        return fast([merge_duplicates, fuse_norms], model, other=(1, 2, 3, 8))

    @pytest.mark.parametrize(
        ("before", "other"),
        [(lambda x: x.float().view(3, -1), (3, 1)), (lambda x: x.abs().view(3, 8), (3, 8))],
        ids=["width", "dtype"],
    )
    def test_leaves_out_a_weight_that_may_not_fit(self, fast, net, before, other):
        def body(m, x):
            x = before(x)
            return x * (mean_square(x) + 0.1).rsqrt() * m.weight

        other = torch.randn(other).double()
        result = fast(fuse_norms, net(body, weight=torch.randn(8)), (3, 8), other, fixed_forms=False)
        assert result.ops[-2:] == ["rms_norm", "mul"]

    @pytest.mark.parametrize(
        ("body", "ops"),
        [
            (lambda m, x: m.weight * (centered(x) / (mean_square(centered(x)) + 0.1).sqrt()) + m.bias, ["layer_norm"]),
            (lambda m, x: m.weight * centered(x) / (x.var(-1, False, True) + 0.1).sqrt() + m.bias, ["layer_norm"]),
            (
                lambda m, x: centered(x, 3) * (x.var(3, correction=0, keepdim=True) + 0.1).rsqrt(),
                ["size", "layer_norm"],
            ),
            (lambda m, x: m.weight * (x * (mean_square(x) + 0.1).rsqrt()), ["rms_norm"]),
            (lambda m, x: x * (mean_square(x) + 0.1).rsqrt() * m.weight + m.bias, ["rms_norm", "add"]),
        ],
    )
    def test_fuses(self, fast, net, body, ops):
        assert self.fuse(fast, net, body).ops == ["linear", *ops]

    @pytest.mark.parametrize(
        "body",
        [
            lambda m, x: centered(x) / (x.var(-1, keepdim=True) + 0.1).sqrt(),
            lambda m, x: centered(x) / (mean_square(centered(x)).sqrt() + 0.1),
            lambda m, x: x * (mean_square(x, 1) + 0.1).rsqrt(),
            lambda m, x: x * (mean_square(x) + 0.1).sqrt(),
            lambda m, x: x * (mean_square(x + 1) + 0.1).rsqrt(),
            lambda m, x: (x * (mean_square(x) + 0.1).rsqrt(), mean_square(x) * 2),
        ],
        ids=["unbiased", "eps outside", "other axis", "not divided", "other tensor", "read twice"],
    )
    def test_keeps(self, fast, net, body):
        assert not self.fuse(fast, net, body).changed


def causal(x):
    return torch.ones(x.size(2), x.size(2)).triu(1) > 0


class TestFuseAttention:
    @pytest.mark.parametrize(
        "weights",
        [
            lambda x: (x @ x.cos().transpose(-2, -1) / 3).softmax(-1),
            lambda x: ((x * 0.3) @ x.cos().transpose(2, 3) + causal(x).float() * -5.0).softmax(3),
            lambda x: (causal(x).float() * -5.0 + x @ x.mT * 0.3).softmax(-1),
            lambda x: (
                ((x @ x.mT + causal(x).float()).view(-1, x.size(2), x.size(2)) + x[0, 0, :, :1].mT)
                .view(x.size(0), 3, x.size(2), -1)
                .softmax(-1)
            ),
            lambda x: (torch.einsum("bhid,bhjd->bhij", x, x.cos()) / x.size(-1) ** 0.5).softmax(-1),
            lambda x: (x @ x.mT + causal(x)).softmax(-1),
            lambda x: (x @ x.mT.cos()).masked_fill(causal(x), -math.inf).softmax(-1),
            lambda x: (x @ x.mT).masked_fill(x[..., :1] > 0, -1e9).softmax(-1),
        ],
    )
    def test_fuses(self, fast, weights):
        ops = fast(fuse_attention, lambda x: (weights(x) @ x.sin()).view(-1)).ops
        assert "scaled_dot_product_attention" in ops
        assert "matmul" not in ops

    @pytest.mark.parametrize(
        "masked",
        [
            lambda scores, mask: scores.masked_fill(mask > 0, -math.inf),
            lambda scores, mask: scores + mask.log(),
            lambda scores, mask: scores + mask,
        ],
        ids=["filled", "added", "promoted"],
    )
    @pytest.mark.parametrize(
        "mask",
        [
            torch.tensor([[1, 1, 1], [0, 0, 0], [0, 1, 0]]),
            torch.tensor([0.0, 1.0, 0.0]),
            torch.ones(2, 1, 1, 3, 3).tril(),
        ],
        ids=["a whole row", "fewer axes", "more axes"],
    )
    def test_agrees_on_any_mask(self, fast, net, masked, mask):
        def body(m, x, mask):
            x = m.fc(x).view(2, 3, 4)
            return m.fc(masked(x @ x.mT, mask).softmax(-1) @ x)

        calls = [[(6, 4), each] for each in (torch.eye(3), mask)]
        result = fast(fuse_attention, net(body, fc=nn.Linear(4, 4)), *calls, fixed_forms=False)
        assert "scaled_dot_product_attention" in result.ops

    def test_a_stored_mask_that_hides_no_row_needs_no_division(self, fast, net):
        def body(m, x):
            return (x @ x.mT).masked_fill(m.mask, -math.inf).softmax(-1) @ x

        for above, divides in ((1, False), (0, True)):
            model = net(body, mask=torch.ones(6, 6).triu(above).bool())
            assert ("div" in fast(fuse_attention, model, other=(1, 2, 6, 3)).ops) == divides

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: (x @ x.mT).softmax(-2) @ x,
            lambda x: torch.einsum("bhid,bhjd->bhji", x, x.cos()).softmax(-1) @ x,
            lambda x: ((weights := (x @ x.mT).softmax(-1)) @ x, weights),
            lambda x: (x @ x.mT).masked_fill(causal(x), -1.0).softmax(-1) @ x,
            lambda x: (x @ x.mT * causal(x)).softmax(-1) @ x,
            lambda x: (x[:1] @ x[:1].mT + x[..., :1]).softmax(-1) @ x,
            lambda x: (x @ x.mT).softmax(-1) @ x.add_(1),
        ],
        ids=[
            "other axis",
            "other einsum",
            "weights read",
            "mild fill",
            "multiplied",
            "mask is larger",
            "written",
        ],
    )
    def test_keeps(self, fast, function):
        assert not fast(fuse_attention, function).changed


class TestFuseShuffles:
    SIZES = ((2, 8, 4, 6), (3, 12, 5, 2))

    def test_fuses_a_channel_shuffle(self, fast):
        def function(x):
            n, c, h, w = x.shape
            return x.view(n, 2, c // 2, h, w).transpose(1, 2).contiguous().view(n, -1, h, w)

        assert fast(fuse_shuffles, function, *self.SIZES).ops == ["channel_shuffle", "contiguous"]

    def test_fuses_a_scripted_one(self, fast):
        class Scripted(nn.Module):
            def forward(self, x):
                n, c, h, w = x.size()
                return x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)

        assert fast(fuse_shuffles, torch.jit.script(Scripted()), *self.SIZES).ops == ["channel_shuffle", "contiguous"]

    def test_fuses_a_pixel_shuffle(self, fast):
        def function(x):
            n, _, h, w = x.shape
            return x.view(n, -1, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, -1, h * 2, 2 * w)

        assert fast(fuse_shuffles, function, *self.SIZES).ops == ["pixel_shuffle", "contiguous"]

    @pytest.mark.parametrize(
        "shuffle",
        [
            lambda x, n, h, w: x.view(n, 2, -1, h, w).transpose(1, 2).reshape(n, -1, w, h),
            lambda x, n, h, w: x.view(n, 2, -1, h, w).transpose(1, 3).reshape(n, -1, h, w),
            lambda x, n, h, w: x.view(n, -1, 2, 2, h, w).permute(0, 1, 4, 3, 5, 2).reshape(n, -1, h * 2, w * 2),
            lambda x, n, h, w: x.view(n, 2, -1, 1, 2).transpose(1, 2).reshape(n, -1, h, w),
        ],
    )
    def test_keeps(self, fast, shuffle):
        assert not fast(fuse_shuffles, lambda x: shuffle(x, x.size(0), x.size(2), x.size(3)), *self.SIZES).changed


class TestActivateInPlace:
    def test_overwrites_the_result_of_a_convolution(self, fast):
        assert fast(activate_in_place, nn.Sequential(nn.Conv2d(3, 2, 1), nn.SiLU())).ops == ["conv2d", "silu_"]

    @pytest.mark.parametrize(
        "function",
        [lambda x: x.relu(), lambda x: (y := x + 1).relu() * y, lambda x: x.tanh().relu(), lambda x: x.add_(1).relu()],
        ids=["an input", "read again", "autograd", "an input in place"],
    )
    def test_keeps(self, fast, function):
        assert not fast(activate_in_place, function).changed


class TestDropDropouts:
    def test_drops_one_that_is_off(self, fast):
        assert fast(drop_dropouts, nn.Sequential(nn.Dropout(), nn.Tanh())).ops == ["tanh"]

    def test_keeps_one_that_is_on(self, fast):
        assert not fast(drop_dropouts, lambda x: F.dropout(x, training=True)).changed


class TestTransposeWeights:
    def test_stores_the_outputs_adjacent(self, fast):
        (op,) = fast(transpose_weights, nn.Sequential(nn.Linear(128, 130)), (2, 128), (3, 128)).find()
        assert op.args["weight"].value.stride() == (1, 130)

    def test_keeps_a_multiple_of_512_a_tied_weight_and_one_that_is_viewed(self, fast, net):
        tied = nn.Sequential(nn.Linear(128, 128), nn.Linear(128, 128))
        tied[1].weight = tied[0].weight
        viewed = net(lambda m, x: m.fc(x) * m.fc.weight.view(-1)[1], fc=nn.Linear(128, 128))
        for model in (nn.Sequential(nn.Linear(128, 512)), tied, viewed):
            assert not fast(transpose_weights, model, (2, 128), (3, 128)).changed


class TestDropIdleLayers:
    def test_drops_those_whose_place_no_weight_depends_on(self, fast):
        model = nn.Sequential(nn.Dropout(), nn.Conv2d(3, 2, 1), nn.BatchNorm2d(2), nn.ReLU())
        children = fast("fast", model).program.root.children
        assert {name: child.short_class_name for name, child in children.items()} == {
            "0": "Dropout",
            "1": "Conv2d",
            "2": "ReLU",
        }


class TestUseChannelsLast:
    def model(self, net, after):
        convs = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.Conv2d(4, 4, 1), nn.Conv2d(4, 4, 2))
        return net(lambda m, x: after(m.convs(x)), convs=convs)

    def test_a_view_becomes_a_reshape(self, fast, net):
        result = fast(use_channels_last, self.model(net, lambda y: y.view(-1)))
        assert result.ops[:2] == ["Call", "reshape"]
        assert all(op.args["weight"].value.stride(1) == 1 for op in result.find("aten::conv2d"))

    def test_a_result_gets_its_format_back(self, fast, net):
        result = fast(use_channels_last, self.model(net, lambda y: (y, y.size(0))))
        assert result.ops.count("contiguous") == 1

    @pytest.mark.parametrize(
        "after",
        [
            lambda y: (y.view(-1).mul_(2), y.sum())[1],
            lambda y: y.as_strided((2, 2), (1, 3)).sum(),
            lambda y: F.dropout(y, training=True).sum(),
            lambda y: y.flatten().sum() + y.relu().flatten().sum(),
        ],
        ids=["write through a view", "strides", "random", "does not pay"],
    )
    def test_keeps(self, fast, net, after):
        assert not fast(use_channels_last, self.model(net, after)).changed

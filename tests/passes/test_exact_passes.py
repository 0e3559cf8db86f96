"""The passes that keep every bit, each with the cases in which it must not fire."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from unjit.passes.context import Context
from unjit.passes.exact.drop_copies import drop_copies
from unjit.passes.exact.drop_dead_ops import drop_dead_ops
from unjit.passes.exact.fold_constants import fold_constants
from unjit.passes.exact.fold_tensors import fold_tensors
from unjit.passes.exact.merge_duplicates import merge_duplicates
from unjit.passes.exact.merge_reshapes import merge_reshapes
from unjit.passes.exact.simplify_sizes import simplify_sizes
from unjit.passes.pipeline import run_pass

TABLE = torch.tensor([1.0, 2.0, 3.0])


def scripted(function):
    function = torch.jit.script(function)

    class Scripted(nn.Module):
        def forward(self, x):
            return function(x)

    return torch.jit.script(Scripted())


class TestDropDeadOps:
    def dropped(self, program):
        (method,) = program.root.methods.values()
        method.body.results = method.body.params
        run_pass(drop_dead_ops, Context(program))
        return [op.kind for op in method.walk()]

    def test_drops_what_nothing_reads(self, read):
        assert self.dropped(read(lambda x: x.exp().sum())) == []

    def test_keeps_writes_and_random_draws(self, read):
        assert self.dropped(read(lambda x: x[0].relu_() + torch.rand_like(x))) == [
            "aten::select.int",
            "aten::relu_",
            "aten::rand_like",
        ]


class TestFoldConstants:
    def test_folds_numbers_and_takes_the_branch(self, rewrite):
        def function(x):
            a, b = [len([1, 2, 3]), x.size(0)]
            return x + a * 2 if a > 2 else x - b

        result = rewrite("exact", scripted(function), flat=True)
        assert result.ops == ["add"]
        assert result.find()[0].args["other"] == 6

    def test_keeps_a_list_that_grows(self, rewrite):
        def function(x):
            sizes = [1, 2]
            sizes.append(x.size(0))
            return x.sum() * len(sizes)

        assert not rewrite(fold_constants, scripted(function)).changed

    def test_keeps_an_op_that_raises(self, rewrite):
        def function(x):
            if x.dim() > 9:
                return x * [1, 2][len([1, 2, 3])]
            return x

        assert "__getitem__" in rewrite(fold_constants, scripted(function)).ops


class TestFoldTensors:
    def test_folds_arithmetic_on_a_constant(self, rewrite):
        result = rewrite(fold_tensors, lambda x: x * (torch.tensor([1, 2, 3]).float() / 7).view(3, 1, 1))
        assert result.ops == ["mul"]

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x.sum() * torch.arange(16).sin(),
            lambda x: (x, TABLE * 2),
            lambda x: (x, TABLE.double()),
            lambda x: (TABLE * 2).add_(x.sum()) + 1,
            lambda x: x.sum() * TABLE.repeat(100),
            lambda x: x.sum() * torch.rand_like(TABLE),
        ],
        ids=["a factory", "returned", "cast and returned", "written", "larger", "random"],
    )
    def test_keeps(self, rewrite, function):
        assert not rewrite(fold_tensors, function).changed

    def test_folds_parameters_only_when_fast(self, rewrite, net):
        model = net(lambda m, x: x * m.log_scale.exp(), log_scale=nn.Parameter(torch.randn(1)))
        assert not rewrite(fold_tensors, model).changed
        assert rewrite(fold_tensors, model, fast=True).ops == ["mul"]

    def test_does_not_store_a_weight_again_for_its_transpose(self, rewrite, net):
        model = net(lambda m, x: x.sum((2, 3)) @ m.weight.t(), weight=nn.Parameter(torch.randn(4, 3)))
        assert not rewrite(fold_tensors, model, fast=True).changed


class TestSimplifySizes:
    @pytest.mark.parametrize(
        ("size", "ops"),
        [
            (lambda a, b: (a + 3 - 1) // 1, ["add"]),
            (lambda a, b: a * 4 // 2, ["mul"]),
            (lambda a, b: a // 2 // 3, ["floordiv"]),
            (lambda a, b: a + b - b, []),
            (lambda a, b: a * b + 3 - 1, ["mul", "add"]),
            (lambda a, b: (a * 6 + 5) % 3, []),
            (lambda a, b: a // 2 * 2, ["floordiv", "mul"]),
            (lambda a, b: a * 3 // 2, ["mul", "floordiv"]),
            (lambda a, b: (a - 20) // -2 // 3, ["sub", "floordiv", "floordiv"]),
        ],
    )
    def test_arithmetic(self, rewrite, size, ops):
        result = rewrite(simplify_sizes, lambda x: torch.ones(size(x.size(2), x.size(3))))
        assert [op for op in result.ops if op != "size"] == [*ops, "ones"]

    def test_reads_a_size_from_the_view_that_set_it_unless_that_was_inferred(self, rewrite):
        assert rewrite(simplify_sizes, lambda x: torch.ones(x.view(3, -1).size(0))).ops == ["ones"]
        assert not rewrite(simplify_sizes, lambda x: torch.ones(x.view(3, -1).size(1))).changed


class TestMergeDuplicates:
    def test_merges_a_repeated_expression(self, rewrite):
        result = rewrite(merge_duplicates, lambda x: (x - x.mT.mean()) / (x - x.mT.mean()).sum())
        assert result.ops == ["mT", "mean", "sub", "sum", "div"]

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: (x.exp(), x.exp()),
            lambda x: x.exp().add_(1) * x.exp(),
            lambda x: x.exp() + x.add_(1).sum() + x.exp(),
            lambda x: torch.rand_like(x) - torch.rand_like(x),
            lambda x: F.pad(x, (1, 1), value=1.0) + F.pad(x, (1, 1), value=2.0),
            lambda x: x[0] * x[0].sum(),
        ],
        ids=["both returned", "result written", "input written", "random", "other fill", "a view"],
    )
    def test_keeps(self, rewrite, function):
        assert not rewrite(merge_duplicates, function).changed

    def test_keeps_two_calls_of_a_dropout(self, rewrite, net):
        assert not rewrite(merge_duplicates, net(lambda m, x: m.drop(x) + m.drop(x), drop=nn.Dropout())).changed


class TestDropCopies:
    def test_drops_copies_and_casts_that_change_nothing(self, rewrite):
        result = rewrite(drop_copies, lambda x: x.softmax(-1).contiguous().to(torch.float32).clone().double().float())
        assert result.ops == ["softmax"]

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x.clone(),
            lambda x: x.clone().relu_() + x,
            lambda x: x.sigmoid().clone().mul_(2),
            lambda x: x[..., ::2].clone().sum(),
            lambda x: x.relu().contiguous().sum(),
            lambda x: x.half().float() + 1,
            lambda x: x.double().float(),
            lambda x: x.to(torch.float32, copy=True),
        ],
        ids=["returned", "written", "autograd", "strides", "format", "rounds", "returned cast", "copy"],
    )
    def test_keeps(self, rewrite, function):
        assert not rewrite(drop_copies, function).changed

    def test_drops_a_zero_added_to_integers_but_not_to_floats(self, rewrite):
        assert rewrite(drop_copies, lambda x: x.long() * (torch.arange(1) + 0)).ops == ["to", "arange", "mul"]
        assert not rewrite(drop_copies, lambda x: (x.neg() + 0).reciprocal()).changed

    def test_keeps_a_cast_of_a_scripted_input(self, rewrite):
        def function(x):
            return x.float() + 1 if x.dim() else x

        assert not rewrite(drop_copies, scripted(function), other=torch.arange(3), fixed_forms=False).changed


class TestMergeReshapes:
    @pytest.mark.parametrize(
        ("function", "ops"),
        [
            (lambda x: x.unsqueeze(1).view(3, -1).reshape(-1, 9), ["reshape"]),
            (lambda x: x.softmax(0).flatten(1).view(-1), ["softmax", "view"]),
            (lambda x: x.unsqueeze(2).squeeze(2) + 1, ["add"]),
            (lambda x: F.adaptive_avg_pool1d(x[0], 1).squeeze(2).unsqueeze(2), ["select", "adaptive_avg_pool1d"]),
        ],
    )
    def test_merges(self, rewrite, function, ops):
        assert rewrite(merge_reshapes, function).ops == ops

    @pytest.mark.parametrize(
        "function",
        [
            lambda x: x.mT.reshape(-1).view(-1, 3).sigmoid(),
            lambda x: x[0].unsqueeze(0),
            lambda x: x.squeeze(1).unsqueeze(1),
            lambda x: x.unsqueeze(1).squeeze(2),
        ],
    )
    def test_keeps(self, rewrite, function):
        assert not rewrite(merge_reshapes, function).changed

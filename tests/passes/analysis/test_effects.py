import pytest
import torch
import torch.nn.functional as F
from torch import nn

from unjit.passes.analysis.effects import Effects
from unjit.passes.ir import Op


def analysed(program):
    forward = program.root.methods["forward"]
    return Effects(program), forward.body.params, list(forward.walk())


@pytest.mark.parametrize(
    "alias",
    [
        lambda x: x[0].mT,
        lambda x: x.chunk(2)[1],
        lambda x: F.dropout(x, training=False),
        lambda x: x.type_as(x),
        lambda x: torch.einsum("abcd->dcba", x),
        lambda x: x.contiguous(),
    ],
)
def test_a_write_reaches_what_may_be_an_alias(read, alias):
    effects, (x,), ops = analysed(read(lambda x: alias(x).relu_()))
    assert effects.is_written(x)
    assert [op for op in ops if effects.may_write(op, x)] == ops[-1:]


@pytest.mark.parametrize("fresh", [torch.clone, torch.exp, lambda x: F.pad(x, (0, 0)), lambda x: x.softmax(0)])
def test_a_write_does_not_reach_past_a_copy(read, fresh):
    effects, (x,), _ = analysed(read(lambda x: fresh(x).relu_()))
    assert not effects.is_written(x)


def test_a_call_has_the_effects_of_its_callee(read, net):
    model = net(lambda m, x: m.writer(m.reader(x) + x) + m.twin(x), **{
        name: net(body) for name, body in
        {"reader": lambda _, x: x + 1, "writer": lambda _, x: x.add_(1), "twin": lambda _, x: x.add_(1)}.items()
    })  # fmt: skip
    effects, (x,), ops = analysed(read(model))
    calls = [op for op in ops if op.kind == "prim::Call"]
    assert [effects.has_effect(call) for call in calls] == [False, True, True]
    assert [effects.may_write(call, x) for call in calls] == [False, False, True]


def test_a_write_is_followed_through_a_list_and_a_loop(read):
    class Scripted(nn.Module):
        def forward(self, x):
            items = [x + 1]
            for _ in range(3):
                items[-1].add_(1)
                items.append(x)
            return x.size()

    effects, (x,), ops = analysed(read(torch.jit.script(Scripted())))
    assert effects.may_write(next(op for op in ops if op.kind == "prim::Loop"), x)
    assert not effects.is_written(ops[-1].result)


def test_two_inputs_may_be_one_tensor(read):
    effects, (_, y), _ = analysed(read(lambda x, y: x.add_(1) + y, torch.ones(2), torch.ones(2)))
    assert effects.is_written(y)


@pytest.mark.parametrize("training", [True, False])
def test_batch_norm_and_dropout_have_effects_only_in_training(read, net, training):
    def body(m, x):
        return F.dropout(F.batch_norm(x, m.mean, m.var, training=training), training=training)

    program = read(net(body, mean=torch.zeros(3), var=torch.ones(3)))
    effects, _, ops = analysed(program)
    assert [effects.has_effect(op) for op in ops[-2:]] == [training, training]
    assert effects.is_written(program.root.attributes["mean"]) == training


def test_an_unknown_op_may_write_anything(read):
    program = read(lambda x: x.exp().sin())
    first, second = program.root.methods["forward"].walk()
    unknown = Op("custom::op", {"self": first.result}).insert_before(second)
    effects = Effects(program)
    assert effects.is_written(first.result)
    assert effects.may_alias(unknown.result, first.result)
    assert effects.may_write(unknown, second.result)


def test_a_long_chain_of_calls_needs_no_deep_stack(read):
    blocks = nn.Sequential(*(nn.Sequential(nn.ReLU(inplace=True)) for _ in range(400)))
    effects, (x,), _ = analysed(read(nn.Sequential(blocks)))
    assert effects.is_written(x)

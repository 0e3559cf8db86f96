import pytest
import torch
import torch.nn.functional as F
from torch import nn

from unjit.passes.analysis import interpreter
from unjit.passes.analysis.effects import Effects
from unjit.passes.context import Context

X = torch.rand(1, 3, 4, 4)


def facts_of_result(program, examples=((X,),), **options):
    shapes = Context(program, examples, **options).shapes
    (result,) = program.root.methods["forward"].body.results
    return shapes.sizes(result), shapes.dtype(result)


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x.exp()[0], (None, None, None)),
        (lambda x: x.view(-1, 4), (None, 4)),
        (lambda x: x.squeeze(), None),
        (lambda x: x.squeeze(0).exp(), None),
        (lambda x: x.squeeze().reshape(-1).exp(), (None,)),
        (lambda x: F.adaptive_avg_pool2d(x, 1).squeeze(-1), (None, None, 1)),
        (lambda x: (y := x + 1).exp() + y.unsqueeze_(0), None),
    ],
)
def test_given_ranks_prove_others_unless_they_depend_on_sizes(read, function, sizes):
    assert facts_of_result(read(function, X), given="forms")[0] == sizes


@pytest.mark.parametrize(
    ("function", "sizes"),
    [
        (lambda x: x.squeeze().sum(0), (4, 4)),
        (lambda x: x[:, x.sum((0, 2, 3)).argsort()], (1, 3, 4, 4)),
        (lambda x: x[x > 0.5], (None,)),
        (lambda x: x.nonzero().exp(), (None, None)),
        (lambda x: torch.ones(x.argmax()), (None,)),
        (lambda x: x.flatten().repeat_interleave((x * 3).long().flatten()), (None,)),
    ],
)
def test_static_proves_sizes_unless_they_depend_on_data(read, function, sizes):
    assert facts_of_result(read(function, X), given="sizes")[0] == sizes


def test_an_argument_that_is_no_tensor_is_not_given(read):
    class Scripted(nn.Module):
        def forward(self, x, keep: bool):
            return x.sum(0, keep)

    assert facts_of_result(read(torch.jit.script(Scripted())), [(X, True)], given="sizes")[0] is None


def test_an_item_that_is_picked_at_run_time_is_not_given(read):
    class Scripted(nn.Module):
        def forward(self, x, first: int):
            return [x, x[0].long()][first].abs()

    assert facts_of_result(read(torch.jit.script(Scripted())), [(X, 0)], given="sizes") == (None, None)


def test_a_branch_proves_nothing(read):
    class Scripted(nn.Module):
        def forward(self, x):
            return x[0] if bool(x.sum() > 0) else x.long()

    assert facts_of_result(read(torch.jit.script(Scripted())), given="sizes") == (None, None)


@pytest.mark.parametrize("examples", [(), [(torch.ones(2),)]], ids=["none", "rejected"])
def test_without_an_example_that_runs_only_the_ops_teach(read, examples):
    assert facts_of_result(read(lambda x: x.mT.exp(), X), examples) == (None, None)
    assert facts_of_result(read(lambda x: x.mT.reshape(4, -1).double(), X), examples) == ((4, None), torch.float64)


def test_running_the_example_leaves_no_trace(read, net):
    program = read(net(lambda m, x: x.add_(m.count.add_(1)) + torch.rand(1), count=torch.zeros(1)), X)
    count, x, random_state = program.root.attributes["count"].value, X.clone(), torch.get_rng_state()
    before = count.clone()
    (result,) = interpreter.run(program.root.methods["forward"], [x], Effects(program))
    assert result.min() >= before + 1
    assert torch.equal(count, before)
    assert torch.equal(x, X)
    assert torch.equal(torch.get_rng_state(), random_state)

import sys

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from unjit.passes.analysis import interpreter
from unjit.passes.ir.lint import MalformedError, lint
from unjit.passes.pipeline import optimize


def padded_twice(x):
    return F.pad(F.pad(x, (1, 1)), (2, 0))


def test_the_outcome_names_the_passes_that_changed_something(read):
    outcome = optimize(read(padded_twice), level="exact")
    assert (outcome.ops_before, outcome.ops_after, outcome.passes) == (2, 1, {"compose_layout": 1})
    assert not optimize(read(padded_twice), level="exact", skip=["compose_layout"]).passes
    assert not optimize(read(padded_twice), level="none").passes


def test_flat_lets_passes_see_across_modules(rewrite):
    model = nn.Sequential(nn.Sequential(nn.Conv2d(3, 2, 1), nn.ZeroPad2d(1)), nn.Sequential(nn.ZeroPad2d(2)))
    assert rewrite("exact", model).ops.count("pad") == 2
    result = rewrite("exact", model, flat=True)
    assert result.ops == ["conv2d", "pad"]
    assert result.find()[0].args["weight"].path == "0.0.weight"


def test_flat_keeps_the_keys_and_writes_one_forward(converted, imported, net):
    block = net(lambda m, x: x + m.fc(x).tanh(), fc=nn.Linear(4, 4))
    model = net(lambda m, x: m.block(m.block(x)), block=block)
    folder = converted(model, torch.rand(2, 4), flat=True).folder
    assert (folder / "model.py").read_text().count("def forward") == 1
    assert list(imported(folder).load().state_dict()) == ["block.fc.weight", "block.fc.bias"]


def test_static_uses_the_sizes_and_rejects_others(converted, imported, net):
    model = net(lambda _, x, more: x.view(x.size(0) * 2, -1) + more[0] * more[1])
    folder = converted(model, torch.rand(3, 4), [torch.rand(1), torch.rand(2)], static=True).folder
    assert "view(6, -1)" in (folder / "model.py").read_text()
    with pytest.raises(ValueError, match=r"must have the shape \(3, 4\), not \(2, 4\)"):
        imported(folder).load()(torch.rand(2, 4), [torch.rand(1), torch.rand(2)])
    with pytest.raises(ValueError, match=r"\[1\] must have the shape \(2,\), not \(1,\)"):
        imported(folder).load()(torch.rand(3, 4), [torch.rand(1), torch.rand(1)])


def test_static_rejects_another_dtype_or_rank_however_deep_it_lies(converted, imported, net):
    def call(x=None, deep=None, key="b"):
        x, deep = (torch.rand(2, 3) if given is None else given for given in (x, deep))
        return x, (torch.rand(3), [deep]), {"a": torch.rand(3), key: torch.rand(3)}

    model = net(lambda _, x, more, named: x.float()[..., 1:] + (more[0] * more[1][0].float() * named["b"])[..., 1:])
    folder = converted(model, *call(), static=True).folder
    assert "float()" not in (folder / "model.py").read_text()
    for wrong, message in [
        (call(x=torch.ones(2, 3, dtype=torch.uint8)), "must have the dtype torch.float32, not torch.uint8"),
        (call(x=torch.rand(1, 2, 3)), r"must have the shape \(2, 3\), not \(1, 2, 3\)"),
        (call(deep=torch.rand(2, 3).double()), r"\[1\]\[0\] must have the dtype torch.float32, not torch.float64"),
        (call(deep=torch.rand(3)), r"\[1\]\[0\] must have the shape"),
        (call(key="c"), r"must have the items \['a', 'b'\], not \['a', 'c'\]"),
    ]:
        with pytest.raises(ValueError, match=message):
            imported(folder).load()(*wrong)


def test_static_does_not_rely_on_an_input_that_it_leaves_free(read):
    program = read(lambda x: x.float(), torch.ones(2))
    for other in (torch.ones(3), torch.ones(2).long()):
        assert not optimize(program, level="exact", examples=[(torch.ones(2),), (other,)], static=True).passes


def test_by_default_the_example_does_not_run(read, monkeypatch):
    runs = []
    monkeypatch.setattr(interpreter, "run", lambda *args: runs.append(args))
    assert optimize(read(padded_twice), level="exact", examples=[(torch.rand(2, 3, 6, 8),)]).passes
    assert not runs


def test_static_leaves_a_size_that_depends_on_data(rewrite):
    result = rewrite("exact", lambda x: torch.ones(x[x > 0].size(0)), (4, 4), (4, 4), static=True)
    assert "size" in result.ops


def test_static_leaves_an_input_whose_examples_differ(read):
    program = read(lambda x: torch.ones(x.size(0)), torch.ones(2))
    outcome = optimize(program, level="exact", examples=[(torch.ones(2),), (torch.ones(3),)], static=True)
    assert "fix_sizes" not in outcome.passes


def test_the_example_runs_at_most_once(read, monkeypatch):
    runs, run = [], interpreter.run
    monkeypatch.setattr(interpreter, "run", lambda *args: runs.append(run(*args)))
    program = read(lambda x: padded_twice(x * x.sigmoid()).to(torch.float32))
    assert len(optimize(program, level="fast", examples=[(torch.rand(2, 3, 6, 8),)], static=True).passes) >= 3
    assert len(runs) == 1


@pytest.mark.parametrize(
    "step",
    [
        lambda y, x: F.pad(F.pad(y, (1, 1)), (-1, -1)),
        lambda y, x: (y.mT.relu().mT * 0.5 + x).clone().view(x.size(0), -1),
        lambda y, x: (y + x.exp()).relu_() * x.sigmoid(),
    ],
    ids=["pads", "mixed", "writes"],
)
def test_the_work_grows_linearly(read, step):
    def calls_for(length):
        def function(x):
            y = x
            for _ in range(length):
                y = step(y, x)
            return y

        program, calls = read(function, torch.rand(3, 4)), [0]
        sys.setprofile(lambda *_: calls.__setitem__(0, calls[0] + 1))
        try:
            optimize(program, level="fast", examples=[(torch.rand(3, 4),)])
        finally:
            sys.setprofile(None)
        return calls[0]

    calls_for(2)  # fills the caches of schemas
    assert calls_for(80) < 4.4 * calls_for(20)


def test_lint_finds_a_read_before_the_definition(read):
    program = read(lambda x: x.exp().sin())
    first, second = program.root.methods["forward"].walk()
    first.detach().insert_after(second)
    with pytest.raises(MalformedError, match="read where it is not defined"):
        lint(program)

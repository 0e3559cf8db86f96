import copy
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.utils import _pytree as pytree

from tests.passes.reading import program_of
from unjit.converter import runtime
from unjit.passes.analysis import interpreter
from unjit.passes.analysis.effects import Effects
from unjit.passes.context import Context
from unjit.passes.exact.drop_dead_ops import drop_dead_ops
from unjit.passes.exact.recover_scalars import recover_scalars
from unjit.passes.ir import Program
from unjit.passes.ir.lint import lint
from unjit.passes.pipeline import optimize, run_pass
from unjit.passes.pythonic.layout import spell_layouts

EXAMPLE, OTHER = (2, 3, 6, 8), (3, 3, 9, 7)


class Net(nn.Module):
    """`body(self, *args)` as a module with these layers and buffers."""

    def __init__(self, body, **members):
        super().__init__()
        self.body = body
        for name, member in members.items():
            if isinstance(member, (nn.Module, nn.Parameter)):
                setattr(self, name, member)
            else:
                self.register_buffer(name, member)

    def forward(self, *args):
        return self.body(self, *args)


@dataclass
class Rewritten:
    program: Program
    changed: int

    @property
    def ops(self):
        """The kinds in all methods, without their namespace and overload."""
        return [op.kind.partition("::")[2].partition(".")[0] for op in self.find()]

    def find(self, *kinds):
        return [op for method in self.program.methods() for op in method.walk(*kinds)]


def _as_call(given):
    """A tensor, a shape, or a list of those."""
    items = given if isinstance(given, list) else [given]
    return tuple(torch.randn(item) if isinstance(item, tuple) else item for item in items)


def _read(model, example):
    if not isinstance(model, nn.Module):
        function, model = model, Net(lambda _, *args: function(*args))
    if not isinstance(model, torch.jit.ScriptModule):
        model = torch.jit.trace(model.eval(), copy.deepcopy(example), check_trace=False, strict=False)
    return program_of(model.save_to_buffer())


def _run(program, call):
    """All that a caller can see: the results, which of them share memory, and the arguments afterwards."""
    call = copy.deepcopy(call)
    method = program.root.methods["forward"]
    torch.manual_seed(0)
    with torch.no_grad():
        results = interpreter.Interpreter(Effects(program)).call(method, dict(zip(method.keywords, call, strict=False)))
    seen = pytree.tree_leaves([results, call])
    places = [leaf.untyped_storage().data_ptr() for leaf in seen if isinstance(leaf, torch.Tensor) and leaf.numel()]
    return seen, [places.index(place) for place in places]


def _assert_same(got, want, exact):
    assert got[1] == want[1], "other tensors share memory"
    for ours, theirs in zip(got[0], want[0], strict=True):
        if exact:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        else:
            torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-5, equal_nan=True)


def _rewrite(passes, model, example=EXAMPLE, other=OTHER, *, fast=False, static=False, flat=False, fixed_forms=True):
    """Run a pass, several, or a level's, and check the program at two sizes: bit for bit, unless `fast`.

    With `fixed_forms` the inputs' ranks and dtypes count as proven, so that a pass is held back by nothing else.
    """
    calls = [_as_call(example), *([] if other is None else [_as_call(other)])]
    program = _read(model, calls[0])
    fast = fast or passes == "fast"
    context = Context(program, calls[:1], fast=fast, given="sizes" if static else "forms" if fixed_forms else "nothing")
    wanted = [_run(program, call) for call in calls]
    if isinstance(passes, str):
        options = {"static": static, "flat": flat, "fixed_forms": fixed_forms}
        changed = sum(optimize(program, level=passes, examples=calls[:1], **options).passes.values())
    else:
        run_pass(recover_scalars, context)
        run_pass(drop_dead_ops, context)
        changed = [run_pass(each, context) for each in (passes if isinstance(passes, list) else [passes])][-1]
        run_pass(drop_dead_ops, context)
    for lower in (lambda *_: 0, spell_layouts):
        run_pass(lower, Context(program, helpers=runtime))
        lint(program)
        for call, want in zip(calls, wanted, strict=True):
            _assert_same(_run(program, call), want, exact=not fast)
    return Rewritten(program, changed)


@pytest.fixture(scope="session")
def rewrite():
    return _rewrite


@pytest.fixture(scope="session")
def read():
    """The IR of a module or function, traced on the arguments unless it is scripted."""
    return lambda model, *args: _read(model, args or _as_call(EXAMPLE))


@pytest.fixture(scope="session")
def net():
    return Net

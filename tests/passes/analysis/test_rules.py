"""No rule may rule out what torch's kernel does. The calls are those of `op_db`, bent to other ranks and dtypes.

UNJIT_RULES=1000 tries every entry.
"""

import contextlib
import functools
import os
import random
import warnings

import pytest
import torch

from tests.op_coverage.functions import Calls, calls_of
from tests.passes.reading import program_of
from unjit.passes.analysis.effects import Effects
from unjit.passes.analysis.forms.network import Form, Network
from unjit.passes.analysis.forms.site import Site
from unjit.passes.analysis.forms.solver import rules_of
from unjit.passes.analysis.interpreter import Interpreter
from unjit.passes.ir import builtins, leaves, traits

DTYPES = [getattr(torch, name) for name in "bool uint8 int32 int64 half bfloat16 float double cfloat uint16".split()]
ENTRIES = int(os.environ.get("UNJIT_RULES", "40"))
TURNS = 40 if ENTRIES < 100 else 300
BENDS = [
    lambda x: x,
    lambda x: x[None],
    lambda x: x[..., None],
    lambda x: x[None, None],
    lambda x: x[0],
    lambda x: x[..., 0],
    lambda x: x[0, 0],
    lambda x: x.flatten(),
    lambda x: x.flatten()[0],
    lambda x: x.flatten()[:0],
    lambda x: x[:0],
]


def form_of(tensor):
    form = Form()
    if isinstance(tensor, torch.Tensor):
        form.rank.narrow([tensor.dim()])
        form.is_of(tensor.dtype)
    return form


def is_ruled_out(op, args, result):
    """Whether the rules contradict this run of the op."""
    results = [result] if len(op.results) == 1 else list(result)
    forms = [form_of(each[0] if isinstance(each, (list, tuple)) and each else each) for each in results]
    real = [item for arg in args.values() for item in (arg if isinstance(arg, list) else [arg])]
    given = [leaf for arg in op.args.values() for leaf in (arg if type(arg) is tuple else [arg])]
    operands = {leaf: form_of(value) for leaf, value in zip(given, real, strict=False) if leaf in op.operands}
    site = Site(op, Network(), lambda arg: operands.get(arg) or Form(), forms)
    is_empty = any(isinstance(value, torch.Tensor) and not value.numel() for value in real)
    for rule in filter(None, rules_of(op.kind)[: 2 - is_empty]):
        rule(site)
    site.network.solve()
    return not all(form.rank.choices and form.dtype.choices for form in (*forms, *operands.values()))


class Bending(Interpreter):
    """Also runs each op on other ranks and dtypes."""

    def __init__(self, program):
        super().__init__(Effects(program))
        self.chooser, self.runs, self.faults = random.Random(0), 0, set()

    def bent(self, args):
        together, choose = self.chooser.random() < 0.5, self.chooser.choice
        shared = choose(BENDS), choose([None, *DTYPES])

        @functools.cache  # an op may read one tensor twice
        def bend_tensor(tensor):
            reshape, dtype = shared if together else (choose([*BENDS, *BENDS[:1] * 9]), choose([None] * 9 + DTYPES))
            return reshape(tensor).to(dtype or tensor.dtype)

        def bend(arg):
            if isinstance(arg, list):
                return list(map(bend, arg))
            return bend_tensor(arg) if isinstance(arg, torch.Tensor) else arg

        return {name: bend(arg) for name, arg in args.items()}

    def compute(self, op, args):
        has_lists = any(leaf.type.items for leaf in op.operands) or len(leaves(tuple(op.args.values()))) > 40
        is_ruled = any(rules_of(op.kind)) and not builtins.is_builtin(op.kind) and not has_lists
        for turn in range(TURNS if is_ruled and not traits.written_arguments(op.kind) else 0):
            try:
                result = super().compute(op, other := self.bent(args) if turn else args)
            except (RuntimeError, IndexError, ValueError, TypeError):
                continue
            self.runs += 1
            if is_ruled_out(op, other, result):
                shown = torch.utils._pytree.tree_map_only(torch.Tensor, lambda x: (x.dtype, *x.shape), (other, result))
                self.faults.add(f"{op.kind}: {shown}")
        return super().compute(op, args)


@pytest.mark.filterwarnings("ignore")
def test_no_rule_contradicts_a_kernel():
    from torch.testing._internal.common_methods_invocations import op_db

    runs, faults = 0, []
    for info in random.Random(0).sample(op_db, min(ENTRIES, len(op_db))):
        for call in list(calls_of(info))[::2]:
            with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):  # TorchScript cannot hold it
                program = None
                program = program_of(torch.jit.trace(Calls([call]), call.tensors, check_trace=False).save_to_buffer())
            if program:
                forward, bending = program.root.methods["forward"], Bending(program)
                with contextlib.suppress(RuntimeError):
                    bending.call(forward, dict(zip(forward.keywords, call.tensors, strict=True)))
                runs, faults = runs + bending.runs, faults + sorted(bending.faults)[:2]
    assert not faults, "\n".join(faults)
    assert runs > 1000

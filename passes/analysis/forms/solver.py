"""Follow every call, relate the forms around each op, and keep for each value what is possible in any of them.

Facts flow backwards too: a tensor that reaches a convolution has the dtype of its weights, or the source would have
raised. That holds only if the op runs whenever the tensor is made. An op in a branch or a loop, and one whose result
is not needed, gets a copy of each operand's form. Facts flow into that copy, but never back to the operand.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch

from unjit.passes.analysis.effects import LAYOUT, Effects
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.analysis.forms.needed import Needed, always_raises
from unjit.passes.analysis.forms.network import DTYPES, RANKS, Choices, Form, Network
from unjit.passes.analysis.forms.site import Rule, Site
from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Program, Value, builtins, is_literal, traits
from unjit.passes.ir.types import TENSOR
from unjit.passes.ops import Trait, has_trait, record_of

_FROM_NUMBERS = ("aten::tensor", "aten::as_tensor", "prim::NumToTensor")
_TESTS: dict[str, Callable[[Any, Any], bool]] = {
    "aten::__contains__.int_list": operator.contains,
    **{f"aten::{name}.int": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}


class Possible(NamedTuple):
    ranks: Choices = RANKS
    dtypes: Choices = DTYPES

    def or_else(self, other: Possible) -> Possible:
        return self if self == other else Possible(self.ranks | other.ranks, self.dtypes | other.dtypes)


@dataclass
class _Alike:
    """A list whose items all have one form, as those of `split` do."""

    form: Form


_Entry: TypeAlias = Form | _Alike | tuple["_Entry", ...] | None


@dataclass
class _Scope:
    outer: _Scope | None = None
    entries: dict[Value, _Entry] = field(default_factory=dict)


def possible_forms(program: Program, effects: Effects) -> dict[Value, Possible]:
    solver = _Solver(effects)
    for method in program.entries():
        solver.visit(method.body, [None] * len(method.body.params), (True,) * len(method.body.results), _Scope())
    solver.network.solve()
    found: dict[Value, Possible] = {}
    for value, form in solver.forms:
        # The sets are empty if the code always raises.
        possible = Possible(form.rank.choices or RANKS, form.dtype.choices or DTYPES)
        found[value] = found[value].or_else(possible) if value in found else possible
    return found


class _Solver:
    def __init__(self, effects: Effects) -> None:
        self.effects = effects
        self.needed = Needed()
        self.network = Network()
        self.forms: list[tuple[Value, Form]] = []

    def define(self, value: Value, entry: _Entry, scope: _Scope) -> None:
        if value.type == TENSOR and not isinstance(entry, Form):
            entry = Form()
        if isinstance(entry, Form):
            if self.effects.is_reshaped(value):
                entry = None
            elif value.rank is not None:
                entry.rank.narrow([value.rank])
            if entry and value.dtype:
                entry.is_of(value.dtype)
            self.forms.append((value, entry or Form()))
        elif self.effects.is_reshaped(value) or (value.type.name == "list" and self.effects.is_written(value)):
            entry = None
        scope.entries[value] = entry

    def entry(self, arg: Arg, scope: _Scope) -> _Entry:
        if type(arg) is tuple:
            return tuple(self.entry(item, scope) for item in arg)
        if isinstance(arg, Attribute) and isinstance(arg.value, torch.Tensor) and not self.effects.is_reshaped(arg):
            form = Form()
            form.rank.narrow([arg.value.dim()])
            form.is_of(arg.value.dtype)
            return form
        if not isinstance(arg, Value):
            return None
        if arg not in scope.entries and scope.outer:
            scope.entries[arg] = self.one_of([self.entry(arg, scope.outer)])
        return scope.entries.get(arg)

    def form(self, arg: Arg, scope: _Scope) -> Form:
        return entry if isinstance(entry := self.entry(arg, scope), Form) else Form()

    def one_of(self, entries: Sequence[Any]) -> _Entry:
        if all(isinstance(entry, Form) for entry in entries):
            form = Form()
            self.network.one_of(form.rank, *(entry.rank for entry in entries))
            self.network.one_of(form.dtype, *(entry.dtype for entry in entries))
            return form
        if all(isinstance(entry, _Alike) for entry in entries):
            return _Alike(self.one_of([entry.form for entry in entries]))  # type: ignore[arg-type]
        if all(type(entry) is tuple and len(entry) == len(entries[0]) for entry in entries):
            return tuple(map(self.one_of, zip(*entries, strict=True)))
        return None

    def visit(self, block: Block, given: Sequence[_Entry], wanted: tuple[bool, ...], scope: _Scope) -> list[_Entry]:
        needs = self.needed.of(block, wanted)
        for param, entry in zip(block.params, given, strict=True):
            self.define(param, entry, scope)
        for op in block.ops:
            read = tuple(result in needs.values for result in op.results)
            if isinstance(op.callee, Method):
                args = [self.entry(op.args.get(name), scope) for name in op.callee.keywords]
                entries = self.visit(op.callee.body, args, read, _Scope())
            elif op.blocks:
                entries = self.nested(op, read, scope)
            else:
                entries = self.step(op, scope, scope if op in needs.ops else _Scope(scope))
            for result, entry in zip(op.results, entries, strict=True):
                self.define(result, entry, scope)
        return [self.entry(result, scope) for result in block.results]

    def nested(self, op: Op, wanted: tuple[bool, ...], scope: _Scope) -> list[_Entry]:
        if op.kind == "prim::Loop":
            (body,) = op.blocks
            self.visit(body, [None] * len(body.params), (False, *wanted), _Scope(scope))
            return [None] * len(op.results)
        ending = [block for block in op.blocks if not always_raises(block)]
        outcomes = []
        for block in op.blocks:
            inner = scope if ending == [block] else _Scope(scope)
            for tensor, axes in _ranks_if(op.args.get("condition"), block is op.blocks[0]):
                self.form(tensor, inner).rank.narrow(axes)
            entries = self.visit(block, [None] * len(block.params), wanted, inner)
            if block in ending:
                outcomes.append(entries)
        if len(outcomes) == 2:
            return [self.one_of(pair) for pair in zip(*outcomes, strict=True)]
        return outcomes[0] if outcomes else [None] * len(op.results)

    def step(self, op: Op, own: _Scope, scope: _Scope) -> list[_Entry]:
        """Apply the op's rules. `scope` is `own` if the op certainly runs, and otherwise a scope of one-way copies."""
        args = list(op.args.values())
        if op.kind in ("prim::TupleConstruct", "prim::ListConstruct"):
            return [self.entry(args[0], own)]
        if op.kind == "prim::Unpack":
            if (tensor := _measured(args[0])) is not None:
                self.form(tensor, scope).rank.narrow([len(op.results)])
            return self.items(self.entry(args[0], own), range(len(op.results)))
        if op.kind in ("prim::TupleIndex", "aten::__getitem__.t"):
            return self.items(self.entry(args[0], own), [args[1]])
        results = [Form() for _ in op.results]
        site = Site(op, self.network, lambda arg: self.form(arg, scope), results)
        if op.kind == LAYOUT or (traits.written_arguments(op.kind) == ("self",) and len(results) == 1):
            self.network.same(site.result.rank, site.source.rank)
            self.network.same(site.result.dtype, site.source.dtype)
        elif results and not traits.written_arguments(op.kind) and _takes_tensors(op):
            for rule in filter(None, rules_of(op.kind)):
                rule(site)
        return [
            form if result.type == TENSOR else _Alike(form) if _is_split(op) else None
            for result, form in zip(op.results, results, strict=True)
        ]

    @staticmethod
    def items(container: _Entry, indices: Sequence[Arg]) -> list[_Entry]:
        if isinstance(container, _Alike):
            return [container.form] * len(indices)
        known = container if isinstance(container, tuple) else ()
        return [known[at] if type(at) is int and -len(known) <= at < len(known) else None for at in indices]


def rules_of(kind: str) -> tuple[Rule | None, Rule | None]:
    """The op's rank rule and its dtype rule."""
    record = record_of(kind)
    rank = record.rank or (ranks.broadcast if traits.has_tag(kind, torch.Tag.pointwise) else None)
    return rank, record.dtype and partial(dtypes.unless_asked, record.dtype)


def _takes_tensors(op: Op) -> bool:
    """Whether the op takes tensors or makes one from a number. Built-ins can share a name with tensor ops."""
    return not builtins.is_builtin(op.kind) or traits.base_of(op.kind) in _FROM_NUMBERS


def _is_split(op: Op) -> bool:
    return has_trait(op.kind, Trait.GIVES_PIECES) and _takes_tensors(op)


def _measured(sizes: Arg) -> Arg:
    """The tensor whose sizes these are, if the list has no other reader, which could change it."""
    is_shape = isinstance(sizes, Value) and sizes.only_user and sizes.comes_from("aten::size", "prim::shape")
    return sizes.op.operands[0] if is_shape else None


def _ranks_if(condition: Arg, holds: bool) -> Iterator[tuple[Arg, list[int]]]:
    """What a test such as `x.dim() == 4` says of a tensor."""
    test = condition.op if isinstance(condition, Value) else None
    if test and test.kind == "aten::__not__":
        yield from _ranks_if(test.args["self"], not holds)
    elif test and test.kind in _TESTS and len(test.operands) == 1:
        (count,) = test.operands
        if not (isinstance(count, Value) and count.op and count.op.operands):
            return
        tensor = count.op.operands[0] if count.comes_from("aten::dim") else None
        if count.comes_from("aten::len.t"):
            tensor = _measured(count.op.operands[0])
        if tensor is not None and all(arg is count or is_literal(arg) for arg in test.args.values()):
            answers = {r: _TESTS[test.kind](*(r if arg is count else arg for arg in test.args.values())) for r in RANKS}
            yield tensor, [rank for rank, answer in answers.items() if answer == holds]

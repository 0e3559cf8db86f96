"""What is proven about the sizes, ranks and dtypes of tensors, kept apart from what one example showed.

A fact holds on every call that the source accepts. Either it follows from the ops (`forms`, `shape_rules`), or it was
observed on the example and depends only on what is `Given` about the inputs. For a TorchScript model nothing is given,
unless the output rejects inputs that differ from the example. The example runs at most once, and only if something is
given or an observation is asked for.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property, reduce
from typing import Any, Literal, TypeAlias

import torch

from unjit.passes.analysis import interpreter
from unjit.passes.analysis.effects import LAYOUT, Effects
from unjit.passes.analysis.forms.network import DTYPES, UNUSUAL, Choices
from unjit.passes.analysis.forms.solver import Possible, possible_forms
from unjit.passes.analysis.shape_rules import Fact, FactOf, Sizes, pointwise
from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Program, Value, builtins, leaves, traits
from unjit.passes.ir.traits import names
from unjit.passes.ir.types import INT, TENSOR, Type
from unjit.passes.ops import Trait, has_trait, is_uneven, record_of

# What later calls share with the examples: the ranks and dtypes of the inputs, or their sizes too.
Given: TypeAlias = Literal["nothing", "forms", "sizes"]
# A tensor's (shape, dtype), or for a container its (key, outline) pairs.
Outline: TypeAlias = tuple[Any, ...]

_MOVE_ONLY = frozenset({"prim::Unpack", "prim::TupleConstruct", "prim::ListConstruct", "prim::DictConstruct"})


@dataclass(frozen=True, slots=True)
class Observation:
    """A tensor as the example showed it."""

    sizes: tuple[int, ...]
    dtype: torch.dtype
    strides: tuple[int, ...] | None  # None for a sparse tensor

    def is_contiguous(self) -> bool:
        return self._is_dense_in(range(len(self.sizes)))

    def is_channels_last(self) -> bool:
        return len(self.sizes) in (4, 5) and self._is_dense_in([0, *range(2, len(self.sizes)), 1])

    def _is_dense_in(self, order: Sequence[int]) -> bool:
        expected = 1
        for axis in reversed(order):
            if self.strides is None or (self.sizes[axis] > 1 and self.strides[axis] != expected):
                return False
            expected *= self.sizes[axis]
        return True


def infer(op: Op, fact_of: FactOf) -> Fact:
    """The sizes of the op's one result."""
    rule = None if builtins.is_builtin(op.kind) else record_of(op.kind, or_its_twin=True).sizes
    if rule is None and traits.has_tag(op.kind, torch.Tag.pointwise):
        rule = pointwise
    sizes, _, width = rule(op, fact_of) if rule else Fact()
    return Fact(sizes, width=(sizes and sizes[-1]) or width)


class _Fixed(IntFlag):
    """Which properties of a value are the same on every call. For a container, they apply to all its items."""

    NOTHING = 0
    DTYPE = 1
    RANK = 2
    SIZES = 4
    CONTENT = 8
    FORM = DTYPE | RANK
    SHAPE = FORM | SIZES
    ALL = SHAPE | CONTENT


class Shapes:
    """Facts about values and attributes. A value created after the first query has none until `inherit` is called."""

    def __init__(
        self,
        program: Program,
        examples: Sequence[tuple[Any, ...]],
        effects: Callable[[], Effects],
        *,
        given: Given,
        keeps_classes: bool,
    ) -> None:
        self._program = program
        self._examples = examples
        self._effects = effects
        self._given = given
        self._keeps_classes = keeps_classes

    def sizes(self, arg: Arg) -> Sizes | None:
        """One entry per axis, None where the size may vary."""
        return self._fact(arg).sizes

    def width(self, arg: Arg) -> int | None:
        """The size of the last axis."""
        return self._fact(arg).width

    def rank(self, arg: Arg) -> int | None:
        sizes = self.sizes(arg)
        return None if sizes is None else len(sizes)

    def dtype(self, arg: Arg) -> torch.dtype | None:
        return self._fact(arg).dtype

    def ranks(self, arg: Arg) -> Choices:
        """All ranks that the tensor can have."""
        rank = self.rank(arg)
        return self._possible(arg).ranks if rank is None else frozenset({rank})

    def dtypes(self, arg: Arg) -> Choices:
        """All dtypes that the tensor can have, with the rare ones represented by `UNUSUAL`."""
        dtype = self.dtype(arg)
        return self._possible(arg).dtypes if dtype is None else frozenset({dtype if dtype in DTYPES else UNUSUAL})

    def observed(self, value: Value) -> Observation | None:
        """The tensor as seen on the example. This is no proof, so use it only to choose between equivalent results."""
        return self._observations.get(value)

    def inherit(self, new: Value, old: Arg) -> None:
        """Note that a new value has the sizes and dtype of an old one."""
        if "_facts" in vars(self):
            self._facts[new], self._forms[new] = self._fact(old), self._possible(old)
        if "_observations" in vars(self) and isinstance(old, Value):
            self._observations[new] = self.observed(old)

    def mark_ranks(self) -> None:
        """Store the proven ranks in the values, so that they survive the removal of the ops that proved them."""
        kinds = (*traits.SPELLED_BY_RANK, LAYOUT)
        if self._given == "nothing" and not any(any(method.walk(*kinds)) for method in self._program.methods()):
            return  # no op would print better with a known rank, so skip the proofs
        for value, fact in self._facts.items():
            value.rank = len(fact.sizes) if fact.sizes is not None and value.type == TENSOR else None

    @cached_property
    def fixed_inputs(self) -> dict[int, Outline]:
        """If sizes are given, the arguments of `forward` that are alike in all examples, by position."""
        forward = self._program.root.methods.get("forward")
        if self._given != "sizes" or forward is None:
            return {}
        found = [
            {_outline(arg) for arg in args} if _holds_only_tensors(param.type) else set()
            for param, *args in zip(forward.body.params, *self._examples, strict=False)
        ]
        return {index: outlines.pop() for index, outlines in enumerate(found) if len(outlines) == 1}

    def _possible(self, arg: Arg) -> Possible:
        return self._forms.get(arg, Possible()) if isinstance(arg, Value) and arg.type == TENSOR else Possible()

    def _fact(self, arg: Arg) -> Fact:
        if isinstance(arg, Attribute):
            return _stored_fact(arg, self._effects())
        return self._facts.get(arg, Fact()) if isinstance(arg, Value) and arg.type == TENSOR else Fact()

    @cached_property
    def _forms(self) -> dict[Value, Possible]:
        return possible_forms(self._program, self._effects())

    @cached_property
    def _facts(self) -> dict[Value, Fact]:
        forward = self._program.root.methods.get("forward")
        params = forward.body.params if forward else []
        given = {param: fixed for index, param in enumerate(params) if (fixed := self._given_of(index, param))}
        prover = _Prover(self._forms, self._observations if given else {}, self._effects())
        for method in self._program.entries():
            for param in method.body.params:
                prover.note(param, given.get(param, _Fixed.NOTHING), Fact())
            prover.visit(method.body)
        for twins in self._program.twins() if self._keeps_classes else ():
            _level(twins, prover.facts, self._forms)
        return prover.facts

    def _given_of(self, index: int, param: Value) -> _Fixed:
        if index in self.fixed_inputs:
            return _Fixed.SHAPE
        if not _holds_only_tensors(param.type):
            return _Fixed.NOTHING
        if self._given == "forms":
            return _Fixed.FORM
        return _Fixed.DTYPE if self._program.checks_inputs else _Fixed.NOTHING  # a declared rank is in the program

    @cached_property
    def _observations(self) -> dict[Value, Observation | None]:
        seen: dict[Value, Observation | None] = {}

        def watch(value: Value, found: Any) -> None:
            if isinstance(found, torch.Tensor) and not found.is_nested:
                strides = found.stride() if found.layout == torch.strided else None
                observation = Observation(tuple(found.shape), found.dtype, strides)
                earlier = seen.setdefault(value, observation)
                if earlier is not None and (earlier.sizes, earlier.dtype) != (observation.sizes, observation.dtype):
                    seen[value] = None

        if not self._examples or "forward" not in self._program.root.methods:
            return {}
        try:
            interpreter.run(self._program.root.methods["forward"], self._examples[0], self._effects(), watch)
        except Exception:  # the verifier reports a failing example; here it just gives no observations
            return {}
        return seen


def _level(twins: Sequence[Value], facts: dict[Value, Fact], forms: dict[Value, Possible]) -> None:
    """Drop a fact for all instances of a class if one lacks it, so that they are rewritten alike and stay one class."""
    known = [facts.get(value, Fact()) for value in twins]
    has_ranks, has_dtypes = (all(part is not None for part in parts) for parts in list(zip(*known, strict=True))[:2])
    if twins[0].type != TENSOR or (has_ranks and has_dtypes):
        return
    possible = reduce(Possible.or_else, (forms.get(value, Possible()) for value in twins))
    for value, fact in zip(twins, known, strict=True):
        facts[value] = Fact(fact.sizes if has_ranks else None, fact.dtype if has_dtypes else None, fact.width)
        forms[value] = possible


def _holds_only_tensors(type: Type) -> bool:
    items = type.items[1:] if type.name == "dict" else type.items
    return type == TENSOR or (type.name in ("list", "tuple", "dict") and all(map(_holds_only_tensors, items)))


def _outline(arg: Any) -> Outline:
    if isinstance(arg, torch.Tensor):
        return tuple(arg.shape), arg.dtype
    return tuple((key, _outline(item)) for key, item in (arg.items() if isinstance(arg, dict) else enumerate(arg)))


def _stored_fact(attribute: Attribute, effects: Effects) -> Fact:
    if not isinstance(attribute.value, torch.Tensor) or effects.is_reshaped(attribute):
        return Fact()
    return _completed(Fact(tuple(attribute.value.shape), attribute.value.dtype), Possible())


def _common(first: Fact, second: Fact) -> Fact:
    sizes = None
    if first.sizes is not None and second.sizes is not None and len(first.sizes) == len(second.sizes):
        sizes = tuple(a if a == b else None for a, b in zip(first.sizes, second.sizes, strict=True))
    dtype = first.dtype if first.dtype == second.dtype else None
    return Fact(sizes, dtype, first.width if first.width == second.width else None)


def _completed(fact: Fact, possible: Possible) -> Fact:
    sizes, dtype, width = fact
    if sizes is None and len(possible.ranks) == 1:
        sizes = (None,) * min(possible.ranks)
    if dtype is None and len(possible.dtypes) == 1 and UNUSUAL not in possible.dtypes:
        (dtype,) = possible.dtypes
    return Fact(sizes, dtype, (sizes and sizes[-1]) or width)


class _Prover:
    """Follows every call, and keeps for each value what holds in all of them."""

    def __init__(
        self, forms: dict[Value, Possible], observations: dict[Value, Observation | None], effects: Effects
    ) -> None:
        self.forms = forms
        self.observations = observations
        self.effects = effects
        self.facts: dict[Value, Fact] = {}
        self.current: dict[Value, tuple[_Fixed, Fact]] = {}

    def state(self, arg: Arg) -> tuple[_Fixed, Fact]:
        if isinstance(arg, Value):
            return self.current[arg]
        if not isinstance(arg, Attribute):
            return (_Fixed.NOTHING if type(arg) is tuple else _Fixed.ALL), Fact()
        fact = _stored_fact(arg, self.effects)
        if arg.role in ("constant", "plain") and not self.effects.is_written(arg):
            return _Fixed.ALL, fact
        return (_Fixed.NOTHING if fact.sizes is None else _Fixed.SHAPE), fact

    def note(self, value: Value, fixed: _Fixed, fact: Fact) -> None:
        if self.effects.is_written(value):
            if value.type != TENSOR or self.effects.is_reshaped(value):
                fixed, fact = _Fixed.NOTHING, Fact()
            fixed &= _Fixed.SHAPE
        possible = self.forms.get(value, Possible()) if value.type == TENSOR else Possible()
        fact = _completed(fact, possible)
        if seen := self.observations.get(value):
            if fact.sizes is not None:
                fixed |= _Fixed.RANK
            if fact.dtype is not None:
                fixed |= _Fixed.DTYPE
            if seen.strides is None:  # the sizes of a sparse tensor's parts depend on its data
                fixed &= _Fixed.FORM
            ranked = (None,) * len(seen.sizes) if fact.sizes is None and _Fixed.RANK in fixed else fact.sizes
            sizes, dtype = (
                seen.sizes if _Fixed.SIZES in fixed else ranked,
                seen.dtype if _Fixed.DTYPE in fixed else None,
            )
            fact = _completed(Fact(sizes, dtype, fact.width), possible)
        self.current[value] = fixed, fact
        self.facts[value] = _common(self.facts[value], fact) if value in self.facts else fact

    def visit(self, block: Block) -> None:
        for op in block.ops:
            if isinstance(op.callee, Method):
                body = op.callee.body
                for name, param in zip(op.callee.keywords, body.params, strict=True):
                    self.note(param, *self.state(op.args.get(name, ())))
                self.visit(body)
                states = [self.state(result) for result in body.results]
            elif op.blocks:
                for inner in op.blocks:
                    for param in inner.params:
                        self.note(param, _Fixed.NOTHING, Fact())
                    self.visit(inner)
                states = []
            else:
                is_tensor = len(op.results) == 1 and op.result.type == TENSOR and traits.is_dispatched(op.kind)
                fact = infer(op, lambda arg: self.state(arg)[1]) if is_tensor else Fact()
                states = [(self.fixed_by(op) if self.observations else _Fixed.NOTHING, fact)] * len(op.results)
            for index, result in enumerate(op.results):
                self.note(result, *(states[index] if index < len(states) else (_Fixed.NOTHING, Fact())))

    def fixed_by(self, op: Op) -> _Fixed:
        base, operands = traits.base_of(op.kind), op.operands
        fixed = _Fixed.ALL
        for operand in operands:
            fixed &= self.state(operand)[0]
        if op.kind in _MOVE_ONLY or op.kind == LAYOUT:
            return fixed
        if op.kind == "prim::GetAttr" or not (traits.is_trusted(op.kind) or op.kind == "prim::CallLayer"):
            return _Fixed.NOTHING
        if traits.is_size_query(op.kind):
            if _Fixed.SIZES in fixed or (base == "aten::dim" and _Fixed.RANK in fixed):
                return _Fixed.ALL
            return _Fixed.FORM if _Fixed.RANK in fixed or op.result.type == INT else _Fixed.DTYPE
        if op.kind in ("prim::device", "prim::dtype"):
            return _Fixed.ALL if op.kind == "prim::device" or _Fixed.DTYPE in fixed else _Fixed.NOTHING
        if self.effects.has_effect(op) or "empty" in base:
            fixed &= _Fixed.SHAPE
        if _Fixed.CONTENT not in fixed and (self.sizes_depend_on_data(op) or not self.makes_tensors(op)):
            fixed &= _Fixed.FORM
        if self.picks_at_run_time(op):
            return _Fixed.NOTHING
        if (base == "aten::squeeze" and _Fixed.SIZES not in fixed) or self.rank_is_in_doubt(op, fixed):
            fixed &= _Fixed.DTYPE
        return fixed & ~_Fixed.DTYPE if self.dtype_is_in_doubt(op, fixed) else fixed

    def varies(self, arg: Arg) -> bool:
        return any(_Fixed.CONTENT not in self.state(leaf)[0] for leaf in leaves(arg))

    def picks_at_run_time(self, op: Op) -> bool:
        """Whether the op may pick other items of a container on another call. A dict's order depends on the caller."""
        subject, *others = [*op.args.values(), None]
        if not builtins.is_builtin(op.kind) or not getattr(subject, "type", TENSOR).items:
            return False
        in_order = traits.base_of(op.kind) in names("keys values items popitem")
        return in_order or any(
            self.varies(arg) for arg in others if getattr(arg, "type", TENSOR).name in ("int", "str")
        )

    def rank_is_in_doubt(self, op: Op, fixed: _Fixed) -> bool:
        """Whether the rank may vary: an index may be a mask, or an argument such as `keepdim` may change."""
        if traits.base_of(op.kind) == "aten::index" and _Fixed.DTYPE not in fixed:
            return True
        return any(
            self.varies(op.args.get(name)) for name in ("keepdim", "start_dim", "end_dim", "equation", "reduction")
        )

    @staticmethod
    def makes_tensors(op: Op) -> bool:
        return all("Tensor" in str(result.type) for result in op.results)

    def sizes_depend_on_data(self, op: Op) -> bool:
        base = traits.base_of(op.kind)
        varying = [
            self.state(operand)[1].dtype for operand in op.operands if _Fixed.CONTENT not in self.state(operand)[0]
        ]
        if op.kind == "aten::index.Tensor":
            return any(dtype in (None, torch.bool, torch.uint8) for dtype in varying)
        if is_uneven(op.kind):
            return True
        if (
            has_trait(op.kind, Trait.TAKES_INTEGERS_AS_DATA)
            or traits.has_tag(op.kind, torch.Tag.pointwise)
            or len(op.operands) == 1
        ):
            return base in names("one_hot repeat_interleave")
        return any(dtype is not None and not dtype.is_floating_point and not dtype.is_complex for dtype in varying)

    def dtype_is_in_doubt(self, op: Op, fixed: _Fixed) -> bool:
        """Whether the dtype may vary. A 0-d tensor promotes differently from both an n-d tensor and a number."""
        facts = [self.state(operand)[1] for operand in op.operands if operand.type == TENSOR]
        dtypes = {fact.dtype for fact in facts}
        if len(dtypes) < 2:
            return False
        seen = self.observations.get(op.results[0]) if op.results else None
        with_axes = {fact.dtype for fact in facts if fact.sizes != ()}
        follows_scalar = seen is not None and seen.dtype in dtypes - with_axes
        return _Fixed.RANK not in fixed or follows_scalar

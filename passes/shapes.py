"""What is proven about the sizes and dtypes of tensors, kept apart from what one example showed.

A fact is proven in one of two ways: it follows from the op's arguments (`shape_rules`), or it was
observed and depends only on what is given. In a traced program the ranks and dtypes of the inputs
are given, and in a static one their sizes too. The example runs once, when the first fact is needed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntFlag
from functools import cached_property
from typing import Any

import torch

from passes import interpreter, traits
from passes.effects import LAYOUT, Effects
from passes.ir import Arg, Attribute, Block, Method, Op, Program, Value
from passes.shape_rules import Fact, Sizes, infer
from passes.traits import names
from passes.types import TENSOR

_SIZES_DEPEND_ON_DATA = names("argwhere nonzero_numpy unique_dim unique_consecutive _unique _unique2") | {"aten::where"}
# An integer tensor may hold sizes, counts or a mask. For these ops, as for pointwise ones and views, it does not.
_TAKE_INTEGERS_AS_DATA = names(
    """embedding gather index_select scatter cat stack cumsum sum to type_as where masked_fill pad repeat rsub __and__
    __or__ zeros_like ones_like full_like new_zeros new_ones new_full scaled_dot_product_attention"""
)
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


class _Fixed(IntFlag):
    """What about a value is the same on every call. For a container, this is said of all its items."""

    NOTHING = 0
    DTYPE = 1
    RANK = 2
    SIZES = 4
    CONTENT = 8
    FORM = DTYPE | RANK
    SHAPE = FORM | SIZES
    ALL = SHAPE | CONTENT


class Shapes:
    """Facts about values and attributes. A value made after the first question has none until it inherits them."""

    def __init__(
        self, program: Program, examples: Sequence[tuple[Any, ...]], effects: Callable[[], Effects], *, static: bool
    ) -> None:
        self._program = program
        self._examples = examples
        self._effects = effects
        self._static = static

    def sizes(self, arg: Arg) -> Sizes | None:
        """One entry per axis, None where the size may vary."""
        return self._fact(arg).sizes

    def rank(self, arg: Arg) -> int | None:
        sizes = self.sizes(arg)
        return None if sizes is None else len(sizes)

    def dtype(self, arg: Arg) -> torch.dtype | None:
        return self._fact(arg).dtype

    def observed(self, value: Value) -> Observation | None:
        """Not proven: it may guide a choice between equal results, and nothing else."""
        return self._observations.get(value)

    def inherit(self, new: Value, old: Arg) -> None:
        """Note that a new value has the sizes and dtype of an old one."""
        if "_facts" in vars(self):
            self._facts[new] = self._fact(old)
        if "_observations" in vars(self) and isinstance(old, Value):
            self._observations[new] = self.observed(old)

    @cached_property
    def fixed_inputs(self) -> dict[int, tuple[Any, ...]]:
        """In a static program, the arguments of `forward` that have one shape in all examples, by position."""
        forward = self._program.root.methods.get("forward")
        if not self._static or forward is None:
            return {}
        shapes = (
            {_shape_of(p, arg) for arg in args} for p, *args in zip(forward.body.params, *self._examples, strict=False)
        )
        return {
            index: shape
            for index, found in enumerate(shapes)
            if len(found) == 1
            for shape in found
            if shape is not None
        }

    def _fact(self, arg: Arg) -> Fact:
        if isinstance(arg, Attribute):
            return _stored_fact(arg, self._effects())
        return self._facts.get(arg, Fact()) if isinstance(arg, Value) and arg.type == TENSOR else Fact()

    @cached_property
    def _facts(self) -> dict[Value, Fact]:
        usual = _Fixed.FORM if self._program.traced else _Fixed.NOTHING
        prover = _Prover(self._observations if usual or self.fixed_inputs else {}, self._effects())
        for name, method in self._program.root.methods.items():
            for index, param in enumerate(method.body.params):
                given = _Fixed.SHAPE if index in self.fixed_inputs else usual
                is_given = name == "forward" and "Tensor" in str(param.type)
                prover.note(param, given if is_given else _Fixed.NOTHING, Fact())
            prover.visit(method.body)
        return prover.facts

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
        except Exception:  # the verifier reports an example that does not run; here it only teaches nothing
            return {}
        return seen


def _shape_of(param: Value, arg: Any) -> tuple[Any, ...] | None:
    """The shape of a tensor, or pairs of a key and a shape for a container of tensors."""
    if param.type == TENSOR:
        return tuple(arg.shape) if isinstance(arg, torch.Tensor) else None
    if param.type.name not in ("list", "tuple", "dict"):
        return None
    items = list(arg.items() if isinstance(arg, dict) else enumerate(arg))
    is_flat = all(isinstance(item, torch.Tensor) for _, item in items)
    return tuple((key, tuple(item.shape)) for key, item in items) if is_flat else None


def _stored_fact(attribute: Attribute, effects: Effects) -> Fact:
    if not isinstance(attribute.value, torch.Tensor) or effects.is_reshaped(attribute):
        return Fact()
    return Fact(tuple(attribute.value.shape), attribute.value.dtype)


def _common(first: Fact, second: Fact) -> Fact:
    sizes = None
    if first.sizes is not None and second.sizes is not None and len(first.sizes) == len(second.sizes):
        sizes = tuple(a if a == b else None for a, b in zip(first.sizes, second.sizes, strict=True))
    return Fact(sizes, first.dtype if first.dtype == second.dtype else None)


class _Prover:
    """Follows every call, and keeps for each value what holds in all of them."""

    def __init__(self, observations: dict[Value, Observation | None], effects: Effects) -> None:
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
        if seen := self.observations.get(value):
            if fact.sizes is not None:
                fixed |= _Fixed.RANK
            if fact.dtype is not None:
                fixed |= _Fixed.DTYPE
            if seen.strides is None:  # the sizes of a sparse tensor's parts depend on its data
                fixed &= _Fixed.FORM
            ranked = (None,) * len(seen.sizes) if fact.sizes is None and _Fixed.RANK in fixed else fact.sizes
            fact = Fact(seen.sizes if _Fixed.SIZES in fixed else ranked, seen.dtype if _Fixed.DTYPE in fixed else None)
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
                states = [(self.fixed_by(op), fact)] * len(op.results)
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
            return _Fixed.ALL if _Fixed.SIZES in fixed else _Fixed.FORM if base != "aten::dim" else fixed & _Fixed.FORM
        if op.kind in ("prim::device", "prim::dtype"):
            return _Fixed.ALL if op.kind == "prim::device" or _Fixed.DTYPE in fixed else _Fixed.NOTHING
        if self.effects.has_effect(op) or "empty" in base:
            fixed &= _Fixed.SHAPE
        if _Fixed.CONTENT not in fixed and (self.sizes_depend_on_data(op) or not self.makes_tensors(op)):
            fixed &= _Fixed.FORM
        if base == "aten::squeeze" and _Fixed.SIZES not in fixed:
            fixed &= _Fixed.DTYPE
        return fixed & ~_Fixed.DTYPE if self.dtype_is_in_doubt(op, fixed) else fixed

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
        if op.kind in _SIZES_DEPEND_ON_DATA or traits.has_tag(op.kind, torch.Tag.dynamic_output_shape):
            return True
        if base in _TAKE_INTEGERS_AS_DATA or traits.has_tag(op.kind, torch.Tag.pointwise) or len(op.operands) == 1:
            return base in names("one_hot repeat_interleave")
        return any(dtype is not None and not dtype.is_floating_point and not dtype.is_complex for dtype in varying)

    def dtype_is_in_doubt(self, op: Op, fixed: _Fixed) -> bool:
        """A 0-d tensor promotes unlike one with axes, and unlike the Python number that it may stand for."""
        facts = [self.state(operand)[1] for operand in op.operands if operand.type == TENSOR]
        dtypes = {fact.dtype for fact in facts}
        if len(dtypes) < 2:
            return False
        seen = self.observations.get(op.results[0]) if op.results else None
        with_axes = {fact.dtype for fact in facts if fact.sizes != ()}
        follows_scalar = seen is not None and seen.dtype in dtypes - with_axes
        return _Fixed.RANK not in fixed or follows_scalar

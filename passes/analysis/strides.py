"""Finds which tensors' strides can affect the results, and which tensors are known to be dense in memory.

Strides decide whether `view` works and `reshape` copies, and the last bits of sums, of `sigmoid` and of a dropout mask.
"""

from __future__ import annotations

from enum import IntEnum

import torch

from unjit.passes.analysis.effects import LAYOUT
from unjit.passes.analysis.forms.network import COMPLEX, WHOLE
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Block, Method, Op, Value, traits
from unjit.passes.ops import Trait, has_trait

IMAGE_RANKS = frozenset({4, 5})  # those at which a tensor has a memory format

_MOVES = (LAYOUT, "prim::TupleConstruct", "prim::ListConstruct", "prim::DictConstruct")


class Demand(IntEnum):
    NONE = 0
    RETURNED = 1  # only the model's caller sees the strides, in this tensor or in one made from it
    OBSERVED = 2


def ignores_strides(op: Op, context: Context) -> bool:
    """Whether the values of the op's results are the same whatever the strides of its arguments."""
    base = traits.base_of(op.kind)
    if has_trait(op.kind, Trait.ROUNDS_ONCE):
        # Some kernels fuse a scaled sum or a complex product and others do not, so the rounding can differ.
        is_one_rounding = context.shapes.dtypes(op.results[0]) <= WHOLE | {torch.float32, torch.float64}
        return is_one_rounding and op.args.get("alpha", 1) == 1 and op.args.get("rounding_mode") is None
    if base == "aten::abs":
        return context.shapes.dtypes(op.args["self"]).isdisjoint(COMPLEX)
    return op.kind in _MOVES or has_trait(op.kind, Trait.ORDER_BLIND)


class Demands:
    """How much the strides of each value in a method matter. Values passed between methods count as observed."""

    def __init__(self, method: Method, context: Context) -> None:
        self._method = method
        self._context = context
        self._found: dict[Value, Demand] = {}

    def of(self, value: Value) -> Demand:
        """The demand on the value. The first call analyses the method, and later new values count as observed."""
        if not self._found:
            for op in reversed(list(self._method.walk())):
                for result in op.results:
                    demands = (self._through(user, result) for user in result.users)
                    self._found[result] = max(demands, default=Demand.NONE)
        return self._found.get(value, Demand.OBSERVED)

    def may_skip_copy(self, copy: Value, of: Arg, read_by: Op) -> bool:
        """Whether the copy's readers can use its original `of` instead, whatever its strides. `read_by` reads `of`."""
        effects, demand = self._context.effects, self.of(copy)
        if demand is Demand.OBSERVED or (demand is Demand.RETURNED and effects.is_exposed(copy)):
            return False
        return effects.is_needless_copy(copy, of, read_by)

    def _through(self, user: Op | Block, value: Value) -> Demand:
        if isinstance(user, Block):
            leaves_the_model = user is self._method.body and self._context.is_entry(self._method)
            return Demand.RETURNED if leaves_the_model else Demand.OBSERVED
        if traits.is_size_query(user.kind):
            return Demand.NONE
        onward = max((self._found.get(result, Demand.OBSERVED) for result in user.results), default=Demand.OBSERVED)
        if user.kind == "aten::contiguous" and self._context.effects.is_private(value):
            # `contiguous` keeps the strides of axes of size 1, from which torch infers an image's memory format.
            return onward if self._context.shapes.ranks(value) & IMAGE_RANKS else Demand.NONE
        is_blind = onward < Demand.OBSERVED and ignores_strides(user, self._context)
        return onward if is_blind else Demand.OBSERVED


def is_contiguous(arg: Arg) -> bool:
    """Whether the tensor is contiguous, whatever the model's inputs are."""
    while isinstance(arg, Value) and arg.op:
        base = traits.base_of(arg.op.kind)
        if base in ("aten::contiguous", "aten::clone"):
            return arg.op.args["memory_format"] in (torch.contiguous_format, *([None] if base != "aten::clone" else []))
        if not has_trait(arg.op.kind, Trait.KEEPS_CONTIGUOUS):
            return has_trait(arg.op.kind, Trait.CONTIGUOUS) and not traits.written_arguments(arg.op.kind)
        arg = arg.op.args["self"]
    return False


def is_dense(arg: Arg, context: Context) -> bool:
    """Whether the tensor fills its memory in some order of the axes, so that a clone has its strides."""
    if not isinstance(arg, Value) or arg.op is None:
        return False
    is_computed = traits.has_tag(arg.op.kind, torch.Tag.pointwise) or has_trait(arg.op.kind, Trait.DENSE)
    return is_contiguous(arg) or (is_computed and context.effects.is_fresh(arg.op))

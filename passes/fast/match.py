"""Matches an expression backwards from its result, for the passes that fuse several ops into one."""

from __future__ import annotations

import math
from collections.abc import Sequence

from unjit.passes.analysis.forms.network import FLOATING
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Op, Value, traits
from unjit.passes.ir.types import TENSOR


def is_near(number: float, wanted: float) -> bool:
    """Compare loosely, since model authors type constants such as sqrt(2) with as few as five digits."""
    return math.isclose(number, wanted, rel_tol=2e-5)


def is_tensor(arg: Arg) -> bool:
    return getattr(arg, "type", None) == TENSOR


def is_number(arg: Arg) -> bool:
    return type(arg) in (int, float)


def name_of(op: Op) -> str:
    """`mul` for any overload of `aten::mul` and `aten::mul_`."""
    return traits.base_of(op.kind).removeprefix("aten::").removesuffix("_")


class Match:
    """The ops of an expression that have been matched so far, going backwards from `last`."""

    def __init__(self, last: Op, context: Context) -> None:
        self.last = last
        self.context = context
        self.ops = {last: None}

    def peek(self, arg: Arg, *names: str) -> Op | None:
        """The op that makes the value, if it has one of these names."""
        op = arg.op if isinstance(arg, Value) and arg.type == TENSOR else None
        if op is None or op.block is not self.last.block or name_of(op) not in names or len(op.results) != 1:
            return None
        if traits.written_arguments(op.kind) and not self.context.effects.is_temporary(op.args["self"], op):
            return None
        return op if op.args.get("alpha", 1) == 1 and op.args.get("rounding_mode") is None else None

    def take(self, arg: Arg, *names: str) -> Op | None:
        """Like `peek`, but also add the op to the match."""
        if op := self.peek(arg, *names):
            self.ops[op] = None
        return op

    def product(self, arg: Arg, stop: Arg = None) -> tuple[float, list[Arg]]:
        """Split the value into a number and tensor factors. A product that has other readers is not split."""
        scale, factors, waiting = 1.0, [], [arg]
        while waiting:
            factor = waiting.pop()
            op = self.peek(factor, "mul", "div") if factor is not stop and len(self.ops) < 32 else None
            other = op.args["other"] if op else None
            if op is None or (op is not self.last and len(op.result.users) > 1):
                factors.append(factor)
            elif is_number(other) and other:
                scale *= other if name_of(op) == "mul" else 1 / other
                self.ops[op] = None
                waiting.append(op.args["self"])
            elif name_of(op) == "mul" and is_tensor(other):
                self.ops[op] = None
                waiting += (other, op.args["self"])
            else:
                factors.append(factor)
        return scale, factors

    def shifted(self, arg: Arg) -> tuple[Arg, float] | None:
        """The value as a tensor plus a number."""
        op = self.take(arg, "add")
        return (op.args["self"], op.args["other"]) if op and is_number(op.args["other"]) else None

    def is_closed(self, inputs: Sequence[Arg]) -> bool:
        """Whether no outside op reads an intermediate result, and no input is written during the expression."""
        steps = [op for op in self.ops if op is not self.last]
        if any(user not in self.ops for op in steps for user in op.result.users):
            return False
        first = next((op for op in self.in_order()), self.last)
        effects = self.context.effects
        return first is self.last or not any(effects.is_written_between(arg, first, self.last) for arg in inputs)

    def in_order(self) -> list[Op]:
        ordered: list[Op] = []
        op: Op | None = self.last
        while op is not None and len(ordered) < len(self.ops):
            if op in self.ops:
                ordered.append(op)
            op = op.previous
        return ordered[::-1]

    def replace(self, *ops: Op) -> None:
        """Put these ops in the place of the expression. The last one gives its result."""
        old = self.in_order()
        for op in ops:
            op.insert_before(self.last)
        self.context.shapes.inherit(ops[-1].result, self.last.result)
        self.context.effects.join(ops[-1].result, self.last.result)
        self.last.result.replace_with(ops[-1].result)
        for op in reversed(old):
            op.erase()


def is_floating(arg: Arg, context: Context) -> bool:
    """Whether the dtype is provably floating. The fused ops need that, while the written-out forms promote integers."""
    return context.shapes.dtypes(arg) <= FLOATING

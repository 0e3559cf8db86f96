"""Run the IR on an example, and hand each op that depends on the inputs to a recorder."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor
from torch.utils import _pytree as pytree

from unjit.passes.analysis.effects import GUARD, SMALL, SMALL_LIMIT, Effects
from unjit.passes.analysis.interpreter import CannotRunError, Interpreter
from unjit.passes.ir import Arg, Attribute, Block, Method, Module, Op, Value, builtins, traits
from unjit.passes.ir.guards import pinned, require
from unjit.passes.ir.limit import READS_VALUES, Limit
from unjit.passes.ir.sizes import (
    Symbolic,
    Term,
    apply,
    example,
    is_free,
    leaves_in,
    mapped,
)
from unjit.passes.lower import numbers
from unjit.passes.lower.control import Control
from unjit.passes.lower.ending import ENDS, Ended
from unjit.passes.lower.tape import Tape, tensors_in
from unjit.passes.small.graph import Obstacle, Refusal, Shape

_ONLY_MOVE = {"prim::GetAttr", "prim::GetField", "prim::CreateObject", "prim::Uninitialized", "prim::IsInstance"}
_ONLY_MOVE |= {"prim::ListConstruct", "prim::TupleConstruct", "prim::DictConstruct"}
_NEW_CONTAINERS = {
    "prim::ListConstruct",
    "prim::DictConstruct",
    "aten::list.t",
    "aten::slice.t",
    "aten::add.t",
    "aten::size",
}
_KEYS = ("key", "keys", "idx", "i", "n", "start", "end", "step")  # the arguments that say where an item is
_MOST_OPS = 1_000_000


class Scribe(Protocol):
    """The interface of a recorder: `Recorder` or `Whole`."""

    def shape_of(self, tensor: Tensor) -> Shape:
        """The sizes that the model gets when it asks for them."""

    def tensor_op(self, op: Op, args: dict[str, Any], run: Callable[[dict[str, Any]], Any]) -> Any:
        """What the op gives on the example. `run` computes that from plain arguments."""

    def numbers_in(self, op: Op, tensor: Tensor) -> Any:
        """The elements of a tensor that depends on the inputs, nested as `tolist` has them."""

    def module(self, op: Op, args: dict[str, Any]) -> Sequence[Any] | None:
        """The results of a call that is kept whole, or None if the walk should enter the call."""


class Walk(Interpreter):
    def __init__(self, effects: Effects, tape: Tape, scribe: Scribe, control: Control | None = None) -> None:
        """Without a `control`, a branch or a loop on values is refused."""
        super().__init__(effects)
        self._tape, self._scribe, self._control = tape, scribe, control
        self._module, self._count = "", itertools.count()

    def call(self, method: Method, args: Mapping[str, Any]) -> list[Any]:
        outer, self._module = self._module, method.owner.path if isinstance(method.owner, Module) else self._module
        results = super().call(method, args)
        self._module = outer
        return results

    def read(self, arg: Arg, values: dict[Value, Any]) -> Any:
        is_new = isinstance(arg, Attribute) and arg not in self.state
        value = super().read(arg, values)
        if is_new and isinstance(value, Tensor) and value is arg.value:
            self._tape.memory.store(value, arg.path)
        return value

    def varies(self, value: Any) -> bool:
        """Whether it depends on the model's inputs."""
        return any(map(self._tape.memory.is_traced, tensors_in(value)))

    def apply(self, function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Record what a function of torch's ops does, as a part of the model."""
        self._tape.begin("the target's own input or output", "", on_tensors=False)
        return self._scribe.tensor_op(Op("prim::Apply", {}), {"x": x}, lambda args: function(args["x"]))

    def plain(self, number: Any) -> Any:
        if isinstance(number, Symbolic):
            self._tape.begin("a loop", self._module, on_tensors=False)
        return number.guards.decide(number) if isinstance(number, Term) else pinned(number)

    def run_op(self, op: Op, args: dict[str, Any], values: dict[Value, Any]) -> Sequence[Any]:
        name = op.callee.__name__ if op.kind == "prim::CallPython" else traits.base_of(op.kind)
        is_on_tensors = traits.is_dispatched(op.kind) and not traits.is_size_query(op.kind)
        self._tape.begin(
            "a branch" if op.kind == "prim::If" else name,
            op.layer.path if op.layer else self._module,
            on_tensors=is_on_tensors,
        )
        try:
            if next(self._count) > _MOST_OPS:
                raise Limit(f"more than {_MOST_OPS:,} ops in one call")
            if ENDS in args:
                if self._tape.origin.scope:
                    raise Limit("the module to end at runs only for some input values")
                raise Ended(args["items"])
            if op.kind == "prim::RaiseException" and self._tape.origin.scope:
                raise Limit("an error that, at the example's sizes, is raised for some values")
            if self._control and (results := self._controlled(self._control, op, args, values)) is not None:
                return results
            if op.kind == "prim::If":
                args = {"condition": self._branch(op, args["condition"])}
            if op.kind == "prim::Call" and (results := self._scribe.module(op, args)) is not None:
                return results
            return super().run_op(op, args, values)
        except Limit as limit:
            raise Refusal(Obstacle.of(self._tape.origin, limit, READS_VALUES)) from None
        except CannotRunError:
            raise Refusal(Obstacle(self._tape.origin, "")) from None

    def _controlled(self, control: Control, op: Op, args: dict[str, Any], values: dict[Value, Any]) -> Any:
        """Run a loop, a branch on tensor values, or an op that creates a container. Return None for other ops."""
        if op.kind == "prim::Loop":
            return self._loop(control, op, args, values)
        if (
            op.kind == "prim::If"
            and getattr(args["condition"], "from_data", False)
            and not any(map(_raises, op.blocks))
        ):
            if isinstance(condition := self._tape.guards.current(args["condition"]), Term):
                sides = [functools.partial(self.run_block, block, values=values) for block in op.blocks]
                return control.branch(op, condition, sides)
            args["condition"] = condition
        changed = ["self"] if op.kind == "prim::SetField" else traits.written_arguments(op.kind)
        for container in [self] if op.kind == "prim::SetAttr" else [args[name] for name in changed]:
            if not isinstance(container, Tensor):
                control.require_own(container)
        if op.kind in _NEW_CONTAINERS:
            control.note(result := self.compute(op, args))
            return [result]
        return None

    def _loop(self, control: Control, op: Op, args: dict[str, Any], values: dict[Value, Any]) -> list[Any]:
        """Unroll the loop while its condition is known, and lower the remaining iterations to a `loop` node."""
        trips, condition, carried, module = args["trips"], args["condition"], args["carried"], self._module
        body, plain = functools.partial(self.run_block, op.blocks[0], values=values), Interpreter(self.effects)
        plain.state, plain.copies = self.state, self.copies
        for turn in itertools.count():
            if condition is not False and is_free(trips, condition):
                self._tape.begin("a loop", module, on_tensors=False)
                mark, known = self._tape.mark(), {key: example(value) for key, value in values.items()}
                try:
                    bodies = body, functools.partial(plain.run_block, op.blocks[0], values=known)
                    return control.loop(op, trips, condition, turn, carried, bodies)
                except (Limit, Refusal):
                    if any(leaf.from_data for leaf in leaves_in((trips, condition))):
                        raise
                self._tape.rewind(mark)
                self._module = module
                trips, condition = self.plain(trips), self.plain(condition)
            if not condition or (trips is not None and turn >= trips):
                break
            condition, *carried = body([turn, *carried])
        return list(carried)

    def _branch(self, op: Op, condition: Any) -> bool:
        """Choose the side to follow. If the other side only raises, the condition becomes a guard, even on values."""
        if not isinstance(condition, Symbolic):
            return condition
        taken, *_ = condition.values
        if _raises(op.blocks[int(taken)]):
            condition.guards.require(condition if taken else apply("not", condition))
            return taken
        return condition.guards.decide(condition)

    def compute(self, op: Op, args: dict[str, Any]) -> Any:
        name, (subject, *others) = traits.base_of(op.kind).partition("::")[2], [*args.values(), None]
        if op.kind == SMALL:
            require("le", subject, SMALL_LIMIT)
            require("ge", subject, -SMALL_LIMIT)
            return subject
        if op.kind == GUARD:
            for size, wanted in zip(self._scribe.shape_of(subject), args["shape"], strict=True):
                if wanted is not None:
                    require("eq", size, wanted)
            return None
        if op.kind in _ONLY_MOVE or builtins.only_moves_items(op.kind):
            if op.kind in ("aten::__getitem__.t", "prim::TupleIndex") and getattr(others[0], "from_data", False):
                return self._scribe.tensor_op(op, args, functools.partial(super().compute, op))
            return super().compute(op, args | {key: _pinned(args[key]) for key in _KEYS if key in args})
        if isinstance(subject, Tensor) and self._tape.memory.is_traced(subject):
            if name in numbers.SIZE_QUERIES:
                return numbers.SIZE_QUERIES[name](self._scribe.shape_of(subject), *_pinned(others[:-1]))
            if name in numbers.READS or op.kind == "prim::ToList":
                found = self._scribe.numbers_in(op, subject)
                while op.kind != "prim::ToList" and isinstance(found, list):
                    (found,) = found
                return apply(numbers.READS[name], found) if numbers.READS.get(name) else found
        if builtins.is_builtin(op.kind) and not any("Tensor" in str(result.type) for result in op.results):
            return self._builtin(op, name, args)
        return self._scribe.tensor_op(op, args, functools.partial(super().compute, op))

    def _builtin(self, op: Op, name: str, args: dict[str, Any]) -> Any:
        if any(isinstance(leaf, Tensor) and self._tape.memory.is_traced(leaf) for leaf in pytree.tree_leaves(args)):
            if not isinstance(next(iter(args.values())), dict):  # a dict compares tensor keys by identity
                raise Limit(READS_VALUES)
        elif is_free(args) and name in numbers.BUILTINS:
            result = numbers.BUILTINS[name](*args.values())
            if result is not NotImplemented:
                return result
        for items in (args[written] for written in traits.written_arguments(op.kind)):
            if isinstance(items, list):
                items[:] = _pinned(items)
        return super().compute(op, {key: _pinned(arg) if is_free(arg) else arg for key, arg in args.items()})


def _raises(block: Block) -> bool:
    return any(op.kind == "prim::RaiseException" for op in block.ops)


def _pinned(value: Any) -> Any:
    return mapped(pinned, value)

"""Compare runs of ops by their structure."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterable
from functools import cache
from typing import Any

from unjit.passes.ir import Arg, Attribute, Block, Method, Module, Op, Value, identity, leaves, map_leaves


def path_between(top: Module, module: Module) -> tuple[str | int, ...]:
    steps: list[str | int] = []
    while module is not top:
        assert module.parent, f"{top} cannot name {module}"
        steps.append(int(module.name) if module.name.isdigit() and is_numbered(module.parent) else module.name)
        module = module.parent
    return tuple(reversed(steps))


def is_numbered(module: Module) -> bool:
    """Whether its children are 0, 1, 2 and so on, so that it prints as a list of them."""
    return bool(module.children) and list(module.children) == _numerals(len(module.children))


@cache
def _numerals(count: int) -> list[str]:
    return list(map(str, range(count)))


def called_module(op: Op) -> Module | None:
    """The module whose `forward` the op calls."""
    if op.kind == "prim::Call" and op.callee.name == "forward" and isinstance(op.callee.owner, Module):
        return op.callee.owner
    return op.layer if op.kind == "prim::CallLayer" else None


def modules_named_by(op: Op) -> list[Module]:
    """The modules that the op calls, or whose attributes it reads."""
    named = [leaf.owner if isinstance(leaf, Attribute) else leaf for leaf in leaves(tuple(op.args.values()))]
    if isinstance(op.callee, Method):
        named.append(op.callee.owner)
    if op.kind == "prim::CallLayer":
        named.append(op.layer)
    return [module for module in named if isinstance(module, Module)]


class Fingerprint:
    """A hashable key that is equal for equivalent sequences of ops, apart from what the callbacks leave out.

    `place` describes a module. `other` describes a literal, or a value from outside the run.
    A call of a `bypassed` module counts as if its result were its argument.
    """

    def __init__(
        self, place: Callable[[Module], Hashable], other: Callable[[Arg], Hashable], bypassed: Container[Module] = ()
    ) -> None:
        self.place = place
        self.other = other
        self.bypassed = bypassed
        self.numbers: dict[Value, int] = {}
        self._same: dict[Arg, Arg] = {}

    def of_block(self, block: Block) -> Hashable:
        return self._define(block.params), self.of_ops(block.ops), map_leaves(block.results, self._leaf)

    def of_ops(self, ops: Iterable[Op]) -> Hashable:
        return tuple(found for op in ops if (found := self._of_op(op)))

    def _of_op(self, op: Op) -> Hashable:
        head: tuple[Any, ...] = op.kind, op.callee, *op.args
        if (module := called_module(op)) and is_simple_call(op):
            if module in self.bypassed:
                (argument,) = op.operands
                self._same[op.result] = self._same.get(argument, argument)
                return None
            head = ("call", self.place(module))
        elif op.kind == "prim::CallLayer" and op.layer:
            head = op.kind, self.place(op.layer), op.layer.class_name, *op.args
        elif op.kind == "prim::Call" and isinstance(op.callee.owner, Module):
            named = (*op.args, repr(op.callee.defaults)) if op.callee.defaults else ()
            head = op.kind, self.place(op.callee.owner), op.callee.name, *named
        args = map_leaves(tuple(op.args.values()), self._leaf)
        return head, args, tuple(map(self.of_block, op.blocks)), self._define(op.results)

    def _define(self, values: Iterable[Value]) -> Hashable:
        types = []
        for value in values:
            self.numbers[value] = len(self.numbers)
            types.append((value.type, value.rank))
        return tuple(types)

    def _leaf(self, leaf: Arg) -> Hashable:
        if isinstance(leaf, Value) and (leaf := self._same.get(leaf, leaf)) in self.numbers:
            return "value", self.numbers[leaf]
        if isinstance(leaf, Attribute):
            return "attribute", self.place(leaf.owner), leaf.name, getattr(leaf.value, "ndim", None)
        return ("module", self.place(leaf)) if isinstance(leaf, Module) else self.other(leaf)


def is_simple_call(op: Op) -> bool:
    """Whether the call passes one value and gets one back. Such a call reads the same for any kind of module."""
    return len(op.results) == 1 and len(op.args) == 1 and all(isinstance(arg, Value) for arg in op.args.values())


def fingerprint_of(
    method: Method, other: Callable[[Arg], Hashable] = identity, bypassed: Container[Module] = ()
) -> Hashable:
    owner = method.owner
    assert isinstance(owner, Module)
    named = (*method.keywords, repr(method.defaults)) if method.defaults else ()
    return Fingerprint(lambda module: path_between(owner, module), other, bypassed).of_block(method.body), named

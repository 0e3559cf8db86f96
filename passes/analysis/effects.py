"""Answers "may these values alias?" and "may this op write?" for all passes. In doubt, the answer is yes.

Values and attributes that may share memory are put in one region, across calls and regardless of
order; a container is in the region of what it holds. An unknown op joins all that it touches to one
region, and may write to anything.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch

from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Program, Value, leaves, traits
from unjit.passes.ir.types import Instance, Type
from unjit.passes.ops import shared_arguments

LAYOUT = "unjit::layout"  # see passes.layout.form
GUARD = "unjit::guard"  # see passes.fix_sizes
SMALL, SMALL_LIMIT = "unjit::small", 16_000_000  # see passes.recover_scalars

_FARTHEST = 256  # ops that `is_written_between` looks at before it assumes a write, to keep passes linear
_CONTAINER_KINDS = frozenset(
    f"prim::{name}" for name in ("ListConstruct", "TupleConstruct", "DictConstruct", "Unpack", "GetField", "GetAttr")
)
_INERT_KINDS = frozenset(f"prim::{name}" for name in ("CreateObject", "IsInstance", "ToList", "Uninitialized"))


@dataclass(eq=False, slots=True)
class _Region:
    parent: _Region | None = None
    written: bool = False
    reshaped: bool = False
    exposed: bool = False

    def root(self) -> _Region:
        region = self
        while region.parent is not None:
            region.parent = region.parent.parent or region.parent
            region = region.parent
        return region


@dataclass(frozen=True, slots=True)
class _Action:
    """What running an op does, beside computing its results."""

    writes: frozenset[_Region] = frozenset()
    has_effect: bool = False
    writes_anything: bool = False


_NOTHING = _Action()
_PINNED = _Action(has_effect=True)
_ANYTHING = _Action(has_effect=True, writes_anything=True)


def declare_pure(*functions: Any) -> None:
    """Declare that these functions write nothing when called by `prim::CallPython`.

    A result may still alias an argument. A call without results is taken to be a check that may raise.
    """
    for function in functions:
        function.is_pure = True


class Effects:
    """The aliases and writes of a program. An op that is added later is analysed when first asked about."""

    def __init__(self, program: Program) -> None:
        self._regions: dict[Value | Attribute, _Region] = {}
        self._own: dict[Op, _Action] = {}
        self._whole: dict[Op | Block, _Action] = {}
        self._unknown = _Region(written=True, reshaped=True, exposed=True)
        # For torch's own Python functions and torchvision's ops, which change no shape in place.
        self._foreign = _Region(written=True, exposed=True)
        self._tied: set[Attribute] = set()
        self._is_complete = False
        self._join_stored_tensors(program)
        for method in program.methods():
            for op in method.walk():
                self._take_in(op)
            for region in self._regions_in((*method.body.params, *method.body.results)):
                region.exposed = True
        self._join_what_callers_hold(program)
        self._is_complete = True

    def has_effect(self, op: Op) -> bool:
        """Whether the op, its callee or its blocks write, draw random numbers, raise, print or change state."""
        return self._action(op).has_effect

    def may_write(self, op: Op, arg: Arg) -> bool:
        """Whether the op, its callee or its blocks may write to `arg`, or reassign it if it is an attribute."""
        action = self._action(op)
        if not action.has_effect:
            return False
        return any(action.writes_anything or region in action.writes for region in self._regions_in(arg))

    def may_alias(self, first: Arg, second: Arg) -> bool:
        return not set(self._regions_in(first)).isdisjoint(self._regions_in(second))

    def is_written(self, arg: Arg) -> bool:
        """Whether any op, earlier or later, may write to `arg` or to an alias of it."""
        return any(region.written for region in self._regions_in(arg))

    def is_reshaped(self, arg: Arg) -> bool:
        """Whether a write may change the sizes or strides of `arg`, as `unsqueeze_` does."""
        return any(region.reshaped for region in self._regions_in(arg))

    def is_exposed(self, arg: Arg) -> bool:
        """Whether a caller could reach `arg`, as an attribute or as a method's parameter or result."""
        return any(region.exposed for region in self._regions_in(arg))

    def is_tied(self, attribute: Attribute) -> bool:
        """Whether another attribute holds the same memory."""
        return attribute in self._tied

    def is_private(self, arg: Arg) -> bool:
        """Whether no op writes to `arg` and no caller can reach it. Such a value can safely share its memory."""
        return not self.is_written(arg) and not self.is_exposed(arg)

    def is_fresh(self, op: Op) -> bool:
        """Whether the op's results are in new memory, which nothing else refers to yet."""
        if op.kind == LAYOUT:
            return bool(op.args["layout"].copies)
        return traits.is_trusted(op.kind) and traits.is_dispatched(op.kind) and not shared_arguments(op.kind)

    def is_temporary(self, arg: Arg, reader: Op) -> bool:
        """Whether the reader holds the only reference to this memory, and so may overwrite it or pass it on."""
        while isinstance(arg, Value) and arg.only_user is reader and arg.op and arg.op.block is reader.block:
            if self.is_fresh(arg.op):
                return len(arg.op.results) == 1
            if traits.written_arguments(arg.op.kind) != ("self",) or traits.reshapes_in_place(arg.op.kind):
                break
            arg, reader = arg.op.args["self"], arg.op
        return False

    def is_written_between(self, arg: Arg, first: Op, last: Op) -> bool:
        """Whether an op between `first` and `last` may write to `arg`. True if they are in different blocks."""
        if first.block is not last.block:
            return True
        if not self.is_written(arg):
            return False
        op = first.next
        for _ in range(_FARTHEST):
            if op is last:
                return False
            if op is None or self.may_write(op, arg):
                break
            op = op.next
        return True

    def is_needless_copy(self, copy: Value, of: Arg, read_by: Op) -> bool:
        """Whether no write and no caller could tell the copy from its original `of`, which `read_by` reads."""
        if self.is_temporary(of, read_by):
            return not self.is_written(copy)  # autograd may have kept the original
        return self.is_private(copy) and not self.is_written(of)

    def join(self, *args: Arg) -> None:
        """Note that these may now share memory."""
        self._unite(self._regions_in(args))

    def _unite(self, regions: Iterable[_Region]) -> None:
        kept, *others = [*dict.fromkeys(region.root() for region in list(regions))] or [self._unknown]
        for other in others:
            if other.written:
                self._whole.clear()
            other.parent = kept
            kept.written |= other.written
            kept.reshaped |= other.reshaped
            kept.exposed |= other.exposed

    def _regions_in(self, arg: Arg) -> Iterator[_Region]:
        for leaf in leaves(arg):
            if isinstance(leaf, Attribute) or (isinstance(leaf, Value) and leaf.type.is_mutable):
                if leaf not in self._regions:
                    self._regions[leaf] = _Region(exposed=isinstance(leaf, Attribute))
                    if self._is_complete and isinstance(leaf, Value) and leaf.op is not None:
                        self._take_in(leaf.op)
                yield self._regions[leaf].root()

    def _join_stored_tensors(self, program: Program) -> None:
        holders: dict[int, Attribute] = {}
        for module in program.root.walk():
            for attribute in module.attributes.values():
                for place in _places(attribute.value):
                    if (first := holders.setdefault(place, attribute)) is not attribute:
                        self.join(first, attribute)
                        self._tied |= {first, attribute}

    def _join_what_callers_hold(self, program: Program) -> None:
        """A caller may pass one tensor twice, or pass back a stored tensor that it was given."""
        public = program.root.methods.values()
        stored = {region.root() for holder, region in self._regions.items() if isinstance(holder, Attribute)}
        returned = self._regions_in(tuple(method.body.results for method in public))
        passed = self._regions_in(tuple(param for method in public for param in method.body.params))
        self._unite([*passed, *(region for region in returned if region in stored)])

    def _action(self, op: Op) -> _Action:
        own = self._take_in(op)
        blocks = [op.callee.body] if isinstance(op.callee, Method) else op.blocks
        if not blocks and not own.writes:
            return own
        if op not in self._whole:
            self._whole[op] = _together([own, *map(self._block_action, blocks)])
        return self._whole[op]

    def _block_action(self, block: Block) -> _Action:
        if block not in self._whole:
            self._whole[block] = _together([self._action(op) for op in block.ops])
        return self._whole[block]

    def _take_in(self, op: Op) -> _Action:
        if op not in self._own:
            self._own[op] = _NOTHING  # a placeholder, since `_describe` asks about the op again
            self._own[op] = self._describe(op)
        return self._own[op]

    def _describe(self, op: Op) -> _Action:
        """Record the op's aliases, and return its own action, without those of its callee and blocks."""
        kind, args = op.kind, op.args
        if kind in ("prim::Call", "prim::If", "prim::Loop", "prim::With"):
            for flow in _flows(op):
                self.join(*flow)
            return _ANYTHING if kind == "prim::With" else _NOTHING
        if kind in _CONTAINER_KINDS or (kind == "prim::CallPython" and getattr(op.callee, "is_pure", False)):
            self.join(*op.operands, *op.results)
            return _PINNED if kind == "prim::CallPython" and not op.results else _NOTHING
        if kind in ("prim::SetAttr", "prim::SetField"):
            self.join(*op.operands)
            return self._write(args["attribute" if kind == "prim::SetAttr" else "self"])
        if kind == "prim::CallLayer" and op.layer and op.layer.recipe:
            self.join(*op.operands, *op.results)
            buffers = [a for module in op.layer.walk() for a in module.attributes.values() if a.role == "buffer"]
            return self._write((*buffers, *(op.operands if op.layer.recipe[1].get("inplace") else ())))
        if kind == LAYOUT:
            if not self.is_fresh(op):
                self.join(args["self"], op.result)
            return _NOTHING
        if kind == GUARD:
            return _PINNED
        if kind in _INERT_KINDS or kind == SMALL:
            return _NOTHING
        if traits.is_trusted(kind) and not traits.writes_global_state(kind):
            return self._describe_by_schema(op)
        is_foreign = (kind == "prim::CallPython" and args.get("out") is None) or kind.startswith("torchvision::")
        self._unite([self._foreign if is_foreign else self._unknown, *self._regions_in((*op.operands, *op.results))])
        return _ANYTHING

    def _describe_by_schema(self, op: Op) -> _Action:
        kind, args = op.kind, op.args
        written = tuple(args[name] for name in traits.written_arguments(kind))
        if shared := [*leaves(tuple(args[name] for name in shared_arguments(kind))), *leaves(args.get("rest"))]:
            receivers = [leaf for leaf in leaves((*op.results, *written)) if isinstance(leaf, (Value, Attribute))]
            for receiver in receivers:
                self.join(receiver, *(arg for arg in shared if _could_share(receiver, arg)))
        switched_on = not any(args.get(name) in (False, 0) for name in traits.SWITCHES)
        if switched_on and traits.base_of(kind) in traits.UPDATES_STATISTICS:
            written += tuple(args[name] for name in ("running_mean", "running_var") if args[name] is not None)
        if written:
            return self._write(written, reshapes=traits.reshapes_in_place(kind))
        return _PINNED if traits.is_announcement(kind) or (switched_on and traits.is_random(kind)) else _NOTHING

    def _write(self, arg: Arg, *, reshapes: bool = False) -> _Action:
        regions = frozenset(self._regions_in(arg))
        for region in regions:
            region.written = True
            region.reshaped |= reshapes
        return _Action(regions, has_effect=True)


def _together(actions: list[_Action]) -> _Action:
    return _Action(
        frozenset(region.root() for action in actions for region in action.writes),
        any(action.has_effect for action in actions),
        any(action.writes_anything for action in actions),
    )


def _flows(op: Op) -> Iterator[tuple[Arg, ...]]:
    """The groups of arguments, parameters and results that a call or a branch passes into each other."""
    if op.kind == "prim::Loop":
        (body,) = op.blocks
        yield from zip(op.args["carried"], body.params[1:], body.results[1:], op.results, strict=True)
    elif op.blocks:
        yield from ((op.args.get("context"), param) for block in op.blocks for param in block.params)
        yield from zip(op.results, *(block.results for block in op.blocks), strict=True)
    else:
        body = op.callee.body
        yield from ((op.args.get(name), param) for name, param in zip(op.callee.keywords, body.params, strict=True))
        yield from zip(op.results, body.results, strict=True)


def _could_share(first: Value | Attribute, second: Arg) -> bool:
    """False where the types rule it out: a list of sizes is no alias of its tensor."""
    return isinstance(second, (Value, Attribute)) and bool(_parts(first.type) & _parts(second.type))


@cache
def _parts(type: Type) -> frozenset[str]:
    """The kinds of writable object that a value of the type can be or hold."""
    if not type.is_mutable:
        return frozenset()
    if type.name == "Tensor":
        return frozenset({"tensor"})
    if not type.items:
        return frozenset({"tensor", "container"})
    return frozenset({"container"} if type.name in ("list", "dict") else ()).union(*map(_parts, type.items))


def _places(stored: Any) -> Iterator[int]:
    """An address for each piece of writable memory in a stored object."""
    if isinstance(stored, torch.Tensor):
        yield (stored.layout == torch.strided and stored.untyped_storage().data_ptr()) or id(stored)
    elif isinstance(stored, (list, tuple, dict, Instance)):
        if not isinstance(stored, tuple):
            yield id(stored)
        items = stored.fields if isinstance(stored, Instance) else stored
        for item in items.values() if isinstance(items, dict) else items:
            yield from _places(item)

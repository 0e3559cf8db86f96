"""Find the integers that are dtypes, layouts or memory formats, and make them so.

TorchScript keeps all three as numbers: `x.dtype == torch.float32` is saved as `dtype == 6`. Values
that flow into one another form a set, and a set that meets such an argument or result takes its kind.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any

from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Program, Value
from unjit.passes.ir.schemas import arguments_of, decode_enum, enum_of, schema_of
from unjit.passes.ir.traits import base_of, names
from unjit.passes.ir.types import DTYPE, INT, Instance, Type

_ITEM, _KEY = "item", "key"
_COMPARISONS = {"aten::eq", "aten::ne", "aten::__is__", "aten::__isnot__"}
_CONTAINER_OPS = names(
    "__getitem__ __contains__ _set_item append insert extend update get pop setdefault keys values items"
)
_RESULTS = {"prim::dtype": "ScalarType", "prim::layout": "Layout"}


@dataclass(eq=False)
class _Set:
    enum: str | None = None
    parts: dict[Hashable, _Set] = field(default_factory=dict)  # of a container
    parent: _Set | None = None

    def root(self) -> _Set:
        found = self
        while found.parent:
            found = found.parent
        if self.parent:
            self.parent = found
        return found

    def part(self, key: Hashable) -> _Set:
        return self.root().parts.setdefault(key, _Set())

    def join(self, other: _Set) -> _Set:
        first, second = self.root(), other.root()
        if first is not second:
            second.parent, first.enum = first, first.enum or second.enum
            for key, part in second.parts.items():
                if (own := first.root().parts.setdefault(key, part)) is not part:
                    own.join(part)
        return first

    def decode(self, value: Any, is_argument: bool = False) -> Any:
        """A literal or a stored value. In an argument, a tuple stands for a list."""
        match value:
            case list():
                return [self.part(_ITEM).decode(item) for item in value]
            case tuple():
                return tuple(
                    self.part(_ITEM if is_argument else i).decode(item, is_argument) for i, item in enumerate(value)
                )
            case dict():
                return {self.part(_KEY).decode(key): self.part(_ITEM).decode(item) for key, item in value.items()}
            case Instance():
                keys = range(len(value.fields)) if value.definition.kind == "namedtuple" else value.fields
                value.fields = {
                    name: self.part(key).decode(item)
                    for key, (name, item) in zip(keys, value.fields.items(), strict=True)
                }
        return decode_enum(self.root().enum, value)

    def retype(self, type: Type) -> Type:
        if type == INT and self.root().enum == "ScalarType":
            return DTYPE
        if type.name == "Optional":
            return Type(type.name, (self.retype(type.items[0]),))
        return Type(type.name, (self.part(_ITEM).retype(type.items[0]),)) if type.name == "list" else type


def restore_enums(program: Program) -> None:
    sets = _Sets()
    methods = program.methods()
    for method in methods:
        for op in method.walk():
            sets.connect(op)
        for index, result in enumerate(method.body.results):
            sets.flow(method.body, index, result, sets.of((method, index)))
    for holder, key, place, item in sets.literals:
        _decode_argument(holder, key, item, place)
    for member, place in sets.sets.items():
        if isinstance(member, (Value, Attribute)):
            member.type = place.retype(member.type)
        if isinstance(member, Attribute) and member.role == "plain":
            member.value = place.decode(member.value)
    for method in methods:
        method.result_types = [sets.of((method, i)).retype(type) for i, type in enumerate(method.result_types)]
        for keyword, param in zip(method.keywords, method.body.params, strict=True):
            if keyword in method.defaults:
                method.defaults[keyword] = sets.of(param).decode(method.defaults[keyword])


def _decode_argument(holder: Op | Block, key: Any, item: int | None, place: _Set) -> None:
    whole = holder.results if isinstance(holder, Block) else holder.args[key]
    item = key if isinstance(holder, Block) else item
    new = (
        place.decode(whole, True)
        if item is None
        else (*whole[:item], place.decode(whole[item], True), *whole[item + 1 :])
    )
    if isinstance(holder, Block):
        holder.results = new
    else:
        holder.set(key, new)


class _Sets:
    def __init__(self) -> None:
        self.sets: dict[Hashable, _Set] = {}
        self.literals: list[tuple[Op | Block, Any, _Set, int | None]] = []  # where a literal stands, and its set

    def of(self, key: Hashable) -> _Set:
        return self.sets.setdefault(key, _Set())

    def flow(self, holder: Op | Block, key: Any, arg: Arg, place: _Set, item: int | None = None) -> None:
        if isinstance(arg, (Value, Attribute)):
            place.join(self.of(arg))
        elif type(arg) in (int, tuple):
            self.literals.append((holder, key, place, item))
            for leaf in arg if type(arg) is tuple else ():
                if isinstance(leaf, (Value, Attribute)):
                    place.part(_ITEM).join(self.of(leaf))

    def connect(self, op: Op) -> None:
        for name, place in self.places(op):
            self.flow(op, name, op.args[name], place)
        for name, places in self.item_places(op):
            for item, (arg, place) in enumerate(zip(op.args[name], places, strict=True)):
                self.flow(op, name, arg, place, item)
        for block in op.blocks:
            first = int(op.kind == "prim::Loop")
            for index, result in enumerate(op.results, first):
                self.flow(block, index, block.results[index], self.of(result))
                if first:
                    self.of(result).join(self.of(block.params[index]))

    def item_places(self, op: Op) -> Iterator[tuple[str, list[_Set]]]:
        """The sets of the items of the arguments that are tuples."""
        if op.kind == "prim::Loop":
            yield "carried", [self.of(result) for result in op.results]
        elif op.kind == "prim::TupleConstruct":
            yield "items", [self.of(op.result).part(index) for index in range(len(op.args["items"]))]
        elif op.kind == "prim::DictConstruct":
            yield "keys", [self.of(op.result).part(_KEY)] * len(op.args["keys"])
            yield "values", [self.of(op.result).part(_ITEM)] * len(op.args["keys"])

    def places(self, op: Op) -> Iterator[tuple[str, _Set]]:
        """The sets of the op's arguments. Joins those of its results on the way."""
        given, base = list(op.args), base_of(op.kind)
        results = [self.of(result) for result in op.results]
        if isinstance(op.callee, Method):
            yield from zip(given, map(self.of, op.callee.body.params), strict=True)
            for index, result in enumerate(results):
                result.join(self.of((op.callee, index)))
        elif op.kind == "prim::CallPython" and "dtype" in op.args:
            yield "dtype", _Set("ScalarType")
        elif op.kind in ("prim::GetAttr", "prim::ListConstruct", "aten::_unwrap_optional"):
            yield given[0], results[0]
        elif op.kind == "prim::SetAttr":
            yield "value", self.of(op.args["attribute"])
        elif op.kind in ("prim::GetField", "prim::SetField", "prim::Unpack", "prim::TupleIndex") or _is_container_op(
            op
        ):
            yield from self.container_places(op, base, results)
        elif op.kind in ("aten::add.t", "aten::slice.t", "aten::list.t", "aten::copy.t"):
            yield from ((name, results[0]) for name in given[: 1 + (base == "aten::add")])
        elif base in _COMPARISONS and op.result.type.name == "bool":
            shared = _Set()
            yield from ((name, shared) for name in given)
        elif schema := schema_of(op.kind):
            yield from ((a.name, _Set(enum)) for a in arguments_of(op.kind) if (enum := enum_of(a)))
            for result, formal in zip(results, schema.returns, strict=False):
                result.join(_Set(_RESULTS.get(base) or enum_of(formal)))

    def container_places(self, op: Op, base: str, results: list[_Set]) -> Iterator[tuple[str, _Set]]:
        first, *others = op.args
        container, kind = _Set(), getattr(getattr(op.args[first], "type", None), "name", "list")
        yield first, container
        if op.kind == "prim::Unpack":
            for index, result in enumerate(results):
                result.join(container.part(index if kind == "tuple" else _ITEM))
            return
        item = container.part(op.args[others[0]] if op.kind.startswith("prim::") else _ITEM)
        if base == "aten::__contains__":
            yield others[0], container.part(_KEY) if kind == "dict" else item
            return
        if base in ("aten::keys", "aten::values"):
            results[0].part(_ITEM).join(container.part(_KEY) if base == "aten::keys" else item)
            return
        if base == "aten::items":
            results[0].part(_ITEM).part(0).join(container.part(_KEY))
            results[0].part(_ITEM).part(1).join(item)
            return
        if base in ("aten::extend", "aten::update"):
            yield others[0], container
            return
        if kind == "dict":
            yield others[0], container.part(_KEY)
            yield from ((name, item) for name in others[1:])
        if base in ("aten::append", "aten::_set_item", "aten::insert", "prim::SetField"):
            yield others[-1], item
        elif results:
            results[0].join(item)


def _is_container_op(op: Op) -> bool:
    return base_of(op.kind) in _CONTAINER_OPS and str(arguments_of(op.kind)[0].type) != "Tensor"

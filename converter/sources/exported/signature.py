"""The arguments and the result of an exported program's `forward`, and its checks of them."""

from __future__ import annotations

import functools
import keyword
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal

from unjit.converter.sources.exported.builder import Builder, type_of
from unjit.converter.sources.exported.file import Named, ProgramFile
from unjit.converter.sources.exported.sizes import TakenSizes
from unjit.converter.sources.exported.trees import Nest
from unjit.passes.analysis.effects import GUARD
from unjit.passes.ir import Arg, Method, Value
from unjit.passes.ir.types import ANY, BOOL, DTYPE, INT, NONE, TENSOR, Class, Type

# What `forward` checks of its inputs. Each includes those before it. A live module's code may depend on all three.
Checks = Literal["sizes", "dtypes", "strides"]
_LONGEST_IN_FORWARD = 120  # characters of conditions
_ANNOTATIONS = {"tuple": "Tuple", "list": "List", "dict": "Dict"}


def identifiers(wishes: Sequence[Any], stem: str) -> list[str]:
    names: list[str] = []
    for at, wish in enumerate(map(str, wishes)):
        name = wish if re.fullmatch(r"[A-Za-z]\w*", wish, re.ASCII) and wish != "self" else f"{stem}{at}"
        while name in names or keyword.iskeyword(name):
            name += "_"
        names.append(name)
    return names


def annotation(type: Type) -> str:
    items = f"[{', '.join(map(annotation, type.items))}]" if type.items else ""
    return type.definition.name if type.definition else _ANNOTATIONS.get(type.name, type.name) + items


class Nesting:
    """Makes one class for each named tuple."""

    def __init__(self) -> None:
        self.classes: dict[Any, Class] = {}

    def type_of(self, nest: Nest, leaves: Iterator[Type]) -> Type:
        if nest.kind == "leaf":
            return next(leaves)
        return self._around(nest, [self.type_of(part, leaves) for part in nest.parts.values()])

    def _around(self, nest: Nest, items: Sequence[Type]) -> Type:
        if nest.kind in ("list", "dict"):
            keys = [_common([type_of(key) for key in nest.parts])] * (nest.kind == "dict")
            return Type(nest.kind, (*keys, _common(items)))
        if nest.kind == "tuple":
            return Type("tuple", tuple(items))
        fields = dict(zip(identifiers(list(nest.parts), "item"), items, strict=True))
        named = Class(identifiers([nest.name], "Named")[0], "namedtuple", fields)
        return Type("tuple", tuple(items), self.classes.setdefault((nest.name, *fields.items()), named))

    def packed(self, b: Builder, nest: Nest, leaves: Iterator[Arg]) -> Arg:
        if nest.kind == "leaf":
            return next(leaves)
        items = tuple(self.packed(b, part, leaves) for part in nest.parts.values())
        type = self._around(nest, list(map(type_of, items)))
        if nest.kind == "dict":
            return b.add("prim::DictConstruct", {"keys": tuple(nest.parts), "values": items}, [type]).result
        return b.add(f"prim::{type.name.title()}Construct", {"items": items}, [type]).result

    def unpacked(self, b: Builder, nest: Nest, whole: Value, leaves: list[Type]) -> list[Value]:
        """`leaves` has the types of the flat inputs that are still to come."""
        if nest.kind == "leaf":
            leaves.pop(0)
            return [whole]
        upcoming = iter(list(leaves))
        types = [self.type_of(part, upcoming) for part in nest.parts.values()]
        if nest.kind == "dict":
            kinds = (f"aten::__getitem__.Dict_{type(key).__name__}" for key in nest.parts)
            items = [b.op(kind, whole, key, type=own) for kind, key, own in zip(kinds, nest.parts, types, strict=True)]
        else:
            items = b.add("prim::Unpack", {"self": whole}, types).results if types else []
        for key, item in zip(nest.parts, items, strict=True):
            item.name = key if isinstance(key, str) and key.isidentifier() else None
        return [
            x
            for part, item in zip(nest.parts.values(), items, strict=True)
            for x in self.unpacked(b, part, item, leaves)
        ]


def _common(types: Sequence[Type]) -> Type:
    return types[0] if len(set(types)) == 1 else ANY


def leaf_types(values: Sequence[Any]) -> list[Type]:
    return [Type(each.kind) if isinstance(each, Named) else type_of(each) for each in values]


def add_parameters(b: Builder, forward: Method, file: ProgramFile, nesting: Nesting) -> list[Value]:
    """Returns the flat inputs."""
    leaves, inputs = leaf_types(file.inputs), []
    for name, nest in zip(identifiers(list(file.arguments.parts), "arg"), file.arguments.parts.values(), strict=True):
        type = nesting.type_of(nest, iter(leaves))
        param = forward.add_param(Type("Optional", (TENSOR,)) if type == NONE else type, name)
        inputs += nesting.unpacked(b, nest, param, leaves)
    return inputs


def add_checks(
    b: Builder, file: ProgramFile, inputs: Sequence[Value], conditions: Sequence[str], *, checks: Checks
) -> list[Method]:
    """The graph holds only for the inputs that it was exported for, and so rejects the others.

    Returns the function that long conditions go into.
    """

    @functools.cache
    def size(name: str) -> Arg:
        at, _, axis = name.removeprefix("in").partition("_")
        return b.op("aten::size.int", inputs[int(at)], int(axis), type=INT) if axis else inputs[int(at)]

    sizes = file.sizes
    for at, (value, wanted, name) in enumerate(zip(inputs, file.inputs, sizes.names, strict=True)):
        if not isinstance(wanted, Named):
            b.require(_is_equal(b, value, wanted), f"this model was exported only for {name}={wanted!r}")
        elif wanted.kind == "Tensor":
            shape = tuple(
                None if own == f"in{at}_{axis}" else own if isinstance(own, int) else b.formula(own, size)
                for axis, own in (sizes.shapes[at] or {}).items()
            )
            b.add(GUARD, {"tensor": value, "shape": shape, "name": name}, ())
            if checks != "sizes":
                dtype = b.op("prim::dtype", value, type=DTYPE)
                message = f"this model was exported only for {name} in {file.dtypes[at]}"
                b.require(b.op("aten::eq.int", dtype, file.dtypes[at], type=BOOL), message, "TypeError")
            if checks == "strides":
                message = f"this model was exported only for a contiguous {name}"
                b.require(b.op("aten::is_contiguous", value, type=BOOL), message)
    if sum(map(len, conditions)) <= _LONGEST_IN_FORWARD:
        _require_all(b, conditions, size, sizes)
        return []
    function = Method("require_sizes", None)
    names = identifiers([re.sub(r"\.size\((\d+)\)", r"_\1", sizes.worded(name)) for name in sizes.example], "size")
    params = {name: function.add_param(INT, own) for name, own in zip(sizes.example, names, strict=True)}
    _require_all(Builder(function.body), conditions, params.__getitem__, sizes)
    function.body.results, function.result_types = [None], [NONE]
    b.add("prim::Call", dict(zip(names, map(size, params), strict=True)), [NONE], callee=function)
    return [function]


def _require_all(b: Builder, conditions: Sequence[str], size: Callable[[str], Arg], sizes: TakenSizes) -> None:
    for condition in conditions:
        text = sizes.worded(condition)
        message = f"exported only for sizes where {text}" if len(text) < 48 else "not exported for these sizes"
        b.require(b.formula(condition, size), f"this model was {message}")


def _is_equal(b: Builder, value: Value, constant: Any) -> Arg:
    if constant is None:
        return b.op("aten::__is__", value, None, type=BOOL)
    if isinstance(constant, bool):
        return value if constant else b.number("not", value)
    return b.number("eq", value, constant)

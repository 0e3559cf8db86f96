"""TorchScript's static types, and its rules for them."""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from unjit.converter.sources.torchscript.reading.syntax import CodeError, dotted


class ScriptType(NamedTuple):
    """`qualified` names the definition of a Module, Class, Interface, Enum, Custom class, Function or named Tuple."""

    name: str
    items: tuple[ScriptType, ...] = ()
    qualified: str = ""

    def __str__(self) -> str:
        if self.qualified:
            return self.qualified.rpartition(".")[2]
        return f"{self.name}[{', '.join(map(str, self.items)) or '()'}]" if self.name in _GENERIC else self.name


TENSOR, INT, FLOAT, COMPLEX, NUMBER, BOOL, STR, NONE, DEVICE, ANY = map(
    ScriptType, ("Tensor", "int", "float", "complex", "number", "bool", "str", "None", "Device", "Any")
)
_GENERIC = ("List", "Tuple", "Dict", "Optional", "Union", "Future", "Await", "RRef")
_COUNTS = {"List": 1, "Dict": 2, "Optional": 1, "Future": 1, "Await": 1, "RRef": 1}
_VARIABLES = ("t", "t1", "t2", "tVal")  # of schemas
# Types that stand for a whole family, as in `isinstance(x, list)`.
_FAMILIES = {"list": "List", "tuple": "Tuple", "AnyEnumType": "Enum", "AnyClassType": "Class"}
_PLAIN = {
    **{type.name: type for type in (TENSOR, INT, FLOAT, COMPLEX, NUMBER, BOOL, STR, NONE, DEVICE, ANY)},
    **{name: ScriptType(name) for name in (*_VARIABLES, *_FAMILIES, "Generator", "Storage", "Stream", "QScheme")},
    "NoneType": NONE,
    "int64_t": INT,
}
_OF_VALUES = {bool: BOOL, int: INT, float: FLOAT, complex: COMPLEX, str: STR, type(None): NONE}


def list_of(item: ScriptType) -> ScriptType:
    return ScriptType("List", (item,))


def type_of_scalar(value: Any) -> ScriptType:
    return _OF_VALUES[type(value)]


def read_type(node: ast.expr, named: Callable[[str], ScriptType]) -> ScriptType:
    """An annotation. `named` looks up a qualified name."""
    if isinstance(node, ast.Subscript) and (name := dotted(node.value)) in _GENERIC:
        parts = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        items = tuple(read_type(part, named) for part in parts)
        if len(items) == _COUNTS.get(name, len(items)) and (items or name == "Tuple"):
            return ScriptType(name, items)
    elif isinstance(node, ast.Constant) and node.value is None:
        return NONE
    elif (name := dotted(node)) in _PLAIN:
        return _PLAIN[name]
    elif name.startswith("__torch__."):
        return named(name)
    raise CodeError(f"{ast.unparse(node)} is not a type")


def alternatives(type: ScriptType) -> tuple[ScriptType, ...]:
    if type.name in ("Optional", "Union"):
        return (*(each for item in type.items for each in alternatives(item)), *[NONE] * (type.name == "Optional"))
    return (INT, FLOAT, COMPLEX) if type == NUMBER else (type,)


def is_subtype(type: ScriptType, of: ScriptType) -> bool:
    if of in (type, ANY):
        return True
    if type.name in ("Optional", "Union", "number"):
        return all(is_subtype(each, of) for each in alternatives(type))
    if of.name in ("Optional", "Union", "number"):
        return any(is_subtype(type, each) for each in alternatives(of))
    if of.name == "Interface":  # TorchScript has compared their methods
        return type.name in ("Module", "Class", "Interface")
    if type.name == of.name in ("Tuple", "Future", "Await"):
        is_named_apart = of.qualified and not type.qualified
        return not is_named_apart and len(type.items) == len(of.items) and all(map(is_subtype, type.items, of.items))
    return _FAMILIES.get(of.name) == type.name


def unified(types: Iterable[ScriptType]) -> ScriptType:
    """The narrowest type that holds them all."""
    whole, *others = types
    for type in others:
        if is_subtype(type, whole):
            continue
        if is_subtype(whole, type):
            whole = type
        elif whole.name == type.name == "Tuple" and len(whole.items) == len(type.items):
            whole = ScriptType("Tuple", tuple(map(unified, zip(whole.items, type.items, strict=True))))
        else:
            parts = dict.fromkeys((*alternatives(whole), *alternatives(type)))
            some = tuple(part for part in parts if part != NONE)
            whole = ScriptType("Optional", some) if len(some) == 1 else ScriptType("Union", tuple(parts))
    return whole


def bind_variables(formal: ScriptType, actual: ScriptType, bound: dict[str, ScriptType]) -> None:
    """Note what the variables in a schema's type stand for. The first place that shows one decides."""
    if formal.name in _VARIABLES:
        bound.setdefault(formal.name, actual)
    elif formal.name == actual.name:
        for item, given in zip(formal.items, actual.items, strict=False):
            bind_variables(item, given, bound)
    elif formal.name == "Optional" and actual != NONE:
        bind_variables(formal.items[0], actual, bound)
    elif formal.name == "List" and actual.name == "Tuple" and actual.items:
        bind_variables(formal.items[0], unified(actual.items), bound)


def substituted(type: ScriptType, bound: dict[str, ScriptType]) -> ScriptType:
    items = tuple(substituted(item, bound) for item in type.items)
    if type.name == "Optional" and items[0].name in ("Optional", "Union"):
        return unified([items[0], NONE])
    return bound.get(type.name, type._replace(items=items))

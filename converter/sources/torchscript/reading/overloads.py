"""The text names an op and not its overload. Choose the one that TorchScript would, from the types of the arguments."""

from __future__ import annotations

import ast
from functools import cache
from typing import Any, NamedTuple

import torch

from unjit.converter.sources.torchscript.reading.types import (
    BOOL,
    COMPLEX,
    DEVICE,
    FLOAT,
    INT,
    NONE,
    NUMBER,
    STR,
    TENSOR,
    ScriptType,
    bind_variables,
    is_subtype,
    read_type,
    substituted,
)
from unjit.passes.ir.schemas import custom_class_methods, overloads_of, takes_more

_NEVER_CHOSEN = ("aten::view.dtype", "aten::max.unary_out", "aten::min.unary_out")
# The ops that TorchScript puts in unasked, by the type that is given and the one that is wanted.
CONVERSIONS = {
    (TENSOR, FLOAT): "aten::FloatImplicit",
    (TENSOR, COMPLEX): "aten::ComplexImplicit",
    (TENSOR, INT): "aten::IntImplicit",
    (TENSOR, NUMBER): "aten::ScalarImplicit",
    (NUMBER, FLOAT): "aten::Float",
    (NUMBER, COMPLEX): "aten::Complex",
    (NUMBER, INT): "aten::Int",
    (BOOL, FLOAT): "aten::Float",
    (BOOL, INT): "aten::Int",
    (BOOL, NUMBER): "aten::Int",
    (STR, DEVICE): "aten::device",
}


class Formal(NamedTuple):
    name: str
    type: ScriptType
    is_keyword: bool
    length: int | None  # of a list that a single number may stand for
    default: Any  # or `...`


class Overload(NamedTuple):
    kind: str
    formals: tuple[Formal, ...]
    results: tuple[ScriptType, ...]
    takes_more: bool


def _type(argument: torch.Argument) -> ScriptType:
    return _parsed(argument.type.annotation_str)


@cache
def _parsed(annotation: str) -> ScriptType:
    return read_type(ast.parse(annotation, mode="eval").body, lambda name: ScriptType("Custom", (), name))


def _overload(schema: Any) -> Overload:
    formals = tuple(
        Formal(each.name, _type(each), each.kwarg_only, each.N, each.default_value if each.has_default_value() else ...)
        for each in schema.arguments
    )
    kind = f"{schema.name}.{schema.overload_name}".removesuffix(".")
    return Overload(kind, formals, tuple(map(_type, schema.returns)), "::" in kind and takes_more(kind))


@cache
def _overloads(name: str) -> list[Overload]:
    return [each for each in map(_overload, overloads_of(name)) if each.kind not in _NEVER_CHOSEN]


def custom_method(owner: ScriptType, name: str) -> Overload | None:
    schemas = (each for each in custom_class_methods() if each.name == name and each.arguments)
    return next((_overload(each) for each in schemas if _type(each.arguments[0]) == owner), None)


def wanted_part(given: ScriptType, wanted: ScriptType) -> ScriptType:
    """What is converted to an optional type is converted to its item."""
    return wanted.items[0] if wanted.name == "Optional" and given.name != "Optional" and given != NONE else wanted


def is_list_in_a_tuple(given: ScriptType, wanted: ScriptType) -> bool:
    return given.name == "Tuple" and wanted.name == "List" and all(is_subtype(x, wanted.items[0]) for x in given.items)


def is_repeated(given: ScriptType, formal: Formal) -> bool:
    wanted = wanted_part(given, formal.type)
    return bool(formal.length) and given in (INT, FLOAT) and wanted.name == "List" and wanted.items[0] == given


@cache
def choose(name: str, args: tuple[ScriptType, ...], keywords: tuple[tuple[str, ScriptType], ...]) -> Overload | None:
    """The first that fits as it is, or else with conversions. Its types have no variables left."""
    for converts in (False, True):
        for overload in _overloads(name):
            if fitted := _fitted(overload, args, dict(keywords), converts):
                return fitted
    return None


@cache
def settled(name: str, args: tuple[ScriptType, ...]) -> str | None:
    """TorchScript forgets its choice, and runs the first overload that takes all the arguments by position."""
    for overload in _overloads(name):
        bound: dict[str, ScriptType] = {}
        pairs = list(zip(overload.formals, args, strict=False))
        for formal, given in pairs:
            bind_variables(formal.type, given, bound)
        has_all = len(pairs) == len(overload.formals) and (overload.takes_more or len(pairs) == len(args))
        if has_all and all(is_subtype(given, substituted(formal.type, bound)) for formal, given in pairs):
            return overload.kind
    return None


def _fitted(
    overload: Overload, args: tuple[ScriptType, ...], keywords: dict[str, ScriptType], converts: bool
) -> Overload | None:
    positional, bound = list(args), dict[str, ScriptType]()
    for formal in overload.formals:
        given = positional.pop(0) if positional and not formal.is_keyword else keywords.pop(formal.name, None)
        if given is None:
            if formal.default is ...:
                return None
            continue
        bind_variables(formal.type, given, bound)
        wanted = wanted_part(given, substituted(formal.type, bound))
        fits = is_subtype(given, wanted) or is_list_in_a_tuple(given, wanted) or is_repeated(given, formal)
        if not (fits or (converts and (given, wanted) in CONVERSIONS)):
            return None
    if keywords or (positional and not overload.takes_more):
        return None
    return overload._replace(
        formals=tuple(formal._replace(type=substituted(formal.type, bound)) for formal in overload.formals),
        results=tuple(substituted(result, bound) for result in overload.results),
    )

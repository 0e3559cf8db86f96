"""Pieces of Python syntax. Text from a file enters the output only through `literal` or past `is_identifier`."""

from __future__ import annotations

import ast
import keyword
import math
import re
import unicodedata
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch


def is_identifier(text: str) -> bool:
    """Whether Python reads the text as this very name, inside a class too."""
    is_mangled = text.startswith("__") and not text.endswith("__")
    is_plain = text.isidentifier() and not keyword.iskeyword(text) and text != "__debug__"
    return is_plain and not is_mangled and unicodedata.normalize("NFKC", text) == text


def to_identifier(text: str) -> str:
    if is_identifier(text):
        return text
    plain = re.sub(r"\W+", "_", text, flags=re.ASCII).strip("_") or "value"
    return f"_{plain}" if plain[0].isdigit() else f"{plain}_" if keyword.iskeyword(plain) else plain


def unused_name(wish: str, taken: Container[str]) -> str:
    name, number = wish, 1
    while name in taken:
        number += 1
        name = f"{wish}_{number}" if re.search(r"\dd?$", wish) else f"{wish}{number}"
    return name


def snake_case(text: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", text).lower()


def name(text: str) -> ast.expr:
    """A name or a dotted name of our own."""
    first, *rest = text.split(".")
    node: ast.expr = ast.Name(first, ast.Load())
    for part in rest:
        node = ast.Attribute(node, part, ast.Load())
    return node


def attribute(owner: ast.expr, text: str) -> ast.expr:
    return ast.Attribute(owner, text, ast.Load()) if is_identifier(text) else call("getattr", owner, literal(text))


def assign_attribute(owner: ast.expr, text: str, value: ast.expr) -> ast.stmt:
    if is_identifier(text):
        return assign(attribute(owner, text), value)
    return ast.Expr(call("setattr", owner, literal(text), value))


def call(function: str | ast.expr, /, *args: ast.expr, **keywords: ast.expr) -> ast.Call:
    function = name(function) if isinstance(function, str) else function
    return ast.Call(function, list(args), [ast.keyword(key, value) for key, value in keywords.items()])


def subscript(owner: ast.expr, index: ast.expr) -> ast.expr:
    return ast.Subscript(owner, index, ast.Load())


def tuple_of(items: Iterable[ast.expr]) -> ast.Tuple:
    return ast.Tuple(list(items), ast.Load())


def list_of(items: Iterable[ast.expr]) -> ast.List:
    return ast.List(list(items), ast.Load())


def one_or_tuple(items: Sequence[ast.expr]) -> ast.expr:
    return items[0] if len(items) == 1 else tuple_of(items)


def assign(target: ast.expr, value: ast.expr) -> ast.Assign:
    return ast.Assign([target], value, lineno=0)


def function(
    title: str, params: Sequence[ast.arg], defaults: Sequence[ast.expr], body: list[ast.stmt], returns: ast.expr
) -> ast.FunctionDef:
    arguments = ast.arguments([], list(params), None, [], [], None, list(defaults))
    return ast.FunctionDef(title, arguments, body or [ast.Pass()], [], returns, lineno=0)


def class_definition(title: str, bases: Iterable[str], body: list[ast.stmt]) -> ast.stmt:
    return ast.ClassDef(title, [name(base) for base in bases], [], body or [ast.Pass()], [])


def literal(value: Any) -> ast.expr:
    """An expression for exactly this value. Signs are operators, so that `(-2) ** x` gets its parentheses."""
    match value:
        case None | bool() | str():
            return ast.Constant(value)
        case float() if math.isnan(value):
            return name("math.nan")
        case int() | float() if value < 0 or (value == 0 and math.copysign(1, value) < 0):
            return ast.UnaryOp(ast.USub(), literal(-value))
        case float() if value == math.pi:
            return name("math.pi")
        case int() | float():
            return name("math.inf") if value == math.inf else ast.Constant(value)
        case complex():
            return call("complex", literal(value.real), literal(value.imag))
        case torch.dtype() | torch.layout() | torch.memory_format() | torch.qscheme():
            return name(str(value))
        case torch.device():
            return call("torch.device", literal(str(value)))
        case tuple():
            return tuple_of(map(literal, value))
        case list():
            return list_of(map(literal, value))
    raise NotImplementedError(f"a value of type {type(value).__name__}")


_OPPOSITES: Mapping[type, type] = {
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
}


def negated(test: ast.expr) -> ast.expr:
    """`not test`, for a test that gives a bool. `<` has no opposite, because of NaN."""
    if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
        return test.operand
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and type(test.ops[0]) in _OPPOSITES:
        return ast.Compare(test.left, [_OPPOSITES[type(test.ops[0])]()], test.comparators)
    return ast.UnaryOp(ast.Not(), test)


def names_in(node: ast.AST) -> list[ast.Name]:
    """From left to right."""
    found: list[ast.Name] = []
    pending: list[Any] = [node]
    while pending:  # by hand, since this is the emitter's inner loop and `ast.walk` takes three times as long
        kind = type(last := pending.pop())
        if kind is ast.Name:
            found.append(last)
        elif kind is list:
            pending += reversed(last)
        elif kind is not ast.Constant and isinstance(last, ast.AST):
            pending += reversed(vars(last).values())
    return found


def bodies(statement: ast.stmt) -> Iterator[list[ast.stmt]]:
    """The lists of statements directly inside this one."""
    for field in ("body", "orelse"):
        if isinstance(inner := getattr(statement, field, None), list):
            yield inner


def ends(body: Sequence[ast.stmt]) -> bool:
    """Whether control never runs past the last of these statements."""
    last = body[-1] if body else None
    if isinstance(last, (ast.If, ast.With)):
        return all(map(ends, bodies(last)))
    return isinstance(last, (ast.Return, ast.Raise, ast.Break, ast.Continue))


def same(first: ast.AST, second: ast.AST) -> bool:
    return ast.unparse(first) == ast.unparse(second)

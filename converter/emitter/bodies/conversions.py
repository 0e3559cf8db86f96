"""The expression that makes floats of the numbers in an argument, as deep as its type goes."""

from __future__ import annotations

import ast
from collections.abc import Callable
from functools import partial

from unjit.converter.emitter import syntax
from unjit.converter.emitter.namespace import Namespace
from unjit.passes.ir.types import Type
from unjit.passes.pythonic.floats import holds_floats


def converted(subject: Callable[[], ast.expr], type: Type, namespace: Namespace, depth: int = 1) -> ast.expr:
    """`subject` gives the expression anew for each place where it stands."""

    def inner(part: Callable[[], ast.expr], item: Type) -> ast.expr:
        return converted(part, item, namespace, depth + 1)

    if not holds_floats(type):
        return subject()
    if type.name in ("float", "complex"):
        return syntax.call(type.name, subject())
    if type.name == "Optional":
        is_none = ast.Compare(subject(), [ast.Is()], [syntax.literal(None)])
        return ast.IfExp(is_none, syntax.literal(None), inner(subject, type.items[0]))
    key, item = (partial(ast.Name, name + "_" * depth) for name in ("key", "item"))
    if type.name == "list":
        return ast.ListComp(inner(item, type.items[0]), [ast.comprehension(item(), subject(), [], 0)])
    if type.name == "dict":
        pairs = syntax.call(syntax.attribute(subject(), "items"))
        loop = ast.comprehension(syntax.tuple_of([key(), item()]), pairs, [], 0)
        return ast.DictComp(inner(key, type.items[0]), inner(item, type.items[1]), [loop])
    fields = type.definition.fields.values() if type.definition else type.items
    items = [
        inner(partial(lambda at: syntax.subscript(subject(), syntax.literal(at)), index), field)
        for index, field in enumerate(fields)
    ]
    return syntax.call(namespace.annotation(type), *items) if type.definition else syntax.tuple_of(items)

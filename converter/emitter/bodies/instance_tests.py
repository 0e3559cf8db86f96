"""`isinstance`, where TorchScript tells more types apart than Python: lists by their items, and bools from ints."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence
from functools import partial

from unjit.converter.emitter import syntax
from unjit.converter.emitter.namespace import Namespace
from unjit.passes.ir.types import ANY, BOOL, INT, NONE, Type

Subject = Callable[[], ast.expr]  # gives the tested expression anew for each place where it stands


def instance_test(
    subject: Subject, declared: Type, types: Sequence[Type], namespace: Namespace, depth: int = 1
) -> ast.expr:
    """Only as exact as the `declared` type of the subject makes necessary."""
    wanted = [member for type in types for member in _members(type)]
    rivals = [member for member in _members(declared) if member not in wanted]
    exact = [type for type in wanted if any(_look_alike(type, rival) for rival in rivals)]
    tests = [_exact_test(subject, type, namespace, depth) for type in exact]
    if classes := [_python_class(type, namespace) for type in wanted if type not in exact]:
        tests.insert(0, syntax.call("isinstance", subject(), syntax.one_or_tuple(classes)))
    return tests[0] if len(tests) == 1 else ast.BoolOp(ast.Or(), tests)


def _members(type: Type) -> list[Type]:
    if type.name not in ("Optional", "Union"):
        return [type]
    return [member for item in type.items for member in _members(item)] + [NONE] * (type.name == "Optional")


def _look_alike(type: Type, rival: Type) -> bool:
    if type == INT:
        return rival in (BOOL, ANY)
    return bool(type.items) and not type.definition and rival.name in (type.name, "Any")


def _python_class(type: Type, namespace: Namespace) -> ast.expr:
    return (
        syntax.call("type", syntax.literal(None))
        if type == NONE
        else namespace.annotation(Type(type.name, (), type.definition))
    )


def _exact_test(subject: Subject, type: Type, namespace: Namespace, depth: int) -> ast.expr:
    def holds(part: Subject, item: Type) -> ast.expr:
        return instance_test(part, ANY, [item], namespace, depth + 1)

    def all_are(items: ast.expr, item: Type) -> ast.expr:
        each = partial(ast.Name, f"member{depth}")
        return syntax.call("all", ast.GeneratorExp(holds(each, item), [ast.comprehension(each(), items, [], 0)]))

    if type == INT:
        return ast.Compare(syntax.call("type", subject()), [ast.Is()], [syntax.name("int")])
    tests: list[ast.expr] = [syntax.call("isinstance", subject(), syntax.name(type.name))]
    if type.name == "tuple":
        tests.append(ast.Compare(syntax.call("len", subject()), [ast.Eq()], [syntax.literal(len(type.items))]))
        for index, item in enumerate(type.items):
            tests.append(holds(partial(lambda i: syntax.subscript(subject(), syntax.literal(i)), index), item))
    else:
        tests.append(all_are(subject(), type.items[0]))
        tests += [all_are(syntax.call(syntax.attribute(subject(), "values")), item) for item in type.items[1:]]
    return ast.BoolOp(ast.And(), tests)

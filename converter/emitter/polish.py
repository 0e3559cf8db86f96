"""The last touches to a named function: forms that say the same as others, as a person would write them."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from converter.emitter import syntax
from converter.emitter.while_loops import restore_condition

_FAILED_ASSERTION = "AssertionError: "


def polish(body: list[ast.stmt], annotation_of: Callable[[str], ast.expr | None], numbers: set[str]) -> list[ast.stmt]:
    """`annotation_of` gives the type of a variable, and `numbers` are the variables that cannot change in place."""
    body = _polish(_Expressions().visit(ast.Module(body, [])).body)
    _drop_last(body, lambda last: isinstance(last, ast.Return) and last.value is None and not _returns_values(body))
    body = _polish(body)
    annotated: set[str] = set()
    for holder in ast.walk(ast.Module(body, [])):
        for statements in syntax.bodies(holder):  # type: ignore[arg-type]
            for index, statement in enumerate(statements):
                match statement:
                    case ast.Assign([ast.Name(name) as target], ast.List([]) | ast.Dict([]) as empty) if (
                        name not in annotated
                    ):
                        annotated.add(name)
                        if annotation := annotation_of(name):
                            statements[index] = ast.AnnAssign(target, annotation, empty, 1)
                    case ast.Assign([ast.Name(name) as target], ast.BinOp(ast.Name(same), operator, amount)):
                        if name == same and name in numbers:
                            statements[index] = ast.AugAssign(target, operator, amount)
                    case ast.Return(ast.Tuple([_, _, *_] as items)):  # `ast.unparse` would add parentheses
                        statement.value = ast.Name(", ".join(map(ast.unparse, items)))
                    case ast.Assign([ast.Tuple()], ast.Tuple([_, _, *_] as items)):
                        statement.value = ast.Name(", ".join(map(ast.unparse, items)))
                    case ast.Return(None) if _returns_values(body):
                        statement.value = syntax.literal(None)
    return body


class _Expressions(ast.NodeTransformer):
    """What is left over once values are inlined."""

    def visit(self, node: ast.AST) -> Any:
        match self.generic_visit(node):
            case ast.UnaryOp(ast.Not(), ast.Compare() as test):
                return syntax.negated(test)
            case ast.Call(ast.Name("list"), [ast.Call(ast.Name("list")) | ast.ListComp() as inner]):
                return inner
            case ast.Call(ast.Name("dict"), [ast.ListComp(ast.Tuple([key, value]) as pair, [loop])]):
                return (
                    syntax.call("dict", loop.iter)
                    if syntax.same(pair, loop.target)
                    else ast.DictComp(key, value, [loop])
                )
            case ast.ListComp(ast.Name() as item, [loop]) if syntax.same(item, loop.target):
                return syntax.call("list", loop.iter)
            case ast.BinOp(_, ast.Pow(), ast.UnaryOp(ast.USub(), ast.Constant()) as exponent) as power:
                power.right = ast.Name(ast.unparse(exponent))  # without parentheses
            case ast.For(_, ast.Call(ast.Name("list"), [ast.Call(ast.Attribute(ast.Name(table))) as view])) as loop:
                if all(name.id != table for statement in loop.body for name in syntax.names_in(statement)):
                    loop.iter = view
        return node


def _returns_values(body: list[ast.stmt]) -> bool:
    return any(isinstance(node, ast.Return) and node.value for node in ast.walk(ast.Module(body, [])))


def _polish(body: list[ast.stmt]) -> list[ast.stmt]:
    done: list[ast.stmt] = []
    for statement in body:
        for inner in syntax.bodies(statement):
            inner[:] = _polish(inner)
        if isinstance(statement, ast.Assign):
            done += _assignments(statement)
        elif isinstance(statement, ast.If):
            done += _branch(statement)
        else:
            if isinstance(statement, ast.While):
                restore_condition(statement, done)
                statement.test = _condition(statement.test)
            if isinstance(statement, (ast.While, ast.For)):
                _drop_last(statement.body, lambda last: isinstance(last, ast.Continue))
                statement.body = _polish(statement.body)
            if isinstance(statement, ast.Raise):
                _restore_assertion_error(statement)
            if getattr(statement, "body", None) == []:
                statement.body = [ast.Pass()]  # type: ignore[attr-defined]
            done.append(statement)
    return done


def _drop_last(body: list[ast.stmt], is_needless: Callable[[ast.stmt], bool]) -> None:
    if body and is_needless(body[-1]):
        body.pop()
    elif body and isinstance(body[-1], (ast.If, ast.With)):
        for inner in syntax.bodies(body[-1]):
            _drop_last(inner, is_needless)


def _assignments(statement: ast.Assign) -> list[ast.stmt]:
    """Without `x = x`, and one by one where the order does not matter."""
    target, value = statement.targets[0], statement.value
    if not (isinstance(target, ast.Tuple) and isinstance(value, ast.Tuple)):
        if isinstance(target, ast.Name) and isinstance(value, ast.Name) and target.id in (value.id, "_"):
            return []
        return [statement]
    pairs = [(left, right) for left, right in zip(target.elts, value.elts, strict=True) if not syntax.same(left, right)]
    for index, (left, _) in enumerate(pairs):
        if any(syntax.same(left, name) for _, right in pairs[index + 1 :] for name in syntax.names_in(right)):
            return [syntax.assign(*(syntax.tuple_of(side) for side in zip(*pairs, strict=True)))]
    return [syntax.assign(left, right) for left, right in pairs]


def _condition(test: ast.expr) -> ast.expr:
    """A test needs no `bool()`."""
    match test:
        case ast.Call(ast.Name("bool"), [inner]):
            return inner
        case ast.UnaryOp(ast.Not(), ast.Call(ast.Name("bool"), [inner])):
            return ast.UnaryOp(ast.Not(), inner)
        case ast.UnaryOp(ast.Not(), ast.Compare() | ast.UnaryOp(ast.Not()) as inner):
            return syntax.negated(inner)
        case ast.BoolOp(operator, values):
            parts = [part for value in values for part in (value.values if _is_joined(value, operator) else [value])]  # type: ignore[attr-defined]
            return ast.BoolOp(operator, list(map(_condition, parts)))
    return test


def _is_joined(node: ast.expr, operator: ast.boolop) -> bool:
    return isinstance(node, ast.BoolOp) and type(node.op) is type(operator)


def _branch(branch: ast.If) -> list[ast.stmt]:
    if not branch.body:
        branch = ast.If(syntax.negated(branch.test), branch.orelse, [])
    if not branch.body:
        return [ast.Expr(branch.test)] if any(isinstance(node, ast.Call) for node in ast.walk(branch.test)) else []
    branch.test = _condition(branch.test)
    match branch:
        case ast.If(test, [ast.Raise(ast.Call(ast.Name("AssertionError"), message))], []):
            return [ast.Assert(_condition(syntax.negated(test)), *message or [None])]  # type: ignore[list-item]
        case ast.If(test, [ast.If(inner, body, [])], []):
            return [ast.If(_condition(ast.BoolOp(ast.And(), [test, inner])), body, [])]
        case ast.If(_, body, [_, *_] as orelse) if syntax.ends(body):
            return [ast.If(branch.test, body, []), *orelse]
        case ast.If(
            _, _, [ast.If(ast.Compare(ops=[ast.NotEq()]) as guard, [ast.Raise()] as failure, []), _, *_] as orelse
        ):
            branch.orelse = [ast.If(syntax.negated(guard), orelse[1:], failure)]  # the last case of a chain
    return [branch]


def _restore_assertion_error(statement: ast.Raise) -> None:
    """A failed `assert` is saved as an exception of no class, whose message has a prefix."""
    match statement.exc:
        case ast.Call(ast.Name("RuntimeError"), [ast.Constant(str(text))]) if text.startswith(_FAILED_ASSERTION):
            message = text.removeprefix(_FAILED_ASSERTION)
            statement.exc = syntax.call("AssertionError", *([syntax.literal(message)] if message else []))
        case ast.Call(ast.Name("RuntimeError"), [ast.BinOp(ast.Constant(text), ast.Add(), rest)]) if (
            text == _FAILED_ASSERTION
        ):
            statement.exc = syntax.call("AssertionError", rest)

"""The last touches to a named function: rewrite statements into the equivalent forms that a person would write."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping
from typing import Any

from unjit.converter.emitter import syntax
from unjit.converter.emitter.bodies.while_loops import restore_condition
from unjit.passes.ir.types import Type

_FAILED_ASSERTION = "AssertionError: "


def polish(body: list[ast.stmt], types: Mapping[str, Type], annotation: Callable[[Type], ast.expr]) -> list[ast.stmt]:
    """`types` are those of the variables."""
    body = _polish(_Expressions().visit(ast.Module(body, [])).body)
    returns = [node for node in ast.walk(ast.Module(body, [])) if isinstance(node, ast.Return)]
    if any(node.value for node in returns):
        for node in returns:
            node.value = node.value or syntax.literal(None)
    else:
        _drop_last(body, ast.Return)
    return _Finish(types, annotation).visit(ast.Module(_polish(body), [])).body


class _Finish(ast.NodeTransformer):
    """The rewrites that run last, because the other rules would not recognise their results."""

    def __init__(self, types: Mapping[str, Type], annotation: Callable[[Type], ast.expr]) -> None:
        self.types = types
        self.annotation = annotation
        self.assigned: set[str] = set()

    def visit(self, node: ast.AST) -> Any:
        match self.generic_visit(node):
            case ast.Assign([ast.Name(name) as target], value) if name in self.types:
                type, is_first = self.types[name], name not in self.assigned
                self.assigned.add(name)
                if isinstance(value, ast.BinOp) and syntax.same(value.left, target) and not type.is_mutable:
                    return ast.AugAssign(target, value.op, value.right)
                if is_first and type.name in ("list", "dict") and ast.unparse(value) in ("[]", "{}"):
                    return ast.AnnAssign(target, self.annotation(type), value, 1)
            case (
                ast.Return(ast.Tuple([_, _, *_] as items)) | ast.Assign([ast.Tuple()], ast.Tuple([_, _, *_] as items))
            ) as holder:
                holder.value = _bare(*items)
            case ast.BinOp(_, ast.Pow(), ast.UnaryOp(ast.USub(), ast.Constant()) as exponent) as power:
                power.right = _bare(exponent)
            case ast.Call(_, [ast.GeneratorExp() as generator] as args, []):
                args[0] = ast.Name(ast.unparse(generator)[1:-1])
            case ast.BoolOp(_, values):
                values[:] = [_bare(each) if isinstance(each, (ast.Compare, ast.UnaryOp)) else each for each in values]
        return node


def _bare(*nodes: ast.expr) -> ast.expr:
    """As finished text, around which `ast.unparse` puts none of its needless parentheses."""
    return ast.Name(", ".join(map(ast.unparse, nodes)))


class _Expressions(ast.NodeTransformer):
    """Simplifies the expressions that inlining leaves behind."""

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
            case ast.For(_, ast.Call(ast.Name("list"), [ast.Call(ast.Attribute(ast.Name(table))) as view])) as loop:
                if all(
                    name.id not in (table, "self") for statement in loop.body for name in syntax.names_in(statement)
                ):
                    loop.iter = ast.Name(table) if ast.unparse(view).endswith(".keys()") else view
        return node


def _polish(body: list[ast.stmt]) -> list[ast.stmt]:
    done: list[ast.stmt] = []
    for statement in body:
        for inner in syntax.bodies(statement):
            inner[:] = _polish(inner)
        if isinstance(statement, ast.Assign):
            done += _assignments(statement)
        elif isinstance(statement, ast.If):
            done += _branch(statement)
        elif isinstance(statement, (ast.While, ast.For)):
            whole = restore_condition(statement, done) if isinstance(statement, ast.While) else statement
            _drop_last(statement.body, ast.Continue)
            statement.body = _polish(statement.body) or [ast.Pass()]
            if isinstance(statement, ast.While):
                statement.test = _condition(statement.test)
            done.append(whole)
        else:
            if isinstance(statement, ast.Raise):
                _restore_assertion_error(statement)
            if isinstance(statement, ast.With):
                statement.body = statement.body or [ast.Pass()]
            done.append(statement)
    return done


def _drop_last(body: list[ast.stmt], jump: type[ast.stmt]) -> None:
    """Drop the jumps that lead where control would go anyway."""
    if body and isinstance(body[-1], jump):
        body.pop()
    elif body and isinstance(body[-1], (ast.If, ast.With)):
        for inner in syntax.bodies(body[-1]):
            _drop_last(inner, jump)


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

"""Put the test of a `while` loop back at its head.

TorchScript computes it once before the loop, and again wherever a round ends.
"""

from __future__ import annotations

import ast
import copy
import operator
from collections.abc import Callable

from converter.emitter import syntax


def restore_condition(loop: ast.While, before: list[ast.stmt]) -> None:
    """`go = test; while go: ...; go = test` is `while test: ...`."""
    if not isinstance(loop.test, ast.Name) or not before:
        return
    flag, first = loop.test.id, before[-1]
    places = [
        (statements, index)
        for holder in ast.walk(loop)
        for statements in syntax.bodies(holder)  # type: ignore[arg-type]
        for index, statement in enumerate(statements)
        if _assigns(statement, flag)
    ]
    if (
        not places
        or not _assigns(first, flag)
        or sum(name.id == flag for name in syntax.names_in(loop)) != len(places) + 1
    ):
        return
    tests = [statements[index].value for statements, index in places]  # type: ignore[attr-defined]
    is_last = all(
        isinstance(statements[index + 1], ast.Continue) for statements, index in places if statements[index + 1 :]
    )
    continues = sum(isinstance(node, ast.Continue) for node in _own_statements(loop.body))
    if not is_last or continues != len(places) or not all(syntax.same(test, tests[0]) for test in tests):
        return
    known = _literals_set_by(before[:-1])
    if syntax.same(_folded(first.value, known), _folded(tests[0], known)):  # type: ignore[attr-defined]
        loop.test = tests[0]
        before.pop()
        for statements, index in reversed(places):
            del statements[index]


def _assigns(statement: ast.stmt, name: str) -> bool:
    return isinstance(statement, ast.Assign) and syntax.same(statement.targets[0], ast.Name(name))


def _own_statements(body: list[ast.stmt]) -> list[ast.stmt]:
    """Those of a loop's body, but not of the loops inside it."""
    nested = [inner for each in body if not isinstance(each, (ast.For, ast.While)) for inner in syntax.bodies(each)]
    return [*body, *(statement for inner in nested for statement in _own_statements(inner))]


def _literals_set_by(statements: list[ast.stmt]) -> dict[str, ast.expr]:
    """The variables that the last plain assignments give a number, or the value of another that stays."""
    known: dict[str, ast.expr] = {}
    changed: set[str] = set()
    for statement in reversed(statements):
        if not (isinstance(statement, ast.Assign) and isinstance(target := statement.targets[0], ast.Name)):
            break
        is_copy = isinstance(statement.value, ast.Name) and statement.value.id not in changed
        if target.id not in changed and (is_copy or _number(statement.value) is not None):
            known[target.id] = statement.value
        changed.add(target.id)
    return known


def _number(node: ast.expr) -> int | float | None:
    match node:
        case ast.Constant(int(value) | float(value)):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int(value) | float(value))):
            return -value
    return None


def _folded(test: ast.expr, known: dict[str, ast.expr]) -> ast.expr:
    """The test with these variables filled in, and the sums and comparisons of numbers worked out."""

    class Fold(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            return known.get(node.id, node)

        def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
            self.generic_visit(node)
            left, right = _number(node.left), _number(node.right)
            if left is None or right is None or type(node.op) not in _ARITHMETIC:
                return node
            return syntax.literal(_ARITHMETIC[type(node.op)](left, right))

        def visit_Compare(self, node: ast.Compare) -> ast.AST:
            self.generic_visit(node)
            left, right = _number(node.left), _number(node.comparators[0])
            if left is None or right is None or type(node.ops[0]) not in _ARITHMETIC:
                return node
            return syntax.literal(_ARITHMETIC[type(node.ops[0])](left, right))

        def visit_BoolOp(self, node: ast.BoolOp) -> ast.AST:
            self.generic_visit(node)
            neutral = isinstance(node.op, ast.And)
            first, *rest = node.values
            if isinstance(first, ast.Constant) and first.value is neutral:
                return rest[0] if len(rest) == 1 else ast.BoolOp(node.op, rest)
            return node

    folded: ast.expr = Fold().visit(copy.deepcopy(test))
    return folded


_ARITHMETIC: dict[type, Callable[[float, float], float]] = {
    ast.Add: operator.add, ast.Sub: operator.sub, ast.Mult: operator.mul, ast.Lt: operator.lt, ast.LtE: operator.le,
    ast.Gt: operator.gt, ast.GtE: operator.ge, ast.Eq: operator.eq, ast.NotEq: operator.ne,
}  # fmt: skip

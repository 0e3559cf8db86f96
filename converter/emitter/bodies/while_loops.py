"""Put the test of a `while` loop back at its head.

TorchScript computes it once before the loop, and again wherever a round ends.
"""

from __future__ import annotations

import ast
import copy
import operator
from collections.abc import Callable

from unjit.converter.emitter import syntax


def restore_condition(loop: ast.While, before: list[ast.stmt]) -> ast.stmt:
    """`go = test; while go: ...; go = test` is `while test: ...`. Takes the first assignment out of `before`.

    Where the tests do not read alike, each stays in its place: `if test: while True: ...; if not test: break`.
    """
    flag = loop.test.id if isinstance(loop.test, ast.Name) else ""
    first = _value_of(before[-1], flag) if before else None
    statements = _own_statements(loop.body)
    ends = [(body, index) for body, index in statements if isinstance(body[index], ast.Continue)]
    tests = [test for body, index in ends if index and (test := _value_of(body[index - 1], flag))]
    if first is None or len(tests) != len(ends) or sum(n.id == flag for n in syntax.names_in(loop)) != len(ends) + 1:
        return loop
    before.pop()
    known, test = _literals_set_by(before), (tests or [first])[0]
    is_one = all(syntax.same(each, test) for each in tests) and syntax.same(_folded(first, known), _folded(test, known))
    for (body, index), each in reversed(list(zip(ends, tests, strict=True))):
        is_needless = is_one or syntax.same(each, syntax.literal(True))
        body[index - 1 : index] = [] if is_needless else [ast.If(syntax.negated(each), [ast.Break()], [])]
    loop.test = test if is_one else syntax.literal(True)
    return loop if is_one or syntax.same(first, loop.test) else ast.If(first, [loop], [])


def _value_of(statement: ast.stmt, name: str) -> ast.expr | None:
    match statement:
        case ast.Assign([ast.Name(target)], value) if target == name:
            return value
    return None


def _own_statements(body: list[ast.stmt]) -> list[tuple[list[ast.stmt], int]]:
    """Where the statements of a loop's body stand, in order. Those of the loops inside it are not its own."""
    places = []
    for index, statement in enumerate(body):
        places.append((body, index))
        for inner in () if isinstance(statement, (ast.For, ast.While)) else syntax.bodies(statement):
            places += _own_statements(inner)
    return places


def _literals_set_by(statements: list[ast.stmt]) -> dict[str, ast.expr]:
    """The variables that the trailing assignments set to a number, or to another variable that is not changed later."""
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

"""Shorten a program's conditions on its sizes, without changing which sizes they allow.

torch records each question that any op asked, so most say only that some inner size is above 1, in a long formula.
Interval arithmetic finds a least value for each size, and drops the conditions that then always hold.
"""

from __future__ import annotations

import ast
import itertools
import math
import re
from collections.abc import Mapping
from functools import cache

from unjit.converter.sources.exported.sizes import TakenSizes

Range = tuple[float, float]  # the least and the greatest value. A condition is 0 or 1.
_ANY, _EITHER = (-math.inf, math.inf), (0, 1)
_MOST_TRIED = 300  # values of one size


def shortened_conditions(sizes: TakenSizes) -> list[str]:
    conditions = sorted(dict.fromkeys(sizes.conditions), key=len)
    ranges: dict[str, Range] = dict.fromkeys(sizes.example, (0, math.inf))
    for name, example in sizes.example.items():
        own = [each for each in conditions if name in re.findall(r"\w+", each)]
        tried = range(min(example, _MOST_TRIED))
        possible = (n for n in tried if all(_simplified(each, ranges | {name: (n, n)})[1][1] for each in own))
        ranges[name] = next(possible, len(tried)), math.inf
    rest = (_simplified(each, ranges) for each in conditions)
    bounds = [f"{name} >= {low}" for name, (low, _) in ranges.items() if low]
    return list(dict.fromkeys([*bounds, *(ast.unparse(node) for node, (low, _) in rest if not low)]))


@cache
def _parsed(condition: str) -> ast.expr:
    return ast.parse(condition, mode="eval").body


def _simplified(condition: str, ranges: Mapping[str, Range]) -> tuple[ast.expr, Range]:
    node, (low, high) = _visit(_parsed(condition), ranges)
    return node, (low, high) if 0 <= low <= high <= 1 else _EITHER


def _visit(node: ast.expr, ranges: Mapping[str, Range]) -> tuple[ast.expr, Range]:
    """The same formula, without each `max` and `min` whose choice is certain, and its range."""
    match node:
        case ast.Name(name):
            return node, ranges.get(name, _ANY)
        case ast.Constant(int() | float() as number):
            return node, (number, number)
        case ast.UnaryOp(ast.USub() | ast.Not() as sign, operand):
            operand, (low, high) = _visit(operand, ranges)
            negated = (1 - high, 1 - low) if isinstance(operand, ast.Compare | ast.BoolOp) else _EITHER
            return ast.UnaryOp(sign, operand), (-high, -low) if isinstance(sign, ast.USub) else negated
        case ast.BinOp(left, operator, right):
            (left, a), (right, b) = _visit(left, ranges), _visit(right, ranges)
            return ast.BinOp(left, operator, right), _arithmetic(operator, a, b)
        case ast.Compare(left, [test], [right]):
            (left, a), (right, b) = _visit(left, ranges), _visit(right, ranges)
            is_same = ast.dump(left) == ast.dump(right)
            return ast.Compare(left, [test], [right]), _test(test, (0, 0) if is_same else (a[0] - b[1], a[1] - b[0]))
        case ast.BoolOp(joint, values) if all(isinstance(value, ast.Compare | ast.BoolOp) for value in values):
            parts, spans = zip(*(_visit(value, ranges) for value in values), strict=True)
            pick = min if isinstance(joint, ast.And) else max
            return ast.BoolOp(joint, list(parts)), (pick(low for low, _ in spans), pick(high for _, high in spans))
        case ast.Call(ast.Name("min" | "max" as name), [first, second]):
            (first, a), (second, b) = sorted((_visit(first, ranges), _visit(second, ranges)), key=lambda part: part[1])
            if a[1] <= b[0]:
                return (first, a) if name == "min" else (second, b)
            pick = min if name == "min" else max
            return ast.Call(node.func, [first, second], []), (pick(a[0], b[0]), pick(a[1], b[1]))
    return node, _ANY


def _arithmetic(operator: ast.operator, a: Range, b: Range) -> Range:
    if isinstance(operator, ast.Add | ast.Sub):
        return (a[0] + b[0], a[1] + b[1]) if isinstance(operator, ast.Add) else (a[0] - b[1], a[1] - b[0])
    if isinstance(operator, ast.Mult):
        corners = [x * y if x and y else 0 for x, y in itertools.product(a, b)]
    elif b[0] <= 0 or not isinstance(b[0], int) or isinstance(operator, ast.Div):
        return _ANY
    elif isinstance(operator, ast.Mod):
        return (a[0] % b[0],) * 2 if (a[0], b[0]) == (a[1], b[1]) else (0, b[1] - isinstance(a[0], int))
    else:
        corners = [x if math.isinf(x) else -(x < 0) if math.isinf(y) else x // y for x, y in itertools.product(a, b)]
    return min(corners), max(corners)


def _test(test: ast.cmpop, difference: Range) -> Range:
    """Whether it holds for every difference in the range, and whether it holds for any."""
    low, high = difference
    always, ever = {
        ast.Eq: (low == high == 0, low <= 0 <= high),
        ast.NotEq: (not low <= 0 <= high, not low == high == 0),
        ast.Lt: (high < 0, low < 0),
        ast.LtE: (high <= 0, low <= 0),
        ast.Gt: (low > 0, high > 0),
        ast.GtE: (low >= 0, high >= 0),
    }[type(test)]
    return int(always), int(ever)

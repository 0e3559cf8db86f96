"""A function between the IR and its text: Python statements whose variables are numbered, not yet named."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field
from enum import IntEnum

from unjit.passes.ir.types import Type


class Purity(IntEnum):
    """What a statement may be moved across."""

    FREE = 0  # depends on nothing that can change
    READS = 1
    WRITES = 2  # or is random, or raises


@dataclass
class Variable:
    type: Type
    name: str | None = None  # the name in the original source, if known
    noun: str | None = None  # what it might be called otherwise
    is_parameter: bool = False


@dataclass
class Draft:
    """A function's body on its way to being printed. A variable's id starts with `%`."""

    params: list[str] = field(default_factory=list)
    body: list[ast.stmt] = field(default_factory=list)
    variables: dict[str, Variable] = field(default_factory=dict)
    purity: dict[ast.stmt, Purity] = field(default_factory=dict)
    has_loops: bool = False


def targets_of(statement: ast.stmt) -> list[ast.Name]:
    """The variables that the statement itself binds."""

    def bound(node: ast.expr | None) -> list[ast.Name]:
        if isinstance(node, ast.Tuple):
            return [name for item in node.elts for name in bound(item)]
        return [node] if isinstance(node, ast.Name) else []

    if isinstance(statement, ast.With):
        return bound(statement.items[0].optional_vars)
    return bound(statement.targets[0] if isinstance(statement, ast.Assign) else getattr(statement, "target", None))

"""Run model.py with a marker before each statement, to track the current line and the lines that have run."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import Any

from torch import nn

from unjit.converter import runtime
from unjit.converter.verify.judging import load_model

_NAME = "__lines__"


class Lines:
    def __init__(self) -> None:
        self.method = ""  # as `Block.forward`
        self.line: int | None = None
        self.lines_run: set[int] = set()
        self.methods_run: set[str] = set()

    def load(self, folder: Path) -> nn.Module:
        path = folder.resolve() / "model.py"
        tree = ast.parse(path.read_bytes(), path)
        for name, function in list(running_functions(tree)):
            _mark(function.body)
            function.body = [ast.With([ast.withitem(_call("inside", name, function))], function.body, **_at(function))]
        return load_model(folder, tree, **{_NAME: self})

    @contextmanager
    def inside(self, method: str) -> Iterator[None]:
        before, self.method = (self.method, self.line), method
        self.methods_run.add(method)
        try:
            yield
        finally:
            self.method, self.line = before

    def at(self, line: int) -> None:
        self.line = line
        self.lines_run.add(line)


def _mark(body: list[ast.stmt]) -> None:
    for statement in body:
        if isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
            _mark(statement.body)
            _mark(getattr(statement, "orelse", []))
    body[:] = [each for own in body for each in (ast.Expr(_call("at", own.lineno, own), **_at(own)), own)]


def _call(method: str, argument: str | int, place: ast.stmt) -> ast.Call:
    at = _at(place)
    function = ast.Attribute(ast.Name(_NAME, ast.Load(), **at), method, ast.Load(), **at)
    return ast.Call(function, [ast.Constant(argument, **at)], [], **at)


def _at(place: ast.stmt) -> dict[str, Any]:
    return {"lineno": place.lineno, "col_offset": place.col_offset}


def running_functions(tree: ast.Module) -> Iterator[tuple[str, ast.FunctionDef]]:
    """All methods except constructors, and the source's functions that they refer to, directly or indirectly."""
    free = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    pending = [
        (f"{owner.name}.{node.name}", node)
        for owner in tree.body
        if isinstance(owner, ast.ClassDef) and owner.name != "SkipInit"
        for node in owner.body
        if isinstance(node, ast.FunctionDef) and node.name != "__init__"
    ]
    while pending:
        name, function = pending.pop()
        yield name, function
        names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
        called = [free.pop(name) for name in names & free.keys()]
        pending += [(each.name, each) for each in called if ast.dump(each) not in _helpers()]


@cache
def _helpers() -> set[str]:
    """unjit's own functions, whose lines say nothing about the model."""
    files = Path(runtime.__file__).parent.glob("*.py")
    return {ast.dump(node) for file in files for node in ast.parse(file.read_bytes()).body}

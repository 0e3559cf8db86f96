"""Find the methods and branches of model.py that a verification never ran."""

from __future__ import annotations

import ast
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import FrameType
from typing import Any


class Coverage:
    def __init__(self, path: Path) -> None:
        self._file = str(path.resolve())
        self._text = path.read_bytes()
        self._lines: set[int] = set()
        self._entered: set[str] = set()

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.gettrace()
        sys.settrace(self._on_call)
        try:
            yield
        finally:
            sys.settrace(before)

    def _on_call(self, frame: FrameType, _event: str, _arg: Any) -> Any:
        if frame.f_code.co_filename != self._file:
            return None
        self._entered.add(frame.f_code.co_qualname)
        return self._on_line

    def _on_line(self, frame: FrameType, _event: str, _arg: Any) -> Any:
        self._lines.add(frame.f_lineno)
        return self._on_line

    def ran(self, method: str) -> bool:
        return f"Model.{method}" in self._entered

    def branches(self) -> dict[int, bool]:
        """The first line of each arm of an `if`, and whether it ran. Code that only builds the model is left out."""
        if b" if " not in self._text:
            return {}
        functions = list(_running_functions(ast.parse(self._text)))
        arms = [
            arm[0]
            for function in functions
            for node in ast.walk(function)
            if isinstance(node, ast.If)
            for arm in (node.body, node.orelse)
            if arm and not (arm is node.orelse and arm[0].col_offset == node.col_offset)  # that is an `elif`
        ]
        spans = {arm.lineno: range(arm.lineno, (arm.end_lineno or arm.lineno) + 1) for arm in arms}
        return {line: not self._lines.isdisjoint(span) for line, span in sorted(spans.items())}


def _is_ours(function: ast.FunctionDef) -> bool:
    """Whether it is one of unjit's support functions, whose branches say nothing about the model."""
    return ast.dump(function) in _support_functions()


@cache
def _support_functions() -> set[str]:
    files = (Path(__file__).parents[1] / "emitter" / "support").glob("*.py")
    return {ast.dump(node) for file in files for node in ast.parse(file.read_bytes()).body}


def _running_functions(tree: ast.Module) -> Iterator[ast.FunctionDef]:
    """All methods but constructors, and the source's functions that those name, directly or not."""
    free = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef) and not _is_ours(node)}
    members = (node for owner in tree.body if isinstance(owner, ast.ClassDef) for node in owner.body)
    pending = [node for node in members if isinstance(node, ast.FunctionDef) and node.name != "__init__"]
    while pending:
        yield (function := pending.pop())
        names = {node.id for node in ast.walk(function) if isinstance(node, ast.Name)}
        pending += [free.pop(name) for name in names & free.keys()]

"""Find the branches of model.py that a verification never ran."""

from __future__ import annotations

import ast
from pathlib import Path

from unjit.converter.verify.lines import Lines, running_functions


def branches(folder: Path, lines: Lines) -> dict[int, bool]:
    """The first line of each arm of an `if`, and whether it ran. Code that only builds the model is left out."""
    text = (folder / "model.py").read_bytes()
    if b" if " not in text:
        return {}
    starts = [
        arm[0].lineno
        for _, function in running_functions(ast.parse(text))
        for node in ast.walk(function)
        if isinstance(node, ast.If)
        for arm in (node.body, node.orelse)
        if arm
        and not (arm is node.orelse and arm[0].col_offset == node.col_offset)  # that is an `elif`
        and not _is_own_guard(arm[0])
    ]
    return {line: line in lines.lines_run for line in sorted(starts)}


def _is_own_guard(statement: ast.stmt) -> bool:
    """unjit adds these to an exported program, so they are no branch of the author's."""
    return isinstance(statement, ast.Raise) and "this model was exported only" in ast.unparse(statement)

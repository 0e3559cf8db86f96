"""Parse the text that TorchScript saves, which is nearly Python."""

from __future__ import annotations

import ast
import keyword
import math
import re
from typing import Any

_MARK = "\u01c3"  # a letter that no saved name has
_KEYWORD = "|".join(keyword.kwlist)
# An attribute may have any name. The first alternative steps over strings.
_RESERVED = re.compile(rf'"(?:[^"\\\n]|\\.)*"|(\.(?:{_KEYWORD})\b|^  (?:{_KEYWORD})(?= : ))', re.MULTILINE)
_NUMBERS = {"inf": math.inf, "nan": math.nan, "infj": complex(0, math.inf), "nanj": complex(0, math.nan)}


class CodeError(Exception):
    """The text is not what TorchScript writes."""


def parse(text: str) -> list[ast.stmt]:
    """Python's parser stops at 100 levels, and each `elif` is saved as one more. So it is given the lines flat."""
    lines = _RESERVED.sub(lambda found: found[0] + _MARK * bool(found[1]), text).split("\n")
    bare = [line.strip(" \r") for line in lines]
    flat = ast.parse("\n".join("0" if line == "else:" else line + "0" * line.endswith(":") for line in bare))
    top: list[ast.stmt] = []
    open_blocks = [(-1, top)]
    for statement in flat.body:
        line = lines[statement.lineno - 1]
        indent = len(line) - len(line.lstrip(" "))
        while open_blocks[-1][0] >= indent:
            open_blocks.pop()
        block = open_blocks[-1][1]
        if bare[statement.lineno - 1] == "else:":
            if not (block and isinstance(block[-1], ast.If)):
                raise SyntaxError("an else without an if", ("", statement.lineno, 0, line))
            open_blocks.append((indent, block[-1].orelse))
            continue
        block.append(statement)
        if hasattr(statement, "body") and bare[(statement.end_lineno or 0) - 1].endswith(":"):
            statement.body = []
            open_blocks.append((indent, statement.body))
    return top


def unmarked(name: str) -> str:
    return name.removesuffix(_MARK)


def dotted(node: ast.expr) -> str:
    """`a.b.c`, or nothing for another kind of expression."""
    parts = []
    while isinstance(node, ast.Attribute):
        parts.append(unmarked(node.attr))
        node = node.value
    return ".".join([node.id, *reversed(parts)]) if isinstance(node, ast.Name) else ""


def scalar(node: ast.expr) -> Any:
    """The number, string, bool or None that is written there. `...` for anything else."""
    if isinstance(node, ast.Constant):
        value = node.value
        if isinstance(value, bytes) or (type(value) is int and value > 2**63):
            raise CodeError(f"{value!r} is not a TorchScript value")
        # The text is read byte by byte, since an escape in a string stands for one byte.
        return value.encode("latin-1").decode() if isinstance(value, str) else value
    if isinstance(node, ast.Name):
        return _NUMBERS.get(node.id, ...)
    if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        return -value if isinstance(value := scalar(node.operand), int | float | complex) else ...
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Sub):
        real, other = scalar(node.left), scalar(node.right)
        if isinstance(real, int | float) and isinstance(other, complex):
            return complex(real, other.imag if isinstance(node.op, ast.Add) else -other.imag)
    return ...

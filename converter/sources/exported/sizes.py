"""The sizes that a program takes, as conditions in Python's syntax. `in0_2` is axis 2 of its first input."""

from __future__ import annotations

import ast
import functools
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

SIZE_FUNCTIONS = {"min": min, "max": max, "float": float, "int": int, "round": round, "abs": abs}
SIZE_FUNCTIONS |= {"floor": math.floor, "ceil": math.ceil, "sqrt": math.sqrt}
_SYMPY = {"Add": ast.Add, "Mul": ast.Mult, "FloorDiv": ast.FloorDiv, "Mod": ast.Mod, "PythonMod": ast.Mod}
_ARITHMETIC = (
    ast.Expression, ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.Call, ast.Name, ast.Constant, ast.Load,
    ast.Add, ast.Sub, ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.USub, ast.Not, ast.And, ast.Or, ast.Eq, ast.NotEq,
    ast.Lt, ast.LtE, ast.Gt, ast.GtE,
)  # fmt: skip
_PLACE = re.compile(r"L((?:\[[^\]]+\]|\.(?!size\()\w+)+)(?:\.size\(\)\[(\d+)\])?")
_SYMBOL = re.compile(r"\b[su]\d+\b")


@functools.cache
def _compiled(formula: str) -> Any:
    """The text is the file's, so it may hold nothing but arithmetic."""
    tree = ast.parse(formula, mode="eval")
    for node in ast.walk(tree):
        is_known = not isinstance(node, ast.Name) or node.id in SIZE_FUNCTIONS or re.fullmatch(r"in\d+_\d*", node.id)
        is_number = not isinstance(node, ast.Constant) or isinstance(node.value, int | float)
        if not (isinstance(node, _ARITHMETIC) and is_known and is_number):
            raise NotImplementedError(f"the condition {formula[:200]} on its sizes")
    return compile(tree, "<sizes>", "eval")


def value_of_formula(formula: str, sizes: Mapping[str, int]) -> Any:
    try:
        return eval(_compiled(formula), {"__builtins__": SIZE_FUNCTIONS}, sizes)
    except (ArithmeticError, ValueError):
        return False


def from_sympy(text: str) -> str:
    """`Mul(Integer(2), Symbol('s0', positive=True))` is `2 * s0`. What has no such form stays a call."""

    def plain(node: ast.expr) -> ast.expr:
        if not (isinstance(node, ast.Call) and isinstance(node.func, ast.Name)):
            return node
        name, args = node.func.id, list(map(plain, node.args))
        if name in _SYMPY:
            return functools.reduce(lambda left, right: ast.BinOp(left, _SYMPY[name](), right), args)
        return args[0] if name == "Integer" else ast.Call(ast.Name(name.lower()), args, [])

    return ast.unparse(plain(ast.parse(re.sub(r"Symbol\('(\w+)'[^)]*\)", r"\1", text), mode="eval").body))


class TakenSizes:
    """Each size in `shapes` is a number, the name of a free size, or a formula of those names."""

    def __init__(self, shapes: Sequence[Any], hints: Sequence[Any], paths: Sequence[tuple[Any, ...]]) -> None:
        """`shapes` are in the program's own symbols. An int that is free has a single one, and a constant has None."""
        axes = {
            f"in{at}_{axis}": (size, hint)
            for at, (shape, hinted) in enumerate(zip(shapes, hints, strict=True))
            for axis, size, hint in self._axes(shape, hinted)
        }
        self.example: dict[str, int] = {}  # the free sizes, as they were when it was exported
        self.conditions: list[str] = []
        self._symbols: dict[str, str] = {}
        for name, (size, hint) in sorted(axes.items(), key=lambda item: not _SYMBOL.fullmatch(str(item[1][0]))):
            if len(new := set(_SYMBOL.findall(str(size))) - self._symbols.keys()) == 1:
                self._solve(new.pop(), size, name)
                self.example[name] = hint
        self._axes_in_names = {
            name: name if name in self.example else size if isinstance(size, int) else self._in_names(size)
            for name, (size, _) in axes.items()
        }
        self.shapes = [
            None
            if shape is None
            else {axis: self._axes_in_names[f"in{at}_{axis}"] for axis, *_ in self._axes(shape, shape)}
            for at, shape in enumerate(shapes)
        ]
        self._inputs = {"_".join(map(str, path)): at for at, path in enumerate(paths)}
        self._inputs |= {f"flat_args_{at}": at for at in range(len(paths))}
        self.names = ["_".join(map(str, path)) for path in paths]

    @staticmethod
    def _axes(shape: Any, hints: Any) -> list[tuple[Any, Any, Any]]:
        if isinstance(shape, str):
            return [("", shape, hints)]
        return [] if shape is None else list(zip(range(len(shape)), shape, hints, strict=True))

    def _solve(self, symbol: str, size: str, name: str) -> None:
        """An axis may be declared as `32 * s0 + 1`."""
        formula = re.sub(rf"\b{symbol}\b", name, size)
        offset, at_one, at_two = (value_of_formula(formula, {name: n}) for n in range(3))
        if (step := at_one - offset) < 1 or at_two - at_one != step:
            raise NotImplementedError(f"an input of the size {size}")
        rest = f"({name} - {offset})" if offset else name
        self._symbols[symbol] = rest if step == 1 else f"({rest} // {step})"
        self.conditions += [f"{rest} % {step} == 0"] * (step > 1)

    def _in_names(self, formula: str) -> str:
        _compiled(formula := _SYMBOL.sub(lambda found: self._symbols[found[0]], formula))
        return formula

    def add_ranges(self, ranges: Mapping[str, Mapping[str, int | None]], *, is_own: bool) -> None:
        """torch writes 2 where it has assumed that a size is neither 0 nor 1, and by default still takes those.

        `is_own` says that unjit followed a module. Then a 2 is meant, and torch has silently assumed that no size is 0.
        """
        for size, bounds in ranges.items():
            if set(re.findall(r"\b[a-z]+\d+\b", size)) <= self._symbols.keys():  # or it depends on values
                low, high = max(bounds["min_val"] or 0, is_own and size.isidentifier()), bounds["max_val"]
                name = self._in_names(from_sympy(size))
                self.conditions += [f"{name} >= {int(low)}"] * (low > 0 and (low != 2 or is_own))
                self.conditions += [f"{name} <= {int(high)}"] if high is not None and high < 2**62 else []

    def add_guards(self, guards: Sequence[str]) -> None:
        def size_at(found: re.Match[str]) -> str:
            at = self._inputs.get("_".join(re.findall(r"\w+", found[1])))
            axis = f"in{at}_{found[2] or ''}"
            return f"({self._axes_in_names.get(axis, 'unknown')})"

        for guard in guards:
            if not re.search(r"\.(stride|storage_offset)\(\)", guard):
                text = re.sub(r"torch\._?sym_|math\.", "", _PLACE.sub(size_at, guard)).replace("trunc(", "int(")
                _compiled(text)
                self.conditions.append(ast.unparse(ast.parse(text)))

    def worded(self, formula: str) -> str:
        def size(found: re.Match[str]) -> str:
            return self.names[int(found[1])] + (f".size({found[2]})" if found[2] else "")

        return re.sub(r"\bin(\d+)_(\d*)", size, formula)

    def require(self, inputs: Sequence[Any], conditions: Sequence[str]) -> None:
        """Raise a ValueError unless the flat inputs have the shapes, and meet the conditions."""
        sizes: dict[str, Any] = {}
        for at, (value, shape) in enumerate(zip(inputs, self.shapes, strict=True)):
            found = {"": value} if isinstance(value, int) else dict(enumerate(getattr(value, "shape", [None] * 99)))
            if shape is not None and found.keys() != shape.keys():
                raise ValueError(f"{self.names[at]} must be a tensor with {len(shape)} axes")
            sizes |= {f"in{at}_{axis}": found[axis] for axis in shape or ()}
        equalities = [f"{name} == {size}" for name, size in self._axes_in_names.items() if size != name]
        for condition in (*equalities, *conditions):
            if not value_of_formula(condition, sizes):
                raise ValueError(f"it was exported only for sizes where {self.worded(condition)}")

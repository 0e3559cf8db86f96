"""The free sizes of an exported model, and the conditions on them under which it holds."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import onnx_ir as ir
import sympy
from torch import Tensor

from unjit.converter.targets.onnx.building import cast, constant, floor_divide, new_nodes, op
from unjit.converter.targets.onnx.checks import checked_zero, gate_outputs, gated

Axes: TypeAlias = frozenset[tuple[int, int]]  # each is the number of an input, and an axis of it

_INT, _FLOAT = ir.DataType.INT64, ir.DataType.DOUBLE
# By the name of sympy's or torch's class. Operands are integers, unless one of them or the result is not.
_OPERATIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(op, name) for name in ("Add", "Mul", "Max", "Min", "And", "Or", "Not", "Abs")},
    **dict.fromkeys(("Mod", "PythonMod"), op.Mod),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), floor_divide),
    **dict.fromkeys(("IntTrueDiv", "FloatTrueDiv"), op.Div),
    **dict.fromkeys(("Pow", "PowByNatural", "FloatPow"), op.Pow),
    **dict.fromkeys(("ToFloat", "Identity"), op.Identity),
    "TruncToInt": lambda x: cast(x, _INT),
    "FloorToInt": lambda x: cast(op.Floor(x), _INT),
    "CeilToInt": lambda x: cast(op.Ceil(x), _INT),
    "Equality": op.Equal,
    "Unequality": lambda first, second: op.Not(op.Equal(first, second)),
    "LessThan": op.LessOrEqual,
    "StrictLessThan": op.Less,
    "GreaterThan": op.GreaterOrEqual,
    "StrictGreaterThan": op.Greater,
}


@dataclass
class Assumptions:
    places: dict[sympy.Symbol, tuple[int, int]] = field(default_factory=dict)  # the input and axis of each free size
    # Each with whether it is worth telling: most are the least sizes at which the source works too.
    conditions: dict[sympy.Basic, bool] = field(default_factory=dict)

    def stuck_axes(self, calls: Sequence[Sequence[Tensor]]) -> Axes:
        """The axes in the conditions that one of the calls does not meet, or that ONNX cannot compute."""
        sizes = [
            {symbol: sympy.Integer(inputs[number].shape[axis]) for symbol, (number, axis) in self.places.items()}
            for inputs in calls
        ]
        return frozenset(
            self.places[symbol]
            for condition in self._parts()
            if not (_is_computable(condition) and all(_holds(condition, values) for values in sizes))
            for symbol in condition.free_symbols & self.places.keys()
        )

    def enforce(self, graph: ir.Graph, input_names: Sequence[str]) -> list[str]:
        """Make the graph reject other sizes before it computes anything. Returns the conditions worth telling."""
        names = {symbol: f"{input_names[number]}_{axis}" for symbol, (number, axis) in self.places.items()}
        texts = {condition: _renamed(_text(condition), names) for condition in self._parts()}
        if not texts:
            return []

        @functools.cache
        def computed(part: sympy.Basic) -> ir.Value:
            if part in self.places:
                number, axis = self.places[part]
                return op.Gather(op.Shape(graph.inputs[number]), axis)
            if part.is_Number:
                return constant(int(part), _INT) if part.is_Integer else constant(float(part), _FLOAT)
            operands = list(map(computed, part.args))
            if any(isinstance(each, sympy.Expr) and not each.is_integer for each in (part, *part.args)):
                operands = [cast(operand, _FLOAT) for operand in operands]
            operation = _OPERATIONS[type(part).__name__]
            return functools.reduce(operation, operands) if len(operands) > 1 else operation(*operands)

        free = [graph.inputs[number] for number in sorted({number for number, _ in self.places.values()})]
        uses = {value: value.uses() for value in free}
        with new_nodes() as nodes:
            zero = checked_zero((computed(condition), text) for condition, text in texts.items())
            for value in free:
                passed = gated(value, zero)
                for node, index in uses[value]:
                    node.replace_input_with(index, passed)
        graph.insert_before(graph[0], nodes) if len(graph) else graph.extend(nodes)
        if not any(uses.values()):
            gate_outputs(graph, zero)
        return [texts[condition] for condition, is_notable in self._parts().items() if is_notable]

    def _parts(self) -> dict[sympy.Basic, bool]:
        return {
            part: is_notable
            for condition, is_notable in self.conditions.items()
            for part in sympy.And.make_args(condition)
            if part.free_symbols & self.places.keys()
        }


def _text(condition: Any) -> str:
    if isinstance(condition, sympy.Or):
        return " or ".join(map(_text, condition.args))
    return f"{condition.lhs} {condition.rel_op} {condition.rhs}" if condition.is_Relational else str(condition)


def _is_computable(part: sympy.Basic) -> bool:
    return part.is_Atom or (type(part).__name__ in _OPERATIONS and all(map(_is_computable, part.args)))


def _holds(condition: sympy.Basic, values: dict[sympy.Symbol, sympy.Integer]) -> bool:
    try:
        return condition.xreplace(values) is sympy.true
    except (ZeroDivisionError, AssertionError):  # an earlier condition does not hold
        return False


def input_sizes(model: ir.Model) -> dict[tuple[int, int], int | str]:
    shapes = [value.shape or () for value in model.graph.inputs]
    return {
        (number, axis): size if isinstance(size, int) else str(size.value)
        for number, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
    }


def name_free_sizes(model: ir.Model) -> None:
    """`s77` becomes `x_0`, after the first input and axis that have it."""
    places = reversed(input_sizes(model).items())
    names = {
        size: f"{model.graph.inputs[number].name}_{axis}" for (number, axis), size in places if isinstance(size, str)
    }
    results = (value for node in ir.traversal.RecursiveGraphIterator(model.graph) for value in node.outputs)
    for value in (*model.graph.inputs, *results):
        if value.shape is not None:
            value.shape = ir.Shape(
                size if isinstance(size, int) or not size.value else _renamed(size.value, names) for size in value.shape
            )


def _renamed(text: str, names: dict[Any, str]) -> str:
    words = {str(symbol): name for symbol, name in names.items()}
    return re.sub(r"\w+", lambda word: words.get(word[0], word[0]), text)

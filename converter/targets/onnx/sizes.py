"""The free sizes of an exported model, and what its Python code took for granted about them.

The exporter follows the example through every branch and loop that depends on a size, and leaves the size free.
"""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, TypeAlias
from unittest import mock

import onnx_ir as ir
import sympy
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._sympy.functions import Max

Axes: TypeAlias = frozenset[tuple[int, int]]  # each is the number of an input, and an axis of it

_TO_PYTHON = (
    (torch.SymBool, "__bool__"),
    (torch.SymInt, "__bool__"),
    (torch.SymInt, "__index__"),
    (torch.SymInt, "__int__"),
    (torch.SymFloat, "__float__"),
)


@contextmanager
def watching(module_name: str) -> Iterator[list[sympy.Basic]]:
    """Collect a condition for each symbolic value that this Python module turns into a plain one."""
    seen: list[tuple[Any, Any]] = []
    conditions: list[sympy.Basic] = []

    def watched(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def method(value: Any) -> Any:
            result = convert(value)
            if sys._getframe(1).f_globals.get("__name__") == module_name:
                seen.append((value != 0 if result is True and isinstance(value, torch.SymInt) else value, result))
            return result

        return method

    with ExitStack() as patches:
        for kind, name in _TO_PYTHON:
            patches.enter_context(mock.patch.object(kind, name, watched(getattr(kind, name))))
        yield conditions
    for value, result in seen:  # only now is it known which symbols are one and the same
        if isinstance(value, torch.SymBool):
            conditions.append(value.node.expr if result else sympy.Not(value.node.expr))
        elif not isinstance(value, bool):
            conditions.append(sympy.Eq(value.node.expr, result + 0))
    conditions[:] = [condition for condition in dict.fromkeys(conditions) if condition.free_symbols]


@contextmanager
def fresh_sizes_after_pads() -> Iterator[None]:
    """Give an axis a new symbol when it is padded by amounts that came from `max`, as those of SAME padding do.

    Each such pad would repeat the formula of the size before it several times, which the exporter cannot keep up with.
    """
    pad = F.pad

    def opaque(number: Any) -> Any:
        return torch.full((), number, dtype=torch.int64).item()

    def padded(x: Tensor, amounts: Sequence[Any], *rest: Any, **more: Any) -> Tensor:
        given = []
        for size, before, after in zip(reversed(x.shape), amounts[::2], amounts[1::2], strict=False):
            if isinstance(after, torch.SymInt) and after.node.expr.has(Max):
                total, before = opaque(size + before + after), opaque(before)
                torch._check(total >= 1)
                after = total - size - before
            given += [before, after]
        return pad(x, given, *rest, **more)

    with mock.patch.object(F, "pad", padded):
        yield


def input_sizes(model: ir.Model) -> dict[tuple[int, int], int | str]:
    shapes = [value.shape or () for value in model.graph.inputs]
    return {
        (number, axis): size if isinstance(size, int) else str(size.value)
        for number, shape in enumerate(shapes)
        for axis, size in enumerate(shape)
    }


def breaking_axes(model: ir.Model, conditions: Sequence[sympy.Basic], calls: Sequence[Sequence[Tensor]]) -> Axes:
    """The axes in the conditions that one of the calls does not meet."""
    sizes, symbols = input_sizes(model), set()
    for inputs in calls:
        values = {size: inputs[number].shape[axis] for (number, axis), size in sizes.items()}
        for condition in conditions:
            known = {symbol: values[symbol.name] for symbol in condition.free_symbols if symbol.name in values}
            if condition.subs(known) is not sympy.true:
                symbols |= {symbol.name for symbol in condition.free_symbols}
    return frozenset(place for place, size in sizes.items() if symbols.intersection(re.findall(r"\w+", str(size))))


def name_free_sizes(model: ir.Model, conditions: Sequence[sympy.Basic]) -> list[str]:
    """`s77` becomes `x_0`, after the first input and axis that have it. Returns the conditions in those names."""
    places = reversed(input_sizes(model).items())
    names = {
        size: f"{model.graph.inputs[number].name}_{axis}" for (number, axis), size in places if isinstance(size, str)
    }

    def renamed(text: object) -> str:
        return re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(text))

    results = (value for node in ir.traversal.RecursiveGraphIterator(model.graph) for value in node.outputs)
    for value in (*model.graph.inputs, *results):
        if value.shape is not None:
            value.shape = ir.Shape(
                size if isinstance(size, int) or not size.value else renamed(size) for size in value.shape
            )
    return list(map(renamed, conditions))

"""`pnnx.Expression`: arithmetic and lists as one formula, such as `add(mul(@0,2),@1)`, where `@n` is an input."""

from __future__ import annotations

import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from unjit.converter.targets.pnnx.files import parsed
from unjit.converter.targets.pnnx.graph import EXPRESSION, Graph, Node, Operand

UNARY = frozenset(
    """abs acos acosh asin asinh atan atanh ceil cos cosh erf exp expm1 floor log log10 log1p neg reciprocal round rsqrt
    sign sin sinh sqrt square tan trunc""".split()  # noqa: SIM905
)
_OPERATORS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "pow": operator.pow,
    "neg": operator.neg,
    "and": operator.and_,
    "or": operator.or_,
    "xor": operator.xor,
    "lshift": operator.lshift,
    "rshift": operator.rshift,
    "int": int,
    "size": torch.Tensor.size,
}
_LONGEST = 400  # the longest formula that is still inlined into another, which bounds nesting


def fused(graph: Graph) -> Graph:
    """Put each formula that only another formula reads into that one."""
    readers = Counter(operand for node in graph for operand in node.inputs)
    inner: dict[Operand, Node] = {}
    merged = set()
    for node in graph:
        if node.type == EXPRESSION:
            parts = [inner.get(operand) for operand in node.inputs]
            _substitute(node, parts)
            merged.update(parts)
            (output,) = node.outputs
            is_number = output.dtype is None  # which costs nothing to compute twice
            if (readers[output] == 1 or is_number) and len(node.params["expr"]) <= _LONGEST:
                inner[output] = node
    read = {operand for node in graph for operand in node.inputs}
    return [node for node in graph if node not in merged or node.outputs[0] in read]


def _substitute(node: Node, parts: Sequence[Node | None]) -> None:
    numbers: dict[Operand, int] = {}

    def renumbered(formula: Node, parts: Sequence[Node | None]) -> str:
        def replace(match: re.Match[str]) -> str:
            if parts and (part := parts[int(match[1])]):
                return renumbered(part, ())
            return f"@{numbers.setdefault(formula.inputs[int(match[1])], len(numbers))}"

        return re.sub(r"@(\d+)", replace, formula.params["expr"])

    node.params["expr"] = renumbered(node, parts)
    node.inputs = list(numbers)


def evaluate(formula: str, inputs: Sequence[Any]) -> Any:
    tokens = re.findall(r"[][(),]|[^][(),]+", formula)[::-1]

    def items(closing: str) -> Iterator[Any]:
        while tokens[-1] != closing:
            yield term()
            if tokens[-1] == ",":
                tokens.pop()
        tokens.pop()

    def term() -> Any:
        token = tokens.pop()
        if token == "[":
            return list(items("]"))
        if tokens and tokens[-1] == "(":
            tokens.pop()
            if token in _OPERATORS:
                return _OPERATORS[token](*items(")"))
            return getattr(torch, token)(*map(torch.as_tensor, items(")")))
        return inputs[int(token[1:])] if token.startswith("@") else parsed(token)

    return term()

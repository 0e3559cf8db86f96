"""Know again the ops that exporters spell out, when their last node comes by.

A pattern is a tuple of an op and its inputs, a name that takes any term, or a number. The nodes
before the last are translated as usual, and dropped later unless something else reads them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from unjit.converter.sources.onnx.builder import Builder, known_number, literals
from unjit.converter.sources.onnx.terms import Node, Term
from unjit.passes.ir import Arg

Found: TypeAlias = dict[str, Term]


def recognize(b: Builder, n: Node) -> Arg:
    """The result of one op that does what this node and some before it do, or None."""
    for pattern, rewrite in _PATTERNS:
        for found in _match_node(pattern, n, {}):
            if found["x"].dtype.is_floating_point and (result := rewrite(b, n, found)) is not None:
                return result
    return None


def _match(pattern: Any, term: Term, found: Found) -> Iterator[Found]:
    if isinstance(pattern, str):
        if found.get(pattern, term) is term:
            yield found | {pattern: term}
    elif isinstance(pattern, tuple):
        yield from _match_node(pattern, term.origin, found) if term.origin else ()
    elif (number := _scalar(term)) is not None and math.isclose(number, pattern, rel_tol=1e-7):
        yield found


def _match_node(pattern: tuple[Any, ...], node: Node | None, found: Found) -> Iterator[Found]:
    op_type, *inputs = pattern
    if node is None or node.op_type != op_type.partition(" ")[0]:
        return
    operands = node.operands
    if op_type == "ReduceMean last":
        axes = literals(node.given("axes"))
        if node.get("keepdims") and axes and axes in ((-1,), (len(node.x.shape or ()) - 1,)):
            yield from _match(inputs[0], node.x, found)
    elif len(operands) == len(inputs):
        for order in [operands, operands[::-1]] if op_type in ("Add", "Mul") else [operands]:
            for partial in _match(inputs[0], order[0], found):
                yield from _match(inputs[1], order[1], partial) if inputs[1:] else [partial]


def _scalar(term: Term) -> Any:
    return known_number(term) if term.const is not None and term.shape == () and not term.is_weight else None


def _is_vector(term: Term, size: object) -> bool:
    return term.const is not None and term.shape == (size,)


def _linear(b: Builder, n: Node, found: Found) -> Arg:
    product = n[0] if n[1] is found["bias"] else n[1]
    weight = linear_weight(b, found["matrix"])
    assert product.origin
    is_own = product.readers == 1 and (n.scope == product.origin.scope or None in (n.scope, product.origin.scope))
    if weight is None or not is_own or not _is_vector(found["bias"], weight.dims[0]):
        return None
    return b.op("linear", found["x"], weight, found["bias"])


def linear_weight(b: Builder, matrix: Term) -> Term | None:
    """The weight with which `linear` multiplies by this matrix, if it is stored."""
    if len(matrix.shape or ()) != 2 or not matrix.dtype.is_floating_point:
        return None
    source = matrix.origin
    if source and source.op_type == "Transpose" and source.get("perm") != (0, 1) and source.x.const is not None:
        return source.x
    return b.transposed(matrix) if matrix.const is not None else None


def _layer_norm(b: Builder, _n: Node, found: Found) -> Arg:
    x, eps, weights = found["x"], _scalar(found["eps"]), [found.get("weight"), found.get("bias")]
    width = (x.shape or (None,))[-1]
    if not isinstance(width, int) and weights[0] and weights[0].numel != 1:
        width = weights[0].numel
    if eps is None or not isinstance(width, int) or not all(_is_vector(term, width) for term in weights if term):
        return None
    return b.op("layer_norm", x, (width,), *weights, eps)


def _hardswish(b: Builder, n: Node, found: Found) -> Arg:
    gate = (n[0] if n[1] is found["x"] else n[1]).origin
    is_usual = gate and math.isclose(gate.get("alpha"), 1 / 6, rel_tol=1e-7) and gate.get("beta") == 0.5
    return b.op("hardswish", found["x"]) if is_usual else None


def _activation(name: str) -> Callable[[Builder, Node, Found], Arg]:
    return lambda b, _, found: b.op(name, found["x"])


_CENTERED = ("Sub", "x", ("ReduceMean last", "x"))
_NORMALIZED = ("Div", _CENTERED, ("Sqrt", ("Add", ("ReduceMean last", ("Pow", _CENTERED, 2)), "eps")))
_TWICE_CDF = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1)

_PATTERNS: tuple[tuple[tuple[Any, ...], Callable[[Builder, Node, Found], Arg]], ...] = (
    (("Add", ("MatMul", "x", "matrix"), "bias"), _linear),
    (("Add", ("Mul", _NORMALIZED, "weight"), "bias"), _layer_norm),
    (("Mul", _NORMALIZED, "weight"), _layer_norm),
    (_NORMALIZED, _layer_norm),
    (("Mul", ("Mul", "x", _TWICE_CDF), 0.5), _activation("gelu")),
    (("Mul", "x", ("Mul", _TWICE_CDF, 0.5)), _activation("gelu")),
    (("Mul", ("Mul", "x", 0.5), _TWICE_CDF), _activation("gelu")),
    (("Mul", "x", ("Sigmoid", "x")), _activation("silu")),
    (("Mul", "x", ("Tanh", ("Softplus", "x"))), _activation("mish")),
    (("Mul", "x", ("HardSigmoid", "x")), _hardswish),
)

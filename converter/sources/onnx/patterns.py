"""Recognise the ops that exporters spell out as several nodes. A pattern is matched at its last node.

A pattern is a tuple of an op and its inputs, a name that takes any term, or a number. The nodes
before the last are translated as usual, and dropped later unless something else reads them.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any, TypeAlias

import torch

from unjit.converter.runtime.onnx_numbers import dynamic_matmul
from unjit.converter.sources.onnx.builder import Builder, known_number, literals
from unjit.converter.sources.onnx.terms import Node, Term
from unjit.passes.ir import Arg

Found: TypeAlias = dict[str, Term]


def recognize(b: Builder, n: Node) -> Arg:
    """The result of one op that does what this node and some before it do, or None."""
    if n.op_type == "Mul" and (product := _dynamic_product(b, n)) is not None:
        return product
    if n.op_type == "Add" and (biased := _biased_convolution(b, n)) is not None:
        return biased
    for pattern, rewrite in _PATTERNS:
        for found in _match_node(pattern, n, {}):
            if (
                found["x"].dtype.is_floating_point
                and found["x"].shape != ()
                and (result := rewrite(b, n, found)) is not None
            ):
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
            yield from _match_all(inputs, order, found)


def _match_all(patterns: Sequence[Any], terms: Sequence[Term], found: Found) -> Iterator[Found]:
    for more in _match(patterns[0], terms[0], found):
        yield from _match_all(patterns[1:], terms[1:], more) if patterns[1:] else [more]


def _scalar(term: Term) -> Any:
    """Paddle's exporter gives a number one axis."""
    is_single = term.const is not None and term.shape in ((), (1,))
    return known_number(term) if is_single and not term.is_weight else None


def _is_vector(term: Term, size: object) -> bool:
    return term.const is not None and term.shape == (size,)


def _linear(b: Builder, n: Node, found: Found) -> Arg:
    product = n[0] if n[1] is found["bias"] else n[1]
    weight = linear_weight(b, found["matrix"])
    assert product.origin
    is_own = product.readers == 1 and (n.scope == product.origin.scope or None in (n.scope, product.origin.scope))
    bias = found["bias"]
    if bias.const is not None and 1 < bias.rank <= len(product.shape or ()) and bias.numel == bias.dims[-1]:
        bias = Term.of(bias.const.flatten(), name=bias.name)
    if weight is None or not is_own or not _is_vector(bias, weight.dims[0]):
        return None
    return b.op("linear", found["x"], weight, bias)


def linear_weight(b: Builder, matrix: Term) -> Term | None:
    """The weight with which `linear` multiplies by this matrix, if it is stored."""
    if len(matrix.shape or ()) != 2 or not matrix.dtype.is_floating_point:
        return None
    source = matrix.origin
    if source and source.op_type == "Transpose" and source.get("perm") != (0, 1) and source.x.const is not None:
        return source.x
    return b.transposed(matrix) if matrix.const is not None else None


def _made_by(term: Term, op_type: str) -> Node | None:
    return term.origin if term.origin and term.origin.op_type == op_type else None


def _biased_convolution(b: Builder, n: Node) -> Arg:
    """Paddle's exporter adds a bias in a node of its own."""
    conv, shaped = _made_by(n[0], "Conv"), _made_by(n[1], "Reshape")
    bias = shaped.x if shaped and shaped.x.const is not None else n[1]
    if not conv or conv.optional(2) or n[0].readers != 1 or bias.const is None or n.scope != conv.scope:
        return None
    by_channel = (conv[1].dims[0], *[1] * (conv[1].rank - 2)) if conv[1].sizes else None
    if not by_channel or n[1].shape not in (by_channel, (1, *by_channel)) or n[0].value.op.block is not b.block:
        return None
    n[0].value.op.set("bias", b.arg(Term.of(bias.const.flatten(), name=bias.name)))
    return n[0].value


def _dynamic_product(b: Builder, n: Node) -> Arg:
    """A MatMulInteger of a DynamicQuantizeLinear and a stored weight, times both their scales."""
    for sums, factor in (n.operands, n.operands[::-1]):
        cast, scales = _made_by(sums, "Cast"), _made_by(factor, "Mul")
        product = cast and _made_by(cast.x, "MatMulInteger")
        quantizer = product and _made_by(product.x, "DynamicQuantizeLinear")
        if not (product and quantizer and scales) or sums.dtype != torch.float32 or product[1].const is None:
            continue
        parts = [product.x, *(x for x in scales.operands if x.origin is quantizer), product.optional(2)]
        own = [x for x in scales.operands if x.const is not None]
        if len(own) == 1 and [x and x.value for x in parts] == product.x.value.op.results:
            stored = zip((product[1], own[0], product.optional(3)), ("weight", "scale", "zero_point"), strict=True)
            return b.call(dynamic_matmul, quantizer.x, *starmap(b.kept_as, stored))
    return None


def _norm(name: str, b: Builder, _n: Node, found: Found) -> Arg:
    x, eps, weights = found["x"], _scalar(found["eps"]), [found.get("weight"), found.get("bias")]
    width = (x.shape or (None,))[-1]
    if not isinstance(width, int) and weights[0] and weights[0].numel != 1:
        width = weights[0].numel
    if eps is None or not isinstance(width, int) or not all(_is_vector(term, width) for term in weights if term):
        return None
    return b.op(name, x, (width,), *weights[: 1 + (name == "layer_norm")], eps)


def _hardswish(b: Builder, n: Node, found: Found) -> Arg:
    gate = (n[0] if n[1] is found["x"] else n[1]).origin
    is_usual = gate and math.isclose(gate.get("alpha"), 1 / 6, rel_tol=1e-7) and gate.get("beta") == 0.5
    return b.op("hardswish", found["x"]) if is_usual else None


def _activation(name: str) -> Callable[[Builder, Node, Found], Arg]:
    return lambda b, _, found: b.op(name, found["x"])


def _normalized(x: Any) -> Iterator[tuple[Any, ...]]:
    """The ways to divide by the root of the mean square."""
    for square in (("Pow", x, 2), ("Mul", x, x)):
        root = ("Sqrt", ("Add", ("ReduceMean last", square), "eps"))
        yield from (("Div", x, root), ("Mul", x, ("Reciprocal", root)), ("Mul", x, ("Div", 1, root)))


_CENTERED = ("Sub", "x", ("ReduceMean last", "x"))
_TWICE_CDF = ("Add", ("Erf", ("Div", "x", math.sqrt(2))), 1)

_PATTERNS: tuple[tuple[tuple[Any, ...], Callable[[Builder, Node, Found], Arg]], ...] = (
    (("Add", ("MatMul", "x", "matrix"), "bias"), _linear),
    *(
        (pattern, partial(_norm, "layer_norm"))
        for core in _normalized(_CENTERED)
        for pattern in (("Add", ("Mul", core, "weight"), "bias"), ("Mul", core, "weight"), core)
    ),
    *((each, partial(_norm, "rms_norm")) for core in _normalized("x") for each in (("Mul", core, "weight"), core)),
    (("Div", ("Mul", "x", ("Clip", ("Add", "x", 3), 0, 6)), 6), _activation("hardswish")),
    (("Mul", ("Mul", "x", _TWICE_CDF), 0.5), _activation("gelu")),
    (("Mul", "x", ("Mul", _TWICE_CDF, 0.5)), _activation("gelu")),
    (("Mul", ("Mul", "x", 0.5), _TWICE_CDF), _activation("gelu")),
    (("Mul", "x", ("Sigmoid", "x")), _activation("silu")),
    (("Mul", "x", ("Tanh", ("Softplus", "x"))), _activation("mish")),
    (("Mul", "x", ("HardSigmoid", "x")), _hardswish),
)

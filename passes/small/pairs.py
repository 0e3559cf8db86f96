"""Compute with complex numbers as pairs of real tensors."""

from __future__ import annotations

from dataclasses import replace

from unjit.passes.small import make
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.make import add, div, mul, sub, unary

PAIR = "pair"  # a node whose inputs are a real and an imaginary part of the same shape

# These ops apply to the real and the imaginary part separately.
_LINEAR = {*make.LAYOUT, "expand", "flip", "take", "where", "add", "sub", "neg", "sum", "mean", "cumsum"}


def pair(real: Node, imaginary: Node) -> Node:
    shape = make.broadcast_shape(real.shape, imaginary.shape)
    return Node(PAIR, (make.expand(real, shape), make.expand(imaginary, shape)), shape, real.dtype.to_complex())


def part_of(x: Node, which: int) -> Node:
    """The real part if `which` is 0, and the imaginary part if it is 1."""
    if x.op == PAIR:
        return x.inputs[which]
    if not x.dtype.is_complex:
        return make.full(x.shape, 0, x.dtype) if which else x
    if x.data is not None:
        return make.constant((x.data.imag if which else x.data.real).resolve_neg())
    return Node("part", (x,), x.shape, x.dtype.to_real(), {"which": which})


def parts_of(x: Node) -> tuple[Node, Node]:
    return part_of(x, 0), part_of(x, 1)


def without_complex(graph: Graph) -> Graph:
    """Split complex nodes into pairs. An op that cannot be split stays complex, and the writers refuse it."""
    return graph.rewritten(_split) if any(node.dtype.is_complex for node in graph.nodes()) else graph


def _split(node: Node, _: Node) -> Node:
    if node.op == "part":
        return part_of(node.inputs[0], node["which"])
    if node.op == "cast" and (node.dtype.is_complex or node.inputs[0].dtype.is_complex):
        parts = [make.cast(x, node.dtype.to_real()) for x in parts_of(node.inputs[0])]
        return pair(*parts) if node.dtype.is_complex else parts[0]
    if not any(x.dtype.is_complex for x in node.inputs):
        return node
    if node.op in _LINEAR:
        return pair(*(_on_part(node, which) for which in (0, 1)))
    (a, b), (c, d) = parts_of(node.inputs[0]), parts_of(node.inputs[-1])
    if node.op in ("mul", "matmul"):
        times = mul if node.op == "mul" else make.matmul
        return pair(sub(times(a, c), times(b, d)), add(times(a, d), times(b, c)))
    if node.op == "div":
        square = add(mul(c, c), mul(d, d))
        return pair(div(add(mul(a, c), mul(b, d)), square), div(sub(mul(b, c), mul(a, d)), square))
    if node.op == "exp":
        return pair(*(mul(unary("exp", a), unary(op, b)) for op in ("cos", "sin")))
    return node


def _on_part(node: Node, which: int) -> Node:
    inputs = tuple(part_of(x, which) if x.dtype.is_complex else x for x in node.inputs)
    attrs = node.attrs | ({"value": 0} if which and "value" in node.attrs else {})
    return replace(node, inputs=inputs, dtype=node.dtype.to_real(), attrs=attrs)

"""Converts symbolic sizes to nodes, and small tensors that are computed from sizes back to symbolic numbers."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from unjit.passes.ir.guards import is_certain
from unjit.passes.ir.sizes import COMPARISONS, LEAF, Size, Symbolic, Term, apply, is_free, product_of, value_of
from unjit.passes.small import make
from unjit.passes.small.graph import Node

_MOST_ELEMENTS = 16  # the largest tensor that is tracked as symbolic numbers
_OPS = {op: op for op in ("add", "sub", "mul", "neg", "abs", "pow", "sqrt", "exp", "log", *COMPARISONS)}
_OPS |= {"div": "truediv", "floor_divide": "floordiv", "remainder": "mod", "minimum": "min", "maximum": "max"}


def computed(number: Symbolic, readings: Mapping[Term, Node], node_of: Callable[[Any], Node]) -> Node:
    """A node of shape (1,) that computes the number. `node_of` gives the node for each of its operands."""
    term = number.term if isinstance(number, Size) else number
    if not isinstance(term, Term):
        assert isinstance(number, Size)
        products = [
            functools.reduce(
                make.mul, [*(node_of(value_of(x)) for x in product), *[node_of(factor)] * (factor != 1 or not product)]
            )
            for product, factor in number.parts.items()
        ]
        return functools.reduce(make.add, products)
    if term.op == LEAF:
        return make.reshape(readings[term], [1])
    if term.op in ("min", "max"):
        return make.binary(f"{term.op}imum", *map(node_of, term.args))
    if term.op == "floordiv":
        quotient = make.binary("floor_divide", *map(node_of, term.args))
        quotient.attrs["is_natural"] = all(is_certain("ge", operand, 0) for operand in term.args)
        return quotient
    operand = make.cast(term.args[0], torch.bool if term.op == "int" else torch.float64)
    return make.reshape(
        make.cast(operand if term.op in ("int", "trunc") else make.unary(term.op, operand), torch.int64), [1]
    )


def followed(node: Node, known: dict[Node, Any]) -> Any:
    """The elements of a small tensor that is made of sizes, as an array of numbers. None for any other.

    A trace computes with sizes in tensors, and so does many an ONNX file.
    """
    if node not in known:
        known[node] = None
        if not is_free(node.shape) and int(product_of(node.shape)) <= _MOST_ELEMENTS:
            operands = []
            for source in node.inputs:
                operands.append(followed(source, known))
                if operands[-1] is None:
                    return None
            if (result := _follow(node, *operands)) is not None:
                known[node] = np.broadcast_to(np.asarray(result, dtype=object), make.fixed(node.shape))
    return known[node]


def _follow(node: Node, *operands: Any) -> Any:
    match node.op:
        case "constant":
            return node["data"].tolist()
        case "number":
            return node["value"]
        case "reshape":
            return operands[0].reshape(node.shape)
        case "expand":
            return operands[0]
        case "concat":
            return np.concatenate(operands, node["axis"])
        case "slice" if not is_free(node["spans"]):
            return operands[0][tuple(slice(span.start, span.stop, span.step) for span in node["spans"])]
        case "take" if node.inputs[1].data is not None:
            return operands[0].take(operands[1].tolist(), node["axis"])
    steps = [_OPS[node.op]] if node.op in _OPS else [node.op] if node.op in ("floor", "ceil", "round") else []
    finish = {torch.float32: ["float", "float32"], torch.float64: ["float"], torch.bool: ["bool"]}
    finish |= {torch.int64: ["int"], torch.int32: ["int"]}
    if (not steps and node.op != "cast") or node.dtype not in finish:
        return None

    def compute(*numbers: Any) -> Any:
        for step in (*steps, *finish[node.dtype]):
            numbers = (apply(step, *numbers),)
        return numbers[0]

    return np.frompyfunc(compute, len(operands), 1)(*operands)

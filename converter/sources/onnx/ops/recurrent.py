"""RNN, GRU and LSTM."""

from __future__ import annotations

import torch

from unjit.converter.runtime.onnx_recurrent import recur
from unjit.converter.sources.onnx.builder import Builder, Rule, require
from unjit.converter.sources.onnx.terms import Node, Term
from unjit.passes.ir import Arg
from unjit.passes.ir.types import TENSOR

_ACTIVATIONS = {"RNN": ("Tanh",), "GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh")}
_TORCH_ORDER = {"GRU": [1, 0, 2], "LSTM": [0, 2, 3, 1]}  # of ONNX's gates


def _recurrent(b: Builder, n: Node) -> list[Arg]:
    direction, usual = n.get("direction"), _ACTIVATIONS[n.op_type]
    activations = n.get("activations") or usual
    is_relu = n.op_type == "RNN" and set(activations) == {"Relu"}
    require(is_relu or activations in (usual, usual * 2), f"with the activations {', '.join(activations)}")
    require(not n.get("input_forget") and n.get("clip") is None, "with clip or input_forget")
    x, weights, recurrence, bias, lengths, hidden, cell, peepholes = map(n.optional, range(8))
    is_batch_first = bool(n.get("layout"))
    if is_batch_first:
        x, hidden, cell = (term and b.op("transpose.int", term, 0, 1) for term in (x, hidden, cell))  # type: ignore[assignment]
    kind = "GRU, reset first" if n.op_type == "GRU" and not n.get("linear_before_reset") else n.op_type
    is_stored = all(term.const is not None for term in (weights, recurrence, bias) if term)
    if kind in _TORCH_ORDER and is_stored and direction != "reverse" and not lengths and not peepholes:
        steps, *states = _as_in_torch(b, n, x, [hidden, cell][: 1 + (kind == "LSTM")])
    else:
        given = x, weights, recurrence, bias, lengths, hidden, cell, peepholes
        steps, *states = b.calls(recur, [TENSOR] * 3, "RNN, relu" if is_relu else kind, direction, *given)
    if is_batch_first:
        return [b.op("permute", steps, (2, 0, 1, 3)), *(b.op("transpose.int", state, 0, 1) for state in states)]
    return [steps, *states]


def _as_in_torch(b: Builder, n: Node, x: Arg, states: list[Term | None]) -> list[Arg]:
    order = _TORCH_ORDER[n.op_type]
    stored = [term.const for term in map(n.optional, (1, 2, 3)) if term and term.const is not None]
    directions, _, size = stored[1].shape
    params = tuple(
        Term.of(part[side].unflatten(0, (len(order), size))[order].flatten(0, 1).contiguous())
        for side in range(directions)
        for part in (*stored[:2], *(torch.chunk(stored[2], 2, 1) if stored[2:] else ()))
    )
    shape = directions, b.size(n.x, 0 if n.get("layout") else 1), size
    start = tuple(state or b.op("zeros", shape, dtype=n.x.dtype) for state in states)
    args = params, len(stored) == 3, 1, 0.0, False, directions == 2, False
    name = f"{n.op_type.lower()}.input"
    steps, *last = b.ops(name, [TENSOR] * (1 + len(start)), x, start if start[1:] else start[0], *args)
    if directions == 1:
        return [b.op("unsqueeze", steps, 1), *last]
    return [b.op("transpose.int", b.op("unflatten.int", steps, 2, (2, size)), 1, 2), *last]


RULES: dict[str, Rule] = dict.fromkeys(_ACTIVATIONS, _recurrent)

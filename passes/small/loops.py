"""A recurrent layer, one step at a time."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from unjit.passes.small import make
from unjit.passes.small.graph import Node
from unjit.passes.small.make import add, mul, sub, unary


def next_state(cell: str, given: Node, state: Sequence[Node], weight: Tensor, bias: Tensor | None) -> list[Node]:
    """One step of a cell. `given` is the input, already multiplied by its weights. `state[0]` is also the output."""
    held, size = make.linear(state[0], weight, bias), weight.size(1)

    def gates(row: Node) -> list[Node]:
        return [make.part(row, row.rank - 1, start, size) for start in range(0, len(weight), size)]

    if cell == "lstm":
        admit, keep, news, show = gates(add(given, held))
        memory = add(mul(unary("sigmoid", keep), state[1]), mul(unary("sigmoid", admit), unary("tanh", news)))
        return [mul(unary("sigmoid", show), unary("tanh", memory)), memory]
    if cell == "gru":
        reset, keep, _ = gates(unary("sigmoid", add(given, held)))
        news = unary("tanh", add(gates(given)[2], mul(reset, gates(held)[2])))
        return [add(news, mul(keep, sub(state[0], news)))]
    return [unary(cell.removeprefix("rnn_"), add(given, held))]


def unrolled(node: Node, x: Node, *first: Node) -> Node:
    weight, own_weight, bias, own_bias = node["parameters"]
    given, state, outputs = make.linear(x, weight, bias), list(first), []
    for step in range(x.shape[0]):
        state = next_state(node["cell"], make.part(given, 0, step, 1), state, own_weight, own_bias)
        outputs.append(state[0])
    return make.concat([*outputs, *state[1:]], 0)


def as_gru(node: Node) -> Node:
    """Rewrite a tanh RNN as a GRU, with the reset gate forced to 1 and the update gate to 0."""
    weight, own_weight, bias, own_bias = node["parameters"]
    held = torch.tensor([40.0, -40.0]).repeat_interleave(len(bias))
    matrices = [torch.cat([each.new_zeros(len(held), each.size(1)), each]) for each in (weight, own_weight)]
    return make.recurrent(
        "gru", node.inputs[0], node.inputs[1:], [*matrices, *(torch.cat([held, each]) for each in (bias, own_bias))]
    )


def last_cell(node: Node, outputs: Node) -> Node:
    """Recover an LSTM's last cell state from its outputs: each step's input times all later forget gates, summed."""
    (x, first, cell), (weight, own_weight, bias, own_bias), size = node.inputs, node["parameters"], node.shape[2]
    before = make.part(make.concat([first, outputs], 0), 0, 0, x.shape[0])
    gates = add(make.linear(x, weight, bias), make.linear(before, own_weight, own_bias))
    admit, keep, news = (make.part(gates, 2, size * at, size) for at in range(3))
    logarithms = sub(
        make.binary("minimum", keep, 0), unary("log", add(unary("exp", unary("neg", unary("abs", keep))), 1))
    )
    kept = unary("exp", make.along("cumsum", make.pad_axis(make.flip(logarithms, 0), 0, (1, 0)), 0))
    admitted = make.concat([cell, mul(unary("sigmoid", admit), unary("tanh", news))], 0)
    return make.reduce("sum", mul(make.flip(admitted, 0), kept), [0])

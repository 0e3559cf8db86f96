"""Recurrent layers and their cells."""

from __future__ import annotations

from functools import partial
from typing import Any

from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.limit import Limit
from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Record,
    Settings,
    Trait,
    weight_shape,
    with_settings,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node
from unjit.passes.small.loops import next_state


def _recurrent(cell: str, out: Any, x: Node, state: Any, parameters: Any, *settings: Any) -> Any:
    if isinstance(settings[0], list):
        raise Limit("a packed sequence")
    has_bias, layers, _, _, is_bidirectional, batch_first = settings
    states, directions = state if cell == "lstm" else [state], 1 + is_bidirectional
    if len(parameters) != layers * directions * (2 + 2 * has_bias):
        raise Limit("a projection")
    if any(parameter.data is None for parameter in parameters):
        raise Limit("weights that are computed from the input")
    x, remaining, finals = make.swap(x, 0, 1) if batch_first else x, iter(parameters), []
    for layer in range(layers):
        outputs = []
        for backwards in range(directions):
            own = [next(remaining).data for _ in range(2 + 2 * has_bias)]
            own += [own[0].new_zeros(len(own[0]))] * (4 - len(own))
            first = [make.part(part, 0, layer * directions + backwards, 1) for part in states]
            result, steps = make.recurrent(cell, make.flip(x, 0) if backwards else x, first, own), x.shape[0]
            output = make.part(result, 0, 0, steps)
            outputs.append(make.flip(output, 0) if backwards else output)
            finals.append([make.part(result, 0, steps - 1 + row, 1) for row in range(len(states))])
        x = make.concat(outputs, 2)
    return [make.swap(x, 0, 1) if batch_first else x, *(make.concat(parts, 0) for parts in zip(*finals, strict=True))]


def _cell(cell: str, out: Any, x: Node, state: Any, weight: Node, own_weight: Node, *biases: Node | None) -> Any:
    if any(parameter.data is None for parameter in (weight, own_weight, *biases) if parameter):
        return NotImplemented
    bias, own_bias = (each.data if each else None for each in biases)
    states = state if cell == "lstm" else [state]
    states = next_state(cell, make.linear(x, weight["data"], bias), states, own_weight["data"], own_bias)
    return states if cell == "lstm" else states[0]


def _settings(a: Args) -> Settings | None:
    weights = {weight.name: weight_shape(weight) for weight in a["params"]}
    gates = 4 if type(a["hx"]) is tuple else weights["weight_hh_l0"][0] // weights["weight_hh_l0"][1]
    sizes = {"input_size": weights["weight_ih_l0"][1], "hidden_size": weights["weight_ih_l0"][0] // gates}
    projection = {"proj_size": weights["weight_hr_l0"][0]} if "weight_hr_l0" in weights else {}
    return None if a["train"] and a["dropout"] else sizes | projection


def _cell_settings(gates: int, a: Args) -> Settings:
    rows, inputs = weight_shape(a["w_ih"])
    return {"input_size": inputs, "hidden_size": rows // gates, "bias": a["b_ih"] is not None}


def _records(cell: str, name: str, gates: int, **more: str) -> dict[str, Record]:
    copied, base = "bias=has_biases num_layers dropout bidirectional batch_first", OP(*[Trait.FRESH] * (gates > 1))
    return {
        cell: base(
            Layer(name, copied, with_settings(_settings, **more), (".input",)),
            rank=ranks.recurrent,
            dtype=dtypes.recurrent,
            lower=partial(_recurrent, cell),
        ),
        f"{cell}_cell": base(
            Layer(f"{name}Cell", "", with_settings(partial(_cell_settings, gates), **more)), lower=partial(_cell, cell)
        ),
    }


RECORDS = {
    **_records("lstm", "LSTM", 4),
    **_records("gru", "GRU", 3),
    **_records("rnn_tanh", "RNN", 1),
    **_records("rnn_relu", "RNN", 1, nonlinearity="relu"),
}

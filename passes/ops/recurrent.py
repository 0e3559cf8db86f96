"""Recurrent layers and their cells."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.limit import Limit
from unjit.passes.ops import packing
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


def _recurrent(cell: str, out: Any, x: Node, *rest: Any) -> Any:
    if isinstance(rest[2], list):  # a packed sequence has its batch sizes before the others
        is_within = packing.steps_within(rest[0])
        x, *states = _layers(cell, packing.unpacked(x, is_within), is_within, *rest[1:])
        return [packing.packed(x, is_within, out[0].unknown(0)), *states]
    *rest, batch_first = rest  # type: ignore[assignment]
    x, *states = _layers(cell, make.swap(x, 0, 1) if batch_first else x, None, *rest)
    return [make.swap(x, 0, 1) if batch_first else x, *states]


def _layers(cell: str, x: Node, is_within: Node | None, state: Any, parameters: Any, *settings: Any) -> list[Node]:
    has_bias, layers, _, _, is_bidirectional = settings
    states, directions = state if cell == "lstm" else [state], 1 + is_bidirectional
    if len(parameters) != layers * directions * (2 + 2 * has_bias):
        raise Limit("an LSTM with proj_size")
    if any(parameter.data is None for parameter in parameters):
        raise Limit("weights that are computed from the input")
    remaining, finals = iter(parameters), []
    for layer in range(layers):
        outputs = []
        for backwards in range(directions):
            own = [next(remaining).data for _ in range(2 + 2 * has_bias)]
            own += [own[0].new_zeros(len(own[0]))] * (4 - len(own))
            first = [make.part(part, 0, layer * directions + backwards, 1) for part in states]
            output, *last = _one_way(cell, _reversed(x, is_within) if backwards else x, is_within, first, own)
            outputs.append(_reversed(output, is_within) if backwards else output)
            finals.append(last)
        x = make.concat(outputs, 2)
    return [x, *(make.concat(parts, 0) for parts in zip(*finals, strict=True))]


def _one_way(cell: str, x: Node, is_within: Node | None, first: list[Node], parameters: list[Tensor]) -> list[Node]:
    """Run one direction of one layer, and return the outputs and the last states.

    For packed sequences, an LSTM gets an extra input feature that freezes its cell state after a sequence's end.
    """
    steps, (weight, own_weight, *biases) = x.shape[0], parameters
    if is_within and cell == "lstm":
        is_there = make.reshape(make.cast(is_within, x.dtype), (*is_within.shape, 1))
        force = own_weight.abs().sum(1).max() + sum(biases).abs().max() + 40  # type: ignore[union-attr]
        gates = torch.tensor([-1, 1, 0, 0]).repeat_interleave(own_weight.size(1)) * force
        x, weight = make.concat([make.mul(x, is_there), make.sub(1, is_there)], 2), torch.column_stack([weight, gates])
    result = make.recurrent(cell, x, first, [weight, own_weight, *biases])
    output, last = make.part(result, 0, 0, steps), [make.part(result, 0, steps - 1 + at, 1) for at in range(len(first))]
    return [output, _at_times(output, _last_times(is_within)) if is_within else last[0], *last[1:]]


def _last_times(is_within: Node) -> Node:
    return make.binary("maximum", make.sub(make.reduce("sum", make.cast(is_within, torch.int64), [0]), 1), 0)


def _at_times(x: Node, times: Node) -> Node:
    return make.gather(x, 0, make.expand(make.reshape(times, (*times.shape, 1)), (*times.shape, x.shape[2])))


def _reversed(x: Node, is_within: Node | None) -> Node:
    """Reverse each sequence in time, within its own length."""
    if is_within is None:
        return make.flip(x, 0)
    return _at_times(x, make.binary("maximum", make.sub(_last_times(is_within), make.places_along(is_within, 0)), 0))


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

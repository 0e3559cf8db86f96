"""The function that `model.py` gets for a recurrent ONNX op that no `nn` layer matches."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def recur(
    kind: str,
    direction: str,
    x: Tensor,
    weights: Tensor,
    recurrence: Tensor,
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    peepholes: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Every step's state, the last state and the last cell. The weights are in ONNX's order, direction first."""
    sides, rows, size = recurrence.shape
    zeros = x.new_zeros(sides, x.size(1), size)
    states, cells = list(zeros if hidden is None else hidden), list(zeros if cell is None else cell)
    bias = x.new_zeros(sides, 2 * rows) if bias is None else bias
    peepholes = x.new_zeros(sides, 3 * size) if peepholes is None else peepholes
    steps = x.new_zeros(len(x), *zeros.shape)
    for side in range(sides):
        inputs, own = F.linear(x, weights[side], bias[side, :rows]), (recurrence[side], bias[side, rows:])
        for time in range(len(x))[:: -1 if side or direction == "reverse" else 1]:
            state, memory = recur_once(kind, inputs[time], states[side], cells[side], *own, peepholes[side])
            runs = x.new_ones(1, dtype=torch.bool) if lengths is None else time < lengths[:, None]
            states[side], cells[side] = state.where(runs, states[side]), memory.where(runs, cells[side])
            steps[time, side] = state.where(runs, 0)
    return steps, torch.stack(states), torch.stack(cells)


def recur_once(
    kind: str, x: Tensor, state: Tensor, cell: Tensor, weight: Tensor, bias: Tensor, peepholes: Tensor
) -> tuple[Tensor, Tensor]:
    """One time step. `x` has already been multiplied by the input weights."""
    own = F.linear(state, weight, bias)
    if kind.startswith("RNN"):
        return (x + own).relu() if kind == "RNN, relu" else (x + own).tanh(), cell
    if kind == "LSTM":
        (enter, leave, forget, new), peeps = (x + own).chunk(4, -1), peepholes.chunk(3)
        cell = (forget + peeps[2] * cell).sigmoid() * cell + (enter + peeps[0] * cell).sigmoid() * new.tanh()
        return (leave + peeps[1] * cell).sigmoid() * cell.tanh(), cell
    update, reset, _ = (x + own).sigmoid().chunk(3, -1)
    own = F.linear(reset * state, weight, bias) if kind == "GRU, reset first" else reset.repeat(1, 3) * own
    return (1 - update) * (x + own).chunk(3, -1)[2].tanh() + update * state, cell

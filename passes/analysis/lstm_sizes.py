"""The check of sizes that `aten::lstm` lacks.

`nn.LSTM` checks sizes in Python, which a trace drops, and the oneDNN kernel behind `aten::lstm` does
not check them: it reads past its weights and returns garbage, or crashes.
"""

from torch import Tensor

ARGUMENTS = ("input", "hx", "params", "num_layers", "bidirectional", "batch_first")


def check_lstm(
    input: Tensor, hx: list[Tensor], params: list[Tensor], layers: int, both: bool, batch_first: bool
) -> None:
    states = layers * (2 if both else 1)
    batch = input.size(0 if batch_first else 1)
    if input.dim() != 3 or input.size(2) != params[0].size(1):
        raise RuntimeError(f"the LSTM takes {params[0].size(1)} features, not the shape {list(input.size())}")
    for state, width in zip(hx, [params[1].size(1), params[1].size(0) // 4], strict=True):
        if list(state.size()) != [states, batch, width]:
            raise RuntimeError(f"the LSTM takes states of shape {[states, batch, width]}, not {list(state.size())}")

"""Make a loaded source reject an LSTM input of the wrong size.

`nn.LSTM` checks sizes in Python, which a trace drops, and the oneDNN kernel behind `aten::lstm` does
not check them: it reads past its weights and returns garbage, or crashes. Verification tries sizes
to see which ones the source accepts, so it needs an honest answer.
"""

from __future__ import annotations

from typing import Any

import torch

_GUARD = """
def guard(input: Tensor, hx: List[Tensor], params: List[Tensor], layers: int, both: bool, batch_first: bool):
    states = layers * (2 if both else 1)
    batch = input.size(0 if batch_first else 1)
    if input.dim() != 3 or input.size(2) != params[0].size(1):
        raise RuntimeError("the LSTM takes {} features, not the shape {}".format(params[0].size(1), input.size()))
    for state, width in zip(hx, [params[1].size(1), params[1].size(0) // 4]):
        if state.size() != [states, batch, width]:
            raise RuntimeError("the LSTM takes states of shape {}, not {}".format([states, batch, width], state.size()))
"""
_ARGUMENTS = ("input", "hx", "params", "num_layers", "bidirectional", "batch_first")


def guard_lstms(script: Any) -> None:
    """Call it before the module first runs."""
    guard = torch.jit.CompilationUnit(_GUARD).guard.graph
    graphs = [module._c._get_method(name).graph for module in script.modules() for name in module._c._method_names()]
    for graph in dict.fromkeys(graphs):  # instances of one class share theirs
        for node in graph.findAllNodes("aten::lstm"):
            if node.schema().startswith("aten::lstm.input"):
                with graph.insert_point_guard(node):
                    graph.insertGraph(guard, [node.namedInput(name) for name in _ARGUMENTS])

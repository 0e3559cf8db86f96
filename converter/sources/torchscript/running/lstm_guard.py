"""Make a loaded source reject an LSTM input of the wrong size.

Verification tries sizes to see which ones the source accepts, so it needs an honest answer.
"""

from __future__ import annotations

import warnings
from typing import Any

import torch

from unjit.passes.analysis.lstm_sizes import ARGUMENTS, check_lstm


def guard_lstms(script: Any) -> None:
    """Call it before the module first runs."""
    with warnings.catch_warnings(action="ignore"):  # that TorchScript is deprecated
        guard = torch.jit.script(check_lstm).graph
    graphs = [module._c._get_method(name).graph for module in script.modules() for name in module._c._method_names()]
    for graph in dict.fromkeys(graphs):  # instances of one class share theirs
        for node in graph.findAllNodes("aten::lstm"):
            if node.schema().startswith("aten::lstm.input"):
                with graph.insert_point_guard(node):
                    graph.insertGraph(guard, [node.namedInput(name) for name in ARGUMENTS])

"""Quantized layers in MNN. Its converter misreads ONNX's quantization, and takes the scales from a file of their own.

That file is the JSON form of MNN_compression.proto. A convolution is found there by the name of its result, which is
that of its activation if the converter has fused the two.
"""

from __future__ import annotations

from typing import Any

import torch

from unjit.converter.targets.onnx import layers
from unjit.converter.targets.onnx.model import Model
from unjit.passes.small import make, quantized
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.grids import Grid
from unjit.passes.small.quantized import CLAMPS, grid_of, unrounded


class Scales:
    def __init__(self, graph: Graph) -> None:
        self._layers: dict[Node, dict[str, Any]] = {}  # the scales of its operands, by the graph's own node
        self._entries: list[dict[str, Any]] = []
        self._roundings: dict[Node, Node] = {}  # the `quantize` that follows a layer, or its activation
        self._results: dict[Node, str] = {}  # for such a `quantize`, the tensor that stays in integers
        self.has_dynamic = False
        uses = graph.uses()
        for node in (node for node in uses if node.op == "quantize" and uses[node.inputs[0]] == 1):
            layer = _before_activation(node.inputs[0])
            self._roundings |= {layer: node} if uses[layer] == 1 else {}

    def is_static(self, out: Model, node: Node) -> bool:
        return bool(
            out.current in self._roundings and grid_of(node.inputs[0]) and out.graph.weights8.of(node["weight"])
        )

    def convolved(self, out: Model, node: Node) -> str | Node:
        """The converter would split groups into convolutions that have names of its own."""
        if parts := quantized.group_by_group(node):
            return parts
        (x,), bias = node.inputs, node["bias"]
        given, found = grid_of(x), out.graph.weights8.of(node["weight"])
        assert given and found and out.current
        weight, _ = found.symmetric().with_bias(bias, given)
        name = out.add(
            "Conv", self._results.get(x) or _as_floats(out, unrounded(x)), weight.floats, bias, **layers.geometry(node)
        )
        steps = {"name": "", "bits": 8, "scales": weight.scales.tolist(), "clampMin": -127, "clampMax": 127}
        self._layers[out.current] = {"input": [_entry(given)], "weight": [steps]}
        self._add(name, out.current)
        return name

    def _add(self, name: str, layer: Node) -> None:
        result = _entry(self._roundings[layer]["grid"]) | {"name": name}
        self._entries.append(self._layers[layer] | {"opName": name, "output": [result]})

    def add_weights(self, name: str) -> None:
        """Mark a layer's weights as int8. The converter recomputes their scales."""
        self.has_dynamic = True
        weight = {"name": "", "bits": 8, "asymmetric": False, "blockSize": -1}
        self._entries.append({"opName": name, "weight": [weight]})

    def rounded(self, out: Model, node: Node) -> str | Node:
        """The row for `quantize`. A ReLU that the grid implies is spelled out, for the back ends that use floats."""
        (x,) = node.inputs
        if (layer := _before_activation(x)) not in self._layers or self._roundings[layer] is not node:
            return quantized.rounded(node, x, "rough_round")
        result = out[make.unary("relu", x) if x is layer and not node["grid"].steps[0] else x]
        self._add(result, layer)
        self._results[node] = result
        return _as_floats(out, result)

    def as_json(self) -> dict[str, Any] | None:
        return (
            {"version": "3.0.0", "algo": [{"type": "QUANTIZE", "quantParams": {"layer": self._entries}}]}
            if self._entries
            else None
        )


def _as_floats(out: Model, x: str | Node) -> str:
    """Force floats with a Max, which has no integer kernel.

    MNN would otherwise keep integers through a max pool or a resize, and gets both wrong.
    """
    return out.add("Max", x, torch.tensor(-3e38))


def _before_activation(x: Node) -> Node:
    return x.inputs[0] if x.op in CLAMPS else x


def _entry(grid: Grid) -> dict[str, Any]:
    return {
        "name": "",
        "bits": 8,
        "scales": [grid.scale],
        "zeroPoint": grid.signed.zero_point,
        "clampMin": -128,
        "clampMax": 127,
    }

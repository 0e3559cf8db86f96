"""Scale the channels of a tensor to similar magnitudes, since they share one quantization grid.

    before:  second(relu(first(x)))
    after:   the same, with each output of `first` divided by a factor, and that input of `second` multiplied by it

This covers all the convolutions that write and read a tensor, across sums and pools, and changes results only by
rounding. If a linear layer's input has a few outlier channels, as in a transformer, a multiplication before the layer
scales them down.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unjit.passes.quantizing.simulation import Call
from unjit.passes.small import channels, make
from unjit.passes.small.evaluate import evaluate
from unjit.passes.small.graph import Graph, Node

# The widest ratio between channel scales; a channel that is quiet on the examples may be large on other inputs.
_MOST = 16
_OUTLYING = 4  # a channel this many times larger than the median is an outlier


def _by_input(layer: Node) -> Tensor:
    """The weight as (groups, outputs of a group, inputs of a group, taps)."""
    return layer["weight"].flatten(2).unflatten(0, (layer["groups"], -1))


def _reach(layer: Node) -> Tensor:
    """For each input channel, the size of its weights relative to the largest weight in their rows."""
    weight = _by_input(layer).abs()
    return (weight / weight.amax((2, 3), keepdim=True).clamp_min(1e-30)).square().mean((1, 3)).sqrt().flatten()


def _peaks(graph: Graph, layers: Sequence[Node], calls: Sequence[Call]) -> dict[Node, Tensor]:
    """For each layer, the peak of each input channel, as a fraction of the largest peak."""
    peaks = dict.fromkeys(layers, torch.zeros(()))
    for call in calls if layers else ():
        given = dict(zip(graph.inputs, call, strict=True))
        for layer, x in zip(layers, evaluate([layer.inputs[0] for layer in layers], given), strict=True):
            rows = x.abs().movedim(1 if layer.op == "conv" else -1, 0)
            peaks[layer] = peaks[layer].maximum(rows.reshape(len(rows), -1).amax(1).nan_to_num(0, 0))
    return {layer: own / own.max().clamp_min(1e-30) for layer, own in peaks.items()}


def equalized(graph: Graph, usable: set[Node], calls: Sequence[Call]) -> Graph:
    spaces = channels.spaces(graph, usable, ("relu", "leaky_relu"), joins_depthwise=False)
    linears = [node for node in graph.nodes() if node.op == "linear" and node in usable]
    peaks = _peaks(graph, [*(layer for space in spaces for layer in space.readers), *linears], calls)
    tamed: dict[Node, Node] = {}  # for each input with outliers, its scaled-down version
    written: dict[Node, Tensor] = {}
    read: dict[Node, Tensor] = {}
    for space in spaces:
        sizes = torch.stack([peaks[layer] for layer in space.readers]).amax(0)
        mixing = [_reach(layer) for layer in space.readers if layer["weight"].size(1) > 1]
        factors = (sizes / torch.stack(mixing).amax(0).clamp_min(1e-3)).sqrt() if mixing else sizes**0.8
        factors = (factors / factors.median().clamp_min(1e-30)).nan_to_num(1).clamp(_MOST**-0.5, _MOST**0.5)
        written |= dict.fromkeys((node for node in space.nodes if node.op == "conv"), factors)
        read |= dict.fromkeys(space.readers, factors)

    def change(node: Node, old: Node) -> Node:
        if old.op == "linear" and old in peaks and 0 < (usual := peaks[old].median()) < 1 / _OUTLYING:
            factors, (x,) = (peaks[old] / usual).clamp_min(1).sqrt(), node.inputs
            inputs = (tamed.setdefault(x, make.mul(x, 1 / factors)),)
            return replace(node, inputs=inputs, attrs=node.attrs | {"weight": old["weight"] * factors})
        if old not in written and old not in read:
            return node
        weight = _by_input(old) * read.get(old, torch.ones(int(old.inputs[0].shape[1]))).view(old["groups"], 1, -1, 1)
        factors = written.get(old, torch.ones(len(old["bias"])))
        weight = (weight.flatten(0, 1) / factors[:, None, None]).view(old["weight"].shape)
        return replace(node, attrs=node.attrs | {"weight": weight, "bias": old["bias"] / factors})

    return graph.rewritten(change)

"""Converts a float64 model to float32, since edge runtimes have no float64."""

from __future__ import annotations

from dataclasses import replace

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from unjit.passes.small import make
from unjit.passes.small.graph import Graph, Node


def is_float64_model(graph: Graph) -> bool:
    """Whether the model has float64 inputs or layers, or only casts its results to float64.

    A float32 model that widens part of its work does not count, since it needs the extra precision.
    """
    wide = [node for node in graph.nodes() if node.dtype == torch.float64 and node.op != "constant"]
    only_returns = all(node.op == "cast" and node in graph.outputs for node in wide)
    return bool(wide) and (only_returns or any(node.op in ("input", "linear", "conv") for node in wide))


def narrowed(node: Node) -> Node:
    """The node on float32 operands and weights."""
    inputs = tuple(make.cast(x, torch.float32) if x.dtype == torch.float64 else x for x in node.inputs)
    attrs = {
        name: pytree.tree_map_only(Tensor, lambda x: x.float() if x.dtype == torch.float64 else x, value)
        if name in (*make.WEIGHTS, "data")
        else value
        for name, value in node.attrs.items()
    }
    dtype = torch.float32 if node.dtype == torch.float64 else node.dtype
    return make.cast(inputs[0], dtype) if node.op == "cast" else replace(node, inputs=inputs, dtype=dtype, attrs=attrs)


def in_float32(graph: Graph) -> Graph:
    return graph.rewritten(lambda node, _: narrowed(node))

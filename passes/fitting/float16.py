"""Phones compute in float16 unless they are told otherwise. This finds what that would do to a graph."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from unjit.passes.fitting.demands import feeding, is_jump
from unjit.passes.fitting.ranges import Range, hull
from unjit.passes.small.evaluate import computed, evaluate
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.moves import MOVES

LARGEST_HALF = torch.finfo(torch.float16).max
_ROUNDING = 2.0**-12  # the typical relative rounding error of float16
_HEADROOM = 256  # made-up inputs are near 1, and real ones may be pixels up to 255
_FAINTEST = 2.0**-10  # a tensor whose values are all below this loses digits
# These keep values near the size of their operands. A square or an exponential does not.
_TAME = (MOVES - {"take"}) | {"conv", "conv_transpose", "linear", "max_pool", "avg_pool", "resize", "add", "sub", "mul"}
_TAME |= {"relu", "leaky_relu", "clip", "sigmoid", "tanh", "silu", "hardswish", "hardsigmoid", "gelu", "mean"}


def is_beyond(data: Tensor) -> bool:
    """Whether float16 would make an infinity of a finite number."""
    return data.is_floating_point() and bool((data.isfinite() & (data.abs() > LARGEST_HALF)).any())


def tame_nodes(graph: Graph, examples: Sequence[Sequence[Tensor]]) -> set[Node]:
    """The nodes that are safe in float16, apart from rounding, on inputs up to 256 times as large as the examples."""
    peaks: dict[Node, float] = {}

    def note(node: Node, value: Tensor) -> Tensor:
        peaks[node] = max(peaks.get(node, 0), float(value.float().abs().max()))
        return value

    for inputs in examples:
        given = {node: note(node, x) for node, x in zip(graph.inputs, inputs, strict=True)}
        evaluate(graph.outputs, given, lambda node, fixed, operands: note(node, computed(fixed, operands)))
    before_a_jump = feeding(graph, is_jump)

    def fits(node: Node) -> bool:
        room = 1 if node.data is not None else _HEADROOM
        return node.dtype.is_floating_point and (
            peaks.get(node) == 0 or _FAINTEST <= peaks.get(node, 0) <= LARGEST_HALF / room
        )

    def is_tame(node: Node) -> bool:
        is_product = node.op == "mul" and all(
            x.data is None and x.op not in ("sigmoid", "hardsigmoid") for x in node.inputs
        )
        if node.op not in _TAME or is_product or node in before_a_jump or not all(map(fits, (node, *node.inputs))):
            return False
        return not any(is_beyond(weights) for weights in node.attrs.values() if isinstance(weights, Tensor))

    return set(filter(is_tame, graph.nodes()))


def peaks(graph: Graph, examples: Sequence[Sequence[Tensor]], instead: Mapping[Node, Node]) -> Range:
    """The least and the greatest finite float that the graph computes on the examples."""
    found = [0.0]

    def note(_: Node, node: Node, operands: Sequence[Tensor]) -> Tensor:
        value = computed(node, operands)
        if value.is_floating_point() and operands:
            found.extend(map(float, value.nan_to_num(0, 0, 0).aminmax()))
        return value

    for inputs in examples:
        evaluate(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)), note, instead)
    return hull(found)


def simulated(
    graph: Graph,
    inputs: Sequence[Tensor],
    is_half: Callable[[Node], bool],
    instead: Mapping[Node, Node] | None,
    *,
    sums: bool,
) -> list[Tensor]:
    """The outputs, if the `is_half` nodes round their operands, weights and results to float16.

    With `sums`, noise is added for kernels that also round each partial sum, in an order of their own.
    """
    generator = torch.Generator().manual_seed(0)

    def compute(own: Node, node: Node, operands: Sequence[Tensor]) -> Tensor:
        if not is_half(own):
            return computed(node, operands)
        attrs = {name: _rounded(value) if isinstance(value, Tensor) else value for name, value in node.attrs.items()}
        result = computed(replace(node, attrs=attrs), list(map(_rounded, operands)))
        if sums and result.is_floating_point() and (terms := _terms(node, operands)):
            # The rounding errors add up like a random walk, and a partial sum is about as large as a usual result.
            size = result.float().nan_to_num(0, 0, 0).square().mean().sqrt()
            result = result + torch.randn(result.shape, generator=generator) * size * _ROUNDING * math.sqrt(terms / 2)
        return _rounded(result)

    return evaluate(graph.outputs, dict(zip(graph.inputs, inputs, strict=True)), compute, instead)


def _terms(node: Node, operands: Sequence[Tensor]) -> int:
    if node.op in ("conv", "conv_transpose", "linear"):
        return node["weight"][0].numel()
    return operands[0].size(-1) if node.op == "matmul" else 0


def _rounded(value: Tensor) -> Tensor:
    return value.half().to(value.dtype) if value.is_floating_point() else value

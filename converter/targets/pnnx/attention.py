"""Find the `nn.MultiheadAttention` node for a traced one.

A trace keeps neither the layer's settings nor which argument was which. The weights give the sizes;
the rest is found by trying what is possible on the example, until the results are the trace's.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from unjit.converter.targets.pnnx.running import built_layer
from unjit.converter.verify.comparison import Comparison, Tolerance
from unjit.passes.ir import Module, leaves


class Attention(NamedTuple):
    """A traced attention call. Its input tensors and its results are given by their positions."""

    settings: dict[str, Any]
    data: list[int]
    mask: dict[str, int]
    results: tuple[int, ...]


def as_attention(
    module: Module, weights: dict[str, Tensor], inputs: Sequence[Tensor], results: Sequence[Tensor]
) -> Attention | None:
    """None if the layer's ops have to be written out."""
    for settings in _settings(module, weights) if "out_proj.weight" in weights else ():
        layer = built_layer("nn.MultiheadAttention", settings, weights)
        for data, mask in _arguments(inputs):
            try:
                got = layer(*(inputs[at] for at in data), **{key: inputs[at] for key, at in mask.items()})
            except (AssertionError, RuntimeError):
                continue
            for order in itertools.permutations(range(len(results))):
                expected = tuple(results[at] for at in order)
                if not Comparison(Tolerance(1e-5)).compare(got[: len(expected)], expected, "").differences:
                    while len(data) > 1 and data[-1] == data[-2]:  # pnnx gives a repeated input once
                        data.pop()
                    return Attention(settings, data, mask, order)
    return None


def _settings(module: Module, weights: dict[str, Tensor]) -> Iterator[dict[str, Any]]:
    width = len(weights["out_proj.weight"])
    sizes = {f"{x}dim": weights[f"{x}_proj_weight"].size(1) if "q_proj_weight" in weights else width for x in "kv"}
    sizes |= {"embed_dim": width, "bias": "in_proj_bias" in weights, "add_bias_kv": "bias_k" in weights}
    ops = [op for method in module.methods.values() for op in method.walk()]
    numbers = {leaf for op in ops for leaf in leaves(tuple(op.args.values())) if type(leaf) is int}
    numbers |= {int(a.value) for a in module.attributes.values() if a.role == "constant" and not a.value.dim()}
    pads = any(op.kind == "aten::cat" for op in ops)
    for heads in sorted((number for number in numbers if number > 0 and width % number == 0), reverse=True):
        for batch_first, adds_zeros in itertools.product((False, True), (False, True)[: 1 + pads]):
            yield sizes | {"num_heads": heads, "batch_first": batch_first, "add_zero_attn": adds_zeros}


def _arguments(inputs: Sequence[Tensor]) -> Iterator[tuple[list[int], dict[str, int]]]:
    """Each way to make query, key and value of the inputs, with at most one of them left as the mask."""
    places = {id(x): at for at, x in enumerate(inputs)}.values()
    for data in itertools.product(places, repeat=3):
        others = [at for at in places if at not in data]
        if len(others) <= 1:
            yield list(data), dict(zip(["attn_mask"], others, strict=False))

"""Finds attention among a graph's matmuls, for runtimes that have an attention kernel."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

from unjit.passes.small import make
from unjit.passes.small.graph import Node


class Attention(NamedTuple):
    """`softmax(query @ key.mT + mask) @ value` on (batch, heads, positions, features).

    The mask may broadcast along its first two axes only.
    """

    query: Node
    key: Node
    value: Node
    mask: Node | None


def attention_of(product: Node, uses: Counter[Node]) -> Attention | None:
    shares, value = product.inputs
    if product.rank != 4 or shares.op != "softmax" or shares["axis"] != 3 or uses[shares] != 1:
        return None
    (scores,), mask = shares.inputs, None
    if scores.op == "add" and uses[scores] == 1:
        scores, mask = sorted(scores.inputs, key=lambda x: x.op != "matmul")
        mask = make.expand(mask, (*mask.shape[:2], *shares.shape[2:]))
    if scores.op != "matmul" or scores.shape != shares.shape or uses[scores] != 1:
        return None
    query, key = scores.inputs
    order = key["order"] if key.op == "transpose" else None
    key = make.transpose(key.inputs[0], [*order[:2], order[3], order[2]]) if order else make.swap(key, 2, 3)
    return Attention(query, key, value, mask)

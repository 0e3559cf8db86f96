"""Tidy a graph. Nothing here changes a value."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from unjit.passes.ir.sizes import mapped
from unjit.passes.small import make
from unjit.passes.small.graph import Graph, Node, Span


def settled(graph: Graph) -> Graph:
    """Simplify each size by the guards, and merge neighbouring layout ops."""
    uses, current = graph.uses(), graph.guards.current

    def change(node: Node, old: Node) -> Node:
        if graph.readings:
            node = replace(node, shape=mapped(current, node.shape), attrs=mapped(current, node.attrs))
        if node.op not in _REMADE:
            return node
        (source,) = node.inputs
        return _REMADE[node.op](node, source, source.op == node.op and uses[old.inputs[0]] == 1)

    return graph.rewritten(change)


def _transpose(node: Node, source: Node, merges: bool) -> Node:
    return make.transpose(source.inputs[0], [source["order"][axis] for axis in node["order"]]) if merges else node


def _slice(node: Node, source: Node, merges: bool) -> Node:
    if not merges:
        return make.crop(source, node["spans"])
    pairs = zip(source["spans"], node["spans"], strict=True)
    spans = [Span(first.start + then.start * first.step, then.length, first.step * then.step) for first, then in pairs]
    return make.crop(source.inputs[0], spans)


_REMADE: dict[str, Callable[[Node, Node, bool], Node]] = {
    "reshape": lambda node, source, merges: make.reshape(source.inputs[0] if merges else source, node.shape),
    "transpose": _transpose,
    "slice": _slice,
    "expand": lambda node, source, _: make.expand(source, node.shape),
    "pad": lambda node, source, _: node if any(map(any, node["amounts"])) else source,
}

"""Bring the nodes of each module together again, after a quantizer or a simplifier has sorted the graph its own way."""

from __future__ import annotations

import heapq
from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter
from itertools import groupby

from onnx import NodeProto

from unjit.converter.sources.flat.paths import Path
from unjit.converter.sources.onnx.file import names_read
from unjit.converter.sources.onnx.scopes import calls_in_name


def by_module(nodes: Sequence[NodeProto]) -> list[NodeProto]:
    """Sort the nodes by module. Node names tell the calls of one module apart, which dynamo's metadata does not."""
    makers = {name: index for index, node in enumerate(nodes) for name in node.output if name}
    needs = [{makers[name] for name in names_read([node]) if name in makers} for node in nodes]
    calls: list[list[Path]] = []
    for index, node in enumerate(nodes):
        own, latest = calls_in_name(node.name), max((need for need in needs[index] if need < index), default=None)
        calls.append(own if own is not None else [] if latest is None else calls[latest])
    return [nodes[index] for index in sorted_by_calls(calls, needs)]


def sorted_by_calls(calls: list[list[Path]], needs: list[set[int]]) -> list[int]:
    """For each node, `calls` has the calls that lead to it, and `needs` the nodes that it reads."""
    return _sorted(list(range(len(calls))), 0, calls, needs)


def _sorted(indices: list[int], depth: int, calls: list[list[Path]], needs: list[set[int]]) -> list[int]:
    """Sort the submodules at this depth as wholes, each known by its first node, and then the nodes of each."""
    firsts: dict[Path, int] = {}
    unit = {i: firsts.setdefault(calls[i][depth], i) if depth < len(calls[i]) else i for i in indices}
    if not firsts:
        return indices
    sorter = TopologicalSorter[int]()
    for index in indices:
        sorter.add(unit[index], *({unit[need] for need in needs[index] if need in unit} - {unit[index]}))
    try:
        sorter.prepare()
    except CycleError:  # two modules wait for each other, so one of them has to be entered twice
        return indices
    places: dict[int, int] = {}
    ready: list[int] = []
    while sorter.is_active():
        for first in sorter.get_ready():
            heapq.heappush(ready, first)
        sorter.done(first := heapq.heappop(ready))
        places[first] = len(places)
    runs = groupby(sorted(indices, key=lambda index: places[unit[index]]), unit.__getitem__)
    return [index for _, run in runs for index in _sorted(list(run), depth + 1, calls, needs)]

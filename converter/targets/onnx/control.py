"""The rows for branches and loops. Their blocks have been written like any other nodes, and are now moved inside."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from unjit.converter.targets.onnx.checks import behind_guards
from unjit.converter.targets.onnx.file import needed_ops
from unjit.converter.targets.onnx.model import Block, Model, Row, Typed
from unjit.passes.small.graph import Node


def _block(out: Model, scope: tuple[int, ...], parameters: Sequence[Typed], results: Sequence[Node]) -> Block:
    """Collect a block: the ops that were written in its scope, and the ops that depend on them."""
    outer, out.scope = out.scope, scope
    names = [out.several("Identity", 1, behind_guards(out, out[x]), name=out.fresh("result"))[0] for x in results]
    out.scope, inside, ops = outer, {each.name for each in parameters}, []
    for op in needed_ops(out, names):
        if op.scope[: len(scope)] == scope or not inside.isdisjoint(op.reads):
            inside.update(op.outputs)
            ops.append(op)
    return Block(ops, parameters, [Typed(name, x.dtype, x.rank) for name, x in zip(names, results, strict=True)])


def _if(out: Model, node: Node) -> str:
    out.needs(14)
    condition, *results = node.inputs
    count, (yes, no) = len(results) // 2, node["scopes"]
    blocks = {"then_branch": _block(out, yes, [], results[:count]), "else_branch": _block(out, no, [], results[count:])}
    return out.with_blocks("If", count, [condition], blocks)


def _loop(out: Model, node: Node) -> str:
    out.needs(14)
    count = (len(node.inputs) - 4) // 3
    turn, *carried = (Typed(out[x], x.dtype, x.rank) for x in node.inputs[2 + count : 3 + 2 * count])
    parameters = [turn, Typed(out.fresh("goes_on"), torch.bool, 0), *carried]
    body = _block(out, node["scopes"][0], parameters, node.inputs[3 + 2 * count :])
    return out.with_blocks("Loop", count, node.inputs[: 2 + count], {"body": body})


ROWS: dict[str, Row] = {
    "if": _if,
    "loop": _loop,
    "parameter": lambda out, node: out.fresh("carried"),
    "result": lambda out, node: out.producers[out[node.inputs[0]]].outputs[node["at"]],
}

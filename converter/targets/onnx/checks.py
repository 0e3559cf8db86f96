"""Make the file itself raise an error, in any runtime and with any options.

ONNX has no assertion. A check looks up index 1 in a table of one zero if its condition fails, and is named after the
condition, which a runtime's message quotes. The zero is added to the shape of a tensor that the results need, so no
optimisation can drop it.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable
from typing import Any

import onnx_ir as ir
import torch
from torch import Tensor, fx

from unjit.converter.targets.onnx.building import cast, constant, new_nodes, op

aten = torch.ops.aten

# Torch rejects a negative index in these, where ONNX counts from the end.
_TAKING_IDS = {
    *("embedding", "embedding_bag", "index_select", "gather", "scatter", "scatter_add", "scatter_reduce"),
    *("index_add", "index_copy", "index_reduce", "max_unpool2d", "max_unpool3d"),
    *("nll_loss", "nll_loss_nd", "cross_entropy_loss"),
}


def checked_zero(conditions: Iterable[tuple[ir.Value, str]]) -> ir.Value:
    zeros = []
    for holds, text in conditions:
        zeros.append(op.Gather(constant([0], ir.DataType.INT64), cast(op.Not(holds), ir.DataType.INT64)))
        zeros[-1].producer().name = f"the model requires that {text}."  # start.py looks for this
    return functools.reduce(op.Add, zeros)


def gated(value: ir.Value, zero: ir.Value) -> ir.Value:
    """The same tensor, once the zero has been computed."""
    result = op.Reshape(value, op.Add(op.Shape(value), zero), allowzero=1)
    result.type, result.shape = value.type, value.shape
    return result


def gate_outputs(graph: ir.Graph, zero: ir.Value) -> None:
    with new_nodes() as nodes:
        results = [gated(value, zero) for value in graph.outputs]
    graph.extend(nodes)
    graph.outputs[:] = results


def module_of(node: fx.Node) -> str:
    """Its path in the model, which is two wrappers deep."""
    path, _ = [("", None), *node.meta.get("nn_module_stack", {}).values()][-1]
    return ".".join(path.split(".")[2:])


def assert_valid_ids(module: fx.GraphModule) -> None:
    for node in list(module.graph.nodes):
        if isinstance(node.target, torch._ops.OpOverload) and (name := node.target._opname.rstrip("_")) in _TAKING_IDS:
            names = [argument.name for argument in node.target._schema.arguments]
            given: dict[str, Any] = dict(zip(names, node.args, strict=False)) | node.kwargs
            ids = next(given[key] for key in ("index", "indices", "target") if key in given)
            ignored = given.get("ignore_index", -100) if "ignore_index" in names else None
            text = f"the indices of {name} in {module_of(node) or 'the model itself'} are in range"
            with module.graph.inserting_before(node):
                module.graph.call_function(_assert_in_range, (ids, ignored, given.get("output_size"), text))
    module.recompile()


def _assert_in_range(ids: Tensor, ignored: int | None, plane: list[int] | None, text: str) -> None:
    """ONNX finds an index that is too large by itself, except in an unpooling, where it lands in the next plane."""
    is_wrong = (ids < 0) | (ids >= math.prod(plane)) if plane else ids < 0
    aten._assert_async.msg(~(is_wrong if ignored is None else is_wrong & (ids != ignored)).any(), text)


def take_assertions(graph: fx.Graph) -> dict[str, str]:
    """Remove them, since they have no translation. Returns the text for each node that must be true."""
    asserted = {}
    for node in list(graph.nodes):
        if node.target in (aten._assert_scalar.default, aten._assert_async.default, aten._assert_async.msg):
            if isinstance(condition := node.args[0], fx.Node):
                text = node.args[1] if node.target is aten._assert_async.msg else "its sizes fit together"
                asserted[condition.name] = str(text)
            graph.erase_node(node)
        elif node.target in (aten._assert_tensor_metadata.default, aten.sym_constrain_range_for_size.default):
            graph.erase_node(node)
    return asserted


def enforce_assertions(graph: ir.Graph, asserted: dict[str, str]) -> None:
    if asserted:
        values = ir.convenience.create_value_mapping(graph)
        with new_nodes() as nodes:
            truths = [(op.Squeeze(cast(values[name], ir.DataType.BOOL)), text) for name, text in asserted.items()]
            zero = checked_zero(truths)
        graph.extend(nodes)
        gate_outputs(graph, zero)

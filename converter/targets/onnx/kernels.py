"""ONNX ops whose kernel in onnxruntime parts from torch's at some values, whichever translation made them.

A rule gets the node and its inputs, and returns what replaces its result, or None to keep it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import onnx_ir as ir

from converter.targets.onnx.building import cast, constant, new_nodes, op, typed

_FLOAT, _DOUBLE, _INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64
_SHORT = 16384  # terms that onnxruntime can add up in float32. It adds them in a row, where torch adds pairs.


def correct_kernels(graph: ir.Graph) -> None:
    for node in list(graph):
        if node.op_type in _RULES and (first := node.inputs[0]) is not None:
            if dtype := first.dtype or (None if node.op_type.startswith("Arg") else node.outputs[0].dtype):
                typed(first, dtype)
            else:
                continue
            with new_nodes() as nodes:
                result = _RULES[node.op_type](node, *node.inputs)
            if result is not None:
                ir.convenience.replace_nodes_and_values(graph, node, [node], nodes, node.outputs, [result])


def _again(node: ir.Node, *inputs: Any, op_type: str | None = None) -> Any:
    """The node's op with its attributes, on other inputs."""
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    return getattr(op, op_type or node.op_type)(*inputs, **attributes)


def _extreme(node: ir.Node, x: Any, *axes: Any) -> Any:
    """A NaN wins in torch, and is mostly skipped here."""
    if not x.dtype.is_floating_point():
        return None
    is_nan = cast(op.IsNaN(x), ir.DataType.UINT8)
    has_nan = cast(_again(node, is_nan, *axes, op_type="ReduceMax"), ir.DataType.BOOL)
    return op.Where(has_nan, constant(math.nan, x.dtype), _again(node, x, *axes))


def _place_of_extreme(node: ir.Node, x: Any) -> Any:
    if not x.dtype.is_floating_point():
        return None
    is_nan = cast(op.IsNaN(x), _FLOAT)
    axis, keepdims = node.attributes.get_int("axis", 0), node.attributes.get_int("keepdims", 1)
    has_nan = cast(op.ReduceMax(is_nan, [axis], keepdims=keepdims), ir.DataType.BOOL)
    return op.Where(has_nan, _again(node, is_nan, op_type="ArgMax"), _again(node, x))


def _sum(node: ir.Node, x: Any, axes: Any = None) -> Any:
    if x.dtype == _INT64 and node.op_type == "ReduceSum":  # the kernel adds float64, which has room for each half
        high = typed(op.Div(x, 2**32), _INT64)
        low = op.Sub(x, op.Mul(high, 2**32))
        return op.Add(op.Mul(typed(_again(node, high, axes), _INT64), 2**32), _again(node, low, axes))
    if not x.dtype.is_floating_point():
        return None
    if x.shape is not None and (axes is None or ir.convenience.get_const_tensor(axes)):
        listed = [] if axes is None else ir.convenience.get_const_tensor(axes).numpy().ravel().tolist()  # type: ignore[union-attr]
        sizes = [x.shape[axis] for axis in listed] or list(x.shape)
        if math.prod(size if isinstance(size, int) else math.inf for size in sizes) <= _SHORT:
            return None
        if len(x.shape) == 4 and sorted(axis % 4 for axis in listed) == [2, 3] and x.dtype == _FLOAT:
            return _again(node, getattr(op, node.op_type)(x, [3]), axes)  # an image, whose sides are short
    result = cast(_again(node, cast(x, _DOUBLE), axes), x.dtype)
    if node.op_type == "ReduceMean":  # of nothing
        return op.Where(op.Equal(op.Size(x), constant(0, _INT64)), constant(math.nan, x.dtype), result)
    return result


def _running_sum(node: ir.Node, x: Any, axis: Any) -> Any:
    return cast(_again(node, cast(x, _DOUBLE), axis), x.dtype) if x.dtype.is_floating_point() else None


def _instance_norm(node: ir.Node, x: Any, *weights: Any) -> Any:
    """The kernel's mean of a nearly flat image is off by more than the image varies, unless that is near zero."""
    if x.shape is None:
        return _again(node, op.Sub(x, op.GlobalAveragePool(x)), *weights)
    return _again(node, op.Sub(x, op.ReduceMean(x, list(range(2, len(x.shape))))), *weights)


def _sigmoid(node: ir.Node, x: Any) -> Any:
    """The kernel is off by 1e-7, which is all of a small probability. It will do for a gate, and is faster."""
    result = node.outputs[0]
    if not result.is_graph_output() and all(user.op_type == "Mul" and x in user.inputs for user in result.consumers()):
        return None
    return op.Reciprocal(op.Add(typed(op.Exp(op.Neg(x)), x.dtype), 1.0))


def _clip(node: ir.Node, x: Any, low: Any = None, high: Any = None) -> Any:
    """A bound that is left out is the largest finite number."""
    if not x.dtype.is_floating_point() or None not in (low, high):
        return None
    return op.Clip(x, low or constant(-math.inf, x.dtype), high or constant(math.inf, x.dtype))


def _where(node: ir.Node, condition: Any, first: Any, second: Any) -> Any:
    """There is no kernel for booleans."""
    if node.outputs[0].dtype != ir.DataType.BOOL:
        return None
    return op.Or(op.And(condition, first), op.And(op.Not(condition), second))


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _extreme),
    **dict.fromkeys(("ArgMax", "ArgMin"), _place_of_extreme),
    **dict.fromkeys(("ReduceSum", "ReduceMean"), _sum),
    "CumSum": _running_sum,
    "InstanceNormalization": _instance_norm,
    "Sigmoid": _sigmoid,
    "Clip": _clip,
    "Where": _where,
}

"""ONNX ops whose kernel in onnxruntime parts from torch's at some values, whichever translation made them.

A rule gets the node and its inputs, and returns what replaces its result, or None to keep it.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx_ir as ir

from unjit.converter.targets.onnx.building import cast, constant, new_nodes, op, typed

_FLOAT, _DOUBLE, _INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64
_SHORT = 16384  # terms that onnxruntime can add up in float32. It adds them in a row, where torch adds pairs.
_NEED_FINITE = ("MaxPool", "Resize", "LSTM", "GRU", "RNN")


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


def _max_pool(node: ir.Node, x: Any) -> Any:
    """It skips NaN and starts from the lowest finite number. Mending that takes two more pools, so it is done only
    where the graph itself can make such values. `finite_inputs` keeps them from coming in.
    """
    if len(node.outputs) > 1 or not x.dtype.is_floating_point() or not any(map(_may_not_be_finite, _sources([x]))):
        return None
    lowest = constant(-math.inf, x.dtype)
    has_nan, has_number = (
        cast(_again(node, cast(flags, _FLOAT))[0], ir.DataType.BOOL) for flags in (op.IsNaN(x), op.Greater(x, lowest))
    )
    return op.Where(has_nan, constant(math.nan, x.dtype), op.Where(has_number, _again(node, x)[0], lowest))


def finite_inputs(graph: ir.Graph) -> set[ir.Value]:
    """The float inputs that reach a kernel which parts from torch's at an infinity or a NaN."""
    operands = [x for node in graph if node.op_type in _NEED_FINITE for x in node.inputs if x]
    return {x for x in _sources(operands) if x.is_graph_input() and x.dtype and x.dtype.is_floating_point()}


def _sources(values: list[ir.Value]) -> set[ir.Value]:
    """These values, and all from which their elements are computed."""
    found = set(values)
    while values:
        if (node := values.pop().producer()) and node.op_type not in ("Shape", "Size"):
            values += (new := {x for x in node.inputs if x} - found)
            found |= new
    return found


def _may_not_be_finite(value: ir.Value) -> bool:
    if (data := ir.convenience.get_const_tensor(value)) is not None:
        return data.dtype.is_floating_point() and not np.isfinite(data.numpy()).all()
    node = value.producer()
    divisor = node.inputs[1] if node and node.op_type == "Div" else None
    is_open = divisor is not None and ir.convenience.get_const_tensor(divisor) is None
    return is_open or (node is not None and node.op_type in ("Log", "Sqrt", "Pow", "Reciprocal", "Asin", "Acos"))


def _of_whole_numbers(node: ir.Node, x: Any) -> Any:
    """There are no kernels for integers."""
    if x.dtype.is_floating_point():
        return None
    return op.Max(x, constant(0, x.dtype)) if node.op_type == "Relu" else op.Identity(x)


_RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("ReduceMax", "ReduceMin"), _extreme),
    **dict.fromkeys(("ArgMax", "ArgMin"), _place_of_extreme),
    **dict.fromkeys(("ReduceSum", "ReduceMean"), _sum),
    "CumSum": _running_sum,
    "InstanceNormalization": _instance_norm,
    "Sigmoid": _sigmoid,
    "MaxPool": _max_pool,
    **dict.fromkeys(("Relu", "Floor", "Ceil", "Round"), _of_whole_numbers),
    "Clip": _clip,
    "Where": _where,
}

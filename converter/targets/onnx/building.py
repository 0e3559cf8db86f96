"""Add nodes to an ONNX graph by calling `op.Add(x, 1)` and the like, as the exporter's translations do."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import onnx_ir as ir
import onnxscript
from torch.onnx._internal.exporter._building import OpRecorder

op: Any = onnxscript.opset18


@contextmanager
def new_nodes() -> Iterator[list[ir.Node]]:
    """The nodes that `op` makes meanwhile, which are in no graph yet."""
    with onnxscript.evaluator.default_as(recorder := OpRecorder(op, {})):  # type: ignore[abstract]
        yield recorder.nodes


def typed(value: ir.Value, dtype: ir.DataType | None) -> Any:
    """Say what a new value holds. A Python number that meets it then becomes a constant of that type."""
    value.type = ir.TensorType(dtype) if dtype else None
    return value


def constant(value: Any, dtype: ir.DataType | None) -> Any:
    return typed(op.Constant(value=ir.tensor(value, dtype=dtype)), dtype)


def cast(value: Any, dtype: ir.DataType | None) -> Any:
    if not isinstance(value, ir.Value):
        return constant(value, dtype)
    return value if value.dtype == dtype else typed(op.Cast(value, to=dtype), dtype)


def floor_divide(first: Any, second: Any) -> Any:
    """Of integers. ONNX's `Div` rounds towards zero, and its `Mod` has the divisor's sign."""
    return op.Div(op.Sub(first, op.Mod(first, second)), second)

"""Torch's ops in terms of ONNX's, where the exporter's own translation is wrong at some sizes or values."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any
from unittest import mock

import numpy as np
import onnx_ir as ir
import torch
from onnxscript.function_libs.torch_lib.ops import nn as usual
from torch import fx
from torch.onnx._internal.exporter._building import OpRecorder

from unjit.converter.targets.onnx.building import cast, constant, floor_divide, op, typed

aten = torch.ops.aten
_FLOAT, _DOUBLE, _INT64 = ir.DataType.FLOAT, ir.DataType.DOUBLE, ir.DataType.INT64


@contextmanager
def exact_constants() -> Iterator[None]:
    """A Python float that a translation casts would be rounded to float32 first."""
    call = OpRecorder._call_op

    def called(recorder: OpRecorder, signature: Any, inputs: dict[str, Any], *rest: Any, **more: Any) -> Any:
        if signature.name in ("Cast", "CastLike") and isinstance(inputs["input"], float):
            inputs["input"] = constant(inputs["input"], _DOUBLE)
        return call(recorder, signature, inputs, *rest, **more)

    with mock.patch.object(OpRecorder, "_call_op", called):
        yield


def narrow_python_floats(graph: fx.Graph) -> None:
    """Arithmetic on sizes is float64 here, as in Python, but the translations of tensor ops expect float32."""
    for node in list(graph.nodes):
        if isinstance(node.meta.get("val"), torch.SymFloat):
            with graph.inserting_after(node):
                narrow = graph.call_function(operator.pos, (node,))
            narrow.meta = dict(node.meta)
            node.replace_all_uses_with(narrow, lambda user: isinstance(user.target, torch._ops.OpOverload))


def _python(name: str, *, is_float: bool = False, gives: ir.DataType | None = None) -> Callable[..., Any]:
    """An operator on Python's numbers."""

    def translation(*operands: Any) -> Any:
        kinds = [x.dtype in (_FLOAT, _DOUBLE) if isinstance(x, ir.Value) else isinstance(x, float) for x in operands]
        dtype = _DOUBLE if is_float or any(kinds) else _INT64
        return typed(getattr(op, name)(*(cast(x, dtype) for x in operands)), gives or dtype)

    return translation


def _attention(query: Any, key: Any, value: Any, *rest: Any, **more: Any) -> Any:
    """The exporter's own takes only four axes."""
    added = list(range(4 - len(query.shape)))
    if not added:
        return _masked_attention(query, key, value, *rest, **more)
    operands = [typed(op.Unsqueeze(x, added), x.dtype) for x in (query, key, value)]
    for operand, x in zip(operands, (query, key, value), strict=True):
        operand.shape = ir.Shape([*[1] * len(added), *x.shape])
    return op.Squeeze(_masked_attention(*operands, *rest, **more), added)


def _masked_attention(query: Any, key: Any, value: Any, attn_mask: Any = None, *rest: Any, **more: Any) -> Any:
    """A query that may attend to nothing gives zeros."""
    if attn_mask is None:
        return usual.aten_scaled_dot_product_attention(query, key, value, None, *rest, **more)
    zero, never = constant(0.0, query.dtype), constant(-math.inf, query.dtype)
    is_bool = attn_mask.dtype == ir.DataType.BOOL
    bias = typed(op.Where(attn_mask, zero, never), query.dtype) if is_bool else cast(attn_mask, query.dtype)
    allowed = cast(attn_mask if is_bool else op.Not(op.Equal(bias, never)), ir.DataType.UINT8)
    is_alive = cast(op.ReduceMax(allowed, [-1]), ir.DataType.BOOL)
    bias = typed(op.Where(is_alive, bias, zero), query.dtype)
    result = usual.aten_scaled_dot_product_attention(query, key, value, bias, *rest, **more)
    return op.Mul(result, cast(is_alive, query.dtype))


def _resize(x: Any, size: Any, align_corners: bool, *factors: Any, **settings: Any) -> Any:
    """Torch samples by the factors, as ONNX does, but finds the new size in float64."""
    settings["coordinate_transformation_mode"] = "align_corners" if align_corners else "half_pixel"
    listed = factors[0] if factors and isinstance(factors[0], Sequence) else factors  # the overloads differ
    exact = np.array([1, 1, *listed], np.float64) if listed and all(listed) else None
    if size:
        new = op.Concat(op.Shape(x, end=2), *(op.Reshape(cast(length, _INT64), [1]) for length in size), axis=0)
    elif exact is not None and (exact % 1).any():
        new = cast(op.Mul(cast(op.Shape(x), _DOUBLE), constant(exact, _DOUBLE)), _INT64)
    else:
        return op.Resize(x, None, constant(np.float32(exact), _FLOAT), **settings)
    if align_corners or exact is None:
        return op.Resize(x, None, None, new, **settings)
    near = exact.astype(np.float32)
    above = np.where(near < exact, np.nextafter(near, np.float32(np.inf)), near)  # so that no row is missing
    return op.Slice(op.Resize(x, None, constant(above, _FLOAT), **settings), [0] * len(exact), new)


def _resizing(**settings: Any) -> Callable[..., Any]:
    return lambda *args: _resize(*args, **settings)


_equal = _python("Equal", gives=ir.DataType.BOOL)
_SMOOTH = {"antialias": 1, "exclude_outside": 1}
_RESIZES = {
    aten.upsample_linear1d: _resizing(mode="linear"),
    aten.upsample_bilinear2d: _resizing(mode="linear"),
    aten.upsample_trilinear3d: _resizing(mode="linear"),
    aten.upsample_bicubic2d: _resizing(mode="cubic"),
    aten._upsample_bilinear2d_aa: _resizing(mode="linear", **_SMOOTH),
    aten._upsample_bicubic2d_aa: _resizing(mode="cubic", cubic_coeff_a=-0.5, **_SMOOTH),
}
TRANSLATIONS: dict[Any, Callable[..., Any]] = {
    operator.add: _python("Add"),
    operator.sub: _python("Sub"),
    operator.mul: _python("Mul"),
    operator.neg: _python("Neg"),
    operator.pow: _python("Pow"),
    operator.truediv: _python("Div", is_float=True),
    operator.floordiv: floor_divide,
    operator.pos: lambda x: op.Cast(x, to=_FLOAT),
    operator.eq: _equal,
    operator.ne: lambda first, second: op.Not(_equal(first, second)),
    operator.lt: _python("Less", gives=ir.DataType.BOOL),
    operator.le: _python("LessOrEqual", gives=ir.DataType.BOOL),
    operator.gt: _python("Greater", gives=ir.DataType.BOOL),
    operator.ge: _python("GreaterOrEqual", gives=ir.DataType.BOOL),
    torch.sym_float: _python("Identity", is_float=True),
    torch.sym_max: _python("Max"),
    torch.sym_min: _python("Min"),
    aten.scaled_dot_product_attention.default: _attention,
    **{overload: resize for ops, resize in _RESIZES.items() for overload in (ops.default, ops.vec)},
}

"""Casts and quantization."""

from __future__ import annotations

import torch
from onnx import TensorProto

from unjit.converter.runtime.onnx_numbers import (
    dequantize,
    matmul_integer,
    quantize,
    quantize_dynamically,
    to_float4,
    to_float8,
    to_narrow_integer,
    to_power_of_two,
)
from unjit.converter.sources.onnx.builder import Builder, Rule, require
from unjit.converter.sources.onnx.terms import NARROW_INTEGERS, Node
from unjit.passes.ir import Arg
from unjit.passes.ir.types import TENSOR


def _cast(b: Builder, n: Node) -> Arg:
    require(n.version > 1, "of opset 1")
    x, element, dtype = n.x, n.result.element, n.result.dtype
    if element == x.element:
        return x
    if element in NARROW_INTEGERS:
        return b.call(to_narrow_integer, x, *NARROW_INTEGERS[element])
    if element == TensorProto.FLOAT4E2M1:
        return b.call(to_float4, x)
    if element == TensorProto.FLOAT8E8M0:
        require(n.get("saturate") and n.get("round_mode") == "up", "to float8e8m0, unless it rounds up and saturates")
        return b.call(to_power_of_two, x)
    if dtype.is_floating_point and dtype.itemsize == 1:
        return b.call(to_float8, x, dtype, saturate=bool(n.get("saturate")))
    return b.cast(x, dtype)


def _layout(n: Node) -> dict[str, int]:
    """Along which axis the scales change, and how many elements share one."""
    if n[1].numel == 1 and not n.get("block_size"):
        return {}
    return {"axis": n.get("axis", 1), "block": n.get("block_size", 0)}


def _grid(b: Builder, n: Node) -> tuple[Arg, Arg]:
    """The scale and the zero point, as buffers, so that the layers' classes need no arguments for them."""
    stem = "" if n.x.const is None else "bias_" if n.x.dtype == torch.int32 else "weight_"
    return b.kept_as(n[1], f"{stem}scale"), b.kept_as(n.optional(2), f"{stem}zero_point")


def _quantize(b: Builder, n: Node) -> Arg:
    dtype = n.result.dtype
    require(n.get("precision", 0) in (0, n[1].element), "with a precision of its own")
    require(n.get("saturate", 1) or not dtype.is_floating_point, "that does not saturate")
    if n.result.element == TensorProto.FLOAT4E2M1:
        return b.call(to_float4, b.call(quantize, n.x, n[1], n.optional(2), torch.float32, (-6, 6), **_layout(n)))
    info = torch.finfo(dtype) if dtype.is_floating_point else torch.iinfo(dtype)
    bounds = NARROW_INTEGERS.get(n.result.element, (info.min, info.max))
    return b.call(quantize, n.x, *_grid(b, n), dtype, bounds, **_layout(n))


def _dequantize(b: Builder, n: Node) -> Arg:
    x = b.kept_as(n.x, "bias" if n.x.dtype == torch.int32 else "weight")
    result = b.call(dequantize, x, *_grid(b, n), **_layout(n))
    return result if n.result.dtype == torch.float32 else b.cast(result, n.result.dtype)


RULES: dict[str, Rule] = {
    "Cast": _cast,
    "CastLike": _cast,
    "DequantizeLinear": _dequantize,
    "DynamicQuantizeLinear": lambda b, n: b.calls(quantize_dynamically, [TENSOR] * 3, n.x),
    "MatMulInteger": lambda b, n: b.call(matmul_integer, n[0], n[1], n.optional(2), n.optional(3)),
    "QuantizeLinear": _quantize,
}

"""Quantized ops. Most are a float op between a DequantizeLinear and a QuantizeLinear."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from onnx import TensorProto

from unjit.converter.runtime import onnx_packed as support
from unjit.converter.sources.onnx.builder import require
from unjit.converter.sources.onnx.contrib.fused import WINDOW, embed, given
from unjit.converter.sources.onnx.contrib.standard import Definition, Standard, like
from unjit.converter.sources.onnx.terms import Node, Term
from unjit.passes.ir.types import TENSOR

_POOL = "auto_pad ceil_mode count_include_pad kernel_shape pads strides"


def _floats(g: Standard, n: Node, at: int, axis: int = 1) -> Term:
    """Dequantize input `at`. The next two inputs are its scale and its zero point."""
    return g.DequantizeLinear(n[at], n[at + 1], n.optional(at + 2), axis=axis)


def _rounded(g: Standard, n: Node, x: Term, at: int, kind: Term) -> Term:
    return g.QuantizeLinear(x, n[at], n.optional(at + 1), output_dtype=kind.element)


def _between(op_type: str, count: int, names: str, g: Standard, n: Node) -> Term:
    operands = [_floats(g, n, 3 * at) for at in range(count)]
    if n.get("channels_last"):
        operands = [g.Transpose(x, perm=[0, x.rank - 1, *range(1, x.rank - 1)]) for x in operands]
    (result,) = g.several(op_type, 1, *operands, **given(n, names))
    result = g.Transpose(result, perm=[0, *range(2, result.rank), 1]) if n.get("channels_last") else result
    return _rounded(g, n, result, 3 * count, n.x)


def _bias(g: Standard, n: Node, at: int, factor: float = 1.0) -> Term | None:
    """The bias as floats. It is stored in units of the input's scale times the weight's scale."""
    bias = n.optional(at)
    if bias and all(term.const is not None for term in (bias, n[1], n[4])):
        floats = Term.of((bias.const * (n[1].const * n[4].const).flatten() * factor).float())  # type: ignore[operator]
        g.b.kept_as(floats, "bias")
        return floats
    return bias and g.Mul(g.Mul(g.Cast(bias, to=TensorProto.FLOAT), g.Mul(n[1], n[4])), factor)


def _conv(g: Standard, n: Node) -> Term:
    result = g.Conv(_floats(g, n, 0), _floats(g, n, 3, 0), _bias(g, n, 8), **given(n, WINDOW))
    return _rounded(g, n, result, 6, n[7])


def _matmul(g: Standard, n: Node) -> Term:
    return _rounded(g, n, g.MatMul(_floats(g, n, 0, -2), _floats(g, n, 3, -1)), 6, n[7])


def _gemm(g: Standard, n: Node) -> Term:
    operands = _floats(g, n, 0), _floats(g, n, 3, 0 if n.get("transB") else 1), _bias(g, n, 6, n.get("alpha", 1.0))
    result = g.Gemm(*operands, **given(n, "alpha transA transB"))
    return _rounded(g, n, result, 7, n.optional(8) or n.x) if n.optional(7) else result


def _conv_integer(g: Standard, n: Node) -> Term:
    """In float64, which holds every such sum exactly."""

    def centered(x: Term, zero: Term | None, shape: Sequence[int]) -> Term:
        wide = g.Cast(x, to=TensorProto.DOUBLE)
        return g.Sub(wide, g.Reshape(g.Cast(zero, to=TensorProto.DOUBLE), list(shape))) if zero else wide

    weight = centered(n[1], n.optional(3), [-1, *[1] * (n[1].rank - 1)])
    return g.Cast(g.Conv(centered(n.x, n.optional(2), [-1]), weight, **given(n, WINDOW)), to=TensorProto.INT32)


def integer_product(g: Standard, a: Term, b: Term, a_scale: Term, b_scale: Term, *zeros: Term | None) -> Term:
    return g.Mul(g.Cast(g.MatMulInteger(a, b, *zeros), to=a_scale.element), g.Mul(a_scale, b_scale))


def _dynamic_matmul(g: Standard, n: Node) -> Term:
    steps, scale, zero = g.several("DynamicQuantizeLinear", 3, n.x)
    return g.sum(integer_product(g, steps, n[1], scale, n[2], zero, n.optional(3)), n.optional(4))


def _to_float(g: Standard, n: Node) -> Term:
    return g.sum(integer_product(g, n[0], n[1], n[2], n[3], n.optional(4), n.optional(5)), n.optional(6))


def _softmax(g: Standard, n: Node) -> Term:
    x, axis = _floats(g, n, 0), n.get("axis", -1)
    if n.get("opset", 13) < 13 and axis % x.rank != x.rank - 1:
        return _rounded(g, n, g.Reshape(g.Softmax(g.Flatten(x, axis=axis)), g.Shape(x)), 3, n.x)
    return _rounded(g, n, g.Softmax(x, axis=axis), 3, n.x)


def _concat(g: Standard, n: Node) -> Term:
    parts = [_floats(g, n, at) for at in range(2, len(n.inputs), 3)]
    return _rounded(g, n, g.Concat(*parts, axis=n.required("axis")), 0, n[2])


def _kept(g: Standard, n: Node, count: int) -> list[Any]:
    return [g.b.kept_as(n.optional(at), name) for at, name in enumerate(("weight", "scales", "zero_points")[:count], 1)]


def _by_weight(g: Standard, n: Node, weight: Any, bias: Term | None) -> Term:
    shape = None if n.x.shape is None else [*n.x.dims[:-1], n.required("N")]
    return like(n.x, g.b.op("linear", n.x, weight, bias), shape)


def _matmul_bits(g: Standard, n: Node) -> Term:
    require(not n.optional(4), "with g_idx")
    bits, block, width = n.get("bits", 4), n.required("block_size"), n.required("K")
    require(bits in (2, 4, 8), f"of {bits} bits")
    weight = g.b.call(support.unpack_weight, *_kept(g, n, 3), (n.required("N"), width), bits, block)
    return _by_weight(g, n, weight, n.optional(5))


def _matmul_bnb4(g: Standard, n: Node) -> Term:
    require(n.get("transB", 1), "that is not transposed")
    shape, is_normal = (n.required("N"), n.required("K")), n.required("quant_type") == 1
    return _by_weight(
        g, n, g.b.call(support.unpack_floats, *_kept(g, n, 2), shape, n.required("block_size"), is_normal), None
    )


def _gather_blocks(g: Standard, n: Node) -> Term:
    table, block, bits = n.x, n.get("block_size", 128), n.get("bits", 4)
    is_plain = table.rank == 2 and n.get("gather_axis", 0) % 2 == 0 and n.get("quantize_axis", 1) % 2 == 1
    require(is_plain and not table.dtype.is_floating_point, "that does not gather rows of a 2-d integer table")
    parts = (x and (Term.of(x.const, name=x.name) if x.const is not None else x) for x in (table, n[2], n.optional(3)))
    rows, scales, zeros = (x and g.Gather(x, n[1]) for x in parts)  # as bytes, since a Gather takes no 4 bits
    is_packed = table.element == TensorProto.UINT8
    steps = g.b.call(support.unpack_bits, rows, bits) if is_packed else rows
    middle = (
        (g.b.call(support.unpack_bits, zeros, bits) if is_packed else zeros) if zeros else 2 ** (bits - 1) * is_packed
    )
    width = table.dims[1] * (8 // bits if is_packed else 1) if isinstance(table.dims[1], int) else None
    return like(n[2], g.b.call(support.scale_blocks, steps, scales, middle, block), n[1].shape and [*n[1].dims, width])


def _dynamic_lstm(g: Standard, n: Node) -> list[Term]:
    require(not n.optional(7), "with peepholes")
    require(
        set(n.get("activations", ())[1::3]) <= {"Tanh"} and set(n.get("activations", ())[::3]) <= {"Sigmoid"},
        "with activations other than Sigmoid and Tanh",
    )
    sides, size = 1 + (n.get("direction") == "bidirectional"), n.required("hidden_size")
    weights = [(n[at], n[6 + 2 * at], n[7 + 2 * at]) for at in (1, 2)]
    rest = n.optional(3), n.optional(4), n.optional(5), n.optional(6), n.get("direction") == "reverse"
    results = g.b.calls(support.dynamic_lstm, [TENSOR] * 3, n.x, *weights, *rest)
    length, batch, _ = n.x.shape or (None,) * 3
    return [like(n.x, x, [length, sides, batch, size][min(at, 1) :]) for at, x in enumerate(results)]


DEFINITIONS = {
    "QuantizeLinear": Definition(lambda g, n: g.QuantizeLinear(*n.inputs, **given(n, "axis")), 3, "axis"),
    "DequantizeLinear": Definition(lambda g, n: _floats(g, n, 0, n.get("axis", 1)), 3, "axis"),
    "QLinearConv": Definition(_conv, 9, WINDOW),
    "QLinearMatMul": Definition(_matmul, 8),
    "QGemm": Definition(_gemm, 9, "alpha transA transB"),
    **{f"QLinear{op}": Definition(partial(_between, op, 2, ""), 8) for op in ("Add", "Mul")},
    **{
        f"QLinear{op}": Definition(partial(_between, op, 1, names), 5, f"{names} channels_last")
        for op, names in {"Sigmoid": "", "LeakyRelu": "alpha", "GlobalAveragePool": "", "AveragePool": _POOL}.items()
    },
    "QLinearSoftmax": Definition(_softmax, 5, "axis opset"),
    "QLinearConcat": Definition(_concat, 2**31, "axis"),
    "QLinearWhere": Definition(
        lambda g, n: _rounded(g, n, g.Where(n.x, _floats(g, n, 1), _floats(g, n, 4)), 7, n[1]), 9
    ),
    "QEmbedLayerNormalization": Definition(
        lambda g, n: embed(g, n, None, lambda x, at: g.DequantizeLinear(x, n[at + 6], n[at + 11])),
        18,
        "epsilon mask_index_type",
    ),
    "ConvInteger": Definition(_conv_integer, 4, WINDOW),
    "DynamicQuantizeMatMul": Definition(_dynamic_matmul, 5),
    "MatMulIntegerToFloat": Definition(_to_float, 7),
    "DynamicQuantizeLSTM": Definition(_dynamic_lstm, 12, "direction hidden_size activations"),
    "MatMulNBits": Definition(_matmul_bits, 6, "K N bits block_size accuracy_level"),
    "MatMulBnb4": Definition(_matmul_bnb4, 3, "K N block_size quant_type transB"),
    "GatherBlockQuantized": Definition(_gather_blocks, 4, "bits block_size gather_axis quantize_axis"),
}

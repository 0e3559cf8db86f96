"""Products of matrices, norms, dropout and attention."""

from __future__ import annotations

import torch

from unjit.converter.runtime.onnx_signals import local_response_norm
from unjit.converter.sources.onnx.builder import Builder, Rule, literals, require
from unjit.converter.sources.onnx.patterns import linear_weight
from unjit.converter.sources.onnx.terms import Node
from unjit.passes.ir import Arg


def _matmul(b: Builder, n: Node) -> Arg:
    weight = linear_weight(b, n[1])
    return b.op("linear", n.x, weight) if weight else b.op("matmul", n.x, n[1])


def _gemm(b: Builder, n: Node) -> Arg:
    alpha, beta = n.get("alpha"), n.get("beta")
    addend = n.optional(2) if beta else None
    x = b.op("transpose.int", n.x, -2, -1) if n.get("transA") and len(n.x.shape or "ab") > 1 else n.x
    weight = n[1] if n.get("transB") else linear_weight(b, n[1])
    if weight and alpha == 1 and (not addend or (beta == 1 and addend.shape == (weight.shape or ())[:1] != ())):
        return b.op("linear", x, weight, addend)
    result = b.op("linear", x, weight) if weight else b.op("matmul", x, n[1])
    result = result if alpha == 1 else b.op("mul.Scalar", result, alpha)
    if addend:
        result = b.op("add.Tensor", result, addend if beta == 1 else b.op("mul.Scalar", addend, beta))
    return result if n.x.dtype.is_floating_point else b.cast(result, n.x.dtype)


def _batch_norm(b: Builder, n: Node) -> Arg:
    require(n.get("spatial", 1), "with statistics for each position")
    weight, bias, mean, variance = (b.cast(term, n.x.dtype) for term in n.operands[1:])
    if not n.get("training_mode") and len(n.wanted) == 1:
        return b.op("batch_norm", n.x, weight, bias, mean, variance, False, 0.1, n.get("epsilon"), True)
    require(n.version >= 14, "in training mode")
    axes = (0, *range(2, n.x.rank))
    statistics = b.op("mean.dim", n.x, axes), b.op("var.correction", n.x, axes, correction=0)
    running = [
        b.op("lerp.Scalar", new, old, n.get("momentum")) for new, old in zip(statistics, (mean, variance), strict=True)
    ]
    result = b.op("batch_norm", n.x, weight, bias, None, None, True, 0.1, n.get("epsilon"), True)
    return [result, *(b.cast(value, n[3].dtype) for value in running)]


def _instance_norm(b: Builder, n: Node) -> Arg:
    """For a norm without weights, exporters write constant ones and zeros. Those are dropped here."""
    is_plain = all(not term.is_weight and set(literals(term) or ()) == {fill} for term, fill in ((n[1], 1), (n[2], 0)))
    weights = (None, None) if is_plain else (n[1], n[2])
    return b.op("instance_norm", n.x, *weights, None, None, True, 0.1, n.get("epsilon"), True)


def _normalized_shape(n: Node) -> tuple[int, ...]:
    """Torch's norms take weights of exactly the shape that they normalize, and give no statistics."""
    axis, sizes = n.get("axis"), n[1].sizes
    require(sizes and len(sizes) == (-axis if axis < 0 else n.x.rank - axis), "whose weight is broadcast")
    assert sizes
    own = n.x.shape[axis:] if n.x.shape else (None,) * len(sizes)
    require(
        all(size == dim or (size > 1 and not isinstance(dim, int)) for size, dim in zip(sizes, own, strict=True)), ""
    )
    require(
        all(term.sizes == sizes and term.dtype == n.x.dtype for term in n.operands[1:]) and not any(n.wanted[1:]), ""
    )
    return sizes


def _group_norm(b: Builder, n: Node) -> Arg:
    require(n.version >= 21, "with weights for each group")
    return b.op("group_norm", n.x, n.get("num_groups"), n[1], n[2], n.get("epsilon"))


def _dropout(b: Builder, n: Node) -> Arg:
    require(not n.optional(2) or literals(n[2]) == (False,) or literals(n.optional(1)) == (0,), "in training mode")
    return [n.x, b.op("ones_like", n.x, dtype=torch.bool if n.version >= 10 else None)]


def _attention(b: Builder, n: Node) -> Arg:
    """The forms that are one call in torch. The others are spelled out by the op's definition."""
    query, key, value, mask = n[0], n[1], n[2], n.optional(3)
    is_plain = (
        not any(n.inputs[4:]) and not any(n.wanted[1:]) and not n.get("softcap") and not n.get("softmax_precision")
    )
    require(is_plain and max(n.get(f"{side}_window_size", -1) for side in ("left", "right")) < 0, "")
    require(query.rank == 4 and query.dtype == value.dtype and query.dtype.itemsize >= 4, "")
    if mask:
        is_short = isinstance(mask.dims[-1], int) and mask.dims[-1] != key.dims[2]
        require(
            mask.dtype in (torch.bool, query.dtype) and mask.rank > 1 and not is_short and not n.get("is_causal"), ""
        )
    is_grouped = query.dims[1] != key.dims[1] or query.dims[1] is None
    options = {"is_causal": bool(n.get("is_causal")), "scale": n.get("scale"), "enable_gqa": is_grouped}
    return b.op("scaled_dot_product_attention", query, key, value, mask, **options)


RULES: dict[str, Rule] = {
    "Attention": _attention,
    "BatchNormalization": _batch_norm,
    "Det": lambda b, n: b.op("linalg_det", n.x),
    "Dropout": _dropout,
    "Einsum": lambda b, n: b.op("einsum", n.get("equation"), tuple(n.operands)),
    "Gemm": _gemm,
    "GroupNormalization": _group_norm,
    "InstanceNormalization": _instance_norm,
    "LRN": lambda b, n: b.call(local_response_norm, n.x, *map(n.get, ("size", "alpha", "beta", "bias"))),
    "LayerNormalization": lambda b, n: b.op(
        "layer_norm", n.x, _normalized_shape(n), n[1], n.optional(2), n.get("epsilon")
    ),
    "MatMul": _matmul,
    "RMSNormalization": lambda b, n: b.op("rms_norm", n.x, _normalized_shape(n), n[1], n.get("epsilon")),
}

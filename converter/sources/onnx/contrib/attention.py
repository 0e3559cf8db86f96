"""onnxruntime's kinds of attention, and its rotary embedding. Tensors here are (batch, heads, places, features)."""

from __future__ import annotations

from collections.abc import Sequence

from unjit.converter.runtime import onnx_attention as support
from unjit.converter.sources.onnx.builder import require
from unjit.converter.sources.onnx.contrib.integers import integer_product
from unjit.converter.sources.onnx.contrib.standard import Definition, Standard, like
from unjit.converter.sources.onnx.terms import Node, Term
from unjit.passes.ir import Arg
from unjit.passes.ir.types import TENSOR

_USUAL = "num_heads scale mask_filter_value unidirectional"


def _split_heads(g: Standard, x: Term, heads: int) -> Term:
    *rest, width = x.dims
    require(x.rank == 3, "on packed or batched heads")
    shape = [*rest, heads, width // heads if isinstance(width, int) else None]
    return g.Transpose(like(x, g.b.op("unflatten.int", x, -1, (heads, -1)), shape), perm=[0, 2, 1, 3])


def _joined_heads(g: Standard, x: Term) -> Term:
    batch, heads, places, width = x.dims
    shape = [batch, places, heads * width if isinstance(heads, int) and isinstance(width, int) else None]
    return like(x, g.b.op("flatten.using_ints", g.Transpose(x, perm=[0, 2, 1, 3]), 2), shape)


def _attended(g: Standard, n: Node, parts: Sequence[Term], mask: Term | None, bias: Term | None, past: Arg) -> Term:
    query, key, value = parts
    added: Arg = bias
    if mask:
        hidden = g.b.call(support.padding_bias, mask, key, n.get("mask_filter_value", -10000.0))
        added = g.b.op("add.Tensor", hidden, bias) if bias else hidden
    is_plain = added is None and query.dims[2] == key.dims[2] is not None
    if n.get("unidirectional") and not is_plain:
        later = g.b.call(support.causal_bias, query, key, past)
        added = later if added is None else g.b.op("add.Tensor", added, later)
    options: dict[str, Arg] = {"is_causal": bool(n.get("unidirectional") and is_plain), "scale": n.get("scale") or None}
    result = g.b.op("scaled_dot_product_attention", query, key, value, added, **options)
    return _joined_heads(g, like(query, result, [*query.dims[:3], value.dims[3]]))


def _from_projection(
    g: Standard, n: Node, joint: Term, mask: Term | None, past: Term | None, bias: Term | None
) -> list[Term]:
    sizes = n.get("qkv_hidden_sizes")
    pieces = (
        g.several("Split", 3, joint, list(sizes), axis=-1)
        if sizes
        else g.several("Split", 3, joint, axis=-1, num_outputs=3)
    )
    query, *cached = (_split_heads(g, x, n.required("num_heads")) for x in pieces)
    if past:
        cached = [g.Concat(g.Gather(past, at), x, axis=2) for at, x in enumerate(cached)]
    result = _attended(g, n, [query, *cached], mask, bias, g.b.size(past, 3) if past else 0)
    return [result, g.Concat(*(g.Unsqueeze(x, [0]) for x in cached), axis=0)] if n.wants(1) else [result]


def _attention(g: Standard, n: Node) -> list[Term]:
    return _from_projection(g, n, g.sum(g.MatMul(n.x, n[1]), n.optional(2)), *map(n.optional, (3, 4, 5)))


def _quantized_attention(g: Standard, n: Node) -> list[Term]:
    joint = g.Add(integer_product(g, n.x, n[1], n[3], n[4], n.optional(6), n.optional(7)), n[2])
    return _from_projection(g, n, joint, n.optional(5), n.optional(8), None)


def _multi_head(g: Standard, n: Node) -> list[Term]:
    require(n.optional(1) and n.optional(2), "on packed heads")
    parts, start = [n[0], n[1], n[2]], 0
    for at, x in enumerate(parts):
        if x.rank == 3:  # keys and values that are already split have their bias too
            if bias := n.optional(3):
                width = x.dims[2]
                require(isinstance(width, int), "with a bias, on a width that is not fixed")
                assert isinstance(width, int)
                x, start = g.Add(x, g.Slice(bias, [start], [start + width])), start + width
            parts[at] = _split_heads(g, x, n.required("num_heads"))
    if n.optional(6):
        parts[1:] = [g.Concat(n[at + 5], parts[at], axis=2) for at in (1, 2)]
    return [_attended(g, n, parts, n.optional(4), n.optional(5), g.b.size(n[6], 2) if n.optional(6) else 0), *parts[1:]]


def _grouped(g: Standard, n: Node) -> list[Term]:
    heads, groups = n.required("num_heads"), n.required("kv_num_heads")
    require(n.get("causal", 1) and n.get("smooth_softmax", 0) != 1, "that is not causal, or has a smooth softmax")
    if n.optional(1):
        parts = [_split_heads(g, n[at], count) for at, count in enumerate((heads, groups, groups))]
    else:
        parts = g.several("Split", 3, _split_heads(g, n.x, heads + 2 * groups), [heads, groups, groups], axis=1)
    query, key, value = parts
    places = g.b.call(support.new_places, n[5], g.b.size(query, 2))
    if n.get("do_rotary"):
        require(not n.optional(9), "with position_ids")
        rest = places, n[7], n[8], bool(n.get("rotary_interleaved"))
        query, key = (like(x, g.b.call(support.rotate, x, *rest), x.dims) for x in (query, key))
    total = g.b.number(n[6])
    key, value = (
        like(x, g.b.call(support.extend_cache, n.optional(at), x, places, total), [*x.dims[:2], None, x.dims[3]])
        for at, x in ((3, key), (4, value))
    )
    mask = g.b.calls(support.cache_mask, [TENSOR], places, n[5], g.b.size(key, 2), n.get("local_window_size", -1))[0]
    if bias := n.optional(10):
        mask = g.b.op("where.ScalarOther", mask, bias, -float("inf"))
    result = g.b.op(
        "scaled_dot_product_attention", query, key, value, mask, scale=n.get("scale") or None, enable_gqa=True
    )
    return [_joined_heads(g, like(query, result, query.dims)), key, value]


def _rotary(g: Standard, n: Node) -> Term:
    x, places, half = n.x, n[1], n[2].dims[1]
    require(n.get("scale", 1) == 1, "with a scale")
    if x.rank == 3:
        width = x.dims[2]
        require(
            n.get("num_heads") or (isinstance(width, int) and isinstance(half, int)), "on a width that is not fixed"
        )
        x = _split_heads(g, x, n.get("num_heads") or width // (2 * half))  # type: ignore[operator]
    turned = n.get("rotary_embedding_dim") or x.dims[3]
    require(
        not (isinstance(turned, int) and isinstance(half, int)) or turned == 2 * half,
        "whose cos and sin tables do not match the rotary dimension",
    )
    if places.rank < 2:  # the first place
        places = g.Unsqueeze(g.Add(places, g.Range(0, g.Gather(g.Shape(x), 2), 1)), [0])
    x = like(x, g.b.call(support.rotate, x, places, n[2], n[3], bool(n.get("interleaved"))), x.dims)
    return _joined_heads(g, x) if n.x.rank == 3 else x


DEFINITIONS = {
    "Attention": Definition(_attention, 6, f"{_USUAL} qkv_hidden_sizes"),
    "QAttention": Definition(_quantized_attention, 9, _USUAL),
    "MultiHeadAttention": Definition(_multi_head, 8, _USUAL),
    "GroupQueryAttention": Definition(
        _grouped,
        11,
        "num_heads kv_num_heads scale do_rotary rotary_interleaved local_window_size causal smooth_softmax "
        "qk_norm_epsilon q_norm_epsilon k_norm_epsilon",
    ),
    "RotaryEmbedding": Definition(_rotary, 4, "interleaved num_heads rotary_embedding_dim scale"),
}

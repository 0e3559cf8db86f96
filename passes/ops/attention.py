"""Attention, and the fused kernels of torch's transformer layers."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, apply
from unjit.passes.ops.record import (
    OP,
    Result,
    Trait,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _attention(out: Result, query: Node, key: Node, value: Node, mask: Node | None, *settings: Any) -> Node:
    """A fully masked query gives zeros. Its row goes into the softmax unmasked, so that no NaN arises."""
    dropout, is_causal, scale, is_grouped = settings
    if dropout:
        raise Limit("random numbers")
    if is_grouped:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    query = make.mul(query, apply("pow", query.shape[-1], -0.5) if scale is None else scale)
    scores = make.matmul(query, make.swap(key, key.rank - 2, key.rank - 1))
    zero, never = make.cast(0, scores.dtype), make.cast(-math.inf, scores.dtype)
    if is_causal:
        rows, columns = (make.places_along(scores, axis) for axis in (scores.rank - 2, scores.rank - 1))
        scores = make.add(scores, make.where(make.binary("le", columns, rows), zero, never))
    if mask is None:
        return make.matmul(make.along("softmax", scores, scores.rank - 1, is_alive=True), value)
    if mask.dtype == torch.bool:
        is_alive = make.binary("gt", make.reduce("amax", make.cast(mask, scores.dtype), [mask.rank - 1]), 0)
        mask = make.where(mask, zero, never)
    else:
        is_alive = make.binary("gt", make.reduce("amax", mask, [mask.rank - 1]), -math.inf)
    scores = make.add(scores, make.where(is_alive, make.cast(mask, scores.dtype), zero))
    result = make.matmul(make.along("softmax", scores, scores.rank - 1, is_alive=True), value)
    return make.mul(result, make.cast(is_alive, result.dtype))


def _for_each_head(x: Node, heads: Dim) -> Node:
    groups, rest = x.shape[:-2], x.shape[-2:]
    repeated = make.expand(make.reshape(x, (*groups, 1, *rest)), (*groups, heads // groups[-1], *rest))
    return make.reshape(repeated, (*groups[:-1], heads, *rest))


def _multi_head(query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, *rest: Any) -> tuple[Tensor, Tensor]:
    """The mask is true at the positions to hide. A mask of kind 1 is a key padding mask."""
    weight, bias, out_weight, out_bias, mask, _, averages, mask_kind = rest
    query, key, value = (
        F.linear(*operands).unflatten(-1, (heads, -1)).transpose(1, 2)
        for operands in zip((query, key, value), weight.chunk(3), bias.chunk(3), strict=True)
    )
    scores = query * (width // heads) ** -0.5 @ key.mT
    if mask is not None:
        scores = scores.masked_fill((mask[:, None, None] if mask_kind == 1 else mask) != 0, -math.inf)
    shares = scores.softmax(-1)
    return F.linear((shares @ value).transpose(1, 2).flatten(2), out_weight, out_bias), shares.mean(
        1
    ) if averages else shares


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections, (uses_gelu, norms_first, epsilon), norms, linears = rest[:4], rest[4:7], rest[7:11], rest[11:15]

    def attended(x: Tensor) -> Tensor:
        return _multi_head(x, x, x, width, heads, *projections, rest[15], False, False, rest[16])[0]

    def fed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if uses_gelu else F.relu)(F.linear(x, *linears[:2])), *linears[2:])

    for block, (weight, bias) in ((attended, norms[:2]), (fed_forward, norms[2:])):
        norm = partial(F.layer_norm, normalized_shape=[width], weight=weight, bias=bias, eps=epsilon)
        x = x + block(norm(x)) if norms_first else norm(x + block(x))
    return x


RECORDS = {
    "scaled_dot_product_attention": OP(
        Trait.FRESH | Trait.TAKES_INTEGERS_AS_DATA,
        rank=ranks.attention,
        dtype=partial(dtypes.like, "query key value"),
        lower=_attention,
    ),
    "_native_multi_head_attention": OP(decompose=_multi_head),
    "_transformer_encoder_layer_fwd": OP(decompose=_encoder_layer),
}

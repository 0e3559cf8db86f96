"""Linear layers and products of matrices."""

from __future__ import annotations

import functools
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Result,
    Settings,
    Trait,
    each,
    weight_shape,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _linear(out: Result, x: Node, weight: Node, bias: Node | None) -> Node:
    is_plain = bias is None or (bias.data is not None and bias.shape == weight.shape[:1])
    if is_plain and weight.data is not None and weight.rank == 2 and x.dtype.is_floating_point:
        return make.linear(x, weight.data, bias.data if bias else None)
    product = _matmul(out, x, make.transpose(weight, range(weight.rank)[::-1]))
    return make.add(product, bias) if bias else product


def _matmul(out: Result, first: Node, second: Node) -> Node:
    product = make.matmul(
        make.with_rank(first, max(first.rank, 2)),
        make.reshape(second, (*second.shape, 1)) if second.rank == 1 else second,
    )
    *batch, rows, columns = product.shape
    return make.reshape(product, [*batch, *[rows] * (first.rank > 1), *[columns] * (second.rank > 1)])


def _with_offset(offset: Tensor, product: Tensor, beta: Any, alpha: Any) -> Tensor:
    """`beta * offset + alpha * product`. As in torch, a beta of 0 ignores the offset, even a NaN."""
    product = product if alpha == 1 else product * alpha
    return product if beta == 0 else product.add(offset, alpha=beta)


def _addmm(offset: Tensor, first: Tensor, second: Tensor, beta: Any, alpha: Any) -> Tensor:
    if (beta, alpha, offset.dim()) == (1, 1, 1):
        return F.linear(first, second.T, offset)
    return _with_offset(offset, first @ second, beta, alpha)


def _bilinear(first: Tensor, second: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return F.linear((first[..., None] * second[..., None, :]).flatten(-2), weight.flatten(1), bias)


def _kronecker(first: Tensor, second: Tensor) -> Tensor:
    rank = max(first.dim(), second.dim())
    pairs = list(zip(*([1] * (rank - x.dim()) + list(x.shape) for x in (first, second)), strict=True))
    first = first.reshape([size for own, _ in pairs for size in (own, 1)])
    second = second.reshape([size for _, own in pairs for size in (1, own)])
    return (first * second).reshape([outer * inner for outer, inner in pairs])


def _linear_settings(a: Args) -> Settings | None:
    if len(weight_shape(a["weight"])) != 2:  # `F.linear` also takes a vector
        return None
    outputs, inputs = weight_shape(a["weight"])
    return {"in_features": inputs, "out_features": outputs, "bias": a["bias"] is not None}


def _bilinear_settings(a: Args) -> Settings:
    sizes = dict(zip(("out_features", "in1_features", "in2_features"), weight_shape(a["weight"]), strict=True))
    return sizes | {"bias": a["bias"] is not None}


_LAYER = OP(Trait.FRESH | Trait.DENSE | Trait.FORGETS_ITS_RESULT)
_MATRICES = OP(dtype=partial(dtypes.like, "self mat2"), lower=_matmul)

RECORDS = {
    "linear": _LAYER(
        Layer("Linear", "", _linear_settings, guess=_linear_settings),
        rank=ranks.linear,
        dtype=partial(dtypes.like, "input weight"),
        sizes=shape_rules.linear,
        lower=_linear,
    ),
    "matmul": _LAYER(rank=ranks.matmul, dtype=partial(dtypes.like, "self other"), lower=_matmul),
    "mm": _MATRICES(rank=partial(ranks.only, [2])),
    "bmm": _MATRICES(Trait.CONTIGUOUS, rank=partial(ranks.only, [3])),
    **each("mv dot", OP(lower=_matmul)),
    "addmm": OP(
        rank=partial(ranks.exactly, 2),
        dtype=partial(dtypes.like, "mat1 mat2"),
        sizes=shape_rules.as_wide_as("mat2"),
        decompose=_addmm,
    ),
    "baddbmm": OP(
        rank=partial(ranks.exactly, 3),
        dtype=partial(dtypes.like, "batch1 batch2"),
        decompose=lambda offset, first, second, *factors: _with_offset(offset, first @ second, *factors),
    ),
    "addbmm": OP(
        decompose=lambda offset, first, second, *factors: _with_offset(offset, (first @ second).sum(0), *factors)
    ),
    "outer": OP(Trait.FRESH, rank=partial(ranks.exactly, 2), decompose=lambda first, second: first[:, None] * second),
    "kron": OP(decompose=_kronecker),
    "linalg_multi_dot": OP(decompose=lambda factors: functools.reduce(torch.matmul, factors)),
    "einsum": OP(rank=ranks.einsum, dtype=dtypes.einsum),
    "bilinear": OP(Trait.FRESH, Layer("Bilinear", "", _bilinear_settings), decompose=_bilinear),
    "linalg_det": OP(lower=lambda out, x: make.like("determinant", x, x.shape[:-2])),
    "logdet": OP(decompose=lambda x: torch.linalg.det(x).log()),
}

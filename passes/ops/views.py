"""Ops that return a view of a tensor, or a plain copy of it."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.analysis.forms.network import RANKS
from unjit.passes.ir.guards import decide, pinned, require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, example, least, most, product_of
from unjit.passes.ops.record import (
    OP,
    Layer,
    Result,
    Trait,
    axis_of,
    each,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _unchanged(out: Result, x: Node, *_: Any) -> Node:
    return x


def _reshape(out: Result, x: Node, shape: Any, *_: Any) -> Any:
    if isinstance(shape, torch.dtype):
        if shape != x.dtype:
            raise Limit("a view of a tensor's memory as another dtype")
        return x
    result = make.reshape(x, shape.shape if isinstance(shape, Node) else shape)
    for size in result.shape:
        require("ge", size, 0)
    require("eq", product_of(result.shape), product_of(x.shape))
    return result


def _flatten(out: Result, x: Node, start: int, end: int) -> Node:
    first, last = axis_of(x, start), axis_of(x, end)
    return make.reshape(x, (*x.shape[:first], product_of(x.shape[first : last + 1]), *x.shape[last + 1 :]))


def _unflatten(out: Result, x: Node, dim: int, sizes: Sequence[Dim]) -> Node:
    axis = axis_of(x, dim)
    rest = x.shape[axis] // -product_of(sizes) if -1 in sizes else 0
    sizes = [rest if size == -1 else size for size in sizes]
    require("eq", product_of(sizes), x.shape[axis])
    return make.reshape(x, make.with_size(x.shape, axis, *sizes))


def _squeeze(out: Result, x: Node, dims: Any = None) -> Node:
    axes = range(x.rank) if dims is None else [axis_of(x, dim) for dim in (dims if isinstance(dims, list) else [dims])]
    return make.reshape(x, [size for at, size in enumerate(x.shape) if not (at in axes and decide("eq", size, 1))])


def _unsqueeze(out: Result, x: Node, dim: int) -> Node:
    axis = int(dim) % (x.rank + 1)
    return make.reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]))


def _narrow(out: Result, x: Node, dim: int, start: Dim, length: Dim) -> Node:
    axis = axis_of(x, dim)
    start = make.from_end(start, x.shape[axis])
    for size in (start, length, x.shape[axis] - start - length):
        require("ge", size, 0)
    return make.part(x, axis, start, length)


def _select(out: Result, x: Node, dim: int, index: Dim) -> Node:
    return make.reshape(_narrow(out, x, dim, index, 1), make.with_size(x.shape, axis_of(x, dim)))


def _expand(out: Result, x: Node, sizes: Any, *_: Any) -> Node:
    sizes = sizes.shape if isinstance(sizes, Node) else sizes
    x = make.with_rank(x, len(sizes))
    wanted = [own if size == -1 else size for own, size in zip(x.shape, sizes, strict=True)]
    kept = [
        1 if own != size and example(own) != example(size) and decide("eq", own, 1) else own
        for own, size in zip(x.shape, wanted, strict=True)
    ]
    for own, size in zip(kept, wanted, strict=True):
        require(*(("ge", size, 0) if own == 1 else ("eq", size, own)))
    return make.expand(make.reshape(x, kept), wanted)


def _unfold(out: Result, x: Node, dim: int, size: Dim, step: Dim) -> Node:
    if not x.rank:
        return make.part(make.with_rank(x, 1), 0, 0, size)
    axis = axis_of(x, dim)
    require("ge", x.shape[axis], size)
    starts = make.mul(make.arange((x.shape[axis] - size) // step + 1), step)
    places = make.add(make.reshape(starts, (*starts.shape, 1)), make.arange(size))
    return make.move(make.take(x, axis, places), axis + 1, x.rank)


def _diagonal(out: Result, x: Node, offset: int, first: int, second: int) -> Node:
    axes = axis_of(x, first), axis_of(x, second)
    x = make.transpose(x, [*(axis for axis in range(x.rank) if axis not in axes), *axes])
    (height, width), row, column = x.shape[-2:], max(-offset, 0), max(offset, 0)
    length = most(least(height - row, width - column), 0)
    places = make.add(make.mul(make.arange(length), width + 1), row * width + column)
    return make.take(make.reshape(x, (*x.shape[:-2], height * width)), x.rank - 2, places)


def _split(x: Tensor, sizes: Any, dim: int) -> list[Tensor]:
    if not isinstance(sizes, list):
        count = max(int((x.size(dim) + sizes - 1) // sizes), 1) if sizes else 1
        sizes = [*[sizes] * (count - 1), x.size(dim) - sizes * (count - 1)]
    if sum(sizes) != x.size(dim):
        raise Limit("sizes that do not fit together")
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _chunk(x: Tensor, count: int, dim: int) -> list[Tensor]:
    return _split(x, (x.size(dim) + count - 1) // count or [0] * count, dim)


def _tensor_split(x: Tensor, places: Any, dim: int) -> Any:
    """Convert a tensor of split points to ints. Torch would read its memory directly, bypassing the recorder."""
    if not isinstance(places, Tensor):
        return NotImplemented
    return x.tensor_split(list(map(int, places)) if places.dim() else int(places), dim)


_KEPT = OP(dtype=dtypes.kept)
_VIEW = _KEPT(Trait.ORDER_BLIND)
_MOVED = _VIEW(rank=ranks.same)
_COPY = _KEPT(rank=ranks.same, lower=_unchanged)
_RESHAPE = _KEPT(Trait.KEEPS_CONTIGUOUS, rank=ranks.sized, sizes=shape_rules.given, lower=_reshape)
_LIKE_OTHER = _KEPT(rank=partial(ranks.like, "other"))
_SQUEEZE = _VIEW(Trait.KEEPS_CONTIGUOUS, lower=_squeeze)
_PIECES = _KEPT(Trait.GIVES_PIECES, rank=ranks.along)
_CAST = _COPY(Trait.TAKES_INTEGERS_AS_DATA, sizes=shape_rules.same)

RECORDS = {
    **each("alias lift_fresh", _COPY),
    **each("contiguous detach", _COPY(sizes=shape_rules.same)),
    **each("_to_copy resolve_conj resolve_neg", OP(lower=_unchanged)),
    **each("lift _to_dense _coalesce", OP(Trait.UNDECLARED_VIEW)),
    "cpu": _KEPT(rank=ranks.same),
    "clone": _COPY(Trait.ORDER_BLIND, sizes=shape_rules.same),
    "to": _CAST,
    **each("to.other type_as", _CAST(dtype=partial(dtypes.like, "other"))),
    **each("view reshape", _RESHAPE),
    "view.dtype": _RESHAPE(dtype=dtypes.unknown),
    "_unsafe_view": OP(Trait.UNDECLARED_VIEW, lower=_reshape),
    "_reshape_alias": OP(lower=_reshape),
    **each("view_as reshape_as", _LIKE_OTHER(lower=_reshape)),
    "flatten.using_ints": _KEPT(
        Trait.KEEPS_CONTIGUOUS, Layer("Flatten", "start_dim end_dim"), rank=ranks.flatten, lower=_flatten
    ),
    "unflatten.int": _KEPT(
        Trait.KEEPS_CONTIGUOUS, Layer("Unflatten", "dim unflattened_size=sizes"), rank=ranks.unflatten, lower=_unflatten
    ),
    "squeeze": _SQUEEZE(sizes=shape_rules.squeezed),
    "squeeze.dim": _SQUEEZE(rank=ranks.squeeze, sizes=shape_rules.squeezed),
    "unsqueeze": _VIEW(Trait.KEEPS_CONTIGUOUS, rank=ranks.unsqueeze, sizes=shape_rules.unsqueezed, lower=_unsqueeze),
    "permute": _VIEW(
        rank=ranks.permute,
        sizes=shape_rules.permuted,
        lower=lambda out, x, dims: make.transpose(x, [axis_of(x, dim) for dim in dims]),
    ),
    "transpose": _VIEW(
        rank=ranks.transpose,
        sizes=shape_rules.transposed,
        lower=lambda out, x, first, second: make.swap(x, axis_of(x, first), axis_of(x, second)),
    ),
    **each("swapaxes swapdims", _VIEW(rank=ranks.transpose)),
    **each("movedim moveaxis numpy_T", _MOVED),
    "t": _MOVED(lower=lambda out, x: make.transpose(x, range(x.rank)[::-1])),
    "mT": _VIEW(rank=partial(ranks.only, [0, *range(2, len(RANKS))])),
    "slice": _VIEW(
        rank=ranks.along,
        sizes=shape_rules.sliced,
        lower=lambda out, x, dim, start, stop, step: make.narrow(x, axis_of(x, dim), start, stop, pinned(step)),
    ),
    "narrow": _VIEW(rank=ranks.along, lower=_narrow),
    "narrow.Tensor": _VIEW(rank=ranks.along, decompose=lambda x, dim, start, count: x.narrow(dim, start.item(), count)),
    "select": _VIEW(rank=ranks.without_axis, sizes=shape_rules.selected, lower=_select),
    "expand": _KEPT(rank=ranks.sized, sizes=shape_rules.given, lower=_expand),
    "expand_as": _LIKE_OTHER(lower=_expand),
    "unfold": OP(lower=_unfold),
    "diagonal": OP(lower=_diagonal),
    **each("split split_with_sizes", _PIECES(decompose=_split)),
    **each("unsafe_split unsafe_split_with_sizes", OP(Trait.UNDECLARED_VIEW, decompose=_split)),
    **each("chunk unsafe_chunk", _PIECES(decompose=_chunk)),
    "tensor_split": OP(decompose=_tensor_split),
    "unbind": _PIECES(
        rank=ranks.without_axis, decompose=lambda x, dim: [x.select(dim, index) for index in range(x.size(dim))]
    ),
    "size.int": OP(rank=ranks.of_axis),
}

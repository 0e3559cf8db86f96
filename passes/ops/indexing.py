"""Ops that read or write elements at indices given by a tensor."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, product_of
from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Result,
    Settings,
    Trait,
    axis_of,
    each,
    weight_shape,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node, Span

BAG_MODES = ("sum", "mean", "max")  # by the number that stands for each in an op

_MASKS = (torch.bool, torch.uint8)
_COMBINATIONS = {"sum": "add", "add": "add", "prod": "mul", "multiply": "mul", "amax": "max", "amin": "min"}


def _without_masks(indices: Sequence[Tensor | None]) -> Any:
    """The indices, with each mask replaced by the positions where it is true. None if there is no mask."""
    if not any(index is not None and index.dtype in _MASKS for index in indices):
        return None
    is_mask = [index is not None and index.dtype in _MASKS for index in indices]
    return [
        place
        for index, masks in zip(indices, is_mask, strict=True)
        for place in (index.nonzero().unbind(1) if masks and index is not None else [index])
    ]


def _index_by_masks(x: Tensor, indices: Sequence[Tensor | None]) -> Any:
    return torch.ops.aten.index(x, places) if (places := _without_masks(indices)) else NotImplemented


def _put_by_masks(x: Tensor, indices: Sequence[Tensor | None], values: Tensor, accumulates: bool) -> Any:
    mask, *others = indices
    if (
        mask is not None
        and not others
        and mask.dtype == torch.bool
        and not accumulates
        and set(map(str, values.shape)) <= {"1"}
    ):
        return torch.where(mask[(..., *[None] * (x.dim() - mask.dim()))], values.reshape(()).to(x.dtype), x)
    return (
        torch.ops.aten.index_put(x, places, values, accumulates)
        if (places := _without_masks(indices))
        else NotImplemented
    )


def _merged(x: Node, indices: Sequence[Node | None]) -> tuple[Node, list[int], int, Node]:
    """Merge the indexed axes into one. Return the new node, the axis order used, the merged axis and its indices."""
    axes = [axis for axis, index in enumerate(indices) if index is not None]
    # As in NumPy, indexed axes that are not adjacent move to the front.
    at = axes[0] if axes[-1] - axes[0] < len(axes) else 0
    others = [axis for axis in range(x.rank) if axis not in axes]
    order, places = [*others[:at], *axes, *others[at:]], None
    for axis, index in zip(axes, filter(None, indices), strict=True):
        size = x.shape[axis]
        index = make.bounded(make.cast(index, torch.int64), -size, size - 1)
        if index.data is None or (index.data < 0).any():
            index = make.where(make.binary("lt", index, 0), make.add(index, size), index)
        places = index if places is None else make.add(make.mul(places, size), index)
    assert places
    x = make.transpose(x, order)
    shape = (*x.shape[:at], product_of(x.shape[at : at + len(axes)]), *x.shape[at + len(axes) :])
    return make.reshape(x, shape), order, at, places


def _index(out: Result, x: Node, indices: Sequence[Node | None]) -> Node:
    rows, _, axis, places = _merged(x, indices)
    return make.take(rows, axis, places)


def _index_put(out: Result, x: Node, indices: Sequence[Node | None], values: Node, accumulates: bool) -> Node:
    rows, order, axis, places = _merged(x, indices)
    picked = make.with_size(rows.shape, axis, *places.shape)
    values = make.reshape(make.cast(values, x.dtype), values.shape[max(values.rank - len(picked), 0) :])
    flat = make.with_size(rows.shape, axis, product_of(places.shape))
    values = make.reshape(make.expand(values, make.broadcast_shape(picked, values.shape)), flat)
    places = make.expand(make.reshape(places, make.with_size([1] * rows.rank, axis, flat[axis])), flat)
    result = make.scatter(rows, axis, places, values, "add" if accumulates else "none")
    return make.transpose(
        make.reshape(result, [x.shape[at] for at in order]), [order.index(at) for at in range(x.rank)]
    )


def _rows(x: Node, axis: int, index: Node) -> Node:
    return make.take(x, axis, make.bounded(index, 0, x.shape[axis] - 1))


def _index_select(out: Result, x: Node, dim: int, index: Node) -> Node:
    return _rows(make.with_rank(x, max(x.rank, 1)), axis_of(x, dim), make.with_rank(index, 1))


def _along(x: Node, dim: int, index: Node) -> tuple[Node, int, Node]:
    x, axis = make.with_rank(x, max(x.rank, 1)), axis_of(x, dim)
    index = make.with_rank(index, x.rank)
    for at in range(x.rank):
        require("le", 0 if at == axis else index.shape[at], x.shape[at])
    return x, axis, make.bounded(index, 0, x.shape[axis] - 1)


def _scatter(how: str, out: Result, x: Node, dim: int, index: Node, values: Any, reduce: str | None = None) -> Node:
    if 0 in index.shape:
        return x
    x, axis, index = _along(x, dim, index)
    if isinstance(values, Node):
        for own, size in zip((values := make.with_rank(values, x.rank)).shape, index.shape, strict=True):
            require("ge", own, size)
        values = make.crop(values, [Span(0, size) for size in index.shape])
    return make.scatter(x, axis, index, make.full(index.shape, values, x.dtype), _COMBINATIONS.get(reduce or "", how))


def _without_own_values(x: Tensor, dim: int, index: Tensor, values: Tensor, reduce: str, keeps: bool) -> Any:
    if reduce == "mean":
        counts = torch.ones_like(x).scatter_reduce(dim, index, torch.ones_like(values), "sum", include_self=keeps)
        total = x.scatter_reduce(dim, index, values, "sum", include_self=keeps)
        return total / counts if x.is_floating_point() else total // counts
    if keeps:
        return NotImplemented
    # For amax and amin, any one of the scattered values is a valid starting value.
    start = (
        x.scatter(dim, index, values) if reduce in ("amax", "amin") else x.scatter(dim, index, int(reduce == "prod"))
    )
    return start.scatter_reduce(dim, index, values, reduce)


def _by_rows(scatter: Callable[..., Tensor], x: Tensor, dim: int, index: Tensor, values: Tensor, alpha: Any = 1) -> Any:
    """Express the op as a scatter. Torch's own decomposition would wrongly accept negative indices."""
    if not x.dim() or values.dim() != x.dim():
        return NotImplemented
    places = index.long().reshape([-1 if axis == dim % x.dim() else 1 for axis in range(x.dim())]).expand_as(values)
    return scatter(x, dim, places, values if alpha == 1 else values * alpha)


def _masked_scatter(x: Tensor, mask: Tensor, values: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    places = (mask.flatten().cumsum(0) - 1).clamp_min(0)
    return torch.where(mask, values.flatten().index_select(0, places).view(x.shape), x)


def _masked_select(x: Tensor, mask: Tensor) -> Tensor:
    x, mask = torch.broadcast_tensors(x, mask)
    return x.flatten()[mask.flatten()]


def _nonzero(out: Result, x: Node) -> Node:
    if not x.rank:
        raise Limit("a tensor without axes")
    return make.swap(Node("nonzero", (make.cast(x, torch.bool),), (x.rank, out.unknown(0)), torch.int64), 0, 1)


def _one_hot(out: Result, x: Node, classes: Dim) -> Any:
    if classes == -1:
        return NotImplemented
    return make.binary("eq", make.reshape(make.bounded(x, 0, classes - 1), (*x.shape, 1)), make.arange(classes))


def _owners(count: Any, ends: Tensor) -> Tensor:
    """For each of `count` elements, the index of the run that it belongs to, given the runs' end positions."""
    return (torch.arange(count)[:, None] >= ends).sum(1)


def _repeat_interleave(repeats: Tensor, *rest: Any) -> Any:
    return NotImplemented if len(rest) > 1 else _owners(repeats.sum().item(), repeats.cumsum(0))


def _bincount(x: Tensor, weights: Tensor | None, fewest: int) -> Tensor:
    count: Any = torch.sym_max(F.pad(x + 1, (0, 1)).max().item(), fewest)
    weights = torch.ones_like(x, dtype=torch.int64) if weights is None else weights
    return weights.new_zeros(count).scatter_add(0, x.long(), weights)


def _embedding_bag(table: Tensor, ids: Tensor, offsets: Tensor, *settings: Any) -> list[Tensor]:
    _, mode, _, weights, has_end = settings[:5]
    padding = settings[5] if len(settings) > 5 else None
    rows, bags = F.embedding(ids, table), _owners(ids.size(0), offsets) - 1
    rows = rows if weights is None else rows * weights[:, None]
    if padding is not None:  # padding rows go into an extra bag that is dropped, like the rows after the last bag
        bags = torch.where(ids == padding % table.size(0), offsets.size(0), bags)
    start, how = table.new_zeros(offsets.size(0) + 1, table.size(1)), ("sum", "mean", "amax")[mode]
    return [start.scatter_reduce(0, bags[:, None].expand_as(rows), rows, how, include_self=False)[: -1 - has_end]]


def _max_unpool(x: Tensor, places: Tensor, size: Sequence[Any], *_: Any) -> Tensor:
    planes = x.new_zeros(*x.shape[: -len(size)], math.prod(size))
    return planes.scatter(-1, places.flatten(-len(size)), x.flatten(-len(size))).unflatten(-1, size)


def _embedding_settings(a: Args) -> Settings:
    rows, width = weight_shape(a["weight"])
    padding = a.get("padding_idx")
    return {
        "num_embeddings": rows,
        "embedding_dim": width,
        "padding_idx": None if padding is None or padding < 0 else padding,
    }


_KEPT = OP(dtype=dtypes.kept)
_BY_IDS = _KEPT(Trait.TAKES_INTEGERS_AS_DATA, rank=ranks.same)
_PLACES = OP(dtype=partial(dtypes.always, torch.int64))

RECORDS = {
    "index": _KEPT(decompose=_index_by_masks, lower=_index),
    "index.Tensor": _KEPT(rank=ranks.indexing, decompose=_index_by_masks, lower=_index),
    "_unsafe_index": OP(lower=_index),
    "index_put": _KEPT(rank=ranks.same, decompose=_put_by_masks, lower=_index_put),
    "index_select": _BY_IDS(lower=_index_select),
    "gather": _BY_IDS(
        rank=partial(ranks.like, "index"), lower=lambda out, x, dim, index, _: make.gather(*_along(x, dim, index))
    ),
    "scatter": _BY_IDS(lower=partial(_scatter, "none")),
    "scatter_add": OP(lower=partial(_scatter, "add")),
    "scatter_reduce": OP(decompose=_without_own_values, lower=lambda *args: _scatter("none", *args[:-1])),
    "index_add": OP(decompose=partial(_by_rows, torch.scatter_add)),
    "index_copy": OP(decompose=partial(_by_rows, torch.scatter)),
    "masked_scatter": OP(decompose=_masked_scatter),
    "masked_select": _KEPT(rank=partial(ranks.exactly, 1), decompose=_masked_select),
    "nonzero": _PLACES(rank=partial(ranks.exactly, 2), lower=_nonzero),
    "nonzero_numpy": _PLACES(Trait.UNEVEN, Trait.GIVES_PIECES, rank=partial(ranks.exactly, 1)),
    "where": _PLACES(Trait.UNEVEN, Trait.GIVES_PIECES, Trait.FRESH, rank=partial(ranks.exactly, 1)),
    "argwhere": OP(Trait.UNEVEN),
    "one_hot": OP(Trait.FRESH, lower=_one_hot),
    "repeat_interleave": OP(Trait.FRESH, decompose=_repeat_interleave),
    "bincount": OP(decompose=_bincount),
    "embedding": OP(
        Trait.CONTIGUOUS | Trait.TAKES_INTEGERS_AS_DATA,
        Layer("Embedding", "scale_grad_by_freq sparse", _embedding_settings, guess=_embedding_settings),
        rank=ranks.embedding,
        dtype=partial(dtypes.like, "weight"),
        sizes=shape_rules.as_wide_as("weight"),
        lower=lambda out, weight, indices, *_: _rows(weight, 0, indices),
    ),
    "embedding_bag": OP(
        Layer(
            "EmbeddingBag",
            "scale_grad_by_freq sparse include_last_offset",
            lambda a: _embedding_settings(a) | {"mode": BAG_MODES[a["mode"]]},
            ("", ".padding_idx"),
        ),
        decompose=_embedding_bag,
    ),
    **each("max_unpool2d max_unpool3d", OP(decompose=_max_unpool)),
}

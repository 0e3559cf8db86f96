"""Ops along axes: sums, minima and maxima, variances, softmax."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.sizes import apply, product_of
from unjit.passes.ops.record import (
    OP,
    Layer,
    Result,
    Trait,
    axis_of,
    when,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _axes(x: Any, dims: Any) -> list[int]:
    """The axes to reduce: all of them if no dims are given. Overloads without dims pass their dtype as `dims`."""
    dims = [dims] if isinstance(dims, int) else dims if isinstance(dims, list | tuple) else None
    return [axis_of(x, dim) for dim in dims or range(len(x.shape)) if len(x.shape)]


def _without(x: Node, axes: Sequence[int], keeps: Any) -> Node:
    return x if keeps is True else make.reshape(x, [size for axis, size in enumerate(x.shape) if axis not in axes])


def _reduce(op: str, out: Result, x: Node, dims: Any = None, keeps: Any = False, *_: Any) -> Node:
    axes = _axes(x, dims)
    return _without(
        make.reduce(op, make.cast(x, torch.int32 if out.dtype == torch.bool else out.dtype), axes), axes, keeps
    )


def _truth(op: str, out: Result, x: Node, dims: Any = None, keeps: bool = False) -> Node:
    x = make.cast(x, torch.bool)
    return x if dims == [] else _reduce(op, out, make.cast(x, torch.int32), dims, keeps)


def _argmax(out: Result, x: Node, dim: int | None, keeps: bool) -> Node:
    if dim is None or not x.rank:
        return make.reshape(make.argmax(make.reshape(x, [-1]), 0), out.shape)
    return _without(make.argmax(x, axis_of(x, dim)), [axis_of(x, dim)], keeps)


def reversed_order(x: Node) -> Node:
    """Negate the values, so that the smallest become the largest."""
    return make.unary("neg", x if x.dtype.is_floating_point else make.cast(x, torch.int64))


def _along(op: str, out: Result, x: Node, dim: int, *_: Any) -> Node:
    return make.along(op, make.with_rank(make.cast(x, out.dtype), max(x.rank, 1)), axis_of(x, dim))


def _extreme(name: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return getattr(torch, f"{name}imum")(x, dim)
    if dim is None:
        return getattr(x, f"a{name}")()
    numbers = x.int() if x.dtype == torch.bool else x
    return getattr(x, f"a{name}")(dim, keepdim), getattr(numbers, f"arg{name}")(dim, keepdim)


def _spread(is_root: bool, out: Any, x: Node, *settings: Any) -> Any:
    """A variance or a standard deviation, and perhaps the mean."""
    if len(settings) != 3 or isinstance(settings[1], bool) or x.dtype.is_complex:
        return NotImplemented  # an older overload, which torch decomposes into the one handled here
    dims, correction, keeps = settings
    axes = _axes(x, dims)
    count = apply("sub", product_of(x.shape[axis] for axis in axes), 1 if correction is None else correction)
    mean = make.reduce("mean", x, axes)
    spread = make.like("spread", x, mean.shape, axes=tuple(axes), divisor=apply("max", count, 0), is_root=is_root)
    results = [_without(each, axes, keeps) for each in (spread, mean)]
    return results[0] if isinstance(out, Result) else results


def _vector_norm(x: Tensor, order: float, dims: Any, keepdim: bool, dtype: torch.dtype | None) -> Any:
    if order not in (1, 2) or dtype or x.is_complex():
        return NotImplemented
    return x.abs().sum(dims, keepdim) if order == 1 else (x * x).sum(dims, keepdim).sqrt()


def _log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    # The clamp only states a bound: the sum is >= 1.
    return shifted - shifted.exp().sum(dim, keepdim=True).clamp_min(1).log()


_REDUCTION = OP(rank=ranks.reduce)
_KEPT = _REDUCTION(dtype=dtypes.kept, sizes=shape_rules.reduced)
_WIDENED = _REDUCTION(dtype=partial(dtypes.for_whole, torch.int64))
_PLACES = _REDUCTION(dtype=partial(dtypes.always, torch.int64))
_REAL = _REDUCTION(dtype=dtypes.real_part)
_SOFTMAX = OP(Trait.FRESH | Trait.CONTIGUOUS, rank=ranks.same, dtype=dtypes.kept, sizes=shape_rules.same)

RECORDS = {
    "sum": _WIDENED(Trait.TAKES_INTEGERS_AS_DATA, sizes=shape_rules.reduced, lower=partial(_reduce, "sum")),
    "prod": _WIDENED(lower=partial(_reduce, "prod")),
    **{op: _KEPT(lower=partial(_reduce, op)) for op in ("mean", "amax", "amin")},
    **{op: _REDUCTION(dtype=dtypes.kept_with_indices, decompose=partial(_extreme, op)) for op in ("max", "min")},
    "any": _REDUCTION(lower=partial(_truth, "amax")),
    "all": _REDUCTION(lower=partial(_truth, "amin")),
    "argmax": _PLACES(lower=_argmax),
    "argmin": _PLACES(lower=lambda out, x, *rest: _argmax(out, reversed_order(x), *rest)),
    **{op: _REAL(Trait.FRESH, lower=partial(_spread, op == "std")) for op in ("var", "std")},
    **{f"{op}_mean": OP(lower=partial(_spread, op == "std")) for op in ("var", "std")},
    "linalg_vector_norm": _REAL(decompose=_vector_norm),
    "logsumexp": _REDUCTION,
    "softmax": _SOFTMAX(
        Layer("Softmax", "dim", when(dtype=None), (".int",)),
        Layer("Softmax2d", "", when(dim=-3, dtype=None), (".int",)),
    ),
    "log_softmax": _SOFTMAX(Layer("LogSoftmax", "dim", when(dtype=None), (".int",))),
    "_softmax": OP(lower=partial(_along, "softmax")),
    "_log_softmax": OP(decompose=_log_softmax),
    "cumsum": _WIDENED(Trait.TAKES_INTEGERS_AS_DATA, rank=ranks.same, lower=partial(_along, "cumsum")),
    "cumprod": OP(rank=ranks.same),
}

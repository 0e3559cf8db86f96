"""Max and average pools, with fixed or adaptive windows."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.guards import is_certain, pinned, require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, is_free, product_of
from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Record,
    Result,
    Settings,
    Trait,
    per_axis,
    with_settings,
)
from unjit.passes.small import make
from unjit.passes.small.evaluate import evaluate
from unjit.passes.small.graph import Node
from unjit.passes.small.make import Steps
from unjit.passes.small.windows import taps_of

_MOST_BINS = 32  # with a free size, up to this many bins of an axis are sliced out one by one


def _batched(x: Node, axes: int) -> Node:
    return make.with_rank(x, axes + 2)


def _like(x: Node, result: Node) -> Node:
    """Drop the result's batch axis if the input had none."""
    return make.reshape(result, result.shape[result.rank - x.rank :])


def _geometry(axes: int, *settings: Any) -> list[tuple[Any, ...]]:
    """Expand each setting to one value per axis. An empty stride defaults to the first setting, the kernel size."""
    return [per_axis(settings[0] if each == [] else each, axes) for each in settings]


def _is_one_window(x: Node, kernel: Sequence[Dim], padding: Sequence[int]) -> bool:
    return (
        is_free(kernel)
        and not any(padding)
        and all(is_certain("eq", *pair) for pair in zip(kernel, x.shape[2:], strict=True))
    )


def _window_padding(x: Node, reach: Steps, stride: Steps, padding: Steps, rounds_up: bool) -> list[tuple[int, int]]:
    """The padding of each axis, with enough at the end for the extra window that `ceil_mode` may add."""
    amounts = []
    for size, window, step, edge in zip(x.shape[2:], reach, stride, padding, strict=True):
        after = max(min(edge + step - 1, window - 1), edge) if rounds_up else edge
        unused = 0 if is_free(size) else int(size + edge + after - window) % step
        amounts.append((edge, max(after - unused, edge)))
    return amounts


def _max_pool(axes: int, out: Any, given: Node, *settings: Any) -> Any:
    x = _batched(given, axes)
    if not x.dtype.is_floating_point:  # the runtimes pool only floats
        x = make.cast(make.bounded(x, -(2**24), 2**24), torch.float32)
    kernel, stride, padding, dilation = _geometry(axes, *settings[:4])
    if isinstance(out, Result) and _is_one_window(x, kernel, padding):
        return _like(given, make.reduce("amax", x, range(2, x.rank)))
    kernel, stride, padding, dilation = (tuple(map(pinned, each)) for each in (kernel, stride, padding, dilation))
    reach = make.reach_of(kernel, dilation)
    amounts = _window_padding(x, reach, stride, padding, settings[4])
    result = make.pool("max_pool", x, kernel, stride, amounts, **{"dilation": dilation} if reach != kernel else {})
    return (
        _like(given, result)
        if isinstance(out, Result)
        else [_like(given, result), _like(given, _places_of_maxima(result))]
    )


def _numbered(x: Node) -> Node:
    """The place of each element within its plane."""
    return make.expand(make.reshape(make.arange(product_of(x.shape[2:])), (1, 1, *x.shape[2:])), x.shape)


def _places_of_maxima(pool: Node) -> Node:
    (x,) = pool.inputs
    values, places = make.pad(x, pool["padding"], value=-math.inf), make.pad(_numbered(x), pool["padding"], "replicate")
    for axis in reversed(range(2, x.rank)):  # so that the first of equal values wins
        values, places = (
            make.concat([make.reshape(tap, (*tap.shape, 1)) for tap in taps_of(pool, each, axis)], x.rank)
            for each in (values, places)
        )
        values, places = (make.reshape(best, best.shape[:-1]) for best in _at_maxima(values, places, x.rank))
    return places


def _at_maxima(values: Node, places: Node, axis: int) -> tuple[Node, Node]:
    return make.reduce("amax", values, [axis]), make.gather(places, axis, make.argmax(values, axis))


def _avg_pool(axes: int, out: Result, given: Node, *settings: Any) -> Node:
    if not given.dtype.is_floating_point:
        raise Limit("integers")
    x, (rounds_up, counts_padding) = _batched(given, axes), settings[3:5]
    divisor = settings[5] if axes > 1 else None
    kernel, stride, padding = _geometry(axes, *settings[:3])
    if _is_one_window(x, kernel, padding) and divisor is None:
        return _like(given, make.reduce("mean", x, range(2, x.rank)))
    kernel, stride, padding = (tuple(map(pinned, each)) for each in (kernel, stride, padding))
    amounts = _window_padding(x, kernel, stride, padding, rounds_up)
    result = make.pool("avg_pool", make.pad(x, amounts), kernel, stride)
    if divisor is not None:
        return _like(given, make.mul(result, math.prod(kernel) / divisor))
    # Torch's divisor never counts positions beyond the padding, and counts the padding only with `count_include_pad`.
    counted = [edge * counts_padding for edge in padding]
    left_out = [(before - own, after - own) for (before, after), own in zip(amounts, counted, strict=True)]
    if any(map(any, left_out)):
        ones = make.full((1, 1, *(size + 2 * own for size, own in zip(x.shape[2:], counted, strict=True))), 1, x.dtype)
        shares = make.pool("avg_pool", make.pad(ones, left_out), kernel, stride)
        if is_free(shares.shape):
            return _like(given, make.div(result, make.clip(shares, 1 / math.prod(kernel), 1)))
        result = make.mul(result, evaluate([shares], {})[0].reciprocal())
    return _like(given, result)


def _bins(size: Dim, count: int) -> list[tuple[Dim, Dim]]:
    """The start and the length of each bin of an adaptive pool."""
    return [(start := at * size // count, -(-(at + 1) * size // count) - start) for at in range(count)]


def _adaptive_pool(op: str, axes: int, out: Any, given: Node, counts: Any) -> Any:
    x, counts, reduction = _batched(given, axes), per_axis(counts, axes), "amax" if op == "max_pool" else "mean"
    for size in x.shape[2:]:
        require("ge", size, 1)
    places = [_like(given, _adaptive_places(x, counts))] if op == "max_pool" else []
    if set(counts) == {1}:
        x = make.reduce(reduction, x, range(2, x.rank))
    elif not is_free(x.shape[2:], counts) and not any(
        size % count for size, count in zip(x.shape[2:], counts, strict=True)
    ):
        kernel = make.fixed([size // count for size, count in zip(x.shape[2:], counts, strict=True)])
        x = x if set(kernel) == {1} else make.pool(op, x, kernel, kernel)
    else:
        for axis, count in enumerate(counts, 2):
            x = _pooled_along(x, axis, count, reduction)
    return [_like(given, x), *places] if places else _like(given, x)


def _pooled_along(x: Node, axis: int, count: Dim, reduction: str) -> Node:
    size = x.shape[axis]
    if size == count:
        return x
    if reduction == "amax" or not is_free(size, count) or (isinstance(count, int) and count <= _MOST_BINS):
        bins = [make.part(x, axis, *each) for each in _bins(size, int(count))]
        return make.concat([make.reduce(reduction, each, [axis]) for each in bins], axis)
    # Scaled by `count`, element i covers `count` steps and a bin covers `size` steps. An element is in each bin that it
    # overlaps.
    places, starts = make.mul(make.reshape(make.arange(size), (size, 1)), count), make.mul(make.arange(count), size)
    ahead = make.sub(places, starts)
    is_in = make.mul(
        *(make.cast(make.binary(test, ahead, end), x.dtype) for test, end in (("gt", -count), ("lt", size)))
    )
    shares = make.div(is_in, make.binary("maximum", make.reduce("sum", is_in, [0]), 1))
    return make.swap(make.matmul(make.swap(x, axis, x.rank - 1), shares), axis, x.rank - 1)


def _adaptive_places(x: Node, counts: Sequence[Dim]) -> Node:
    places = _numbered(x)
    for axis, count in reversed([(axis, own) for axis, own in enumerate(counts, 2) if own != x.shape[axis]]):
        bins = [
            _at_maxima(make.part(x, axis, *each), make.part(places, axis, *each), axis)
            for each in _bins(x.shape[axis], int(count))
        ]
        x, places = (make.concat(parts, axis) for parts in zip(*bins, strict=True))
    return places


def _settings(a: Args) -> Settings:
    return {"stride": None if a["stride"] in ((), a["kernel_size"]) else a["stride"]}


def _records(axes: int) -> dict[str, Record]:
    pool, window = OP(dtype=dtypes.kept_with_indices), "kernel_size padding"
    sliding, adaptive = pool(rank=ranks.spatial(axes)), pool(rank=ranks.same)
    return {
        f"max_pool{axes}d": sliding(
            Trait.FRESH,
            Layer(f"MaxPool{axes}d", f"{window} dilation ceil_mode", _settings),
            lower=partial(_max_pool, axes),
        ),
        f"max_pool{axes}d_with_indices": sliding(
            Layer(f"MaxPool{axes}d", f"{window} dilation ceil_mode", with_settings(_settings, return_indices=True)),
            lower=partial(_max_pool, axes),
        ),
        f"avg_pool{axes}d": sliding(
            Trait.FRESH,
            Layer(
                f"AvgPool{axes}d", f"{window} ceil_mode count_include_pad" + " divisor_override" * (axes > 1), _settings
            ),
            lower=partial(_avg_pool, axes),
        ),
        f"adaptive_avg_pool{axes}d": adaptive(
            Trait.FRESH,
            Layer(f"AdaptiveAvgPool{axes}d", "output_size"),
            sizes=shape_rules.adapted(axes),
            lower=partial(_adaptive_pool, "avg_pool", axes),
        ),
        f"adaptive_max_pool{axes}d": adaptive(
            Layer(f"AdaptiveMaxPool{axes}d", "output_size"), lower=partial(_adaptive_pool, "max_pool", axes)
        ),
    }


RECORDS = _records(1) | _records(2) | _records(3)

"""Sizes that follow from an op's arguments alone, whatever the input."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch

from unjit.passes.ir import Arg, Op

Args = Mapping[str, Arg]
Sizes = tuple[int | None, ...]  # None for an axis of unknown size


class Fact(NamedTuple):
    """What holds for a tensor on every call."""

    sizes: Sizes | None = None
    dtype: torch.dtype | None = None
    width: int | None = None  # the size of the last axis, which may be known where the rank is not


FactOf = Callable[[Arg], Fact]
Rule = Callable[[Op, FactOf], Fact]  # for an op's one result


def _source(op: Op, fact_of: FactOf) -> Fact:
    return fact_of(op.args.get("self", op.args.get("input")))


def _known(sizes: tuple[Arg, ...]) -> Sizes:
    return tuple(size if type(size) is int and size >= 0 else None for size in sizes)


def same(op: Op, fact_of: FactOf) -> Fact:
    return _source(op, fact_of)._replace(dtype=None)


def pointwise(op: Op, fact_of: FactOf) -> Fact:
    """The result has the width of any operand that is wider than 1, since only a size of 1 broadcasts."""
    return Fact(width=next((width for operand in op.operands if (width := fact_of(operand).width or 0) > 1), None))


def given(op: Op, fact_of: FactOf) -> Fact:
    sizes = op.args.get("size", op.args.get("shape"))
    return Fact(_known(sizes) if type(sizes) is tuple else None)


def permuted(op: Op, fact_of: FactOf) -> Fact:
    source, dims = _source(op, fact_of).sizes, op.args["dims"]
    if type(dims) is not tuple:
        return Fact()
    return Fact(tuple(source[dim] if source and _is_axis(dim, source) else None for dim in dims))


def linear(op: Op, fact_of: FactOf) -> Fact:
    source, weight = _source(op, fact_of).sizes, fact_of(op.args["weight"]).sizes or ()
    return Fact((*source[:-1], weight[0]) if source else None, width=weight[0]) if len(weight) == 2 else Fact()


def as_wide_as(name: str) -> Rule:
    return lambda op, fact_of: Fact(width=((matrix := fact_of(op.args[name])).sizes or [matrix.width])[-1])


def normalized(op: Op, fact_of: FactOf) -> Fact:
    shape, fact = op.args["normalized_shape"], same(op, fact_of)
    return fact._replace(width=_known(shape)[-1]) if type(shape) is tuple else fact


def convolved(op: Op, fact_of: FactOf) -> Fact:
    source, weight = _source(op, fact_of).sizes, fact_of(op.args["weight"]).sizes
    if source is None or not weight:
        return Fact()
    return Fact((*source[: 1 - len(weight)], weight[0], *[None] * (len(weight) - 2)))


def _by_axis(change: Callable[[Args, list[int | None]], Sequence[int | None] | None]) -> Rule:
    def rule(op: Op, fact_of: FactOf) -> Fact:
        source = _source(op, fact_of).sizes
        sizes = None if source is None else change(op.args, list(source))
        return Fact(None if sizes is None else tuple(sizes))

    return rule


def _is_axis(dim: Arg, sizes: Sequence[int | None]) -> bool:
    return type(dim) is int and -len(sizes) <= dim < len(sizes)


def adapted(axes: int) -> Rule:
    def change(args: Args, sizes: list[int | None]) -> Sizes | None:
        pooled = args["output_size"]
        return (*sizes[:-axes], *_known(pooled)) if type(pooled) is tuple and len(pooled) == axes else None

    return _by_axis(change)


@_by_axis
def padded(args: Args, sizes: list[int | None]) -> Sizes | None:
    if type(args["pad"]) is not tuple:
        return None
    return tuple(size if axis < len(sizes) - len(args["pad"]) // 2 else None for axis, size in enumerate(sizes))


@_by_axis
def unsqueezed(args: Args, sizes: list[int | None]) -> list[int | None] | None:
    if not _is_axis(args["dim"], [*sizes, 1]):
        return None
    sizes.insert(args["dim"] % (len(sizes) + 1), 1)
    return sizes


@_by_axis
def squeezed(args: Args, sizes: list[int | None]) -> list[int | None] | None:
    if "dim" not in args:
        return None if None in sizes else [size for size in sizes if size != 1]
    if not _is_axis(args["dim"], sizes) or sizes[args["dim"]] is None:
        return None
    if sizes[args["dim"]] == 1:
        del sizes[args["dim"]]
    return sizes


@_by_axis
def selected(args: Args, sizes: list[int | None]) -> list[int | None] | None:
    if not _is_axis(args.get("dim"), sizes):
        return None
    del sizes[args["dim"]]
    return sizes


@_by_axis
def sliced(args: Args, sizes: list[int | None]) -> list[int | None] | None:
    if not _is_axis(args.get("dim"), sizes):
        return None
    if args["start"] not in (None, 0) or (args["end"], args["step"]) != (None, 1):
        sizes[args["dim"]] = None
    return sizes


@_by_axis
def transposed(args: Args, sizes: list[int | None]) -> list[int | None] | None:
    first, second = args["dim0"], args["dim1"]
    if not (_is_axis(first, sizes) and _is_axis(second, sizes)):
        return None
    sizes[first], sizes[second] = sizes[second], sizes[first]
    return sizes


@_by_axis
def reduced(args: Args, sizes: list[int | None]) -> list[int | None] | None:
    dims = args.get("dim")
    if args.get("keepdim") is not True or type(dims) is not tuple or not dims:
        return None
    if not all(_is_axis(axis, sizes) for axis in dims):
        return None
    for axis in dims:
        sizes[axis] = 1
    return sizes

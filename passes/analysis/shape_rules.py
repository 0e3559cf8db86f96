"""Sizes that follow from an op's arguments alone, whatever the input."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch

from unjit.passes.ir import Arg, Op, traits
from unjit.passes.ir.traits import names

Sizes = tuple[int | None, ...]  # None for an axis of unknown size


class Fact(NamedTuple):
    """What holds for a tensor on every call."""

    sizes: Sizes | None = None
    dtype: torch.dtype | None = None
    width: int | None = None  # the size of the last axis, which may be known where the rank is not


_KEEP_SIZES = traits.DROPOUTS | names(
    """batch_norm layer_norm group_norm instance_norm rms_norm softmax log_softmax contiguous clone detach to type_as
    flip roll relu relu_ gelu silu silu_ hardswish hardswish_ hardtanh hardtanh_ sigmoid tanh"""
)
_SIZE_ARGUMENT = {"aten::reshape": "shape"} | dict.fromkeys(names("view expand zeros ones full empty"), "size")
_REDUCTIONS = frozenset({"aten::mean.dim", "aten::sum.dim_IntList", "aten::amax", "aten::amin"})


def infer(op: Op, fact_of: Callable[[Arg], Fact]) -> Fact:
    """The sizes of the op's one result."""
    base = traits.base_of(op.kind)
    source = fact_of(op.args.get("self", op.args.get("input")))
    sizes = _sizes(op, base, source.sizes, fact_of)
    return Fact(sizes, width=(sizes and sizes[-1]) or _width(op, base, source, fact_of))


def _width(op: Op, base: str, source: Fact, fact_of: Callable[[Arg], Fact]) -> int | None:
    if base in ("aten::linear", "aten::embedding") and len(weight := fact_of(op.args["weight"]).sizes or ()) == 2:
        return weight[base == "aten::embedding"]
    if base == "aten::addmm":
        return fact_of(op.args["mat2"]).width
    if base in ("aten::layer_norm", "aten::rms_norm") and type(shape := op.args["normalized_shape"]) is tuple:
        return _known(shape)[-1]
    if traits.has_tag(op.kind, torch.Tag.pointwise):  # only a size of 1 gives way in broadcasting
        return next((width for operand in op.operands if (width := fact_of(operand).width or 0) > 1), None)
    return source.width if base in _KEEP_SIZES else None


def _known(sizes: tuple[Arg, ...]) -> Sizes:
    return tuple(size if type(size) is int and size >= 0 else None for size in sizes)


def _sizes(op: Op, base: str, source: Sizes | None, fact_of: Callable[[Arg], Fact]) -> Sizes | None:
    args = op.args
    if type(given := args.get(_SIZE_ARGUMENT.get(base, ""))) is tuple:
        return _known(given)
    if base == "aten::permute" and type(dims := args["dims"]) is tuple:
        return tuple(source[dim] if source and _is_axis(dim, source) else None for dim in dims)
    if source is None:
        return None
    if base in _KEEP_SIZES:
        return source
    if base == "aten::linear" and source and len(weight := fact_of(args["weight"]).sizes or ()) == 2:
        return (*source[:-1], weight[0])
    if base in traits.CONVOLUTIONS and (weight := fact_of(args["weight"]).sizes or ()):
        return (*source[: 1 - len(weight)], weight[0], *[None] * (len(weight) - 2))
    if base.startswith("aten::adaptive_avg_pool") and type(pooled := args["output_size"]) is tuple:
        return (*source[: -len(pooled)], *_known(pooled)) if base.endswith(f"{len(pooled)}d") else None
    if base == "aten::pad" and type(args["pad"]) is tuple:
        untouched = len(source) - len(args["pad"]) // 2
        return tuple(size if axis < untouched else None for axis, size in enumerate(source))
    return _sizes_by_axis(op, list(source))


def _is_axis(dim: Arg, sizes: Sizes | list[int | None]) -> bool:
    return type(dim) is int and -len(sizes) <= dim < len(sizes)


def _sizes_by_axis(op: Op, sizes: list[int | None]) -> Sizes | None:
    args, dim = op.args, op.args.get("dim", 0)
    if op.kind == "aten::unsqueeze" and _is_axis(dim, [*sizes, 1]):
        sizes.insert(dim % (len(sizes) + 1), 1)
    elif op.kind == "aten::squeeze.dim" and _is_axis(dim, sizes) and sizes[dim] is not None:
        if sizes[dim] == 1:
            del sizes[dim]
    elif op.kind == "aten::squeeze" and None not in sizes:
        sizes = [size for size in sizes if size != 1]
    elif op.kind == "aten::select.int" and _is_axis(dim, sizes):
        del sizes[dim]
    elif op.kind == "aten::slice.Tensor" and _is_axis(dim, sizes):
        sizes[dim] = sizes[dim] if args["start"] in (None, 0) and (args["end"], args["step"]) == (None, 1) else None
    elif op.kind == "aten::transpose.int" and _is_axis(args["dim0"], sizes) and _is_axis(args["dim1"], sizes):
        sizes[args["dim0"]], sizes[args["dim1"]] = sizes[args["dim1"]], sizes[args["dim0"]]
    elif op.kind in _REDUCTIONS and args["keepdim"] is True and type(dim) is tuple and dim:
        if not all(_is_axis(axis, sizes) for axis in dim):
            return None
        for axis in dim:
            sizes[axis] = 1
    else:
        return None
    return tuple(sizes)

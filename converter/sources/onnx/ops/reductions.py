"""Ops that reduce a tensor or run along one of its axes."""

from __future__ import annotations

import math
from functools import partial

import torch

from unjit.converter.runtime.onnx_signals import dft, stft
from unjit.converter.sources.onnx.builder import Builder, Rule, require
from unjit.converter.sources.onnx.ops.elementwise import in_int64
from unjit.converter.sources.onnx.terms import Node, reshaped
from unjit.passes.ir import Arg
from unjit.passes.ir.types import INT, list_of

# What is done to each element, the reduction, and what is done to its result.
_REDUCTIONS = {
    "ReduceL1": ("abs", "sum.dim_IntList", None),
    "ReduceL2": ("square", "sum.dim_IntList", "sqrt"),
    "ReduceLogSum": (None, "sum.dim_IntList", "log"),
    "ReduceLogSumExp": (None, "logsumexp", None),
    "ReduceMax": (None, "amax", None),
    "ReduceMean": (None, "mean.dim", None),
    "ReduceMin": (None, "amin", None),
    "ReduceProd": (None, "prod.dim_int", None),
    "ReduceSum": (None, "sum.dim_IntList", None),
    "ReduceSumSquare": ("square", "sum.dim_IntList", None),
}
_OVER_ALL = {"sum.dim_IntList": "sum", "mean.dim": "mean", "amax": "max", "amin": "min", "prod.dim_int": "prod"}


def _reduce(before: str | None, name: str, after: str | None, b: Builder, n: Node) -> Arg:
    given, keeps, dtype = n.given("axes"), bool(n.get("keepdims")), n.x.dtype
    axes = b.numbers(given) if given else ()
    require(isinstance(axes, tuple), "over an unknown number of axes")
    if name == "mean.dim" and axes == (-1, -2) and keeps and dtype.is_floating_point and len(n.x.shape or ()) == 4:
        return b.op("adaptive_avg_pool2d", n.x, (1, 1))  # as the dynamo exporter writes it
    x = b.op(before, n.x) if before else n.x
    if name == "mean.dim" and not dtype.is_floating_point:
        x = b.cast(x, torch.float64)
    elif name == "logsumexp" and dtype == torch.float16:  # whose sum would overflow
        x = b.cast(x, torch.float32)
    if not axes and not keeps and name in _OVER_ALL and not n.get("noop_with_empty_axes") and n.x.numel != 0:
        x = b.op(_OVER_ALL[name], x)
    elif not axes and n.x.shape is None and name in _OVER_ALL and not n.get("noop_with_empty_axes"):
        ones = b.op(
            "mul.left_t",
            b.prim("ListConstruct", [list_of(INT)], items=(1,))[0],
            b.op("dim", x, type=INT),
            type=list_of(INT),
        )
        x = b.op("reshape", b.op(_OVER_ALL[name], x), ones)
    elif axes or not n.get("noop_with_empty_axes"):
        axes = axes or tuple(range(n.x.rank))
        if n.x.shape:
            n.refine([None] * (n.x.rank if keeps else n.x.rank - len(axes)))
        x = _over(b, n, name, x, axes, keeps) if axes else x
    x = b.op(after, x) if after else x
    return x if _keeps_dtype(name, after, dtype) else b.cast(x, dtype)


def _keeps_dtype(name: str, after: str | None, dtype: torch.dtype) -> bool:
    if dtype.is_floating_point:
        return (name, dtype) != ("logsumexp", torch.float16)
    return name in ("amax", "amin") or (dtype == torch.int64 and name.startswith(("sum", "prod")) and not after)


def _over(b: Builder, n: Node, name: str, x: Arg, axes: tuple[Arg, ...], keeps: bool) -> Arg:
    if name == "prod.dim_int":  # which takes one axis
        for axis in axes:
            x = b.op(name, x, axis, True)
        return x if keeps else b.op("squeeze.dims", x, axes)
    if name in ("amax", "amin") and 0 in (n.x.shape or ()):  # torch cannot take the max or min of an empty axis
        empty = b.op("sum.dim_IntList", x, axes, keeps)
        return b.op("full_like", empty, _ends(n.x.dtype)[name == "amin"], dtype=n.x.dtype)
    return b.op(name, x, axes, keeps)


def _ends(dtype: torch.dtype) -> tuple[float, float]:
    if dtype == torch.bool:
        return False, True
    return (-math.inf, math.inf) if dtype.is_floating_point else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)


def _position_of(name: str, b: Builder, n: Node) -> Arg:
    axis, keeps = n.get("axis"), bool(n.get("keepdims"))
    if not n.get("select_last_index"):
        return b.op(name, n.x, axis, keeps)
    from_end = b.op(name, b.op("flip", n.x, (axis,)), axis, keeps)
    return b.op("rsub.Scalar", from_end, b.arithmetic("sub", b.size(n.x, axis), 1))


def _softmax(name: str, b: Builder, n: Node) -> Arg:
    """Before opset 13 it runs over all the axes from `axis` on, as one."""
    axis = n.get("axis")
    if n.version < 13 and n.x.shape and axis == n.x.rank - 1:
        axis = -1
    flattens = n.version < 13 and axis != -1
    wide = torch.float32 if name.startswith("log") and n.x.dtype.itemsize < 4 else None  # or a small loss is lost
    x = b.op(name, b.op("flatten.using_ints", n.x, axis), -1, wide) if flattens else b.op(name, n.x, axis, wide)
    x = b.op("reshape_as", x, n.x) if flattens else x
    return b.cast(x, n.x.dtype) if wide else x


def _cumsum(b: Builder, n: Node) -> Arg:
    axis, dtype = b.number(n[1]), n.x.dtype
    x = b.op("flip", n.x, (axis,)) if n.get("reverse") else n.x
    if n.get("exclusive"):  # the last element moves to the front, as a zero
        x = b.op("roll", x, (1,), (axis,))
        x = b.op("slice_scatter", x, b.op("zeros_like", b.op("slice.Tensor", x, axis, None, 1)), axis, 0, 1)
    x = b.op("cumsum", x, axis, dtype=None if dtype.is_floating_point or dtype == torch.int64 else dtype)
    return b.op("flip", x, (axis,)) if n.get("reverse") else x


def _lp_normalization(b: Builder, n: Node) -> Arg:
    norm = b.op("linalg_vector_norm", n.x, n.get("p"), (n.get("axis"),), True)
    return b.op("div.Tensor", n.x, b.op("masked_fill.Scalar", norm, b.op("eq.Scalar", norm, 0), 1))


def _dft(b: Builder, n: Node) -> Arg:
    length, axis = n.optional(1), n.given("axis")
    options = {name: bool(n.get(name)) for name in ("inverse", "onesided")}
    return b.call(dft, n.x, length and b.number(length), b.number(axis) if axis else -2, **options)


def _stft(b: Builder, n: Node) -> Arg:
    window, length = n.optional(2), n.optional(3)
    require(window or length, "with neither a window nor a frame length")
    size = b.number(length) if length else b.size(n[2], 0)
    bins = (size // 2 + 1 if n.get("onesided") else size) if isinstance(size, int) else None
    n.types[0] = reshaped(n.types[0], [(n.x.shape or [None])[0], None, bins, 2])  # inference takes only three axes
    return b.call(stft, n.x, size, b.number(n[1]), window, bool(n.get("onesided")))


RULES: dict[str, Rule] = {
    **{op: in_int64(partial(_reduce, *steps)) for op, steps in _REDUCTIONS.items()},
    "ArgMax": in_int64(partial(_position_of, "argmax")),
    "ArgMin": in_int64(partial(_position_of, "argmin")),
    "CumSum": in_int64(_cumsum),
    "DFT": _dft,
    "LogSoftmax": partial(_softmax, "log_softmax.int"),
    "LpNormalization": _lp_normalization,
    "STFT": _stft,
    "Softmax": partial(_softmax, "softmax.int"),
}

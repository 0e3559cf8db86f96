"""Drop copies and casts that change nothing.

    before:  x.softmax(-1).contiguous().clone().to(torch.float32).double().float() * 1
    after:   x.softmax(-1)

A clone stays if a write or a caller could tell it from its original, or if later code depends on its strides. A cast is
dropped only where the dtype is proven, and never if it rounds.
"""

from __future__ import annotations

import torch

from unjit.passes.analysis.strides import Demands, is_contiguous, is_dense
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Op, Value

_CASTS = ("aten::to.dtype", "aten::to.dtype_layout", "aten::to.device", "aten::to.other", "aten::type_as")
_NEUTRAL = {"aten::add.Scalar": 0, "aten::sub.Scalar": 0, "aten::mul.Scalar": 1}
_WIDER = {
    torch.float16: (torch.float32, torch.float64),
    torch.bfloat16: (torch.float32, torch.float64),
    torch.float32: (torch.float64,),
}


def drop_copies(method: Method, context: Context) -> int:
    demands = Demands(method, context)
    dropped = 0
    for op in method.walk("aten::clone", "aten::contiguous", "aten::alias", *_CASTS, *_NEUTRAL):
        source = op.args["self"]
        if op.kind in _CASTS and (narrow := _before_widening(op, context)) is not None:
            source = narrow
            if not _may_skip_copy(op, source, demands, context):
                continue
        elif not _returns_its_input(op, context) and not _is_needless_clone(op, demands, context):
            continue
        context.effects.join(source, op.result)
        op.replace_with(source)
        dropped += 1
    return dropped


def _returns_its_input(op: Op, context: Context) -> bool:
    source = op.args["self"]
    if op.kind in _CASTS:
        dtype = context.shapes.dtype(source) if _only_casts(op, context) else None
        return dtype is not None and dtype == _target(op, dtype, context)
    if op.kind == "aten::contiguous":
        is_plain = op.args["memory_format"] in (None, torch.contiguous_format)
        return is_plain and is_contiguous(source) and not context.effects.is_reshaped(source)
    return op.kind == "aten::alias" and not context.effects.is_reshaped(source)


def _only_casts(op: Op, context: Context) -> bool:
    """Whether the op changes only the dtype. In a trace a device does not count, as all tensors are on one device."""
    args = op.args
    if args.get("copy") or args.get("pin_memory") or args.get("layout") not in (None, torch.strided):
        return False
    stays = context.program.traced or (args.get("device") is None and "other" not in args)
    return stays and args.get("memory_format") in (None, torch.preserve_format)


def _target(cast: Op, unchanged: torch.dtype, context: Context) -> Arg:
    return context.shapes.dtype(cast.args["other"]) if "other" in cast.args else cast.args["dtype"] or unchanged


def _before_widening(cast: Op, context: Context) -> Arg:
    """If the cast undoes an earlier cast to a wider dtype, return the original tensor."""
    wide = cast.args["self"]
    if not (isinstance(wide, Value) and wide.op and wide.only_user and wide.comes_from(*_CASTS)):
        return None
    narrow = wide.op.args["self"]
    dtype = context.shapes.dtype(narrow) if _only_casts(cast, context) and _only_casts(wide.op, context) else None
    if dtype is None or _target(wide.op, dtype, context) not in _WIDER.get(dtype, ()):
        return None
    return narrow if _target(cast, torch.float64, context) == dtype else None


def _is_needless_clone(op: Op, demands: Demands, context: Context) -> bool:
    is_clone = op.kind == "aten::clone" and op.args["memory_format"] in (None, torch.preserve_format)
    return (is_clone or _is_neutral(op, context)) and _may_skip_copy(op, op.args["self"], demands, context)


def _is_neutral(op: Op, context: Context) -> bool:
    """`+ 0` and `* 1`, where they neither promote the dtype nor turn -0.0 into 0.0."""
    if op.kind not in _NEUTRAL or op.args["other"] != _NEUTRAL[op.kind] or op.args.get("alpha", 1) != 1:
        return False
    dtype = context.shapes.dtype(op.args["self"])
    if dtype is None or dtype.is_complex or dtype != context.shapes.dtype(op.result):
        return False
    return (
        op.kind == "aten::mul.Scalar"
        if dtype.is_floating_point
        else type(op.args["other"]) is int and dtype != torch.bool
    )


def _may_skip_copy(copy: Op, source: Arg, demands: Demands, context: Context) -> bool:
    reader = copy.args["self"].op if copy.kind in _CASTS else copy
    if is_dense(source, context):
        return context.effects.is_needless_copy(copy.result, source, reader)
    return demands.may_skip_copy(copy.result, source, reader)

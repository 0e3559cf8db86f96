"""Restore calls of `F.normalize`, which a trace records as four separate ops."""

from __future__ import annotations

import torch.nn.functional as F

from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Op, Value


def restore_normalize(method: Method, context: Context) -> int:
    count = 0
    for division in method.walk("aten::div.Tensor"):
        x = division.args["self"]
        expansion = _just_before(division, division.args["other"], "aten::expand_as")
        clamp = expansion and _just_before(expansion, expansion.args["self"], "aten::clamp_min")
        norm = clamp and _just_before(clamp, clamp.args["self"], "aten::linalg_vector_norm")
        if not (expansion and clamp and norm) or expansion.args["other"] is not x or norm.args["self"] is not x:
            continue
        axes = norm.args["dim"]
        if norm.args["keepdim"] is True and norm.args["dtype"] is None and type(axes) is tuple and len(axes) == 1:
            division.become(
                "prim::CallPython", {"input": x, "p": norm.args["ord"], "dim": axes[0], "eps": clamp.args["min"]}
            )
            division.callee = F.normalize
            count += 1
    return count


def _just_before(user: Op, arg: Arg, kind: str) -> Op | None:
    """The op that makes the argument, if nothing else reads it and nothing runs in between."""
    is_own = isinstance(arg, Value) and arg.comes_from(kind) and arg.only_user is user and arg.op is user.previous
    return user.previous if is_own else None

"""Convolutions, and their transposes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.guards import pinned, require
from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Result,
    Settings,
    Trait,
    each,
    per_axis,
    weight_shape,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node
from unjit.passes.small.make import Steps


def _convolution(out: Result, x: Node, weight: Node, bias: Node | None, *geometry: Any) -> Node:
    axes = x.rank - 2
    stride, padding, dilation, extra = (make.fixed(per_axis(geometry[at], axes)) for at in (0, 1, 2, 4))
    is_transposed, groups = geometry[3], pinned(geometry[5])
    if is_transposed:
        borders = [(-amount, more - amount) for amount, more in zip(padding, extra, strict=True)]
    else:
        borders = [(amount, amount) for amount in padding]
    # The positions that output padding adds hold only the bias, so there the bias is added after the padding.
    adds_later = bias is not None and (
        bias.data is None or weight.data is None or (is_transposed and max(after for _, after in borders) > 0)
    )
    offset = torch.zeros(out.shape[1], dtype=out.dtype) if bias is None or adds_later else bias["data"]
    if weight.data is None:
        result = _by_computed_weights(x, weight, stride, borders, dilation, groups, is_transposed)
    elif is_transposed:
        kernel = weight.data.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
        result = make.conv_transpose(x, kernel, offset, stride, dilation, groups)
    else:
        result = make.conv(x, weight.data, offset, stride, borders, dilation, groups)
    if is_transposed:
        result = make.pad(result, borders)
        for size in result.shape[2:]:
            require("ge", size, 1)
    return make.add(result, make.reshape(bias, (-1, *[1] * axes))) if bias and adds_later else result


def _by_computed_weights(
    x: Node, weight: Node, stride: Steps, padding: make.Amounts, dilation: Steps, groups: int, is_transposed: bool
) -> Node:
    """The weight is laid out as in torch."""
    reach = make.reach_of(make.fixed(weight.shape[2:]), dilation)
    attrs = {"stride": stride, "dilation": dilation, "groups": groups}
    if is_transposed:
        shape = (x.shape[0], weight.shape[1] * groups, *make.spread(x, reach, stride))
    else:
        shape, attrs["padding"] = (
            (x.shape[0], weight.shape[0], *make.windows(x, reach, stride, padding)),
            tuple(padding),
        )
    return Node("convolution by computed weights", (x, weight), shape, x.dtype, attrs)


def _with_named_padding(x: Tensor, weight: Tensor, bias: Tensor | None, stride: Any, padding: Any, *rest: Any) -> Any:
    if not isinstance(padding, str):
        return NotImplemented
    axes = weight.dim() - 2
    totals = [(reach - 1) * (padding == "same") for reach in make.reach_of(weight.shape[2:], per_axis(rest[0], axes))]
    if any(total % 2 for total in totals):
        x = F.pad(x, [amount for total in reversed(totals) for amount in (0, total % 2)])
    return getattr(F, f"conv{axes}d")(x, weight, bias, stride, [total // 2 for total in totals], *rest)


def settings(a: Args) -> Settings:
    outputs, inputs, *kernel = weight_shape(a["weight"])
    if "output_padding" in a:
        inputs, outputs = outputs, inputs * a["groups"]
    else:
        inputs *= a["groups"]
    return {"in_channels": inputs, "out_channels": outputs, "kernel_size": tuple(kernel), "bias": a["bias"] is not None}


_CONVOLUTION = OP(Trait.FRESH | Trait.FORGETS_ITS_RESULT, dtype=partial(dtypes.like, "input weight"))

RECORDS = {
    **{
        f"conv{axes}d": _CONVOLUTION(
            Trait.DENSE,
            Layer(f"Conv{axes}d", "stride padding dilation groups", settings, ("", ".padding"), guess=settings),
            rank=ranks.spatial(axes),
            sizes=shape_rules.convolved,
            decompose=_with_named_padding,
        )
        for axes in (1, 2, 3)
    },
    **{
        f"conv_transpose{axes}d": _CONVOLUTION(
            Layer(f"ConvTranspose{axes}d", "stride padding output_padding groups dilation", settings, ("", ".input")),
            rank=ranks.spatial(axes),
        )
        for axes in (1, 2, 3)
    },
    **each("convolution _convolution", OP(lower=_convolution)),
}

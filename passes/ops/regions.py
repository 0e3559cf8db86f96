"""Ops that sample an image at computed places, and torchvision's ops on boxes."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch

from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import Limit
from unjit.passes.ops.record import (
    OP,
    Result,
    Trait,
    each,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _grid_sample(out: Result, x: Node, grid: Node, mode: int, padding: int, aligns: bool) -> Node:
    require("eq", x.shape[0], grid.shape[0])
    attrs = {"mode": ("linear", "nearest", "cubic")[mode], "padding": ("zeros", "border", "reflection")[padding]}
    return Node("grid_sample", (x, grid), (*x.shape[:2], *grid.shape[1:-1]), x.dtype, attrs | {"align_corners": aligns})


def _nms(out: Result, boxes: Node, scores: Node, overlap: float) -> Node:
    require("eq", boxes.shape[0], scores.shape[0])
    if overlap < 0:
        raise Limit("a threshold below zero")
    starts = make.part(boxes, 1, 0, 2)  # runtimes flip an inverted box, but torchvision treats it as empty
    boxes = make.concat([starts, make.binary("maximum", make.part(boxes, 1, 2, 2), starts)], 1)
    return Node("nms", (boxes, scores), (out.unknown(0),), torch.int64, {"overlap": overlap})


def _of_boxes(op: str, x: Node, boxes: Node, scale: float, height: int, width: int, **attrs: Any) -> Node:
    """Each row of `boxes` holds an image index and two corners."""
    return Node(op, (x, boxes), (boxes.shape[0], x.shape[1], height, width), x.dtype, {"scale": scale, **attrs})


def _roi_align(out: Result, *args: Any) -> Node:
    return _of_boxes("roi_align", *args[:5], samples=max(args[5], 0), is_aligned=args[6])


def _deform_conv(out: Result, x: Node, weight: Node, offset: Node, mask: Node, bias: Node, *settings: Any) -> Node:
    stride, padding, dilation, (groups, offset_groups, has_mask) = (
        settings[:2],
        settings[2:4],
        settings[4:6],
        settings[6:],
    )
    attrs = {"stride": stride, "padding": [(amount, amount) for amount in padding], "dilation": dilation}
    attrs |= {"groups": groups, "offset_groups": offset_groups}
    shape = (x.shape[0], weight.shape[0], *offset.shape[2:])
    return Node("deformable convolution", (x, weight, offset, bias, *[mask] * has_mask), shape, x.dtype, attrs)


RECORDS = {
    "grid_sampler": OP(Trait.FRESH, rank=partial(ranks.only, [4, 5]), dtype=dtypes.kept, lower=_grid_sample),
    **each("grid_sampler_2d grid_sampler_3d", OP(lower=_grid_sample)),
    "torchvision::nms": OP(Trait.UNEVEN, rank=partial(ranks.exactly, 1), lower=_nms),
    "torchvision::roi_align": OP(lower=_roi_align),
    "torchvision::roi_pool": OP(lower=lambda out, *args: [_of_boxes("roi_pool", *args)]),
    "torchvision::deform_conv2d": OP(lower=_deform_conv),
}

"""The rows for sorting, scattering, boxes, spectra, random numbers."""

from __future__ import annotations

import math
from functools import partial

import torch

from unjit.converter.targets.onnx.arithmetic import of_floats, plain
from unjit.converter.targets.onnx.layers import geometry, in_float32
from unjit.converter.targets.onnx.model import Model, Row
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import product_of
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _top_k(out: Model, node: Node) -> str:
    """Torch takes NaN for the greatest number, also where it looks for the least."""
    (x,), count = node.inputs, [node.shape[node["axis"]]]
    keys = out[x]
    if x.dtype.is_floating_point:
        keys = out.add("Where", out.add("IsNaN", x), make.cast(-math.inf if x.op == "neg" else math.inf, x.dtype), x)
    return out.several("TopK", 2, keys, count, axis=node["axis"])[1]


def _unique(out: Model, node: Node) -> str:
    (x,), axis = node.inputs, {} if node["axis"] is None else {"axis": node["axis"]}
    values, _, places, counts = out.several(
        "Unique", 4, x if x.dtype.is_floating_point else make.cast(x, torch.int64), **axis
    )
    return out.cast((values, places, counts)[node["part"]], node.dtype)


def _scatter(out: Model, node: Node) -> str:
    if node["how"] == "none":
        return plain("ScatterElements", out, node, axis=node["axis"])
    out.needs(18 if node["how"] in ("max", "min") else 16)
    return plain("ScatterElements", out, node, axis=node["axis"], reduction=node["how"])


def _fourier(out: Model, node: Node) -> str | Node:
    """Compute in float64: in float32, onnxruntime's DFT loses three digits unless the length is a power of two."""
    (x,), axis = node.inputs, node["axis"]
    out.needs(17)
    if node.dtype != torch.float64 or (node.rank, axis) != (4, 1):
        shape = (product_of(x.shape[:axis]), x.shape[axis], product_of(x.shape[axis + 1 : -1]), 2)
        wide = make.like(node.op, make.cast(make.reshape(x, shape), torch.float64), shape, axis=1)
        return make.reshape(make.cast(wide, node.dtype), node.shape)
    return out.add("DFT", x, "", torch.tensor(1)) if out.opset >= 20 else out.add("DFT", x, axis=1)


def _grid_sample(out: Model, node: Node) -> str:
    if (node["mode"], node["padding"]) == ("nearest", "reflection"):
        raise Limit("nearest mode with reflection padding, where onnxruntime rounds ties differently")
    out.needs(16 if node.rank == 4 else 20)
    mode = node["mode"] if out.opset >= 20 or node["mode"] == "nearest" else f"bi{node['mode']}"
    return plain(
        "GridSample", out, node, mode=mode, padding_mode=node["padding"], align_corners=int(node["align_corners"])
    )


def _nms(out: Model, node: Node) -> str:
    boxes, scores = (make.with_rank(make.cast(x, torch.float32), 3) for x in node.inputs)
    rows = out.add("NonMaxSuppression", boxes, scores, [2**31 - 1], torch.tensor([float(node["overlap"])]))
    return out.add("Gather", rows, torch.tensor(2), axis=1)


def _roi_align(out: Model, node: Node) -> str:
    out.needs(16)
    x, boxes = node.inputs
    images = make.cast(make.reshape(make.part(boxes, 1, 0, 1), boxes.shape[:1]), torch.int64)
    return out.add(
        "RoiAlign",
        *(x, make.part(boxes, 1, 1, 4), images),
        **dict(zip(("output_height", "output_width"), make.fixed(node.shape[2:]), strict=True)),
        sampling_ratio=node["samples"],
        spatial_scale=float(node["scale"]),
        coordinate_transformation_mode="half_pixel" if node["is_aligned"] else "output_half_pixel",
    )


def _roi_pool(out: Model, node: Node) -> str:
    return plain("MaxRoiPool", out, node, pooled_shape=make.fixed(node.shape[2:]), spatial_scale=float(node["scale"]))


def _deformable(out: Model, node: Node) -> str:
    out.needs(19)
    return plain("DeformConv", out, node, offset_group=node["offset_groups"], **geometry(node))


def _by_computed_weights(out: Model, node: Node) -> str:
    return plain("Conv" if "padding" in node.attrs else "ConvTranspose", out, node, **geometry(node))


ROWS: dict[str, Row] = {
    "top_k": _top_k,
    "unique": _unique,
    "scatter": _scatter,
    "Fourier transform": _fourier,
    "determinant": partial(of_floats, "Det"),
    "grid_sample": partial(in_float32, _grid_sample),
    "nms": _nms,
    "roi_align": _roi_align,
    "roi_pool": _roi_pool,
    "deformable convolution": _deformable,
    "convolution by computed weights": partial(in_float32, _by_computed_weights),
    "random numbers": lambda out, node: plain(f"Random{node['kind'].capitalize()}Like", out, node),
}

"""Ops that sample an image between its pixels."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from unjit.converter.runtime.onnx_resampling import resize, resize_nearest, roi_align
from unjit.converter.sources.onnx.builder import Builder, Rule, literals, require
from unjit.converter.sources.onnx.terms import Dim, Node, Term
from unjit.passes.ir import Arg

_LINEAR = {1: "linear1d", 2: "bilinear2d", 3: "trilinear3d"}
_EXACT_FACTOR = 40  # 41 * (1 / 41) is the first such product that falls below 1 in float32


def _resize(b: Builder, n: Node) -> Arg:
    scales, sizes, region = (t if t and t.numel != 0 else None for t in map(n.given, ("scales", "sizes", "roi")))
    require(scales or sizes, "with neither scales nor sizes")
    mode = n.get("mode")
    coordinates, rounding = n.get("coordinate_transformation_mode", "asymmetric"), n.get("nearest_mode", "floor")
    if n.version < 11 and mode == "nearest":
        require(n.op_type == "Upsample" or min(literals(scales) or (0,)) >= 1, "of opset 10 that may shrink")
    if n.x.shape:
        n.refine(
            b.dims(sizes.items) if sizes and sizes.items and not n.get("axes") and _stretches(n) else [None] * n.x.rank
        )
    if (result := _interpolate(b, n, None if sizes else scales, sizes, coordinates, rounding)) is not None:
        return result
    return b.call(
        resize,
        n.x,
        mode,
        coordinates,
        scales=None if sizes else b.listed(scales),
        sizes=b.listed(sizes),
        axes=n.get("axes"),
        rounding=rounding if mode == "nearest" else "floor",
        cubic=n.get("cubic_coeff_a", -0.75),
        antialias=bool(n.get("antialias")),
        exclude_outside=bool(n.get("exclude_outside")),
        aspect=n.get("keep_aspect_ratio_policy", "stretch"),
        region=b.listed(region) if coordinates == "tf_crop_and_resize" else None,
        outside=n.get("extrapolation_value", 0.0),
    )


def _stretches(n: Node) -> bool:
    return n.get("keep_aspect_ratio_policy", "stretch") == "stretch"


def _interpolate(b: Builder, n: Node, scales: Term | None, sizes: Term | None, coordinates: str, rounding: str) -> Arg:
    """One call of `F.interpolate`, where that samples the same points."""
    rank, mode = len(n.x.shape or ()) - 2, n.get("mode")
    if (
        rank not in _LINEAR
        or not n.x.dtype.is_floating_point
        or n.get("axes")
        or n.get("antialias")
        or not _stretches(n)
    ):
        return None
    factors, wanted = literals(scales), sizes and sizes.items
    if factors and factors[:2] == (1, 1):
        target: tuple[Arg, Arg] = None, factors[2:]
    elif wanted and all(
        size is not None and size == dim for size, dim in zip(b.dims(wanted[:2]), n.x.dims, strict=False)
    ):
        target = wanted[2:], None
    else:
        return None
    is_whole = bool(factors) and all(float(factor).is_integer() for factor in factors or ())
    if factors and not all((factor * 256).is_integer() for factor in factors):
        return None  # torch and ONNX round the product of a size and such a factor differently
    if factors and any(1 < factor < 1.5 for factor in factors):
        return None  # torch copies a short axis that such a factor leaves at its size
    if mode == "nearest":
        repeats = is_whole and coordinates in ("half_pixel", "pytorch_half_pixel") and rounding.startswith("round")
        if not (repeats or (coordinates, rounding) == ("asymmetric", "floor")) or (factors and not is_whole):
            return None
        if _rounds_alike(n.x.dims[2:], *target):
            return b.op(f"upsample_nearest{rank}d.vec", n.x, *target)
        return None if factors else b.call(resize_nearest, n.x, target[0])
    never_one = is_whole or all(isinstance(size, int) and size > 1 for size in target[0] or (None,))
    is_centered = coordinates == "half_pixel" or (coordinates == "pytorch_half_pixel" and never_one)
    if not (is_centered or (coordinates == "align_corners" and (is_whole or not factors))):
        return None
    if mode == "cubic" and (rank != 2 or n.get("cubic_coeff_a") != -0.75 or n.get("exclude_outside")):
        return None
    name = "bicubic2d" if mode == "cubic" else _LINEAR[rank]
    return b.op(f"upsample_{name}.vec", n.x, target[0], not is_centered, target[1])


def _rounds_alike(old: tuple[Dim, ...], sizes: Arg, factors: Arg) -> bool:
    """Whether torch, which multiplies an index by the inverse scale, picks the pixels that a division by it does."""
    if factors:
        return all(factor <= _EXACT_FACTOR or int(factor).bit_count() == 1 for factor in factors)
    for size, new in zip(old, sizes, strict=True):
        if not (isinstance(size, int) and isinstance(new, int) and 0 < min(size, new) <= max(size, new) < 2**20):
            return False
        row = torch.arange(float(size)).view(1, 1, -1)
        if not torch.equal(F.interpolate(row, new), resize(row, "nearest", "asymmetric", sizes=[1, 1, new])):
            return False
    return True


def _grid_sample(b: Builder, n: Node) -> Arg:
    mode = ("linear", "nearest", "cubic").index(n.get("mode").removeprefix("bi"))
    require(n.x.rank == 4 or (n.x.rank == 5 and mode < 2), f"in {n.get('mode')} mode over {n.x.rank - 2} axes")
    require(n.x.dtype == n[1].dtype, "whose grid has another type than its image")
    border = ("zeros", "border", "reflection").index(n.get("padding_mode"))
    return b.op("grid_sampler", n.x, n[1], mode, border, bool(n.get("align_corners")))


def _roi_align(b: Builder, n: Node) -> Arg:
    require(n.get("mode") == "avg", "in max mode")
    size = n.get("output_height"), n.get("output_width")
    is_aligned = n.get("coordinate_transformation_mode") == "half_pixel"
    return b.call(roi_align, *n.operands, size, n.get("spatial_scale"), n.get("sampling_ratio"), is_aligned)


RULES: dict[str, Rule] = {
    "AffineGrid": lambda b, n: b.op("affine_grid_generator", n.x, b.listed(n[1]), bool(n.get("align_corners"))),
    "GridSample": _grid_sample,
    "Resize": _resize,
    "RoiAlign": _roi_align,
    "Upsample": _resize,
}

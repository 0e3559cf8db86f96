"""Interpolation."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.guards import decide, is_certain, pinned
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, apply, example, is_free
from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Record,
    Result,
    Settings,
    Trait,
    per_axis,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node

UPSAMPLE_MODES = {
    **{f"upsample_nearest{axes}d.vec": "nearest" for axes in (1, 2, 3)},
    **{f"_upsample_nearest_exact{axes}d.vec": "nearest-exact" for axes in (1, 2, 3)},
    "upsample_linear1d.vec": "linear",
    "upsample_bilinear2d.vec": "bilinear",
    "upsample_trilinear3d.vec": "trilinear",
    "upsample_bicubic2d.vec": "bicubic",
}


def _upsample(mode: str, out: Result, x: Node, new: Sequence[Dim] | None, *settings: Any) -> Node:
    """The settings are `align_corners`, which the nearest modes lack, and then the scales."""
    aligns, *scales = (False, *settings) if "nearest" in mode else settings
    old = x.shape[2:]
    scales = [pinned(scale) for scale in per_axis(scales[0] if len(scales) == 1 else scales, len(old))]
    new = new or [apply("floor", apply("mul", size, scale)) for size, scale in zip(old, scales, strict=True)]
    kept = [None if aligns or _is_implied(*axis) else axis[2] for axis in zip(old, new, scales, strict=True)]
    for size, count, scale in zip(old, new, kept, strict=True):
        # Some of torch's kernels drop the scale where the size stays or doubles, and others do not.
        if (
            scale
            and is_free(size)
            and int(scale) in (1, 1 + (mode == "nearest"))
            and decide("eq", count, size * int(scale))
        ):
            raise Limit("", size)
    return make.resize(x, new, _MODES.get(mode, mode), kept, align_corners=aligns)


def _is_implied(size: Dim, count: Dim, scale: float | None) -> bool:
    if not scale or not is_free(size):
        return not scale or example(size) * scale == count
    above, below = float(scale).as_integer_ratio()
    return is_certain("eq", size * above, count * below)


def _settings(mode: str, a: Args) -> Settings:
    corners = {"align_corners": True} if a.get("align_corners") else {}
    return {"size": a["output_size"], "scale_factor": a["scale_factors"], "mode": mode} | corners


def _records(op: str, mode: str) -> dict[str, Record]:
    plain = OP(*[Trait.FRESH] * (not op.startswith("_")), lower=partial(_upsample, mode))
    layer = Layer("Upsample", "", partial(_settings, mode))
    return {
        op.removesuffix(".vec"): plain,
        op: plain(layer, rank=partial(ranks.only, [int(op[-6]) + 2]), dtype=dtypes.kept),
    }


_MODES = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}

RECORDS = {
    **{name: record for op, mode in UPSAMPLE_MODES.items() for name, record in _records(op, mode).items()},
    **{f"_upsample_bi{mode}2d_aa": OP(lower=partial(_upsample, f"antialiased {mode}")) for mode in ("linear", "cubic")},
}

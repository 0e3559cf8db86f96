"""Functions that `model.py` gets for the kinds of resampling that ONNX has and `F.interpolate` lacks."""

from __future__ import annotations

import math

import torch
import torch.nn.functional as F
from torch import Tensor


def resize(
    x: Tensor,
    mode: str,
    coordinates: str,
    scales: list[float] | None = None,
    sizes: list[int] | None = None,
    axes: tuple[int, ...] | None = None,
    rounding: str = "floor",
    cubic: float = -0.75,
    antialias: bool = False,
    exclude_outside: bool = False,
    aspect: str = "stretch",
    region: list[float] | None = None,
    outside: float = 0.0,
) -> Tensor:
    """ONNX's Resize, one axis after the other."""
    axes, dtype = axes or tuple(range(x.dim())), x.dtype
    old = [x.size(axis) for axis in axes]
    if sizes:
        scales = [new / size for new, size in zip(sizes, old, strict=True)]
        if aspect != "stretch":
            scales = [(min if aspect == "not_larger" else max)(scales)] * len(old)
            sizes = [int(scales[0] * size + 0.5) for size in old]
    else:
        assert scales
        sizes = (torch.tensor(scales) * torch.tensor(old)).long().tolist()
    if list(sizes) == old and not region:
        return x
    beyond = torch.zeros((), dtype=torch.bool, device=x.device)
    for number, (axis, size, new, scale) in enumerate(zip(axes, old, sizes, scales, strict=True)):
        if scale == 1 and not region:
            continue
        crop = (region[number], region[number + len(axes)]) if region else (0.0, 1.0)
        # The nearest pixel can depend on the last bit, and runtimes compute the coordinates in float32.
        index = torch.arange(new, dtype=torch.float32 if mode == "nearest" else torch.float64)
        points = source_points(index, coordinates, size, scale, crop).to(x.device)
        along = (-1, *[1] * (x.dim() - 1 - axis % x.dim()))
        if region:
            beyond = beyond | ((points < 0) | (points > size - 1)).view(along)
        if mode == "nearest":
            points = points.double() + {"round_prefer_floor": -0.500001, "round_prefer_ceil": 0.500001}.get(rounding, 0)
            index = points.ceil() if rounding in ("ceil", "round_prefer_floor") else points.floor()
            x = x.index_select(axis, index.long().clamp(0, size - 1))
            continue
        squeeze = min(scale, 1) if antialias else 1
        reach = math.ceil((2 if mode == "cubic" else 1) / squeeze)
        taps = points.floor() + torch.arange(1 - reach, reach + 1, device=x.device)[:, None]
        gaps = (taps - points).abs() * squeeze
        weights = (1 - gaps).clamp(min=0)
        if mode == "cubic":
            near, far = ((cubic + 2) * gaps - cubic - 3) * gaps**2 + 1, cubic * (gaps - 1) * (gaps - 2) ** 2
            weights = torch.where(gaps <= 1, near, far * (gaps < 2))
        if exclude_outside:
            weights = weights * ((taps >= 0) & (taps < size))
        weights = (weights / weights.sum(0)).to(torch.promote_types(x.dtype, torch.float32))
        pairs = zip(taps.long().clamp(0, size - 1), weights, strict=True)
        x = torch.stack([x.index_select(axis, tap) * weight.view(along) for tap, weight in pairs]).sum(0)
    return x.masked_fill(beyond, outside).to(dtype)


def resize_nearest(x: Tensor, sizes: tuple[int, ...]) -> Tensor:
    """Nearest resize as in ONNX. `F.interpolate` rounds some coordinates differently, except when it doubles."""
    pairs = list(zip(x.shape[2:], sizes, strict=True))
    if all(type(old) is type(new) is int and new == 2 * old for old, new in pairs):
        return F.interpolate(x, sizes)
    for axis, (old, new) in enumerate(pairs, 2):
        scale = torch.full((1,), new, dtype=torch.float32) / old
        index = (torch.arange(new) / scale).long().clamp(max=old - 1)
        x = x.index_select(axis, index.to(x.device))
    return x


def source_points(index: Tensor, coordinates: str, size: int, scale: float, crop: tuple[float, float]) -> Tensor:
    """Where in an axis of the input each element of the result lies."""
    new = len(index)
    if coordinates == "asymmetric":
        return index / scale
    if coordinates == "tf_half_pixel_for_nn":
        return (index + 0.5) / scale
    if coordinates == "align_corners":
        return index * (size - 1) / max(new - 1, 1)
    if coordinates == "tf_crop_and_resize":
        share = index / (new - 1) if new > 1 else index + 0.5
        return (crop[0] + share * (crop[1] - crop[0])) * (size - 1)
    if coordinates == "pytorch_half_pixel" and new == 1:
        return index
    if coordinates == "half_pixel_symmetric":  # runtimes round each of these steps to the type of the index
        factor = index.new_tensor(scale)
        shift = size / 2 * (1 - factor.new_tensor(new) / (factor * size))
        return (shift.double() + (index.double() + 0.5) / factor.double() - 0.5).to(index.dtype)
    return (index + 0.5) / scale - 0.5


def roi_align(
    x: Tensor, boxes: Tensor, images: Tensor, size: tuple[int, int], scale: float, samples: int, aligned: bool
) -> Tensor:
    """Average `samples` by `samples` points in each cell of each box. `samples=0` takes about one point per pixel."""
    result = x.new_zeros(len(boxes), x.size(1), *size)
    for number, (box, image) in enumerate(zip(boxes * scale - 0.5 * aligned, images, strict=True)):
        patch, counts = x[image], []
        for axis, start, end, cells in ((1, box[1], box[3], size[0]), (2, box[0], box[2], size[1])):
            extent, last = end - start if aligned else (end - start).clamp(min=1), patch.size(axis) - 1
            counts.append(samples or math.ceil(extent / cells))
            points = start + (torch.arange(cells * max(counts[-1], 1), device=x.device) + 0.5) * extent / (
                cells * max(counts[-1], 1)
            )
            along = (-1, *[1] * (2 - axis))
            inside, points = ((points >= -1) & (points <= last + 1)).view(along), points.clamp(0, last)
            low, high = patch.index_select(axis, points.long()), patch.index_select(axis, points.ceil().long())
            patch = low.lerp(high, points.frac().to(x.dtype).view(along)) * inside
        if min(counts) > 0:
            result[number] = F.avg_pool2d(patch, counts)
    return result

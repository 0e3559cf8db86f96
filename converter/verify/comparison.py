"""Compare two results, bit for bit or within a tolerance."""

from __future__ import annotations

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from unjit.converter.values import (
    dtype_name,
    kind_of,
    mark_of,
)

RTOL = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
SENTINEL = 1e9  # values this large are mask fills, and say nothing about an output's scale
CANCELLATION = 1e-6  # the share of a tensor's magnitude that float32 leaves behind where large values cancel
SATURATION = 3e-7  # the absolute error of sigmoid and similar kernels, however small their result


@dataclass(frozen=True)
class Tolerance:
    """|got - expected| <= rtol * the magnitude of its channel, or else, given atol, <= atol + rtol * |expected|.

    By default rtol depends on the dtype.
    """

    rtol: float | None = None
    atol: float | None = None


@dataclass
class Comparison:
    """Collects the differences between plain values. Without a tolerance, every bit counts."""

    tolerance: Tolerance | None = None
    differences: list[str] = field(default_factory=list)
    # Both are for the worst element relative to its bound, as fractions of the magnitude of that element's channel.
    error: float = 0.0
    bound: float = 0.0
    drift: float = 0.0  # the end-to-end error of a model that was compared with `Steering`

    def compare(self, got: Any, expected: Any, where: str) -> Comparison:
        if kind_of(got) != kind_of(expected):
            self.differences.append(f"{where} is {kind_of(got)} instead of {kind_of(expected)}")
        elif isinstance(expected, Tensor):
            self._tensors(got, expected, where)
        elif isinstance(expected, dict):
            if list(got) != list(expected):
                self.differences.append(f"{where} has the keys {list(got)} instead of {list(expected)}")
                return self
            for key, item in expected.items():
                self.compare(got[key], item, f"{where}.{key}" if mark_of(expected) else f"{where}[{key!r}]")
        elif isinstance(expected, tuple | list):
            for index, item in enumerate(expected):
                self.compare(got[index], item, f"{where}[{index}]")
        elif isinstance(expected, float | complex):
            # A Python number has usually come out of a float32 tensor, so it gets that tolerance.
            wide = torch.float64 if isinstance(expected, float) else torch.complex128
            self._elements(torch.tensor(got, dtype=wide), torch.tensor(expected, dtype=wide), where, RTOL["float32"])
        elif got != expected:
            self.differences.append(f"{where} is {got!r} instead of {expected!r}")
        return self

    def _tensors(self, got: Tensor, expected: Tensor, where: str) -> None:
        if expected.is_quantized:
            self.compare(_quantizer(got), _quantizer(expected), f"{where}'s quantizer")
            self._elements(got.int_repr(), expected.int_repr(), where, 0.0, slack=1)
        elif expected.layout != torch.strided:
            ours, theirs = got.to_sparse_coo().coalesce(), expected.to_sparse_coo().coalesce()
            self.compare(ours.indices(), theirs.indices(), f"{where}.indices()")
            self.compare(ours.values(), theirs.values(), f"{where}.values()")
        elif expected.is_floating_point() or expected.is_complex():
            self._elements(got, expected, where, RTOL.get(dtype_name(expected.dtype.to_real()), RTOL["bfloat16"]))
        elif not expected.is_meta:
            self._elements(got, expected, where, 0.0)

    def _elements(self, got: Tensor, expected: Tensor, where: str, rtol: float, slack: int = 0) -> None:
        if expected.is_meta or torch.equal(_bytes(got), _bytes(expected)):
            return
        if expected.is_complex():
            got, expected = torch.view_as_real(got), torch.view_as_real(expected)
        ours, theirs = got.double(), expected.double()
        if expected.is_floating_point():
            # NaNs count as equal: their payload depends on the order of operands, which nothing promises.
            unequal = ((ours != theirs) | (ours.signbit() != theirs.signbit())) & ~(ours.isnan() & theirs.isnan())
            distance = (ours - theirs).abs().nan_to_num(math.inf, math.inf).masked_fill((ours == theirs) | ~unequal, 0)
        else:
            unequal = got != expected
            distance = (ours - theirs).abs().maximum(unequal)  # large integers may round to one double
        if self.tolerance is not None and rtol and self.tolerance.rtol is not None:
            rtol = self.tolerance.rtol
        scale = magnitudes(theirs, rtol)
        if self.tolerance is None or not expected.is_floating_point():
            allowed = torch.full_like(scale, slack if self.tolerance else 0)
        elif self.tolerance.atol is None:
            allowed = rtol * scale
        else:
            allowed = self.tolerance.atol + rtol * theirs.abs().nan_to_num(0, 0)
        self._note(distance / scale, allowed / scale)
        if self.tolerance is not None:
            unequal = distance > allowed
        if unequal.any():
            worst = int(distance.masked_fill(~unequal, -1).argmax())
            index = [worst // math.prod(got.shape[axis + 1 :]) % size for axis, size in enumerate(got.shape)]
            self.differences.append(
                f"{where}{index or ''} is {got.flatten()[worst].item()!r} instead of "
                f"{expected.flatten()[worst].item()!r} ({int(unequal.sum())} of {unequal.numel()} elements differ)"
            )

    def _note(self, errors: Tensor, bounds: Tensor) -> None:
        tiny = 1e-100  # so that where nothing is allowed, the larger error counts
        worst = (errors / bounds.clamp(min=tiny)).argmax()
        error, bound = float(errors.flatten()[worst]), float(bounds.flatten()[worst])
        if error / max(bound, tiny) > self.error / max(self.bound, tiny):
            self.error, self.bound = error, float(f"{bound:.6g}")


def magnitudes(expected: Tensor, rtol: float) -> Tensor:
    """For each element, the scale of its error: the magnitude of the smallest channel that contains it.

    Any axis may separate values of different scales, such as scores and pixels, so a slice along any axis counts as a
    channel.
    """
    sizes = expected.abs().nan_to_num(0, 0)
    usual = sizes.masked_fill(sizes >= SENTINEL, 0)
    whole = float(usual.max()) or 1.0
    result = torch.full_like(sizes, whole)
    for axis, count in enumerate(expected.shape):
        channels = usual.movedim(axis, 0).reshape(count, -1)
        # The fewer values a channel has, the more likely it is small by chance, and as noisy as the others.
        chance = (10.0 * count) ** (1 / channels.count_nonzero(1).clamp(min=1))
        own = channels.amax(1).clamp(min=min(whole, 1) / 10) * chance
        result = result.minimum(own.view(count, *[1] * (expected.dim() - 1 - axis)))
    rtol = max(rtol, RTOL["float32"])
    return result.maximum(sizes).clamp(min=_noise(whole, rtol, is_signed=bool((expected < 0).any())) / rtol)


def _noise(whole: float, rtol: float, *, is_signed: bool) -> float:
    """The difference that is allowed in every channel of a tensor of this magnitude."""
    if is_signed:
        return max(whole * CANCELLATION, min(SATURATION, whole / 1000))
    # The tensor may hold probabilities. Near zero, a probability's relative error equals its logit's absolute error.
    return max(whole * CANCELLATION, SATURATION, min(rtol / 100, whole / 10))


def _bytes(tensor: Tensor) -> Tensor:
    return tensor.contiguous().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def _quantizer(tensor: Tensor) -> tuple[Any, ...]:
    if tensor.qscheme() == torch.per_tensor_affine:
        return tensor.q_scale(), tensor.q_zero_point()
    return tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points(), tensor.q_per_channel_axis()


def identical(first: Any, second: Any) -> bool:
    return not Comparison().compare(first, second, "").differences

"""Quantization in the small op set.

A quantized tensor is a float tensor whose values lie on a grid, to which a `quantize` node rounds. A quantized weight
is also stored as floats, and the graph's `Weights8` holds its integers. So the analyses need no special cases, and a
writer chooses an integer kernel wherever a layer's operands allow one.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

_LARGEST_BIAS = 2**30  # in steps of the 32-bit accumulator


class Grid(NamedTuple):
    scale: float
    zero_point: int
    dtype: torch.dtype  # uint8 or int8

    @property
    def steps(self) -> tuple[int, int]:
        """The lowest and the highest integer, counted from the zero point."""
        info = torch.iinfo(self.dtype)
        return info.min - self.zero_point, info.max - self.zero_point

    @property
    def bounds(self) -> tuple[float, float]:
        return self.steps[0] * self.scale, self.steps[1] * self.scale

    @property
    def signed(self) -> Grid:
        return Grid(self.scale, self.zero_point - 128 * (self.dtype == torch.uint8), torch.int8)

    @property
    def unsigned(self) -> Grid:
        return Grid(self.scale, self.signed.zero_point + 128, torch.uint8)

    def rounded(self, x: Tensor) -> Tensor:
        return (x / self.scale).round().clamp(*self.steps) * self.scale


def grid_over(low: float, high: float, *, is_symmetric: bool = False) -> Grid:
    """The finest grid that covers zero and both bounds."""
    low, high = min(low, 0), max(high, 0)
    scale = torch.tensor(max(-low, high) / 127 if is_symmetric else (high - low) / 255).clamp_min(1e-20).item()
    return Grid(scale, 0, torch.int8) if is_symmetric else Grid(scale, min(round(-low / scale), 255), torch.uint8)


class Weight8(NamedTuple):
    """A weight is `(integers - zero_points) * scales`. The last two have one number for each index along `axis`."""

    integers: Tensor  # int8
    scales: Tensor
    zero_points: Tensor
    axis: int
    is_dynamic: bool  # the layer quantizes its input dynamically, on each call

    def spread(self, values: Tensor) -> Tensor:
        return values.view([-1 if at == self.axis else 1 for at in range(self.integers.dim())])

    @property
    def floats(self) -> Tensor:
        return (self.integers.float() - self.spread(self.zero_points)) * self.spread(self.scales)

    def symmetric(self) -> Weight8:
        """The weight on -127 to 127 with zero point 0, as edge runtimes need. Other zero points mean rounding again."""
        weight = self.floats
        widest = weight.abs().movedim(self.axis, 0).reshape(len(self.scales), -1).amax(1) / 127
        return self._at(torch.where((self.zero_points != 0) & (widest > 0), widest, self.scales))

    def with_bias(self, bias: Tensor, given: Grid) -> tuple[Weight8, Tensor]:
        """The weight and the int32 bias. A channel with tiny weights gets a larger scale, so that its bias fits."""
        least = bias.abs() / (given.scale * _LARGEST_BIAS)
        weight = self if (self.scales >= least).all() else self.symmetric()._at(self.symmetric().scales.maximum(least))
        return weight, (bias.double() / (weight.scales.double() * given.scale)).round().int()

    def _at(self, scales: Tensor) -> Weight8:
        integers = (self.floats / self.spread(scales)).round().clamp(-127, 127).to(torch.int8)
        return self._replace(integers=integers, scales=scales, zero_points=torch.zeros_like(self.zero_points))


@dataclass
class Weights8:
    """Finds the integers of a weight, or of any view of it, by its memory."""

    _known: dict[int, tuple[Tensor, Weight8]] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self._known)

    def add(
        self, integers: Tensor, scales: Tensor, zero_points: Tensor, axis: int, *, is_dynamic: bool = False
    ) -> Tensor:
        """Register a quantized weight, and return it as floats. A single scale and zero point apply to all channels."""
        shift, count = 128 * (integers.dtype == torch.uint8), integers.size(axis)
        integers, zero_points = ((x.int() - shift).to(torch.int8).contiguous() for x in (integers, zero_points))
        scales, zero_points = (x.flatten().expand(count).contiguous() for x in (scales.detach().float(), zero_points))
        weight = Weight8(integers, scales, zero_points, axis % integers.dim(), is_dynamic)
        floats = weight.floats
        self._known[floats.untyped_storage().data_ptr()] = floats, weight
        return floats

    def of(self, view: Tensor, axis: int | None = 0) -> Weight8 | None:
        """The view's integers, if it is quantized with scales along `axis` only. An `axis` of None allows any."""
        if (known := self._known.get(view.untyped_storage().data_ptr())) is None or not view.dim():
            return None
        whole = known[1]
        channels = (
            whole.spread(torch.arange(len(whole.scales), dtype=torch.int32)).expand_as(whole.integers).contiguous()
        )
        integers, channels = (
            x.as_strided(view.shape, view.stride(), view.storage_offset()) for x in (whole.integers, channels)
        )
        is_uniform = all(bool((x == x[0]).all()) for x in (whole.scales, whole.zero_points))
        for at in range(view.dim()) if axis is None else [axis]:
            rows = channels.movedim(at, 0).reshape(view.size(at), -1)
            if is_uniform or bool((rows == rows[:, :1]).all()):
                return Weight8(
                    integers.contiguous(), whole.scales[rows[:, 0]], whole.zero_points[rows[:, 0]], at, whole.is_dynamic
                )
        return None

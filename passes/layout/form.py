"""The normal form of a chain, which is the `layout` argument of the op `unjit::layout(self, layout)`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, TypeAlias

import torch
from torch import Tensor

from unjit.passes.layout.steps import Crop, Pad, Step

# (new axis, old axis) for each axis that moves.
Permutation: TypeAlias = tuple[tuple[int, int], ...]

# How the result of the steps lies in memory:
#   view           where it was; the steps are all crops
#   clone          in new memory, in the order of the input; the steps are all crops
#   pad            as F.pad leaves it: channels-last if the input is, and otherwise contiguous
#   contiguous, channels_last
Memory: TypeAlias = Literal["view", "clone", "pad", "contiguous", "channels_last"]


@dataclass(frozen=True)
class Layout:
    """Permute by `before`, apply `steps` with the result in `memory`, crop by `window`, then permute by `after`.

    Most chains need only the steps and one permutation. The other parts preserve strides that later code depends on.
    Axes count from the end, except in a chain of unknown rank whose ops all count from the front.
    """

    rank: int | None = None
    before: Permutation = ()
    steps: tuple[Step, ...] = ()
    memory: Memory = "view"
    window: tuple[Crop, ...] = ()
    after: Permutation = ()
    # The fewest axes to give F.pad for a mode other than constant. None if F.pad cannot be used for such a mode: it
    # refuses empty tensors, and reordering the steps may produce one where the source did not.
    pad_axes: int | None = None

    @property
    def copies(self) -> bool:
        return self.memory != "view"

    @property
    def does_nothing(self) -> bool:
        return not (self.before or self.steps or self.copies or self.window or self.after)

    @property
    def memory_format(self) -> torch.memory_format | None:
        """The result's memory format, or None if that depends on the input."""
        if self.memory == "channels_last":
            return torch.channels_last if self.rank == 4 else torch.channels_last_3d
        is_contiguous = self.memory == "contiguous" or (self.memory == "pad" and self.rank not in (None, 4, 5))
        return torch.contiguous_format if is_contiguous else None

    def apply(self, x: Tensor) -> Tensor:
        """A slow reference implementation, which defines what the op computes."""
        x = source = _permute(x, self.before)
        for step in self.steps:
            x = _crop(x, step) if isinstance(step, Crop) else _pad(x, step)
        if self.memory == "clone":
            x = x.clone()
        elif self.copies:
            x = x.clone(memory_format=self.memory_format or torch._prims_common.suggest_memory_format(source))
        for crop in self.window:
            x = _crop(x, crop)
        return _permute(x, self.after)


def _permute(x: Tensor, permutation: Permutation) -> Tensor:
    return x.movedim([old for _, old in permutation], [new for new, _ in permutation]) if permutation else x


def _crop(x: Tensor, crop: Crop) -> Tensor:
    cropped: Tensor = torch.ops.aten.slice(x, crop.axis, crop.start, crop.stop, crop.step)
    return cropped


def _pad(x: Tensor, pad: Pad) -> Tensor:
    if pad.mode == "constant":
        return torch.constant_pad_nd(x, (0, 0) * (-pad.axis - 1) + (pad.before, pad.after), pad.fill)
    size = x.size(pad.axis)
    before, after = (min(n, size) if pad.mode == "symmetric" else n for n in (pad.before, pad.after))
    place = torch.arange(-before, size + after)
    if pad.mode == "replicate":
        place = place.clamp(0, size - 1)
    elif pad.mode == "circular":
        place = place % size
    else:
        repeats_edge = int(pad.mode == "symmetric")
        place = torch.where(place < 0, -place - repeats_edge, place)
        place = torch.where(place >= size, 2 * size - 2 + repeats_edge - place, place)
    return x.index_select(pad.axis, place)

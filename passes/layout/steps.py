"""Crops and pads along one axis, and the rules that merge two of them. Each rule holds at every size."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal, TypeAlias

from unjit.passes.ir import identity

Mode: TypeAlias = Literal["constant", "reflect", "replicate", "circular", "symmetric"]

_LARGEST = 2**63 - 1


@dataclass(frozen=True)
class Crop:
    """`start:stop:step`, with Python's clamping."""

    axis: int
    start: int = 0
    stop: int | None = None
    step: int = 1

    @property
    def does_nothing(self) -> bool:
        return (self.start, self.stop, self.step) == (0, None, 1)


@dataclass(frozen=True)
class Pad:
    """The amounts are never negative. A symmetric pad, which is made of slices, mirrors at most the whole axis."""

    axis: int
    before: int
    after: int
    mode: Mode = "constant"
    fill: float = 0.0

    @property
    def does_nothing(self) -> bool:
        return not self.before and not self.after

    def is_like(self, other: Pad) -> bool:
        return (self.mode, identity(self.fill)) == (other.mode, identity(other.fill))


Step: TypeAlias = Crop | Pad


def commute(first: Step, second: Step) -> bool:
    """Whether two steps can swap.

    They need different axes, and two constant pads need the same fill for the corners.
    """
    if first.axis == second.axis:
        return False
    if isinstance(first, Pad) and isinstance(second, Pad) and first.mode == second.mode == "constant":
        return first.is_like(second)
    return True


def append(steps: list[Step], new: Step) -> None:
    """Add a step, and merge it with the earlier steps on its axis where a rule allows."""
    for index in reversed(range(len(steps))):
        if new.does_nothing:
            return
        earlier = steps[index]
        if commute(earlier, new):
            continue
        if earlier.axis != new.axis:
            break
        if isinstance(earlier, Pad) and isinstance(new, Crop):
            steps[index], new = trim(earlier, new)
            if not steps[index].does_nothing:
                break
            del steps[index]
        elif isinstance(earlier, Crop) and isinstance(new, Crop) and (crop := merge_crops(earlier, new)):
            steps[index] = crop
            return
        elif isinstance(earlier, Pad) and isinstance(new, Pad) and (pad := merge_pads(earlier, new)):
            steps[index] = pad
            return
        else:
            break
    if not new.does_nothing:
        steps.append(new)


def merge_crops(first: Crop, second: Crop) -> Crop | None:
    """One crop that does both, or None if their bounds count from different ends, as in `x[1:][-3:]`."""
    start: int | None = None
    stop = first.stop
    ends_from_the_back = stop is None or stop < 0
    if second.start == 0 or (second.start > 0 and first.start >= 0):
        start = first.start + second.start * first.step
    elif second.start < 0 and first.start <= 0 and first.step == 1 and ends_from_the_back:
        start = second.start + (stop or 0)
        start = max(start, first.start) if first.start else start
    if start is None:
        return None
    if second.stop is not None and second.stop < 0:
        if not ends_from_the_back:
            return None
        stop = (stop or 0) + second.stop * first.step
    elif second.stop is not None:
        if first.start < 0 or (stop is not None and stop < 0):
            return None
        limit = first.start + second.stop * first.step
        stop = limit if stop is None else min(stop, limit)
    step = first.step * second.step
    return Crop(first.axis, start, stop, step) if max(abs(start), abs(stop or 0), step) < _LARGEST else None


def merge_pads(first: Pad, second: Pad) -> Pad | None:
    """One pad that does both, or None. The first must make a border of one value, which the second only widens."""
    if first.mode not in ("constant", "replicate"):
        return None
    sides = ((first.before, second.before), (first.after, second.after))
    depths = [(border + (first.mode == "replicate"), added) for border, added in sides if added]
    match second.mode:
        case "constant":
            only_grows = first.is_like(second)
        case "replicate":
            only_grows = all(depth > 0 for depth, _ in depths)
        case "reflect":
            only_grows = all(depth > added for depth, added in depths)
        case "symmetric":
            only_grows = all(depth >= added for depth, added in depths)
        case _:
            only_grows = False
    return replace(first, before=first.before + second.before, after=first.after + second.after) if only_grows else None


def trim(pad: Pad, crop: Crop) -> tuple[Pad, Crop]:
    """Cancel a crop against the padding that it removes. Return the smaller pad and the rest of the crop."""
    if pad.mode == "symmetric":
        return pad, crop
    start, stop = crop.start, crop.stop
    front = min(start, pad.before) if start > 0 else 0
    back = min(-stop, pad.after) if stop is not None and stop < 0 else 0
    if start < 0 and start + back >= 0:
        return pad, crop
    start += back if start < 0 else -front
    if stop is not None:
        stop = (stop + back or None) if stop < 0 else max(stop - front, 0)
    return replace(pad, before=pad.before - front, after=pad.after - back), replace(crop, start=start, stop=stop)

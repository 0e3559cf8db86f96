"""Group steps by what one pad op of a back end can do at once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from unjit.passes.layout.steps import Crop, Pad, Step, commute

Stage: TypeAlias = list[Step]  # pads of one mode and fill on different axes, or a single crop


def in_stages(steps: Sequence[Step]) -> tuple[list[Crop], list[Stage]]:
    """The crops that can come before all pads, and the stages that follow. Each step goes as early as it can."""
    crops: list[Crop] = []
    stages: list[Stage] = []
    for step in steps:
        earliest = len(stages)
        while earliest and all(commute(other, step) for other in stages[earliest - 1]):
            earliest -= 1
        if isinstance(step, Crop):
            if earliest:
                stages.insert(earliest, [step])
            else:
                crops.append(step)
            continue
        like = (stage for stage in stages[earliest:] if isinstance(stage[0], Pad) and stage[0].is_like(step))
        if stage := next(like, None):
            stage.append(step)
        else:
            stages.append([step])
    return crops, stages


def amounts_of(stage: Stage) -> tuple[int, ...]:
    """The stage's amounts as F.pad takes them: before and after for each axis, starting with the last axis."""
    pads = {step.axis: (step.before, step.after) for step in stage if isinstance(step, Pad)}
    return tuple(amount for axis in range(-1, min(pads) - 1, -1) for amount in pads.get(axis, (0, 0)))

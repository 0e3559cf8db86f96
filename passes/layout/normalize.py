"""From a sequence of moves to their normal form."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from unjit.passes.analysis.strides import Demand
from unjit.passes.layout.form import Layout, Memory, Permutation
from unjit.passes.layout.moves import Move
from unjit.passes.layout.steps import Crop, Pad, Step, append

_Frame = dict[int, int]  # for each axis that has moved, the axis of the chain's input that it is
_Step = TypeVar("_Step", bound=Step)


def normalize(moves: Sequence[Move], rank: int | None, demand: Demand) -> Layout:
    """A layout that gives the same values as the moves, and the same strides if `demand` requires that."""
    copies = [index for index, move in enumerate(moves) if move.memory != "view"]
    pads = [index for index in copies if moves[index].memory != "clone"]
    frames = _frames(moves)
    placed = [[replace(step, axis=frame.get(step.axis, step.axis)) for step in move.steps] for move, frame in
              zip(moves, frames, strict=True)]  # fmt: skip
    if not copies:
        return Layout(rank, steps=tuple(_merged(placed)), after=_between({}, frames[-1]))

    # The last pad decides the order of the axes in memory. If strides do not matter, one permutation is enough.
    frame = frames[(pads or copies)[-1]]
    mirrors = [index for index in pads if moves[index].pad_axes]
    if demand < Demand.OBSERVED and frame and not (mirrors and len(pads) == 1):
        frame = frames[-1]

    ends_dense = not any(move.steps for move in moves[copies[-1] + 1 :])
    cut = copies[-1] + 1 if demand is Demand.OBSERVED else len(moves)
    steps, window = _merged(placed[:cut]), _merged(placed[cut:])
    if demand is Demand.NONE or (demand is Demand.RETURNED and not ends_dense):
        while any(isinstance(step, Pad) for step in steps) and isinstance(steps[-1], Crop):
            window.insert(0, steps.pop())

    memory: Memory = "clone" if not pads else "pad"
    if any(moves[index].memory == "contiguous" and frames[index] == frames[pads[-1]] for index in pads):
        memory = "contiguous"
    if demand < Demand.OBSERVED and pads and not any(isinstance(step, Pad) for step in steps):
        memory = "contiguous" if frame and demand is Demand.RETURNED else "clone"

    keeps_order = all(frames[index] == frame for index in mirrors) and not _crops_pass_a_mirror(moves, placed, window)
    return Layout(
        rank,
        before=_between({}, frame),
        steps=_seen_from(frame, steps),
        memory=memory,
        window=tuple(step for step in _seen_from(frame, window) if isinstance(step, Crop)),
        after=_between(frame, frames[-1]),
        pad_axes=max((moves[index].pad_axes or 0 for index in mirrors), default=0) if keeps_order else None,
    )


def _frames(moves: Sequence[Move]) -> list[_Frame]:
    """The frame after each move."""
    frames: list[_Frame] = []
    frame: _Frame = {}
    for move in moves:
        if move.permutation:
            moved = frame | {new: frame.get(old, old) for new, old in move.permutation}
            frame = {new: old for new, old in moved.items() if new != old}
        frames.append(frame)
    return frames


def _between(first: _Frame, second: _Frame) -> Permutation:
    places = {source: axis for axis, source in first.items()}
    pairs = ((axis, places.get(source := second.get(axis, axis), source)) for axis in sorted({*first, *second}))
    return tuple((new, old) for new, old in pairs if new != old)


def _seen_from(frame: _Frame, steps: Iterable[_Step]) -> tuple[_Step, ...]:
    places = {source: axis for axis, source in frame.items()}
    return tuple(replace(step, axis=places.get(step.axis, step.axis)) for step in steps)


def _merged(groups: Iterable[list[Step]]) -> list[Step]:
    steps: list[Step] = []
    for group in groups:
        for step in group:
            append(steps, step)
    return steps


def _crops_pass_a_mirror(moves: Sequence[Move], groups: list[list[Step]], window: list[Step]) -> bool:
    """Whether a crop may have moved in front of a non-constant pad, which could then get an empty tensor."""
    mirrored: set[int] | None = None
    for move, group in zip(moves, groups, strict=True):
        if move.pad_axes:
            grown = {step.axis for step in group if isinstance(step, Pad)}
            mirrored = grown if mirrored is None else mirrored & grown
        crops = [step for step in group if isinstance(step, Crop) and step not in window]
        if mirrored is not None and any(crop.axis not in mirrored for crop in crops):
            return True
    return False

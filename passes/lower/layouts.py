"""A chain of pads, crops and transposes that the passes have composed, in the small op set."""

from __future__ import annotations

from collections.abc import Sequence

from unjit.passes.layout.form import Layout, Permutation
from unjit.passes.layout.stages import in_stages
from unjit.passes.layout.steps import Crop, Pad
from unjit.passes.ops.layout import require_room
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def lowered(layout: Layout, x: Node) -> Node:
    crops, stages = in_stages(layout.steps)
    x = _permuted(x, layout.before)
    groups: list[Sequence[Crop | Pad]] = [*([crop] for crop in crops), *stages, *([crop] for crop in layout.window)]
    for stage in groups:
        if isinstance(first := stage[0], Crop):
            x = make.narrow(x, first.axis % x.rank, first.start, first.stop, first.step)
        else:
            x = _padded(x, [step for step in stage if isinstance(step, Pad)])
    return _permuted(x, layout.after)


def _permuted(x: Node, permutation: Permutation) -> Node:
    sources = {new % x.rank: old % x.rank for new, old in permutation}
    return make.transpose(x, [sources.get(axis, axis) for axis in range(x.rank)])


def _padded(x: Node, pads: Sequence[Pad]) -> Node:
    amounts = {pad.axis % x.rank: (pad.before, pad.after) for pad in pads}
    if pads[0].mode != "symmetric":
        for axis, pair in amounts.items():
            require_room(x.shape[axis], pair, pads[0].mode)
        return make.pad(x, [amounts.get(axis, (0, 0)) for axis in range(x.rank)], pads[0].mode, pads[0].fill)
    for axis, (before, after) in amounts.items():
        front, back = make.narrow(x, axis, 0, before), make.narrow(x, axis, -after, None if after else 0)
        x = make.concat([make.flip(front, axis), x, make.flip(back, axis)], axis)
    return x

"""Turn the passes' own ops (layouts and checks) into ops that can be written in Python."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from unjit.passes.analysis.effects import GUARD, LAYOUT, SMALL
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Op
from unjit.passes.ir.schemas import make_op
from unjit.passes.layout.form import Layout, Permutation
from unjit.passes.layout.stages import Stage, amounts_of, in_stages
from unjit.passes.layout.steps import Crop, Pad

# The helper for a check, by the first of these arguments that it has.
_CHECKS = {"size": "within_float32", "tensors": "require_tensors", "dtype": "require_tensor", "shape": "require_shape"}


def spell_layouts(method: Method, context: Context) -> int:
    ops = list(method.walk(LAYOUT, GUARD, SMALL))
    for op in ops:
        if op.kind == LAYOUT:
            op.replace_with(_Spelling(op, context).result())
        else:
            op.callee = context.helper(next(helper for key, helper in _CHECKS.items() if key in op.args))
            op.become("prim::CallPython", op.args)
    return len(ops)


class _Spelling:
    """Expands one layout op into plain ops, which are inserted before it."""

    def __init__(self, op: Op, context: Context) -> None:
        self.op, self.context = op, context
        self.layout: Layout = op.args["layout"]
        self.x: Arg = op.args["self"]

    def result(self) -> Arg:
        layout = self.layout
        crops, stages = in_stages(layout.steps)
        self.permute(layout.before)
        self.crop(crops)
        if stages:
            self.pad(stages)
        elif layout.memory == "pad" and layout.memory_format is None:
            # `cat` is the only other copy that picks a memory format as a pad does.
            self.add(make_op("aten::cat", (self.x,)))
        elif layout.copies:
            self.add(make_op("aten::clone", self.x, memory_format=layout.memory_format))
        self.crop(layout.window)
        self.permute(layout.after)
        return self.x

    def add(self, op: Op) -> None:
        self.x = op.insert_before(self.op).result
        self.x.rank = self.layout.rank

    def permute(self, permutation: Permutation) -> None:
        rank = self.layout.rank
        if len(permutation) == 2:
            first, second = sorted(permutation[0])
            axes = (first, second) if first == -2 and rank != 2 else (self.axis(first), self.axis(second))
            self.add(make_op("aten::transpose.int", self.x, *axes))
        elif permutation and rank is None:
            places, sources = zip(*permutation, strict=True)
            self.add(make_op("aten::movedim.intlist", self.x, sources, places))
        elif permutation and rank is not None:
            order = tuple(dict(permutation).get(axis, axis) + rank for axis in range(-rank, 0))
            self.add(make_op("aten::permute", self.x, order))

    def axis(self, axis: int) -> int:
        return axis + (self.layout.rank or 0)

    def crop(self, crops: Sequence[Crop]) -> None:
        """The first crop of each axis, then the second of each, so that each round is one index expression."""
        rounds = [sum(earlier.axis == crop.axis for earlier in crops[:index]) for index, crop in enumerate(crops)]
        for _, crop in sorted(zip(rounds, crops, strict=True), key=lambda pair: (pair[0], pair[1].axis)):
            bounds = crop.start or None, crop.stop, crop.step
            self.add(make_op("aten::slice.Tensor", self.x, self.axis(crop.axis), *bounds))

    def pad(self, stages: list[Stage]) -> None:
        layout = self.layout
        modes = {step.mode if isinstance(step, Pad) else "crop" for stage in stages for step in stage}
        # F.pad leaves a tensor contiguous at most ranks and after a circular pad, and otherwise follows its input.
        is_free = layout.rank not in (None, 4, 5)
        wanted = None if is_free else layout.memory_format
        steps = [self.torch_step(stage) for stage in stages]
        if None not in steps and (
            wanted is torch.contiguous_format if "circular" in modes and not is_free else not wanted
        ):
            (amounts, how), *more = filter(None, steps)
            if more or (isinstance(how, str) and layout.pad_axes is None):
                self.add(self.context.call_of_helper("pad_chain", {"x": self.x, "steps": tuple(steps)}))
            elif isinstance(how, str):
                self.add(make_op("aten::pad", self.x, amounts, how))
            else:
                self.add(make_op("aten::pad", self.x, amounts, value=None if repr(how) == "0.0" else how))
            return
        args = {"x": self.x, "steps": tuple(map(_general_step, stages))}
        self.add(self.context.call_of_helper("pad_and_crop", args | ({"memory_format": wanted} if wanted else {})))
        if isinstance(stages[-1][0], Crop) and not wanted:
            self.add(make_op("aten::clone", self.x))

    def torch_step(self, stage: Stage) -> tuple[tuple[int, ...], str | float] | None:
        """The stage as arguments for F.pad, or None. Non-constant modes need one or two unpadded leading axes."""
        first, rank = stage[0], self.layout.rank
        if isinstance(first, Crop) or first.mode == "symmetric":
            return None
        amounts = amounts_of(stage)
        if first.mode == "constant":
            return amounts, first.fill
        axes = max(len(amounts) // 2, rank - 2) if rank else self.layout.pad_axes
        if axes is None or axes > 3 or axes == rank:
            return None
        return amounts + (0,) * (2 * axes - len(amounts)), first.mode


def _general_step(stage: Stage) -> tuple[tuple[int | None, ...], str | float]:
    first = stage[0]
    if isinstance(first, Crop):
        return (first.axis, first.start, first.stop, first.step), "crop"
    return amounts_of(stage), first.fill if first.mode == "constant" else first.mode

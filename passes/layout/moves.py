"""Read an op as a pad, a crop or a transpose with literal arguments."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TypeGuard

from unjit.passes.analysis.effects import LAYOUT
from unjit.passes.ir import Arg, Op, is_literal
from unjit.passes.layout.form import Layout, Memory, Permutation
from unjit.passes.layout.steps import Crop, Pad, Step

_SWAPS = {
    "aten::transpose.int": ("dim0", "dim1"),
    "aten::swapdims": ("dim0", "dim1"),
    "aten::swapaxes": ("axis0", "axis1"),
}
_MOVES = ("aten::movedim.int", "aten::movedim.intlist", "aten::moveaxis.int", "aten::moveaxis.intlist")
_REVERSALS = ("aten::t", "aten::numpy_T", "aten::numpy_T.a")
_MATRIX_TRANSPOSES = ("aten::mT", "aten::mT.a")

TRANSPOSES = frozenset({*_SWAPS, *_MOVES, *_REVERSALS, *_MATRIX_TRANSPOSES, "aten::permute"})
KINDS = TRANSPOSES | {"aten::slice.Tensor", "aten::narrow", "aten::pad", LAYOUT}


@dataclass(frozen=True)
class Move:
    """One op of a chain: either a permutation, or steps into `memory`."""

    permutation: Permutation = ()
    steps: tuple[Step, ...] = ()
    memory: Memory = "view"
    pad_axes: int | None = None  # for a non-constant pad, how many axes its amounts cover

    @property
    def axes(self) -> list[int]:
        return [*(axis for axis, _ in self.permutation), *(step.axis for step in self.steps)]


def is_move(op: Op | None) -> TypeGuard[Op]:
    """Whether the op could be part of a chain. The pad inside a convolution layer belongs to that layer."""
    if op is None or op.kind not in KINDS or (op.layer and "Pad" not in op.layer.short_class_name):
        return False
    return all(is_literal(arg) for name, arg in op.args.items() if name != "self")


def read_move(op: Op, rank: int | None) -> Move | None:
    """The op as a `Move`. None if it needs a rank that is unknown, or has invalid arguments and must still raise."""
    args = op.args
    if op.kind == LAYOUT:
        layout: Layout = args["layout"]
        is_plain = not (layout.before or layout.window or layout.after) and layout.memory == "pad"
        is_plain = is_plain and all(isinstance(step, Pad) and step.mode == "symmetric" for step in layout.steps)
        return _counted_from_end(Move(steps=layout.steps, memory="pad"), rank) if is_plain else None
    if op.kind == "aten::pad":
        return _counted_from_end(_read_pad(args["pad"], args["mode"], args["value"]), rank)
    if op.kind == "aten::slice.Tensor":
        crop = Crop(args["dim"], args["start"] or 0, args["end"], args["step"])
        return _counted_from_end(Move(steps=(crop,)), rank) if crop.step > 0 else None
    if op.kind == "aten::narrow":
        start, stop = args["start"], args["start"] + args["length"]
        crop = Crop(args["dim"], start, None if start < 0 == stop else stop)
        return _counted_from_end(Move(steps=(crop,)), rank) if start <= stop and not start < 0 < stop else None
    return _read_transpose(op, rank)


def _counted_from_end(move: Move | None, rank: int | None) -> Move | None:
    if move is None or rank is None:
        return move
    if not all(-rank <= axis < rank for axis in move.axes):
        return None
    steps = tuple(replace(step, axis=step.axis % rank - rank) for step in move.steps)
    permutation = tuple((new % rank - rank, old % rank - rank) for new, old in move.permutation)
    return Move(tuple(pair for pair in permutation if pair[0] != pair[1]), steps, move.memory, move.pad_axes)


def _read_pad(amounts: tuple[int, ...], mode: Arg, fill: float | None) -> Move | None:
    if len(amounts) % 2 or mode not in ("constant", "reflect", "replicate", "circular"):
        return None
    steps: list[Step] = []
    for index, (before, after) in enumerate(zip(amounts[::2], amounts[1::2], strict=True)):
        crop = Crop(-1 - index, max(-before, 0), after if after < 0 else None)
        pad = Pad(-1 - index, max(before, 0), max(after, 0), mode, 0.0 if fill is None else fill)
        # Reflect and replicate read the whole input, including the part that a negative amount crops.
        steps += (pad, crop) if mode in ("reflect", "replicate") else (crop, pad)
    kept = tuple(step for step in steps if not step.does_nothing)
    if mode == "constant":
        return Move(steps=kept, memory="pad" if any(amount > 0 for amount in amounts) else "clone")
    return Move(steps=kept, memory="contiguous" if mode == "circular" else "pad", pad_axes=len(amounts) // 2)


def _read_transpose(op: Op, rank: int | None) -> Move | None:
    args = op.args
    if op.kind in _SWAPS or op.kind in _MATRIX_TRANSPOSES:
        first, second = (args[name] for name in _SWAPS[op.kind]) if op.kind in _SWAPS else (-2, -1)
        return _counted_from_end(Move(((first, second), (second, first))), rank)
    if rank is None:
        return None
    if op.kind in _MOVES:
        sources, places = (arg if type(arg) is tuple else (arg,) for arg in (args["source"], args["destination"]))
        if len(sources) != len(places) or not all(-rank <= axis < rank for axis in (*sources, *places)):
            return None
        placed = {place % rank: source % rank for source, place in zip(sources, places, strict=True)}
        others = (axis for axis in range(rank) if axis not in placed.values())
        order = [placed[axis] if axis in placed else next(others) for axis in range(rank)]
    else:
        order = list(reversed(range(rank))) if op.kind in _REVERSALS else list(args["dims"])
    if sorted(axis + rank if axis < 0 else axis for axis in order) != list(range(rank)):
        return None
    return _counted_from_end(Move(tuple(enumerate(order))), rank)

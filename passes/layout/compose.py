"""Merge each chain of pads, crops and transposes into a single op.

    before:  F.pad(F.pad(x, (1, 1)).transpose(0, 1), (2, 2))[1:].t()
    after:   F.pad(x, (0, 1, 2, 2))

A chain ends at a value with a second reader, and at an op whose amounts are computed at run time.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from unjit.passes.analysis.effects import LAYOUT
from unjit.passes.analysis.strides import IMAGE_RANKS, Demand, Demands
from unjit.passes.context import Context
from unjit.passes.ir import Method, Op
from unjit.passes.layout.form import Layout
from unjit.passes.layout.moves import KINDS, Move, is_move, read_move
from unjit.passes.layout.normalize import normalize
from unjit.passes.layout.steps import Crop, Pad, Step, append

_Chain = list[tuple[Op, Move]]


def compose_layout(method: Method, context: Context) -> int:
    demands = Demands(method, context)
    taken: set[Op] = set()
    runs = [list(_run_from(op, taken)) for op in method.walk(*KINDS) if op not in taken and is_move(op)]
    composed = 0
    for run in runs:
        if len(run) == 1 and not _is_whole_slice(run[0]):
            continue
        if context.effects.is_reshaped((run[0].args["self"], *(op.result for op in run))):
            continue
        rank = _rank_of(run, context) if len(run) > 1 else None
        is_image = not IMAGE_RANKS.isdisjoint(context.shapes.ranks(run[0].args["self"]) if rank is None else [rank])
        minds_format = is_image and demands.of(run[-1].result) is Demand.OBSERVED
        for chain in filter(None, list(_chains_in(run, rank, minds_format))):
            composed += _compose(chain, rank, demands, context)
    return composed


def _run_from(op: Op, taken: set[Op]) -> Iterator[Op]:
    while True:
        taken.add(op)
        yield op
        following = op.result.only_user
        if not is_move(following) or following.block is not op.block:
            return
        op = following


def _is_whole_slice(op: Op) -> bool:
    return (
        op.kind == "aten::slice.Tensor" and Crop(0, op.args["start"] or 0, op.args["end"], op.args["step"]).does_nothing
    )


def _rank_of(run: list[Op], context: Context) -> int | None:
    for op in run:
        if op.kind == "aten::permute":
            return len(op.args["dims"])
    return context.shapes.rank(run[0].args["self"])


def _chains_in(run: list[Op], rank: int | None, minds_format: bool) -> Iterator[_Chain]:
    """Split the run into chains that can each become one `Layout`.

    Whether a pad's result is channels-last depends on the sizes of its input. So if the memory format matters, a chain
    ends before a pad whose input was permuted since the last copy, or cropped by more than its padding.
    """
    chain = _Growing()
    for op in run:
        move = read_move(op, rank)
        ends = {axis < 0 for axis in move.axes} if move and not _is_whole_slice(op) else set()
        if move is None or not chain.take(op, move, ends, minds_format):
            yield chain.links
            chain = _Growing()
            if move is not None and not chain.take(op, move, ends, minds_format):
                chain = _Growing()
    yield chain.links


@dataclass
class _Growing:
    links: _Chain = field(default_factory=list)
    # Whether axes count from the back; without a known rank, the two ways cannot be mixed.
    ends: set[bool] = field(default_factory=set)
    has_copied: bool = False
    has_permuted: bool = False  # since the first copy
    steps: list[Step] = field(default_factory=list)  # from the first copy on

    def take(self, op: Op, move: Move, ends: set[bool], minds_format: bool) -> bool:
        """Add the op to the chain if it fits. After a result of False, only `links` is still valid."""
        copies = move.memory != "view"
        if minds_format and (copies or self.has_copied):
            for step in move.steps:
                append(self.steps, step)
            self.has_permuted |= bool(move.permutation)
            pads = copies and (self.has_copied or move.memory != "clone")
            if pads and (self.has_permuted or any(isinstance(step, Crop) for step in self.steps)):
                return False
        if len(self.ends | ends) > 1:
            return False
        self.links.append((op, move))
        self.ends |= ends
        self.has_copied |= copies
        return True


def _compose(chain: _Chain, rank: int | None, demands: Demands, context: Context) -> int:
    first, last = chain[0][0], chain[-1][0]
    source, demand = first.args["self"], demands.of(last.result)
    layout = normalize([move for _, move in chain], rank, demand)
    if layout.memory == "clone" and demands.may_skip_copy(last.result, source, first):
        layout = replace(layout, memory="view")
    if len(chain) == 1 and not layout.does_nothing:
        return 0
    if demand is Demand.RETURNED:
        layout = _with_format_of_result(layout, chain, context)

    # Read the input at the position of the first copy, since later ops may write to the input.
    anchor = next((op for op, move in chain if move.memory != "view"), last)
    if not layout.copies:
        context.effects.join(source, last.result)
    if layout.does_nothing:
        last.result.replace_with(source)
    else:
        composed = Op(LAYOUT, {"self": source, "layout": layout}).insert_before(anchor)
        context.shapes.inherit(composed.result, last.result)
        context.effects.join(composed.result, last.result)
        last.result.replace_with(composed.result)
    for op, _ in reversed(chain):
        op.erase()
    return 1


def _with_format_of_result(layout: Layout, chain: _Chain, context: Context) -> Layout:
    """If a transpose between pads changed the memory format, return the format that was seen on the example."""
    kinds_of_pad = {(step.mode, step.fill) for step in layout.steps if isinstance(step, Pad)}
    if layout.rank not in (4, 5) or layout.after or len(kinds_of_pad) < 2:
        return layout
    seen = context.shapes.observed(chain[-1][0].result)
    if seen is None or not any(move.permutation for _, move in chain):
        return layout
    if seen.is_contiguous():
        return replace(layout, memory="contiguous")
    return replace(layout, memory="channels_last") if seen.is_channels_last() else layout

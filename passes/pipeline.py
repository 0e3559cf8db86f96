"""The passes, in their order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from passes.context import Context, Pass
from passes.drop_copies import drop_copies
from passes.drop_dead_ops import drop_dead_ops
from passes.fast.activate_in_place import activate_in_place
from passes.fast.drop_dropouts import drop_dropouts
from passes.fast.drop_idle_layers import drop_idle_layers
from passes.fast.fold_batch_norm import fold_batch_norm
from passes.fast.fold_pads import fold_pads
from passes.fast.fuse_activations import fuse_activations
from passes.fast.fuse_attention import fuse_attention
from passes.fast.fuse_norms import fuse_norms
from passes.fast.fuse_shuffles import fuse_shuffles
from passes.fast.transpose_weights import transpose_weights
from passes.fast.use_channels_last import use_channels_last
from passes.fix_sizes import fix_sizes
from passes.fold_constants import fold_constants
from passes.fold_tensors import fold_tensors
from passes.inline_calls import inline_calls
from passes.ir import Program
from passes.layout.cancel import cancel_transposes
from passes.layout.compose import compose_layout
from passes.layout.symmetric import recognize_symmetric_pads
from passes.merge_duplicates import merge_duplicates
from passes.merge_reshapes import merge_reshapes
from passes.recover_scalars import recover_scalars
from passes.simplify_sizes import simplify_sizes

Level = Literal["none", "exact", "fast"]

_CLEAN: tuple[Pass, ...] = (
    fold_constants,  # first, so that amounts and bounds are literals
    drop_copies,
    merge_duplicates,
    simplify_sizes,  # after merging, so that it knows two reads of one size as one
    drop_dead_ops,  # a dead reader would end a chain
    fold_tensors,
    merge_reshapes,
)
_LAYOUT: tuple[Pass, ...] = (
    recognize_symmetric_pads,
    cancel_transposes,
    compose_layout,  # late: the others match plain pads and transposes
    drop_dead_ops,
)
_FUSE: tuple[Pass, ...] = (
    fold_batch_norm,
    fold_pads,
    fuse_attention,
    fuse_norms,
    fuse_activations,
    fuse_shuffles,
    drop_dead_ops,
    activate_in_place,  # after fusing, which makes activations
)
LEVELS: dict[Level, tuple[Pass, ...]] = {
    "none": (),
    "exact": (*_CLEAN, *_LAYOUT),
    "fast": (drop_dropouts, *_CLEAN, *_FUSE, *_LAYOUT, use_channels_last, transpose_weights, drop_idle_layers),
}


@dataclass(frozen=True)
class Outcome:
    ops_before: int
    ops_after: int
    passes: dict[str, int]  # rewrites by pass, for those that changed something


def optimize(
    program: Program,
    *,
    level: Level,
    examples: Sequence[tuple[Any, ...]] = (),
    flat: bool = False,
    static: bool = False,
    fixed_forms: bool = False,
    skip: Collection[str] = (),
) -> Outcome:
    """Rewrite the program in place. `examples` are calls of `forward`, and `skip` names passes to leave out.

    With `fixed_forms` the result holds only at the ranks and dtypes of the examples, and the caller sees to that.
    """
    before = count_ops(program)
    context = Context(
        program, examples, given="sizes" if static else "forms" if fixed_forms else "nothing", fast=level == "fast"
    )
    rewrites: Counter[str] = Counter()
    for rewrite in (*[inline_calls] * flat, recover_scalars, *[fix_sizes] * static, *LEVELS[level]):
        if rewrite.__name__ not in skip and (count := run_pass(rewrite, context)):
            rewrites[rewrite.__name__] += count
    context.shapes.mark_ranks()
    return Outcome(before, count_ops(program), dict(rewrites))


def run_pass(rewrite: Pass, context: Context) -> int:
    """Run the pass on every method, and return the number of its rewrites."""
    count = 0
    for method in context.program.methods():
        try:
            count += rewrite(method, context)
        except Exception as error:
            error.add_note(f"in the pass {rewrite.__name__}, on {method!r}")
            raise
    if count:
        context.refresh()
    return count


def count_ops(program: Program) -> int:
    return sum(1 for method in program.methods() for _ in method.walk())

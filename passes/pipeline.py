"""The passes, in their order."""

from __future__ import annotations

import inspect
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

from unjit.passes.context import Context, Pass
from unjit.passes.exact.drop_copies import drop_copies
from unjit.passes.exact.drop_dead_ops import drop_dead_ops
from unjit.passes.exact.fix_sizes import fix_sizes
from unjit.passes.exact.fold_constants import fold_constants
from unjit.passes.exact.fold_tensors import fold_tensors
from unjit.passes.exact.inline_calls import inline_calls
from unjit.passes.exact.merge_duplicates import merge_duplicates
from unjit.passes.exact.merge_reshapes import merge_reshapes
from unjit.passes.exact.recover_scalars import recover_scalars
from unjit.passes.exact.simplify_sizes import simplify_sizes
from unjit.passes.fast.activate_in_place import activate_in_place
from unjit.passes.fast.drop_dropouts import drop_dropouts
from unjit.passes.fast.drop_idle_layers import drop_idle_layers
from unjit.passes.fast.fold_batch_norm import fold_batch_norm
from unjit.passes.fast.fold_pads import fold_pads
from unjit.passes.fast.fuse_activations import fuse_activations
from unjit.passes.fast.fuse_attention import fuse_attention
from unjit.passes.fast.fuse_norms import fuse_norms
from unjit.passes.fast.fuse_shuffles import fuse_shuffles
from unjit.passes.fast.transpose_weights import transpose_weights
from unjit.passes.fast.use_channels_last import use_channels_last
from unjit.passes.ir import Op, Program
from unjit.passes.layout.cancel import cancel_transposes
from unjit.passes.layout.compose import compose_layout
from unjit.passes.layout.symmetric import recognize_symmetric_pads
from unjit.passes.pythonic.control import restore_jumps
from unjit.passes.pythonic.devices import free_devices
from unjit.passes.pythonic.floats import convert_float_arguments, find_float_arguments, refuse_nan, round_factors
from unjit.passes.pythonic.functionals import restore_normalize
from unjit.passes.pythonic.idioms import (
    copy_changed_arguments,
    restore_assigned_numbers,
    restore_divisions,
    restore_tuples_as_lists,
)
from unjit.passes.pythonic.indices import keep_tensor_indices
from unjit.passes.pythonic.integers import wrap_integers
from unjit.passes.pythonic.iteration import restore_counted_loops, restore_iterables
from unjit.passes.pythonic.layers import restore_layers
from unjit.passes.pythonic.layout import spell_layouts
from unjit.passes.pythonic.ranks import keep_spelled_ranks
from unjit.passes.pythonic.rolling import roll_loops
from unjit.passes.pythonic.signatures import tidy_signatures
from unjit.passes.pythonic.tidy import drop_unused_ops, merge_equal_methods, tidy_constants

Level = Literal["none", "exact", "fast"]

_CLEAN: tuple[Pass, ...] = (
    fold_constants,  # first, so that amounts and bounds are literals
    drop_copies,
    merge_duplicates,
    simplify_sizes,  # after merging, so that two reads of the same size are one value
    drop_dead_ops,  # an unused reader would stop the next passes from matching a chain of ops
    fold_tensors,
    merge_reshapes,
)
_COMPOSE: tuple[Pass, ...] = (
    cancel_transposes,
    compose_layout,  # late, because the other passes match only plain pads and transposes
    drop_dead_ops,
)
_LAYOUT: tuple[Pass, ...] = (recognize_symmetric_pads, *_COMPOSE)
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
# For ONNX at the level `exact`. Its kernels are not torch's, so the results cannot be bit-identical anyway, and
# spelled-out ops may be fused. A symmetric pad stays a flip and a concatenation, which need no helper.
_READABLE: tuple[Pass, ...] = (*_CLEAN, fuse_attention, fuse_norms, fuse_activations, drop_dead_ops, *_COMPOSE)
# The fusions that are left out only help torch's own kernels, and the lowering would take them apart again.
_FOR_LOWERING: tuple[Pass, ...] = (
    recover_scalars,
    drop_dropouts,
    *_CLEAN,
    fold_batch_norm,
    fold_pads,
    fuse_norms,
    fuse_activations,
    drop_dead_ops,
    *_LAYOUT,
)
# These passes run at every level. They make the emitted Python compute what TorchScript does.
_PYTHONS_MEANING: tuple[Pass, ...] = (
    restore_counted_loops,  # first, so that loop counters are not taken for integers that may overflow
    wrap_integers,
    find_float_arguments,
    keep_tensor_indices,
    round_factors,
    spell_layouts,
    free_devices,
    refuse_nan,
)
# These passes make the code read like Python. They add ops that the analyses do not know.
_PYTHONS_LOOK: tuple[Pass, ...] = (
    copy_changed_arguments,
    restore_layers,
    keep_spelled_ranks,
    restore_tuples_as_lists,
    restore_divisions,
    restore_assigned_numbers,
    restore_normalize,
    restore_jumps,
    restore_iterables,
    drop_unused_ops,
    convert_float_arguments,
    tidy_signatures,
    tidy_constants,
    merge_equal_methods,
    roll_loops,  # last, because the other passes make the repeated steps identical
)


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

    With `fixed_forms` the result is valid only for the ranks and dtypes of the examples. The caller must enforce that.
    """
    before = count_ops(program)
    context = Context(
        program, examples, given="sizes" if static else "forms" if fixed_forms else "nothing", fast=level == "fast"
    )
    rewrites: Counter[str] = Counter()
    passes = _READABLE if (level, program.source_format) == ("exact", "ONNX") else LEVELS[level]
    for rewrite in (*[inline_calls] * flat, recover_scalars, *[fix_sizes] * static, *passes):
        if rewrite.__name__ not in skip and (count := run_pass(rewrite, context)):
            rewrites[rewrite.__name__] += count
    context.shapes.mark_ranks()
    return Outcome(before, count_ops(program), dict(rewrites))


def prepare_for_lowering(program: Program, examples: Sequence[tuple[Any, ...]], skip: Collection[str] = ()) -> None:
    """Rewrite the program in place. The result holds only at the ranks and dtypes of the examples."""
    context = Context(program, examples, given="forms", fast=True)
    for rewrite in _FOR_LOWERING:
        if rewrite.__name__ not in skip:
            run_pass(rewrite, context)


def make_pythonic(program: Program, helpers: ModuleType) -> set[Op]:
    """Returns the ops that may be neither dropped nor reordered. No other pass can run afterwards."""
    context = Context(program, helpers=helpers)
    for rewrite in _PYTHONS_MEANING:
        run_pass(rewrite, context)
    context.freeze()
    for rewrite in _PYTHONS_LOOK:
        run_pass(rewrite, context)
    return context.effectful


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


def purpose_of(name: str) -> str:
    """The first line of a pass's docstring."""
    known = {each.__name__: each for each in (inline_calls, recover_scalars, fix_sizes, *LEVELS["fast"])}
    return (inspect.getdoc(inspect.getmodule(known[name])) or "").partition("\n")[0] if name in known else ""


def count_ops(program: Program) -> int:
    return sum(1 for method in program.methods() for _ in method.walk())

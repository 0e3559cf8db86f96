"""The passes, in their order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from passes.context import Context, Pass
from passes.drop_dead_ops import drop_dead_ops
from passes.ir import Program

Level = Literal["none", "exact", "fast"]

EXACT: tuple[Pass, ...] = (drop_dead_ops,)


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
    skip: Collection[str] = (),
) -> Outcome:
    """Rewrite the program in place. `examples` are calls of `forward`, and `skip` names passes to leave out."""
    before = count_ops(program)
    context = Context(program, examples, static=static, fast=level == "fast")
    rewrites: Counter[str] = Counter()
    for rewrite in () if level == "none" else EXACT:
        if rewrite.__name__ not in skip and (count := run_pass(rewrite, context)):
            rewrites[rewrite.__name__] += count
    return Outcome(before, count_ops(program), dict(rewrites))


def run_pass(rewrite: Pass, context: Context) -> int:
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

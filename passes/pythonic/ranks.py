"""Keep the proven ranks that change how an op is spelled, as in `n, c = x.shape` and `x[..., 0]`, and forget the rest.

Methods can share a class only if these ranks agree, so a rank that is unknown in one instance is forgotten in all.
"""

from __future__ import annotations

from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Op
from unjit.passes.ir.traits import SPELLED_BY_RANK


@whole_program
def keep_spelled_ranks(context: Context) -> int:
    program, effects = context.program, context.effects
    for method in program.methods():
        ops = list(method.walk())
        blocks = (method.body, *(block for op in ops for block in op.blocks))
        for value in (*(p for block in blocks for p in block.params), *(r for op in ops for r in op.results)):
            is_spelled = any(isinstance(user, Op) and user.kind in SPELLED_BY_RANK for user in value.users)
            if not is_spelled or effects.is_reshaped(value):
                value.rank = None
    for twins in program.twins():
        if any(value.rank is None for value in twins):
            for value in twins:
                value.rank = None
    return 0  # the ops stay as they are

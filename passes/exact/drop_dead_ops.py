"""Drop ops whose results nobody reads.

    before:  unused = x.exp(); return x + 1
    after:   return x + 1

An op with an effect stays, so random numbers are drawn as before and no write is lost.
"""

from unjit.passes.context import Context
from unjit.passes.ir import Method


def drop_dead_ops(method: Method, context: Context) -> int:
    dropped = 0
    for op in reversed(list(method.walk())):
        if not any(result.use_count for result in op.results) and not context.effects.has_effect(op):
            op.erase()
            dropped += 1
    return dropped

"""One rule for each ONNX op, from its node to ops of the IR.

An op that has no rule, or whose rule refuses a node, is translated by its definition in the standard if it has one.
"""

from unjit.converter.sources.onnx.builder import Rule
from unjit.converter.sources.onnx.ops import (
    casts,
    control,
    creation,
    elementwise,
    indexing,
    layers,
    movement,
    recurrent,
    reductions,
    resampling,
    sequences,
    windows,
)

RULES: dict[str, Rule] = {
    **casts.RULES,
    **control.RULES,
    **creation.RULES,
    **elementwise.RULES,
    **indexing.RULES,
    **layers.RULES,
    **movement.RULES,
    **recurrent.RULES,
    **reductions.RULES,
    **resampling.RULES,
    **sequences.RULES,
    **windows.RULES,
}

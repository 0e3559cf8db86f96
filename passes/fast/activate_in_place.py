"""Run activations in place where nothing else needs their input.

    before:  F.relu(self.conv(x))
    after:   F.relu(self.conv(x), inplace=True)

The input must be newly allocated, have no other reader, and not be needed for the gradient of the op that made it.
"""

from unjit.passes.context import Context
from unjit.passes.ir import Method, Value
from unjit.passes.ir.traits import names
from unjit.passes.ops import Trait, has_trait

_ACTIVATIONS = names("relu relu6 leaky_relu hardtanh hardswish hardsigmoid silu mish elu selu celu")


def activate_in_place(method: Method, context: Context) -> int:
    changed = 0
    for op in method.walk(*_ACTIVATIONS):
        x = op.args["self"]
        is_forgotten = (
            isinstance(x, Value) and x.op and has_trait(x.op.kind, Trait.FORGETS_ITS_RESULT, or_its_twin=True)
        )
        if is_forgotten and context.effects.is_temporary(x, op):
            op.become(f"{op.kind}_", op.args)
            changed += 1
    return changed

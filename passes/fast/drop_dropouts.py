"""Drop dropout layers that are switched off, as they are in eval mode.

    before:  self.dropout(self.fc(x))
    after:   self.fc(x)

Each dropout costs a call, and separates ops that other passes could fuse. The module then trains without dropout.
"""

from unjit.passes.context import Context
from unjit.passes.ir import Method, traits


def drop_dropouts(method: Method, context: Context) -> int:
    dropped = 0
    for op in method.walk():
        if traits.base_of(op.kind).removesuffix("_") in traits.DROPOUTS and op.args["train"] is False:
            op.replace_with(next(iter(op.args.values())))
            dropped += 1
    return dropped

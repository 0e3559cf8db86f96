"""Modules that print as an `nn.Sequential`."""

from __future__ import annotations

from unjit.passes.analysis.fingerprint import called_module, is_numbered, is_simple_call
from unjit.passes.ir import Module
from unjit.passes.pythonic.control import RETURN

CONTAINERS = "torch.nn.modules.container."


def is_chain(module: Module) -> bool:
    """Whether it is a `Sequential`: each child runs once, in order, on the result of the one before."""
    forward = module.methods.get("forward")
    is_sequential = module.class_name == f"{CONTAINERS}Sequential" or is_numbered(module)
    if not is_sequential or forward is None or len(module.methods) > 1 or len(forward.body.params) != 1:
        return False
    *calls, last = forward.body.ops
    value = forward.body.params[0]
    for op in calls:
        if not (called_module(op) and is_simple_call(op) and op.operands == [value]):
            return False
        value = op.result
    called = [called_module(op) for op in calls]
    ran = set(called)
    due = [child for child in module.children.values() if child in ran or not is_identity(child)]
    return called == due and last.kind == RETURN and last.args["values"] == (value,)


def is_identity(module: Module) -> bool:
    return module.recipe is not None and module.recipe[0].__name__ == "Identity"

"""Some layers choose their ops by the rank of their input. A trace holds one choice, and runs it at every rank."""

from __future__ import annotations

from dataclasses import replace

import torch

from unjit.passes.analysis.standard_layers import LayerCall
from unjit.passes.context import Context
from unjit.passes.ir import Method, Op, Value


def at_every_rank(op: Op, call: LayerCall, name: str, context: Context) -> LayerCall | None:
    """Adjust the call to match the inlined op at every rank that its input can have. None if that is impossible."""
    if name.startswith("InstanceNorm"):  # the layer would take the batch for the channels
        return None if _may_have(call.inputs[0], int(name[-2]) + 1, context) else call
    is_stateless = name in ("RNN", "LSTM") and call.absorbed
    if is_stateless and _broadcasts_its_state(op, call) and _may_have(call.inputs[0], 2, context):
        # With an explicit zero state, the layer rejects an unbatched sequence instead of giving another result.
        return replace(call, inputs=[call.inputs[0], op.args["hx"]], absorbed=[])
    return call


def holds_at_every_rank(method: Method, call: LayerCall, name: str, context: Context) -> bool:
    """Like `at_every_rank`, for a layer that kept its method. Such a method counts axes from the front."""
    if name.startswith("InstanceNorm") or name in ("RNN", "LSTM"):  # the model is that one layer
        (op,) = (op for op in method.walk() if "input" in op.args)
        return at_every_rank(op, call, name, context) is call
    sizes = [op for op in method.walk("aten::size.int") if op.result.users]
    if name.endswith("Cell"):
        return not sizes or not _may_have(call.inputs[0], 1, context)
    if not sizes or not name.startswith(("Adaptive", "LocalResponseNorm")):
        return True
    rank = call.inputs[0].rank
    if name == "LocalResponseNorm":
        return rank == 1 + max(op.args["dim"] for op in sizes)
    (pool,) = (op for op in method.walk() if "output_size" in op.args)
    pooled = pool.args["output_size"]
    kept = {axis - len(pooled): size for axis, size in enumerate(pooled) if isinstance(size, Value)}
    return all(
        size.op in sizes and size.op.args["dim"] in (axis, rank and rank + axis)
        for axis, size in kept.items()
        if size.op
    )


def _broadcasts_its_state(op: Op, call: LayerCall) -> bool:
    """Whether the op runs on a sequence without a batch axis. The kernel for a plain float32 LSTM does not."""
    is_plain = op.kind == "aten::lstm.input" and "proj_size" not in call.settings
    return not (is_plain and op.args["params"][0].value.dtype == torch.float32)


def _may_have(tensor: Value, rank: int, context: Context) -> bool:
    if (known := getattr(tensor, "rank", None)) is not None:
        return bool(known == rank)
    return rank in context.shapes.ranks(tensor)

"""Move a transpose up past elementwise ops, next to an earlier transpose that it can merge with.

    before:  (x.transpose(1, 2).relu() * 2).transpose(1, 2)
    after:   x.transpose(1, 2).transpose(1, 2).relu() * 2

The strides of an axis of size 1 may change, and a convolution picks its kernel by strides, so no later op may depend on
the result's strides. Except under `fast`, a transpose moves only past correctly rounded ops.
"""

from __future__ import annotations

import torch

from unjit.passes.analysis.strides import Demand, Demands, ignores_strides
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Op, Value, traits
from unjit.passes.layout.moves import TRANSPOSES, is_move

_DEEPEST = 16


def cancel_transposes(method: Method, context: Context) -> int:
    demands = Demands(method, context)
    lifted = 0
    for op in method.walk(*TRANSPOSES):
        source = op.args["self"]
        if not (is_move(op) and isinstance(source, Value) and source.op and _is_crossable(source.op, context)):
            continue
        if not _leads_to_transposes(source, op, context, _DEEPEST) or context.effects.is_reshaped(op.result):
            continue
        if context.fast or demands.of(op.result) < Demand.OBSERVED:
            result = _lift(op, source, op)
            context.shapes.inherit(result, op.result)
            op.result.replace_with(result)
            op.erase()
            _erase_crossed(source)
            lifted += 1
    return lifted


def _is_crossable(op: Op, context: Context) -> bool:
    if not traits.has_tag(op.kind, torch.Tag.pointwise) or op.kind == "aten::clone" or len(op.results) != 1:
        return False
    if op.layer and op.layer.attributes:
        return False
    return (
        (context.fast or ignores_strides(op, context))
        and context.effects.is_fresh(op)
        and not context.effects.has_effect(op)
    )


def _tensors_of(op: Op) -> list[Arg]:
    return [operand for operand in op.operands if operand.type.name == "Tensor"]


def _leads_to_transposes(arg: Arg, transpose: Op, context: Context, depth: int) -> bool:
    """Whether every path up from the value reaches a transpose, through ops that have no other reader."""
    if not (depth and isinstance(arg, Value) and arg.op and len(arg.users) == 1 and arg.op.block is transpose.block):
        return False
    if is_move(arg.op):
        above = arg.op.args["self"]
        is_chain = isinstance(above, Value) and is_move(above.op)
        return arg.op.kind in TRANSPOSES or (is_chain and _leads_to_transposes(above, transpose, context, depth - 1))
    if not _is_crossable(arg.op, context):
        return False
    tensors = set(_tensors_of(arg.op))
    if len(tensors) > 1 and {context.shapes.rank(tensor) for tensor in tensors} != {context.shapes.rank(arg) or -1}:
        return False
    return all(_leads_to_transposes(tensor, transpose, context, depth - 1) for tensor in tensors)


def _lift(transpose: Op, value: Value, reader: Op) -> Value:
    """The transpose of the value, computed by transposing the inputs of the elementwise ops that make it."""
    assert value.op is not None
    if is_move(value.op):
        return Op(transpose.kind, {**transpose.args, "self": value}).insert_before(reader).result
    tensors = dict.fromkeys(_tensors_of(value.op))
    renamed = {tensor: _lift(transpose, tensor, value.op) for tensor in tensors}
    return value.op.copy(renamed).insert_before(value.op).result


def _erase_crossed(value: Value) -> None:
    if (op := value.op) and op.block and not is_move(op):
        tensors = _tensors_of(op)
        op.erase()
        for tensor in tensors:
            _erase_crossed(tensor)

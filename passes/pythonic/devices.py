"""Take the recorded device out of the program, so that the module runs wherever its inputs and weights are.

A move to a fixed device is dropped, and new tensors are made on the device of the method's first
tensor argument, or of one of its module's weights.
"""

from __future__ import annotations

import torch

from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Module, Op, Value
from unjit.passes.ir.schemas import bind, make_op
from unjit.passes.ir.types import DEVICE, TENSOR


def free_devices(method: Method, context: Context) -> int:
    count = 0
    for op in filter(_fixes_device, method.walk()):
        count += 1
        if op.kind.startswith("aten::to.") and not _makes_on_host(op.args["self"]):
            _drop_move(op)
        elif "self" in op.args and not op.kind.startswith("aten::to."):
            op.set("device", None)  # `zeros_like` and `new_zeros` follow their tensor
        elif (anchor := _anchor(op, method)) is not None:
            device = make_op("prim::device", anchor, types=[DEVICE]).insert_before(op).result
            op.set("device", device)
        elif "self" not in op.args:
            op.set("device", None)
    return count


def _fixes_device(op: Op) -> bool:
    if not op.kind.startswith("aten::") or "device" not in op.args or not op.results:
        return False
    if any(isinstance(user, Op) and user.kind == "aten::_pack_padded_sequence" for user in op.results[0].users):
        return False  # lengths have to be on the CPU
    is_factory = not any(operand.type == TENSOR for operand in op.operands) and op.results[0].type == TENSOR
    return isinstance(op.args["device"], torch.device) or (op.args["device"] is None and is_factory)


def _makes_on_host(tensor: Arg) -> bool:
    return isinstance(tensor, Value) and tensor.comes_from(
        "prim::NumToTensor.Scalar", "aten::_shape_as_tensor", "aten::cpu"
    )


def _drop_move(op: Op) -> None:
    args = op.args
    if args.get("layout") not in (None, torch.strided):
        op.set("device", None)
    elif args.get("dtype") is not None:
        options = {name: args[name] for name in ("copy", "memory_format") if name in args}
        op.become("aten::to.dtype", bind("aten::to.dtype", args["self"], args["dtype"], **options))
    elif args["copy"] is False and args.get("memory_format") is None:
        op.replace_with(args["self"])
    else:
        op.set("device", None)


def _anchor(op: Op, method: Method) -> Arg:
    """A tensor that is on the model's device."""
    for param in method.body.params:
        if param.type == TENSOR and param.name != "batch_sizes":  # those of a packed sequence stay on the CPU
            return _latest_version(param, op)
    modules = method.owner.walk() if isinstance(method.owner, Module) else ()
    stored = [
        a for m in modules if not m.recipe for a in m.attributes.values() if a.type == TENSOR and a.role != "constant"
    ]
    return min(stored, key=lambda attribute: attribute.path.count("."), default=None)


def _latest_version(param: Value, op: Op) -> Value:
    """The latest value of the parameter's variable at this op, so that the original need not be kept alive."""
    before: Op | None = op
    while before and param.name:
        owner = before.block.owner if before.block else None
        if before.previous is None:
            before = owner if isinstance(owner, Op) else None
            continue
        before = before.previous
        for result in before.results:
            if (result.name, result.type) == (param.name, TENSOR) and not _makes_on_host(result):
                return result
    return param

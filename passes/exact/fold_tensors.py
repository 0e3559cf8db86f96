"""Precompute tensors that depend only on constants.

    before:  y = x * (self.constant.to(torch.float32) / 255)
    after:   y = x * self.constant

Parameters, buffers and calls such as `torch.arange(16)` count as constants only under `fast`.
A tensor is still computed on every call if it is written to, can reach the caller, or is much larger than its sources.
"""

from __future__ import annotations

from typing import Any

import torch

from unjit.passes.analysis import interpreter
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Attribute, Method, Module, Op, Value, traits
from unjit.passes.ir.types import TENSOR
from unjit.passes.ops import shared_arguments

_FAST_ALLOWANCE = 2**20  # under `fast`, a tensor may have this many elements even if its sources have fewer


def fold_tensors(method: Method, context: Context) -> int:
    if not isinstance(method.owner, Module):
        return 0
    known: dict[Value, torch.Tensor] = {}
    for op in method.walk():
        if _is_foldable(op, known, context) and (tensor := _compute(op, known, context)) is not None:
            known[op.result] = tensor
    folded = 0
    for value, tensor in reversed(known.items()):
        assert value.op is not None
        if not value.use_count:
            value.op.erase()
        elif _is_worth_storing(value.op, tensor, known):
            if tensor.untyped_storage().nbytes() > tensor.nbytes:
                tensor = tensor.clone()
            value.op.replace_with(method.owner.add_constant(value.name or "constant", tensor))
            folded += 1
    return folded


def _is_foldable(op: Op, known: dict[Value, torch.Tensor], context: Context) -> bool:
    def is_constant(operand: Value | Attribute) -> bool:
        if isinstance(operand, Value):
            return operand in known
        return operand.type == TENSOR and (context.fast or operand.role == "constant")

    if not all(map(is_constant, op.operands)) or (not context.fast and (op.layer or not op.operands)):
        return False
    if len(op.results) != 1 or op.result.type != TENSOR or "empty" in op.kind:
        return False
    effects = context.effects
    if not traits.is_trusted(op.kind) or not traits.is_dispatched(op.kind) or effects.has_effect(op):
        return False
    if effects.is_written((*op.operands, op.result)):
        return False
    # The caller may get a view of an attribute, since that is the same memory on every call anyway.
    return not effects.is_exposed(op.result) or effects.may_alias(op.result, tuple(op.operands))


def _compute(op: Op, known: dict[Value, torch.Tensor], context: Context) -> torch.Tensor | None:
    def real(arg: Arg) -> Any:
        if type(arg) is tuple:
            return [real(item) for item in arg]
        return known[arg] if isinstance(arg, Value) else arg.value if isinstance(arg, Attribute) else arg

    try:
        with torch.no_grad():
            tensor = interpreter.call_kernel(op.kind, {name: real(arg) for name, arg in op.args.items()})
    except (RuntimeError, LookupError, ValueError):
        return None
    sources = [real(operand) for operand in op.operands]
    if not all(t.layout == torch.strided and not t.is_quantized and not t.is_conj() for t in (tensor, *sources)):
        return None
    is_copy = not any(_is_view(tensor, source) for source in sources)
    if is_copy and context.effects.is_exposed(op.result) and not _stays_inside(op.result):
        return None
    allowance = max(sum(source.numel() for source in sources), _FAST_ALLOWANCE * context.fast)
    return tensor.detach() if tensor.numel() <= allowance else None


def _is_view(tensor: torch.Tensor, of: torch.Tensor) -> bool:
    return tensor.untyped_storage().data_ptr() == of.untyped_storage().data_ptr()


def _stays_inside(value: Value) -> bool:
    """Whether only tensor ops read the value and its views. Needed for `to`, whose copy counts as an alias."""
    for user in value.users:
        if not isinstance(user, Op) or not traits.is_trusted(user.kind) or not traits.is_dispatched(user.kind):
            return False
        if shared_arguments(user.kind) and not all(map(_stays_inside, user.results)):
            return False
    return True


def _is_worth_storing(op: Op, tensor: torch.Tensor, known: dict[Value, torch.Tensor]) -> bool:
    """False if storing would change the strides, or if the tensor is a view that is as cheap and clearer as code."""
    if tensor.stride() != torch.empty_like(tensor, device="meta").stride():
        return False
    while op.operands:
        source = op.operands[0]
        if not _is_view(tensor, known[source] if isinstance(source, Value) else source.value):
            return True
        if isinstance(source, Attribute):
            return source.role == "constant" and tensor.numel() == source.value.numel()
        assert source.op is not None
        op = source.op
    return False

"""Undo TorchScript's expansions of two Python idioms."""

from __future__ import annotations

from passes.ir import Arg, Method, Op, Value
from passes.schemas import bind

_FROM_NUMBER = ("aten::tensor.int", "aten::tensor.float", "aten::tensor.bool")


def restore_idioms(method: Method) -> None:
    for op in method.walk("aten::index_put_", "aten::copy_", "aten::mul.Scalar"):
        if op.kind == "aten::mul.Scalar":
            _restore_division(op)
        elif (number := _assigned_number(op)) is None:
            continue
        elif op.kind == "aten::copy_":
            op.become("aten::fill_.Scalar", bind("aten::fill_.Scalar", op.args["self"], number))
        elif op.args["accumulate"] is False:
            op.set("values", number)


def _restore_division(op: Op) -> None:
    """`2 / x` runs as `x.reciprocal() * 2`."""
    inverse = op.args["self"]
    before = op.previous
    if before and before.kind == "aten::reciprocal" and before.result is inverse and inverse.only_user is op:
        op.become("python::divide", {"number": op.args["other"], "tensor": before.args["self"]})


def _assigned_number(op: Op) -> Arg:
    """`x[i] = 1` runs as `x[i] = torch.tensor(1, dtype=x.dtype, device=x.device)`."""
    tensor = op.args.get("values", op.args.get("src"))
    if not (isinstance(tensor, Value) and tensor.op and tensor.comes_from(*_FROM_NUMBER)):
        return None
    dtype = tensor.op.args["dtype"]
    is_own = (
        isinstance(dtype, Value)
        and dtype.op
        and dtype.comes_from("prim::dtype")
        and dtype.op.args["a"] is op.args["self"]
    )
    return tensor.op.args["t"] if is_own else None

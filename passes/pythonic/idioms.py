"""Restores Python idioms that TorchScript expands, and spells out what TorchScript does implicitly."""

from __future__ import annotations

import torch

from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Arg, Attribute, Method, Op, Value
from unjit.passes.ir.builtins import is_builtin
from unjit.passes.ir.schemas import bind, make_op
from unjit.passes.ir.traits import written_arguments
from unjit.passes.ir.types import INT

_FROM_NUMBER = ("aten::tensor.int", "aten::tensor.float", "aten::tensor.bool")
_NEED_LISTS = ("aten::add.t", "aten::eq.int_list", "aten::ne.int_list")


@whole_program
def copy_changed_arguments(context: Context) -> int:
    """Copy list and dict arguments where it matters. TorchScript copies them on entry, and makes tuples lists."""
    program, effects, count = context.program, context.effects, 0
    ops = [op for method in program.methods() for op in method.walk()]
    writers = [
        (op, op.args[name].type)
        for op in ops
        for name in written_arguments(op.kind)
        if isinstance(op.args[name], Value)
    ]
    for method in set(program.root.methods.values()) - {op.callee for op in ops}:
        for param in (param for param in method.body.params if param.type.name in ("list", "dict")):
            is_changed = any(type == param.type and effects.may_write(op, param) for op, type in writers)
            if is_changed or any(isinstance(user, Op) and user.kind in _NEED_LISTS for user in param.users):
                copy = make_op(
                    "aten::list.t" if param.type.name == "list" else "aten::copy.t", None, types=[param.type]
                )
                param.replace_with(copy.result)
                copy.set(next(iter(copy.args)), param)
                method.body.link(copy, None, method.body.first)
                count += 1
    return count


def restore_tuples_as_lists(method: Method, context: Context) -> int:
    """Pass a tuple directly where TorchScript unpacks it only to rebuild it as a list."""
    count = 0
    for op in method.walk("prim::Unpack"):
        items, reader = tuple(op.results), op.results[0].only_user if op.results else None
        if (
            reader is None
            or op.args["self"].type.name != "tuple"
            or any(item.only_user is not reader for item in items)
        ):
            continue
        name = next((name for name, arg in reader.args.items() if arg == items), None)
        if name and reader.kind == "prim::ListConstruct":
            reader.become("aten::list.t", bind("aten::list.t", op.args["self"]))
            count += 1
        elif name and reader.kind.startswith("aten::") and not is_builtin(reader.kind) and items[0].type == INT:
            reader.set(name, op.args["self"])
            count += 1
    return count


def restore_divisions(method: Method, context: Context) -> int:
    """Restore `2 / x`, which torch runs as `x.reciprocal() * 2`."""
    count = 0
    for op in method.walk("aten::mul.Scalar"):
        inverse, before = op.args["self"], op.previous
        if before and before.kind == "aten::reciprocal" and before.result is inverse and inverse.only_user is op:
            op.become("python::divide", {"number": op.args["other"], "tensor": before.args["self"]})
            count += 1
    return count


def restore_assigned_numbers(method: Method, context: Context) -> int:
    count = 0
    for op in method.walk("aten::index_put_", "aten::copy_"):
        if (number := _assigned_number(op)) is None:
            continue
        if op.kind == "aten::copy_":
            op.become("aten::fill_.Scalar", bind("aten::fill_.Scalar", op.args["self"], number))
            count += 1
        elif op.args["accumulate"] is False and type(op.args["indices"]) is tuple:
            op.set("values", number)
            count += 1
    return count


def _assigned_number(op: Op) -> Arg:
    """The number in `x[i] = 1`, which torch runs as `x[i] = torch.tensor(1, dtype=x.dtype, device=x.device)`."""
    tensor = op.args.get("values", op.args.get("src"))
    if isinstance(tensor, Attribute) and tensor.role == "constant" and tensor.value.dim() == 0 and "values" in op.args:
        return tensor.value.item()  # in a trace; `index_put_` takes only values of the tensor's own dtype
    if not (isinstance(tensor, Value) and tensor.op and tensor.comes_from(*_FROM_NUMBER)):
        return None
    dtype = tensor.op.args["dtype"]
    is_own = (
        isinstance(dtype, Value)
        and dtype.op
        and dtype.comes_from("prim::dtype")
        and dtype.op.args["a"] is op.args["self"]
    )
    number = tensor.op.args["t"]
    # TorchScript rounds a float to float32 on the way, whatever the dtype.
    is_exact = tensor.op.kind != "aten::tensor.float" or (
        isinstance(number, float) and torch.tensor(number).item() == number
    )
    return number if is_own and is_exact else None

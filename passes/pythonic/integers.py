"""Make Python's ints wrap around at 64 bits as TorchScript's do, where an overflow is possible and would matter."""

from __future__ import annotations

from unjit.passes.analysis.intervals import Interval
from unjit.passes.analysis.magnitudes import COUNT, Magnitudes, name_of
from unjit.passes.context import Context, whole_program
from unjit.passes.ir import Block, Op, Value, builtins, leaves, traits
from unjit.passes.ir.schemas import arguments_of, make_op
from unjit.passes.ir.types import INT

_GROWING = ("add", "sub", "mul", "neg", "abs", "__lshift__", "factorial")
# For these ops, the result's low 64 bits depend only on the operands' low 64 bits. So one final wrap is enough.
_MODULAR = ("add", "sub", "mul", "neg", "__lshift__", "__and__", "__or__", "__xor__")


@whole_program
def wrap_integers(context: Context) -> int:
    magnitudes = Magnitudes(context)
    beyond: set[Value] = set()  # what may hold more than 64 bits
    wrapped, shifts = [], []
    for op in (op for method in context.program.methods() for op in method.walk()):
        if not _is_arithmetic(op):
            continue
        if name_of(op) in ("__lshift__", "__rshift__") and not Interval(0, 63).holds(magnitudes.of(op.args["b"])):
            shifts.append(op)
        if op.kind == "aten::sum.int" and not COUNT.holds(Interval(0, magnitudes.of(op.args["self"]).magnitude)):
            wrapped.append(op)
        inherits = not beyond.isdisjoint(op.operands) and not _takes_low_bits(op)
        if inherits or (name_of(op) in _GROWING and magnitudes.overflows(op)):
            user = op.result.only_user
            if user and _is_arithmetic(user) and op.result.type == INT and _goes_on(user, op.result):
                beyond.add(op.result)
            elif not all(_refuses_more(user, op.result) for user in op.result.users):
                wrapped.append(op)
    for op in shifts:  # processors take the shift count modulo 64
        op.set("b", make_op("aten::remainder.int", op.args["b"], 64, types=[INT]).insert_before(op).result)
    for op in wrapped:
        bits = {"bits": 32} if op.kind == "aten::sum.int" else {}  # TorchScript sums in a 32-bit C int
        wrap = context.call_of_helper("wrap_around", {"number": None} | bits, op.result.type).insert_after(op)
        op.result.replace_with(wrap.result)
        wrap.set("number", op.result)
        op.result.name = None
    return len(shifts) + len(wrapped)


def _is_arithmetic(op: Op) -> bool:
    return builtins.is_builtin(op.kind) and len(op.results) == 1 and op.result.type.name in ("int", "number")


def _takes_low_bits(op: Op) -> bool:
    """Whether the op keeps only low bits, as `n & 255` and `n % 256` do."""
    mask = next((arg for arg in list(op.args.values())[::-1] if type(arg) is int), -1)
    if op.kind == "aten::remainder.int":
        return type(op.args["b"]) is int and mask > 0 and mask.bit_count() == 1
    return op.kind == "aten::__and__.int" and mask >= 0


def _goes_on(op: Op, number: Value) -> bool:
    if op.result.type != INT or (name_of(op) == "__lshift__" and op.args["b"] is number):
        return False
    return name_of(op) in _MODULAR or _takes_low_bits(op)


def _refuses_more(user: Op | Block, number: Value) -> bool:
    """Whether the user is a tensor op that takes the number as a size or axis, and so raises beyond 64 bits."""
    if not isinstance(user, Op) or not traits.is_dispatched(user.kind) or user.kind == "aten::slice.Tensor":
        return False
    formals = (formal for formal in arguments_of(user.kind) if number in leaves(user.args[formal.name]))
    return all("int" in str(formal.type) for formal in formals)

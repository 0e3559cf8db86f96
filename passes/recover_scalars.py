"""Give back the Python numbers that tracing turned into 0-d tensors.

    before:  h = torch.tensor(x.size(2));  y = x.view(int(h // constant), -1) * constant_2
    after:   h = x.size(2);                y = x.view(h // 4, -1) * 0.5

A size stays a tensor where it reaches a power, a root or a plain division, whose float32 result
a Python float would not match. The exception is a quotient that is rounded at once, of the sizes
of an image: below 2**24, float32 holds those exactly.

A 0-d constant becomes a number only in arithmetic, where tracing puts the author's numbers.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import torch

from passes.context import Context
from passes.ir import Arg, Attribute, Method, Op, Value
from passes.schemas import bind, make_op
from passes.traits import base_of
from passes.types import FLOAT, INT, TENSOR

_TO_NUMBER = {"aten::Int.Tensor", "aten::IntImplicit", "aten::ScalarImplicit"}
_SAME_NUMBER = {"detach", "clone", "contiguous", "alias", "floor", "ceil", "trunc", "round"}
_INTEGER_OPS = {
    "add": "aten::add.int",
    "sub": "aten::sub.int",
    "mul": "aten::mul.int",
    "floor_divide": "aten::floordiv.int",
    "remainder": "aten::remainder.int",
    "minimum": "prim::min.int",
    "maximum": "prim::max.int",
    "min": "prim::min.int",
    "max": "prim::max.int",
}
# The overload that takes a number in place of the last tensor.
_WITH_NUMBER = {
    **{f"aten::{op}{_}.Tensor": f"aten::{op}{_}.Scalar" for op in ("add", "sub", "mul", "div") for _ in ("", "_")},
    **{f"aten::div{_}.Tensor_mode": f"aten::div{_}.Scalar_mode" for _ in ("", "_")},
    "aten::floor_divide": "aten::floor_divide.Scalar",
    "aten::floor_divide_.Tensor": "aten::floor_divide_.Scalar",
    "aten::rsub.Tensor": "aten::rsub.Scalar",
    "aten::fill_.Tensor": "aten::fill_.Scalar",
}
_WITH_SIZE = _WITH_NUMBER | {
    f"aten::{op}.Tensor": f"aten::{op}.Scalar" for op in ("lt", "le", "gt", "ge", "eq", "ne", "remainder")
}
_PYTHON_DTYPES = (torch.float64, torch.int64, torch.complex128, torch.bool)


@dataclass(frozen=True)
class _Size:
    """The whole number that a 0-d tensor holds."""

    number: Arg
    is_float: bool = False  # the tensor is float32, not int64
    non_negative: bool = False
    is_small: bool = True  # made of literals and the sizes of images


def _name_of(op: Op) -> str:
    return base_of(op.kind).removeprefix("aten::")


def recover_scalars(method: Method, context: Context) -> int:
    """Sizes cross the calls of a trace, so all is done when the root's first method comes by."""
    program = context.program
    if method is not next(iter(program.root.methods.values()), None):
        return 0
    methods = program.methods()
    for op in (op for each in methods for op in each.walk("aten::size.int", "aten::slice.Tensor", "aten::select.int")):
        if isinstance(tensor := op.args["self"], Value):
            tensor.rank = context.shapes.rank(tensor)
    recovery = _Recovery(context, Counter(op.callee for each in methods for op in each.walk("prim::Call")))
    for each in methods:
        recovery.visit(each)
    return recovery.count


class _Recovery:
    def __init__(self, context: Context, calls: Counter[Method]) -> None:
        self.context = context
        self.effects = context.effects
        self.calls = calls
        self.count = 0
        self.sizes: dict[Value, _Size] = {}
        self.passed: set[Op] = set()
        self.visited: set[Method] = set()

    def visit(self, method: Method, returns_numbers: bool = False) -> list[_Size | None]:
        if method in self.visited:
            return []
        self.visited.add(method)
        for op in method.walk():
            self.passed.add(op)
            if op.kind == "prim::Call":
                self.cross(op)
            elif op.kind in _TO_NUMBER and (size := self.size_of(op.args["a"])) and self.is_int(op, size):
                op.replace_with(size.number)
                self.count += 1
            elif len(op.results) == 1 and (size := self.evaluate(op)):
                self.sizes[op.result] = size
                if isinstance(size.number, Value) and not size.number.name:
                    size.number.name = op.result.name
            elif op.kind in _WITH_SIZE:
                self.take_number(op)
        returned = [self.int_size(result) if returns_numbers else None for result in method.body.results]
        method.body.results = [s.number if s else old for s, old in zip(returned, method.body.results, strict=True)]
        method.result_types = [INT if s else old for s, old in zip(returned, method.result_types, strict=True)]
        self.sweep(method)
        return returned

    @staticmethod
    def is_int(op: Op, size: _Size) -> bool:
        return op.kind == "aten::Int.Tensor" or not size.is_float

    def cross(self, call: Op) -> None:
        """Pass sizes into and out of a method as numbers, if this is its only call."""
        callee: Method = call.callee
        if self.calls[callee] != 1 or callee in self.visited or not self.context.program.traced:
            return
        if callee.owner is self.context.program.root:
            return
        for keyword, param in zip(callee.keywords, callee.body.params, strict=True):
            if (size := self.int_size(call.args[keyword])) and not self.effects.is_written(param):
                call.set(keyword, size.number)
                callee.body.link(self.as_number(param, size), None, callee.body.first)
        for result, returned in zip(call.results, self.visit(callee, returns_numbers=True), strict=True):
            if returned:
                self.as_number(result, returned).insert_after(call)

    def as_number(self, value: Value, size: _Size) -> Op:
        """Make the value an int, and return the op that gives its users the tensor again."""
        wrap = make_op("prim::NumToTensor.Scalar", None)
        value.replace_with(wrap.result)
        value.type = INT
        value.name = value.name or getattr(size.number, "name", None)
        wrap.set("a", value)
        self.sizes[wrap.result] = _Size(value, False, size.non_negative, size.is_small)
        return wrap

    def sweep(self, method: Method) -> None:
        """Drop the tensors that nothing reads any more, and make those that remain from their number."""
        for op in reversed(list(method.walk())):
            size = self.sizes.get(op.results[0]) if op.results else None
            if size and not op.result.users and not (base_of(op.kind).endswith("_") and self.is_kept(op.args["self"])):
                op.erase()
            elif size and not size.is_float and not self.effects.is_written(op.result):
                op.become("prim::NumToTensor.Scalar", {"a": size.number})
            elif size and op.kind in _WITH_SIZE:
                self.take_number(op)

    def is_kept(self, tensor: Arg) -> bool:
        return not isinstance(tensor, Value) or tensor.use_count > 1

    def size_of(self, arg: Arg) -> _Size | None:
        if isinstance(arg, Value):
            return self.sizes.get(arg) or (self.known_int(arg) if arg.type == INT else None)
        number = self.constant(arg)
        return _Size(number, non_negative=number >= 0) if type(number) is int else None

    def int_size(self, arg: Arg) -> _Size | None:
        size = self.sizes.get(arg) if isinstance(arg, Value) else None
        return size if size and not size.is_float else None

    @staticmethod
    def known_int(number: Value) -> _Size:
        tensor = number.op.args["self"] if number.op and number.comes_from("aten::size.int") else None
        is_image = isinstance(tensor, Attribute) or (isinstance(tensor, Value) and (tensor.rank or 0) >= 4)
        return _Size(number, non_negative=tensor is not None, is_small=is_image)

    def constant(self, arg: Arg, dtypes: tuple[torch.dtype, ...] | None = _PYTHON_DTYPES) -> Arg:
        """The number in a literal or a 0-d constant. None for anything else."""
        if isinstance(arg, Attribute) and arg.role == "constant" and arg.type == TENSOR and arg.value.dim() == 0:
            usable = (dtypes is None or arg.value.dtype in dtypes) and not self.effects.is_written(arg)
            return arg.value.item() if usable else None
        return arg if isinstance(arg, (int, float)) else None

    def evaluate(self, op: Op) -> _Size | None:
        """The size that the op's result holds, computed by new ops before it."""
        name, args = _name_of(op), op.args
        if op.kind == "prim::NumToTensor.Scalar":
            size = self.sizes.get(op.result) or self.size_of(args["a"])
            return size if size and self.writes_are_in_view(op.result) else None
        if (
            op.result.type != TENSOR
            or "self" not in args
            or not any(v in self.sizes or name in ("ceil", "floor", "to") for v in op.operands)
        ):
            return None
        if name.endswith("_") and not all(user in self.passed for user in getattr(args["self"], "users", [None])):
            return None  # in place, and the old value is read again
        size = self.compute(op, name.rstrip("_"), self.size_of(args["self"]))
        return size if size and self.writes_are_in_view(op.result) else None

    def writes_are_in_view(self, tensor: Value) -> bool:
        """Whether nothing but in-place arithmetic, as in `h += 1`, writes to the tensor."""
        return not self.effects.is_written(tensor) or all(
            not isinstance(user, Op) or user.kind in _TO_NUMBER or _name_of(user).rstrip("_") in (*_INTEGER_OPS, "div")
            for user in tensor.users
        )

    def compute(self, op: Op, name: str, first: _Size | None) -> _Size | None:
        args = op.args
        if first is None:
            return self.rounded_quotient(op, name)
        if name in _SAME_NUMBER and "decimals" not in args:
            return first
        if name == "to" and args.get("dtype") is torch.int64:
            return _Size(first.number, False, first.non_negative, first.is_small)
        if name == "neg":
            return _Size(self.emit(op, "aten::neg.int", first.number), first.is_float, False, first.is_small)
        if name in ("clamp", "clamp_min") and args.get("max") is None and (low := self.size_of(args["min"])):
            return self.combine(op, "maximum", first, low)
        second = self.size_of(args.get("other"))
        if second is None or args.get("alpha", 1) != 1:
            return None
        if name == "rsub":
            return self.combine(op, "sub", second, first)
        mode = args.get("rounding_mode")
        if name == "div" and (mode == "floor" or (mode == "trunc" and first.non_negative and second.non_negative)):
            name = "floor_divide"
        return self.combine(op, name, first, second) if name in _INTEGER_OPS else None

    def combine(self, op: Op, name: str, first: _Size, second: _Size) -> _Size | None:
        is_float, is_small = first.is_float or second.is_float, first.is_small and second.is_small
        if is_float and not is_small:
            return None
        signs = {"sub": False, "remainder": second.non_negative, "maximum": first.non_negative or second.non_negative}
        non_negative = signs.get(name, first.non_negative and second.non_negative)
        return _Size(self.emit(op, _INTEGER_OPS[name], first.number, second.number), is_float, non_negative, is_small)

    def rounded_quotient(self, op: Op, name: str) -> _Size | None:
        quotient = op.args["self"]
        if name not in ("ceil", "floor") or not (isinstance(quotient, Value) and quotient.op):
            return None
        if not quotient.comes_from("aten::div.Tensor", "aten::div.Scalar") or self.effects.is_written(quotient):
            return None
        top, bottom = self.size_of(quotient.op.args["self"]), self.size_of(quotient.op.args["other"])
        if not (top and bottom and top.is_small and bottom.is_small):
            return None
        if name == "floor":
            return _Size(self.emit(op, "aten::floordiv.int", top.number, bottom.number), is_float=True)
        exact = make_op("aten::div.int", top.number, bottom.number, types=[FLOAT]).insert_before(op).result
        return _Size(self.emit(op, "aten::ceil.float", exact), is_float=True)

    def emit(self, before: Op, kind: str, *numbers: Arg) -> Arg:
        self.count += 1
        return make_op(kind, *numbers, types=[INT]).insert_before(before).result

    def take_number(self, op: Op) -> None:
        """Arithmetic between a tensor and a size or a constant."""
        name = "value" if "value" in op.args else "other"
        tensor, operand = op.args["self"], op.args[name]
        if (
            op.kind in ("aten::mul.Tensor", "aten::add.Tensor")
            and op.args.get("alpha", 1) == 1
            and self.int_size(tensor)
        ):
            tensor, operand = operand, tensor
        number = (
            self.constant(operand, None if name == "value" else _PYTHON_DTYPES) if op.kind in _WITH_NUMBER else None
        )
        if size := self.int_size(operand):
            # A 0-d int64 tensor, unlike a number, would widen another 0-d integer.
            dtype = self.context.shapes.dtype(tensor)
            if self.context.shapes.rank(tensor) or (dtype and dtype.is_floating_point) or tensor in self.sizes:
                number = size.number
        if number is not None and (isinstance(operand, Attribute) or operand in self.sizes):
            kind = _WITH_SIZE[op.kind]
            op.become(kind, bind(kind, **{**op.args, "self": tensor, name: number}))
            self.count += 1

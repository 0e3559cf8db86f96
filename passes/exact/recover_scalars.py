"""Restore the Python numbers that tracing turned into 0-d tensors.

    before:  h = torch.tensor(x.size(2));  y = x.view(int(h // constant), -1) * constant_2
    after:   h = x.size(2);                y = x.view(h // 4, -1) * 0.5

A size stays a tensor where it reaches a power, a root or a true division, since a Python float would not match the
float32 result. The exception is a quotient of image sizes that is rounded at once. Float32 is exact only for integers
up to 2**24, so an operand that could be larger passes through `unjit::small(size)`, which raises if it is.

A 0-d constant becomes a number in `+ - * /`, as it does in TorchScript's default executor. In other ops, and for sizes,
the pass first proves that the number gives the same result dtype as the tensor did.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

import torch

from unjit.passes.analysis.effects import SMALL, SMALL_LIMIT
from unjit.passes.analysis.forms.dtypes import promotes_like_a_number
from unjit.passes.analysis.forms.network import FLOATING
from unjit.passes.analysis.intervals import INT64, Interval, result_of
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Value
from unjit.passes.ir.schemas import bind, make_op
from unjit.passes.ir.traits import base_of
from unjit.passes.ir.types import FLOAT, INT, TENSOR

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
    "aten::mul_.Tensor": "aten::mul_.Tensor",  # accepts a number too; `mul_.Scalar` would round it to 16 bits
    "aten::floor_divide": "aten::floor_divide.Scalar",
    "aten::floor_divide_.Tensor": "aten::floor_divide_.Scalar",
    "aten::rsub.Tensor": "aten::rsub.Scalar",
    "aten::fill_.Tensor": "aten::fill_.Scalar",
}
_WITH_SIZE = _WITH_NUMBER | {
    f"aten::{op}.Tensor": f"aten::{op}.Scalar" for op in ("lt", "le", "gt", "ge", "eq", "ne", "remainder")
}
_ALWAYS_WITH_NUMBER = tuple(f"aten::{op}.Tensor" for op in ("add", "sub", "mul", "div"))
_PYTHON_DTYPES = {float: torch.float64, int: torch.int64, complex: torch.complex128, bool: torch.bool}
_EXACT_IN_FLOAT32 = Interval(-(2**24), 2**24)


@dataclass(frozen=True)
class _Size:
    """The whole number that a 0-d tensor holds."""

    number: Arg
    bounds: Interval
    is_float: bool = False  # the tensor is float32, not int64
    is_small: bool = True  # made of literals and the sizes of images


def _name_of(op: Op) -> str:
    return base_of(op.kind).removeprefix("aten::")


def recover_scalars(method: Method, context: Context) -> int:
    if not context.program.hides_numbers:
        return 0
    # Sizes are passed between the methods of a trace, so the whole program is handled in one go.
    program = context.program
    if method is not next(iter(program.root.methods.values()), None):
        return 0
    methods = program.methods()
    recovery = _Recovery(context, Counter(op.callee for each in methods for op in each.walk("prim::Call")))
    for op in (op for each in methods for op in each.walk(*_ALWAYS_WITH_NUMBER)):  # before any dtype is proven
        if (number := recovery.constant(op.args["other"])) is not None:
            recovery.put_number(op, op.args["self"], number)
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
        self.checked: dict[tuple[Value, Block | None], Value] = {}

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
        self.sizes[wrap.result] = replace(size, number=value)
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
        return _Size(number, Interval(number, number)) if type(number) is int else None

    def int_size(self, arg: Arg) -> _Size | None:
        size = self.sizes.get(arg) if isinstance(arg, Value) else None
        return size if size and not size.is_float else None

    def known_int(self, number: Value) -> _Size:
        if not (number.op and number.comes_from("aten::size.int")):
            return _Size(number, INT64, is_small=False)
        tensor, axis = number.op.args.values()
        sizes = self.context.shapes.sizes(tensor) or ()
        if type(axis) is int and -len(sizes) <= axis < len(sizes) and (size := sizes[axis]) is not None:
            return _Size(number, Interval(size, size), is_small=size <= SMALL_LIMIT)
        return _Size(number, Interval(0, INT64.high), is_small=min(self.context.shapes.ranks(tensor)) >= 4)

    def constant(self, arg: Arg, *, of_any_dtype: bool = False) -> Arg:
        """The number in a literal or a 0-d constant. None for anything else."""
        if isinstance(arg, Attribute) and arg.role == "constant" and arg.type == TENSOR and arg.value.dim() == 0:
            usable = (of_any_dtype or arg.value.dtype in _PYTHON_DTYPES.values()) and not self.effects.is_written(arg)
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
        """Whether the only writes to the tensor are in-place arithmetic, as in `h += 1`."""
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
            return replace(first, is_float=False)
        if name == "neg":
            bounds = Interval(-first.bounds.high, -first.bounds.low)
            return replace(first, number=self.emit(op, "aten::neg.int", first.number), bounds=bounds)
        if name in ("clamp", "clamp_min") and args.get("max") is None and (low := self.size_of(args["min"])):
            return self.combine(op, "maximum", first, low)
        second = self.size_of(args.get("other"))
        if second is None or args.get("alpha", 1) != 1:
            return None
        if name == "rsub":
            return self.combine(op, "sub", second, first)
        mode = args.get("rounding_mode")
        if name == "div" and (mode == "floor" or (mode == "trunc" and min(first.bounds.low, second.bounds.low) >= 0)):
            name = "floor_divide"
        return self.combine(op, name, first, second) if name in _INTEGER_OPS else None

    def combine(self, op: Op, name: str, first: _Size, second: _Size, *, is_float: bool = False) -> _Size | None:
        is_float, is_small = is_float or first.is_float or second.is_float, first.is_small and second.is_small
        if is_float:
            if not is_small or any(type(n) is int and abs(n) > SMALL_LIMIT for n in (first.number, second.number)):
                return None
            first, second = self.exact(op, first), self.exact(op, second)
        kind = _INTEGER_OPS.get(name, "aten::floordiv.int")
        bounds = result_of(base_of(kind).partition("::")[2], first.bounds, second.bounds) or INT64
        if name == "ceil":
            quotient = make_op("aten::div.int", first.number, second.number, types=[FLOAT]).insert_before(op).result
            number, bounds = self.emit(op, "aten::ceil.float", quotient), Interval(bounds.low, bounds.high + 1)
        else:
            number = self.emit(op, kind, first.number, second.number)
        bounds = Interval(max(bounds.low, INT64.low), min(bounds.high, INT64.high))
        size = _Size(number, bounds, is_float, is_small)
        return self.exact(op, size) if is_float else size

    def exact(self, before: Op, size: _Size) -> _Size:
        """The size, with a run-time check added if it may be too large for float32 to hold exactly."""
        if _EXACT_IN_FLOAT32.holds(size.bounds):
            return size
        if (key := (size.number, before.block)) not in self.checked:
            self.checked[key] = Op(SMALL, {"size": size.number}, [INT]).insert_before(before).result
            self.checked[key].name = size.number.name
        low, high = (min(max(bound, -SMALL_LIMIT), SMALL_LIMIT) for bound in size.bounds)
        return replace(size, number=self.checked[key], bounds=Interval(low, high))

    def rounded_quotient(self, op: Op, name: str) -> _Size | None:
        quotient = op.args["self"]
        if name not in ("ceil", "floor") or not (isinstance(quotient, Value) and quotient.op):
            return None
        if not quotient.comes_from("aten::div.Tensor", "aten::div.Scalar") or self.effects.is_written(quotient):
            return None
        top, bottom = self.size_of(quotient.op.args["self"]), self.size_of(quotient.op.args["other"])
        return self.combine(op, name, top, bottom, is_float=True) if top and bottom else None

    def emit(self, before: Op, kind: str, *numbers: Arg) -> Arg:
        self.count += 1
        return make_op(kind, *numbers, types=[INT]).insert_before(before).result

    def take_number(self, op: Op) -> None:
        """In arithmetic on a tensor, replace an operand that holds a size or a constant by the plain number."""
        name = "value" if "value" in op.args else "other"
        tensor, operand = op.args["self"], op.args[name]
        if (
            op.kind in ("aten::mul.Tensor", "aten::add.Tensor")
            and op.args.get("alpha", 1) == 1
            and self.int_size(tensor)
        ):
            tensor, operand = operand, tensor
        size = self.int_size(operand)
        number = size.number if size else self.constant(operand, of_any_dtype=name == "value")
        if number is None or not (size or (isinstance(operand, Attribute) and op.kind in _WITH_NUMBER)):
            return
        if name == "value" or tensor in self.sizes or self.acts_alike(op, tensor, number):
            self.put_number(op, tensor, number)
        elif not size and type(number) in (int, float):  # keep a tensor, but show its value in the code
            op.set(name, make_op("prim::NumToTensor.Scalar", number).insert_before(op).result)

    def acts_alike(self, op: Op, tensor: Arg, number: Arg) -> bool:
        """Whether a plain number gives the same result as the 0-d tensor that holds it.

        Unlike a number, a 0-d tensor can widen the dtype of another 0-d tensor, and can promote integers to float64.
        """
        dtypes, ranks = self.context.shapes.dtypes(tensor), self.context.shapes.ranks(tensor)
        name, dtype = _name_of(op), _PYTHON_DTYPES.get(type(number), torch.int64)
        if name in ("add_", "sub_", "mul_", "div_") and op.args.get("rounding_mode") is None:
            # An in-place op keeps the tensor's dtype, so the results can differ only if that dtype rounds the number.
            is_kept = dtype is not torch.float64 or all(
                torch.tensor(number, dtype=each).item() == number for each in dtypes & FLOATING
            )
            return is_kept or 0 not in ranks
        divides = name == "div" and op.args.get("rounding_mode") is None
        return promotes_like_a_number(dtype, dtypes, ranks, divides=divides)

    def put_number(self, op: Op, tensor: Arg, number: Arg) -> None:
        kind = _WITH_SIZE[op.kind]
        op.become(kind, bind(kind, **{**op.args, "self": tensor, "value" if "value" in op.args else "other": number}))
        self.count += 1

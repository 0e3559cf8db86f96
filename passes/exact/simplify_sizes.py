"""Simplify arithmetic on tensor sizes.

    before:  (h + 3 - 1) // 1,  n * 4 // 2,  w // 2 // 3,  a + b - b,  x.view(b, 8, -1).size(1)
    after:   h + 2,             n * 2,       w // 6,       a,          8

Only whole numbers are touched, for which these identities hold exactly. In a scripted program the
numbers stay as their author wrote them.
"""

from __future__ import annotations

from dataclasses import dataclass

from unjit.passes.context import Context
from unjit.passes.ir import Arg, Method, Op, Value
from unjit.passes.ir.schemas import bind
from unjit.passes.ir.types import INT

_KINDS = tuple(f"aten::{name}.int" for name in ("add", "sub", "mul", "neg", "floordiv", "remainder", "size"))
_MOST_TERMS = 8
_LARGEST = 2**31  # with a larger factor or offset the source may overflow, and these identities fail


@dataclass(frozen=True)
class _Sum:
    """The offset, plus each value times its factor."""

    terms: dict[Value, int]
    offset: int = 0

    @property
    def is_modest(self) -> bool:
        return len(self.terms) <= _MOST_TERMS and all(abs(n) < _LARGEST for n in (self.offset, *self.terms.values()))

    def plus(self, other: _Sum) -> _Sum:
        terms = {value: self.terms.get(value, 0) + other.terms.get(value, 0) for value in self.terms | other.terms}
        return _Sum({value: factor for value, factor in terms.items() if factor}, self.offset + other.offset)

    def times(self, scale: int) -> _Sum:
        return _Sum({value: factor * scale for value, factor in self.terms.items() if scale}, self.offset * scale)


def simplify_sizes(method: Method, context: Context) -> int:
    if not context.program.traced:
        return 0
    sums: dict[Value, _Sum] = {}
    simplified = 0
    for op in method.walk(*_KINDS):
        if op.kind == "aten::size.int":
            if (size := _size_given(op)) is not None and not context.effects.is_reshaped(op.args["self"]):
                op.replace_with(size)
                simplified += 1
        elif all(type(arg) is int or (isinstance(arg, Value) and arg.type == INT) for arg in op.args.values()):
            operands = [_Sum({}, a) if type(a) is int else sums.get(a, _Sum({a: 1})) for a in op.args.values()]
            total = _evaluate(op.kind, *operands)
            if total is not None and total.is_modest:
                sums[op.result] = total
                if _respell(op, total):
                    simplified += 1
                    continue
            simplified += _merge_literals(op)
    return simplified


def _size_given(query: Op) -> Arg:
    """The size that the tensor was reshaped to, unless it may have been -1."""
    tensor, dim = query.args["self"], query.args["dim"]
    if not (isinstance(tensor, Value) and tensor.op and tensor.comes_from("aten::view", "aten::reshape")):
        return None
    _, sizes = tensor.op.args.values()
    if type(sizes) is not tuple or type(dim) is not int or not -len(sizes) <= dim < len(sizes):
        return None
    size = sizes[dim]
    is_size = size.comes_from("aten::size.int") if isinstance(size, Value) else type(size) is int and size >= 0
    return size if is_size else None


def _evaluate(kind: str, first: _Sum, second: _Sum | None = None) -> _Sum | None:
    if second is None:
        return first.times(-1)
    if kind in ("aten::add.int", "aten::sub.int"):
        return first.plus(second if kind == "aten::add.int" else second.times(-1))
    if kind == "aten::mul.int":
        return first.times(second.offset) if not second.terms else None if first.terms else second.times(first.offset)
    divisor = second.offset
    if second.terms or not divisor or any(factor % divisor for factor in first.terms.values()):
        return None
    if kind == "aten::remainder.int":
        return _Sum({}, first.offset % divisor)
    return _Sum({value: factor // divisor for value, factor in first.terms.items()}, first.offset // divisor)


def _respell(op: Op, total: _Sum) -> bool:
    """Rewrite the op so that the sum takes at most one op. Return whether anything changed."""
    if not total.terms:
        op.replace_with(total.offset)
        return True
    (value, factor), *others = total.terms.items()
    if (factor, total.offset, others) == (1, 0, []):
        op.replace_with(value)
        return True
    if others or set(op.operands) == {value}:
        return False
    if factor == 1:
        _become_sum(op, value, total.offset)
    elif factor == -1 and total.offset:
        op.become("aten::sub.int", bind("aten::sub.int", total.offset, value))
    elif not total.offset:
        op.become("aten::mul.int", bind("aten::mul.int", value, factor))
    else:
        return False
    return True


def _become_sum(op: Op, value: Value, offset: int) -> None:
    kind = "aten::add.int" if offset > 0 else "aten::sub.int"
    op.become(kind, bind(kind, value, abs(offset)))


def _merge_literals(op: Op) -> bool:
    """Merge the two literals of `v + 3 - 1` or `v // 2 // 3`, for any `v`."""
    first, outer = op.args["a"], op.args.get("b")
    if type(outer) is not int or not isinstance(first, Value) or first.op is None or first.op.kind not in _KINDS[:-1]:
        return False
    value, inner = first.op.args["a"], first.op.args.get("b")
    if type(inner) is not int or not isinstance(value, Value) or max(abs(inner), abs(outer)) >= _LARGEST:
        return False
    signs = {"aten::add.int": 1, "aten::sub.int": -1}
    if op.kind in signs and first.op.kind in signs:
        if offset := signs[op.kind] * outer + signs[first.op.kind] * inner:
            _become_sum(op, value, offset)
        else:
            op.replace_with(value)
    elif op.kind == first.op.kind == "aten::floordiv.int" and inner > 0 and outer > 0:
        op.become(op.kind, bind(op.kind, value, inner * outer))
    else:
        return False
    return True

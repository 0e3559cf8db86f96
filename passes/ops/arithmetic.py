"""Elementwise arithmetic, comparisons and logic."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Symbolic, example
from unjit.passes.ops.record import (
    OP,
    Result,
    Trait,
    each,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _binary(op: str, out: Result, first: Any, second: Any, alpha: Any = 1) -> Node:
    if out.dtype == torch.bool:
        return _logical("minimum" if op in ("mul", "minimum") else "maximum", out, first, second)
    first, second = make.cast(first, out.dtype), make.cast(second, out.dtype)
    return make.binary(op, first, second if alpha == 1 else make.mul(second, alpha))


def _div(out: Result, first: Any, second: Any, rounding: str | None = None) -> Node:
    return _binary("floor_divide" if rounding else "div", out, first, second)


def trunc(x: Tensor) -> Tensor:
    return x.clamp_min(0).floor() + x.clamp_max(0).ceil() if x.is_floating_point() else x.clone()


def _div_towards_zero(first: Tensor, second: Any, rounding: str | None = None) -> Any:
    if rounding != "trunc":
        return NotImplemented
    if torch.result_type(first, second).is_floating_point:
        return trunc(first / second)
    second = second if isinstance(second, Tensor) else torch.full((), second)
    return first.abs() // second.abs() * first.sign() * second.sign()


def _pow(out: Result, base: Any, exponent: Any) -> Node:
    base = make.cast(base, out.dtype)
    if isinstance(exponent, Node) and exponent.data is not None and not exponent.rank:
        exponent = exponent.data.item()
    if isinstance(exponent, Node | Symbolic):
        if not out.dtype.is_floating_point:
            return _integer_power(base, make.cast(exponent, out.dtype))
    elif exponent == 0:
        return make.full(base.shape, 1, out.dtype)
    elif exponent in range(-64, 65) or out.dtype in make.INTEGERS:
        if exponent < 0 and out.dtype in make.INTEGERS:
            raise Limit("integers to a negative power")
        power = _product(base, abs(int(exponent)))
        return power if exponent > 0 else make.div(1, power)
    elif abs(exponent) == 0.5:
        return make.unary("sqrt" if exponent > 0 else "rsqrt", base)
    return _binary("pow", out, base, exponent)


def _integer_power(base: Node, exponent: Node) -> Node:
    """Exponentiation by squaring. Squares that the exponent does not need are skipped, so they cannot overflow."""
    one, result, exponent = make.cast(1, base.dtype), make.cast(1, base.dtype), make.bounded(exponent, 0, 63)
    for _ in range(6):
        result = make.mul(result, make.where(make.binary("eq", make.binary("remainder", exponent, 2), 1), base, one))
        exponent = make.binary("floor_divide", exponent, 2)
        base = _product(make.where(make.binary("gt", exponent, 0), base, one), 2)
    return result


def _product(x: Node, count: int) -> Node:
    if count == 1:
        return x
    root = _product(x, count // 2)
    return make.mul(make.mul(root, root), x) if count % 2 else make.mul(root, root)


def _compare(op: str, out: Result, *operands: Any) -> Node:
    stand_ins = [
        torch.empty([0] * min(x.rank, 1), dtype=x.dtype) if isinstance(x, Node) else example(x) for x in operands
    ]
    dtype = torch.result_type(*stand_ins)
    return make.binary(op, *(make.cast(x, torch.int32 if dtype == torch.bool else dtype) for x in operands))


def _is_close(first: Tensor, second: Tensor, rtol: float, atol: float, equal_nan: bool) -> Any:
    if not first.is_floating_point():
        return NotImplemented
    distance = (first - second).abs()
    is_close = (first == second) | ((distance <= atol + (second * rtol).abs()) & (distance < torch.inf))
    return is_close | (first.isnan() & second.isnan()) if equal_nan else is_close


def _logical(op: str, out: Result, *operands: Any) -> Node:
    """Truth values are computed as the numbers 0 and 1."""
    return make.cast(make.binary(op, *(make.cast(make.cast(x, torch.bool), torch.int32) for x in operands)), torch.bool)


def _bitwise(name: str, out: Result, *operands: Any) -> Node:
    if out.dtype == torch.bool:
        return _logical(_LOGIC[name], out, *operands)
    return make.binary(f"bitwise_{name}", *(make.cast(x, out.dtype) for x in operands))


def _shift(op: str, out: Result, x: Any, bits: Any) -> Node:
    """The shift has to be less than the width of the dtype."""
    widest = torch.iinfo(out.dtype).bits - 2
    factor = make.take(
        make.constant(2 ** torch.arange(widest + 1)), 0, make.bounded(make.cast(bits, torch.int64), 0, widest)
    )
    return _binary(op, out, x, factor)


def _clamp(out: Result, x: Node, low: Any = None, high: Any = None) -> Node:
    x = make.cast(x, out.dtype)
    if out.dtype.is_floating_point and isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
        return make.clip(x, low, high)
    x = x if low is None else make.binary("maximum", x, low)
    return x if high is None else make.binary("minimum", x, high)


def _where(out: Result, condition: Node, *branches: Any) -> Node:
    return make.where(make.cast(condition, torch.bool), *(make.cast(x, out.dtype) for x in branches))


_LOGIC = {"and": "minimum", "or": "maximum", "xor": "ne"}
_PROMOTED = OP(dtype=dtypes.promoted)
_PLAIN = _PROMOTED(Trait.ROUNDS_ONCE)
_BROADCAST = _PROMOTED(rank=ranks.broadcast)
_TRUTH = OP(dtype=partial(dtypes.always, torch.bool))
_CHOICE = _BROADCAST(Trait.FRESH | Trait.ORDER_BLIND | Trait.TAKES_INTEGERS_AS_DATA, lower=_where)

RECORDS = {
    **{op: _PLAIN(Trait.FORGETS_ITS_RESULT, lower=partial(_binary, op)) for op in ("add", "sub", "mul")},
    "rsub": _PLAIN(
        Trait.TAKES_INTEGERS_AS_DATA,
        rank=ranks.broadcast,
        lower=lambda out, first, second, alpha: _binary("sub", out, second, first, alpha),
    ),
    "div": _PLAIN(decompose=_div_towards_zero, lower=_div),
    "true_divide": _PROMOTED(Trait.FRESH),
    **each("multiply divide subtract clip", OP(Trait.FRESH)),
    "floor_divide": _BROADCAST(lower=partial(_binary, "floor_divide")),
    **{op: _PROMOTED(lower=partial(_binary, op)) for op in ("remainder", "maximum", "minimum")},
    "fmod": OP(decompose=lambda first, second: first.abs() % abs(second) * first.sign()),
    "atan2": OP(lower=partial(_binary, "atan2")),
    "pow": _PROMOTED(lower=_pow),
    "square": OP(Trait.FRESH, dtype=dtypes.kept_if_floating),
    **{op: _TRUTH(Trait.ORDER_BLIND, lower=partial(_compare, op)) for op in make.COMPARISONS},
    **{f"logical_{name}": _TRUTH(Trait.ORDER_BLIND, lower=partial(_logical, _LOGIC[name])) for name in ("and", "or")},
    "logical_xor": OP(lower=partial(_logical, "ne")),
    "logical_not": _TRUTH(Trait.ORDER_BLIND, lower=lambda out, x: _logical("ne", out, x, True)),
    **{f"bitwise_{name}": OP(lower=partial(_bitwise, name)) for name in _LOGIC},
    **each("__and__ __or__", _BROADCAST(Trait.FRESH, Trait.TAKES_INTEGERS_AS_DATA)),
    "__xor__": _BROADCAST(Trait.FRESH),
    "bitwise_not": OP(dtype=dtypes.kept, decompose=lambda x: x.logical_not() if x.dtype == torch.bool else -x - 1),
    **each("bitwise_left_shift __lshift__", OP(lower=partial(_shift, "mul"))),
    **each("bitwise_right_shift __rshift__", OP(lower=partial(_shift, "floor_divide"))),
    "isnan": _TRUTH(decompose=lambda x: x != x),
    **each("isinf isfinite", _TRUTH),
    "isclose": OP(decompose=_is_close),
    **each("clamp clamp_min", OP(dtype=dtypes.clamp, lower=_clamp)),
    "clamp_max": OP(dtype=dtypes.clamp, lower=lambda out, x, high: _clamp(out, x, None, high)),
    **each("where.self where.ScalarSelf where.ScalarOther", _CHOICE),
    "where.Scalar": _CHOICE(dtype=dtypes.unknown),
    "masked_fill": OP(
        Trait.ORDER_BLIND | Trait.TAKES_INTEGERS_AS_DATA,
        dtype=dtypes.kept,
        lower=lambda out, x, mask, value: _where(out, mask, value, x),
    ),
    "quantize_per_tensor": OP(rank=ranks.same),
    "dequantize": OP(Trait.UNDECLARED_VIEW, rank=ranks.same),
}

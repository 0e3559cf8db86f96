"""Replace an activation that is written out as arithmetic by a single op, such as `F.silu` or `F.gelu`.

    before:  x * x.sigmoid(),  x * F.relu6(x + 3) / 6,  0.5 * x * (1 + torch.erf(x / math.sqrt(2)))
    after:   F.silu(x),        F.hardswish(x),          F.gelu(x)

GELU's tanh form is recognized too. The intermediate results must have no other readers.
"""

from __future__ import annotations

import math
from itertools import zip_longest

from unjit.passes.context import Context
from unjit.passes.fast.match import Match, is_floating, is_near, is_number, is_tensor, name_of
from unjit.passes.ir import Arg, Method, Op
from unjit.passes.ir.schemas import make_op

_PRODUCTS = tuple(
    f"aten::{op}.{overload}" for op in ("mul", "mul_", "div", "div_") for overload in ("Tensor", "Scalar")
)
_TANH_SLOPE = math.sqrt(2 / math.pi)


def fuse_activations(method: Method, context: Context) -> int:
    return sum(_fuse(op, context) for op in method.walk(*_PRODUCTS))


def _fuse(last: Op, context: Context) -> bool:
    for gate_index in (1, 0):
        for x in _candidates(last, context):
            match = Match(last, context)
            scale, factors = match.product(last.result, stop=x)
            if len(factors) != 2 or factors[1 - gate_index] is not x:
                continue
            fused = _activation(match, x, factors[gate_index], scale)
            if fused and match.is_closed([x]) and is_floating(x, context):
                kind, options = fused
                match.replace(make_op(kind, x, **options))
                return True
    return False


def _candidates(last: Op, context: Context) -> list[Arg]:
    _, factors = Match(last, context).product(last.result)
    return factors if len(factors) == 2 else []


def _activation(match: Match, x: Arg, gate: Arg, scale: float) -> tuple[str, dict[str, Arg]] | None:
    """The op that is `scale * x * gate`."""
    if op := match.take(gate, "sigmoid", "hardsigmoid"):
        kind = "aten::silu" if name_of(op) == "sigmoid" else "aten::hardswish"
        return (kind, {}) if op.args["self"] is x and is_near(scale, 1) else None
    if op := match.take(gate, "relu6", "hardtanh", "clamp"):
        source, *bounds = op.args.values()
        is_ramp = bounds in ([], [0, 6]) and match.shifted(source) == (x, 3)
        return ("aten::hardswish", {}) if is_ramp and is_near(scale, 1 / 6) else None
    curve, shift = match.shifted(gate) or (None, 0)
    if shift != 1 or not is_near(scale, 0.5) or not (op := match.take(curve, "erf", "tanh")):
        return None
    wanted = [0, math.sqrt(0.5)] if name_of(op) == "erf" else [0, _TANH_SLOPE, 0, _TANH_SLOPE * 0.044715]
    found = _polynomial(match, op.args["self"], x)
    if found is None or len(found) != len(wanted) or not all(map(is_near, found, wanted)):
        return None
    return "aten::gelu", {"approximate": "none" if name_of(op) == "erf" else "tanh"}


def _polynomial(match: Match, arg: Arg, x: Arg, depth: int = 8) -> list[float] | None:
    """The coefficients of the value as a polynomial in x, lowest degree first."""
    if arg is x or not is_tensor(arg):
        return [0, 1] if arg is x else [arg] if is_number(arg) else None
    op = match.take(arg, "add", "mul", "div", "pow") if depth else None
    if op is None:
        return None
    base, operand = list(op.args.values())[:2]
    if name_of(op) == "pow":
        return [0.0] * int(operand) + [1.0] if base is x and operand in (2, 3) else None
    first, second = (_polynomial(match, each, x, depth - 1) for each in (base, operand))
    if first is None or second is None:
        return None
    if name_of(op) == "add":
        return [a + b for a, b in zip_longest(first, second, fillvalue=0)]
    if name_of(op) == "div":
        return [a / second[0] for a in first] if len(second) == 1 and second[0] else None
    product = [0.0] * (len(first) + len(second) - 1)
    for i, a in enumerate(first):
        for j, b in enumerate(second):
            product[i + j] += a * b
    return product if len(product) <= 4 else None

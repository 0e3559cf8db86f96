"""Arithmetic, comparisons and activations."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

import torch

from unjit.converter.runtime.onnx_numbers import as_int64, shift
from unjit.converter.sources.onnx.builder import Builder, Rule, known_number, require
from unjit.converter.sources.onnx.terms import ELEMENTS, Node, Term, tensor_type
from unjit.passes.ir import Arg

_SAME_NAME = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor HardSwish IsNaN Log Log1p Mish
    Neg Reciprocal Relu Round Sigmoid Sign Sin Sinh Softplus Sqrt Tan Tanh"""
_UNARY = {name: name.lower() for name in _SAME_NAME.split()} | {"Not": "bitwise_not", "BitwiseNot": "bitwise_not"}
# The op, and the one that gives the same with its operands swapped.
_BINARY = {
    "Add": ("add", "add"),
    "Sub": ("sub", "rsub"),
    "Mul": ("mul", "mul"),
    "Equal": ("eq", "eq"),
    "Less": ("lt", "gt"),
    "LessOrEqual": ("le", "ge"),
    "Greater": ("gt", "lt"),
    "GreaterOrEqual": ("ge", "le"),
    **{f"{prefix}{name}": (f"__{name.lower()}__",) * 2 for name in ("And", "Or", "Xor") for prefix in ("", "Bitwise")},
}
_WITHOUT_KERNELS = (torch.uint16, torch.uint32, torch.uint64)
# These give the same bits whether or not a uint64 is taken for a negative number.
_SIGN_BLIND = {"Add", "Sub", "Mul", "Equal", "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", "Sum", "ReduceSum"}


def scalar(term: Term, beside: Term) -> Arg:
    """The term as a Python number, if that broadcasts with the other tensor in the same way."""
    keeps_rank = term.shape == () or (term.shape is not None and len(term.shape) <= len(beside.shape or ()))
    return known_number(term) if keeps_rank and not term.is_weight else None


def in_int64(rule: Rule) -> Rule:
    """Torch stores uint16, uint32 and uint64, and computes next to nothing with them."""

    def widened(b: Builder, n: Node) -> Arg:
        def widen(term: Term | None) -> Term | None:
            if term is None or term.dtype not in _WITHOUT_KERNELS:
                return term
            may_not_fit = term.dtype == torch.uint64 and n.op_type not in _SIGN_BLIND
            wide = b.call(as_int64, term) if may_not_fit else b.cast(term, torch.int64)
            return Term(tensor_type(ELEMENTS[torch.int64], term.shape), wide)

        if not any(term.dtype in _WITHOUT_KERNELS for term in n.operands):
            return rule(b, n)
        results = rule(b, replace(n, inputs=list(map(widen, n.inputs))))
        first, *others = results if isinstance(results, list) else [results]
        return [b.cast(first, n.result.dtype) if n.result.dtype in _WITHOUT_KERNELS else first, *others]

    return widened


def _binary(name: str, swapped: str | None, b: Builder, n: Node, overload: str = "", **options: Arg) -> Arg:
    if (number := scalar(n[1], n[0])) is not None:
        return b.op(f"{name}.Scalar{overload}", n[0], number, **options)
    if swapped and (number := scalar(n[0], n[1])) is not None:
        return b.op(f"{swapped}.Scalar", n[1], number)
    return b.op(f"{name}.Tensor{overload}", n[0], n[1], **options)


def _and(b: Builder, n: Node) -> Arg:
    """A mask is often built up from `True`."""
    others = [one for one, other in (n.operands, n.operands[::-1]) if scalar(other, one) is True]
    return others[0] if others else _binary("__and__", "__and__", b, n)


def _div(b: Builder, n: Node) -> Arg:
    if not n.x.dtype.is_floating_point:
        return _binary("div", None, b, n, "_mode", rounding_mode="trunc")
    return b.op("reciprocal", n[1]) if scalar(n[0], n[1]) == 1 else _binary("div", None, b, n)


def _pow(b: Builder, n: Node) -> Arg:
    base, exponent = n.operands
    number = scalar(exponent, base)
    if number is not None and base.dtype.is_floating_point:
        is_whole = isinstance(number, float) and number.is_integer() and abs(number) < 2**31
        return b.op("pow.Tensor_Scalar", base, int(number) if is_whole else number)
    if exponent.dtype == base.dtype:
        return b.op("pow.Tensor_Tensor", base, exponent)
    wide = torch.float64 if base.dtype.is_floating_point or exponent.dtype.is_floating_point else torch.int64
    return b.cast(b.op("pow.Tensor_Tensor", b.cast(base, wide), b.cast(exponent, wide)), base.dtype)


def _variadic(name: str, b: Builder, n: Node) -> Arg:
    result: Arg = n.x
    for term in n.operands[1:]:
        result = b.op(name, result, term)
    return result


def _extreme(name: str, bound: str, b: Builder, n: Node) -> Arg:
    number = scalar(n[1], n[0]) if len(n.operands) == 2 and n.x.dtype != torch.bool else None
    return _variadic(name, b, n) if number is None else b.op("clamp", n.x, **{bound: number})


def _where(b: Builder, n: Node) -> Arg:
    condition, first, second = n.operands
    numbers = scalar(first, condition), scalar(second, condition)
    if first.dtype in (torch.float32, torch.int64) and all(type(each) in (int, float) for each in numbers):
        return b.op("where.Scalar", condition, *numbers)
    if (number := scalar(first, second)) is not None:
        if (
            second.shape
            and None not in second.shape
            and n.result.shape == second.shape
            and second.dtype == torch.float32
        ):
            return b.op("masked_fill.Scalar", second, condition, number)
        return b.op("where.ScalarSelf", condition, number, second)
    if (number := scalar(second, first)) is not None:
        return b.op("where.ScalarOther", condition, first, number)
    return b.op("where.self", condition, first, second)


def _clip(b: Builder, n: Node) -> Arg:
    bounds = [n.given("min"), n.given("max")]
    numbers: list[Arg] = [bound and known_number(bound) for bound in bounds]
    if not any(bounds):
        return n.x
    if any(bound and number is None for bound, number in zip(bounds, numbers, strict=True)):
        return b.op("clamp.Tensor", n.x, *bounds)
    if n.version < 11 and n.x.dtype == torch.float16:  # the defaults are the ends of float32
        numbers = [number if abs(number) < 65520 else math.copysign(math.inf, number) for number in numbers]
    return b.op("hardtanh", n.x, *numbers) if numbers == [0, 6] else b.op("clamp", n.x, *numbers)


def _is_inf(b: Builder, n: Node) -> Arg:
    name = {(1, 1): "isinf", (1, 0): "isposinf", (0, 1): "isneginf"}.get(
        (n.get("detect_positive"), n.get("detect_negative"))
    )
    return b.op(name, n.x) if name else b.op("zeros_like", n.x, dtype=torch.bool)


def _hard_sigmoid(b: Builder, n: Node) -> Arg:
    alpha, beta = n.get("alpha"), n.get("beta")
    if math.isclose(alpha, 1 / 6, rel_tol=1e-7) and beta == 0.5:
        return b.op("hardsigmoid", n.x)
    return b.op("clamp", b.op("add.Scalar", b.op("mul.Scalar", n.x, alpha), beta), 0, 1)


def _selu(b: Builder, n: Node) -> Arg:
    alpha, gamma = n.get("alpha"), n.get("gamma")
    if (alpha, gamma) == (1.6732632, 1.050701):
        return b.op("selu", n.x)
    return b.op("mul.Scalar", b.op("elu", n.x, alpha), gamma)


def _prelu(b: Builder, n: Node) -> Arg:
    x, slope = n.operands
    require(n.version >= 7, "of an opset before 7")
    if slope.const is not None and x.shape and x.dtype.is_floating_point:
        is_per_channel = slope.dims[::-1][x.rank - 2 : x.rank - 1] == (slope.numel,) and x.rank > 1
        if is_per_channel or slope.numel == 1:
            return b.op("prelu", x, Term.of(slope.const.flatten(), name=slope.name))
    return b.op("where.self", b.op("lt.Scalar", x, 0), b.op("mul.Tensor", x, slope), x)


def _unary(name: str, b: Builder, n: Node) -> Arg:
    return b.op(name, n.x)


_RULES: dict[str, Rule] = {
    **{op: partial(_unary, name) for op, name in _UNARY.items()},
    **{op: partial(_binary, *names) for op, names in _BINARY.items()},
    "And": _and,
    "Div": _div,
    "Mod": lambda b, n: _binary("fmod" if n.get("fmod") else "remainder", None, b, n),
    "Pow": _pow,
    "Sum": partial(_variadic, "add.Tensor"),
    "Mean": lambda b, n: b.op("div.Scalar", _variadic("add.Tensor", b, n), len(n.operands)),
    "Min": partial(_extreme, "minimum", "max"),
    "Max": partial(_extreme, "maximum", "min"),
    "Where": _where,
    "Clip": _clip,
    "IsInf": _is_inf,
    "Celu": lambda b, n: b.op("celu", n.x, n.get("alpha")),
    "Elu": lambda b, n: b.op("elu", n.x, n.get("alpha")),
    "Gelu": lambda b, n: b.op("gelu", n.x, approximate=n.get("approximate")),
    "HardSigmoid": _hard_sigmoid,
    "LeakyRelu": lambda b, n: b.op("leaky_relu", n.x, n.get("alpha")),
    "PRelu": _prelu,
    "Selu": _selu,
    "ThresholdedRelu": lambda b, n: b.op("threshold", n.x, n.get("alpha"), 0.0),
}
RULES: dict[str, Rule] = {
    **{op: in_int64(rule) for op, rule in _RULES.items()},
    "BitShift": lambda b, n: b.call(shift, n[0], n[1], left=n.get("direction") == "LEFT"),
}

"""Elementwise mathematical functions. The decompositions stay accurate for both tiny and huge arguments."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.passes.analysis.forms import dtypes
from unjit.passes.ops.arithmetic import trunc
from unjit.passes.ops.record import (
    OP,
    Result,
    Trait,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node

_NEAR_ZERO = 0.03  # below this, four terms of a series are more accurate in float32 than a difference from 1
_NEAR_ZERO_IN_FLOAT64 = 1e-3
_FAR_FROM_ZERO = 1e9  # beyond this, x * x + 1 rounds to x * x


def unary(op: str, out: Result, x: Node) -> Node:
    is_whole_already = op in ("floor", "ceil", "round") and not out.dtype.is_floating_point
    return x if is_whole_already else make.unary(op, make.cast(x, out.dtype))


def _floats(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.float()


def _series_near_zero(x: Tensor, coefficients: Sequence[float], otherwise: Tensor) -> Tensor:
    """Use a power series near zero, and `otherwise` elsewhere. The coefficients are those of x, x**2 and so on."""
    x, reach = x.to(otherwise.dtype), _NEAR_ZERO_IN_FLOAT64 if otherwise.dtype == torch.float64 else _NEAR_ZERO
    near = x.clamp(-reach, reach)
    series = near * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        series = (series + coefficient) * near
    return torch.where(x.abs() < reach, series, otherwise)


def _halves_of_exp(x: Tensor) -> tuple[Tensor, Tensor]:
    return (x - math.log(2)).exp(), (-_floats(x) - math.log(2)).exp()


def _inverse_hyperbolic(x: Tensor, one: int) -> Tensor:
    """The logarithm of x + sqrt(x * x + one), without squaring a large x."""
    near = x.clamp(-_FAR_FROM_ZERO, _FAR_FROM_ZERO)
    root = (near * near + 1 if one > 0 else (near - 1) * (near + 1)).sqrt()
    return (near + root).log() + (x / _FAR_FROM_ZERO).clamp_min(1).log()


def _asinh(x: Tensor) -> Tensor:
    return _series_near_zero(x, (1, 0, -1 / 6), _inverse_hyperbolic(x.abs(), 1) * x.sign())


def _logaddexp(first: Tensor, second: Tensor) -> Tensor:
    distance = torch.where(first == second, 0, (first - second).abs())  # inf - inf would be NaN
    return first.maximum(second) + (-distance).exp().log1p()


def _erfc(x: Tensor, *, scaled: bool = False) -> Tensor:
    """For a large x, `1 - erf(x)` loses its digits, so a continued fraction is used there."""
    far, near = _floats(x).clamp_min(2), _floats(x).clamp_max(2)
    fraction = functools.reduce(lambda rest, depth: far + depth / 2 / rest, range(20, 0, -1), far)
    tail, head = 1 / math.sqrt(math.pi) / fraction, 1 - near.erf()
    return torch.where(x > 2, *((tail, head * (near * near).exp()) if scaled else (tail * (-far * far).exp(), head)))


def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


def _magnitude(x: Tensor) -> Any:
    """The absolute value of a complex number. Dividing by the larger part keeps the squares from overflowing."""
    if not x.is_complex():
        return NotImplemented
    larger, smaller = x.real.abs().maximum(x.imag.abs()), x.real.abs().minimum(x.imag.abs())
    return larger * (1 + (smaller / larger.clamp_min(torch.finfo(larger.dtype).tiny)).square()).sqrt()


def _angle(x: Tensor) -> Tensor:
    return x.imag.atan2(x.real) if x.is_complex() else torch.where(x != x, x, (x < 0).to(_floats(x).dtype) * math.pi)


_FLOAT = OP(dtype=partial(dtypes.for_whole, torch.float32))
_EXACT = OP(Trait.ORDER_BLIND, dtype=dtypes.kept)

RECORDS = {
    **{op: _EXACT(lower=partial(unary, op)) for op in ("neg", "floor", "ceil")},
    "abs": _EXACT(dtype=dtypes.real_part, decompose=_magnitude, lower=partial(unary, "abs")),
    "round": _EXACT(
        dtype=dtypes.kept_if_floating,
        lower=lambda out, x, decimals=0: NotImplemented if decimals else unary("round", out, x),
    ),
    "trunc": OP(dtype=dtypes.kept, decompose=trunc),
    "sign": OP(Trait.ORDER_BLIND, decompose=lambda x: (x > 0).int() - (x < 0).int()),
    "signbit": OP(decompose=_signbit),
    "angle": OP(decompose=_angle),
    "reciprocal": _FLOAT(decompose=lambda x: torch.div(torch.ones(()), x)),
    **{op: _FLOAT(lower=partial(unary, op)) for op in ("sqrt", "rsqrt", "exp", "log", "erf", "sin", "cos")},
    **{op: OP(lower=partial(unary, op)) for op in ("tan", "asin", "acos", "atan")},
    "log1p": _FLOAT(decompose=lambda x: _series_near_zero(x, (1, -1 / 2, 1 / 3, -1 / 4), (x + 1.0).log())),
    "expm1": _FLOAT(decompose=lambda x: _series_near_zero(x, (1, 1 / 2, 1 / 6, 1 / 24), x.exp() - 1)),
    "log2": _FLOAT(decompose=lambda x: x.log() / math.log(2)),
    "log10": _FLOAT(decompose=lambda x: x.log() / math.log(10)),
    "exp2": OP(decompose=lambda x: torch.pow(2.0, x)),
    "logaddexp": OP(decompose=_logaddexp),
    "logaddexp2": OP(
        decompose=lambda first, second: _logaddexp(first * math.log(2), second * math.log(2)) / math.log(2)
    ),
    "erfc": OP(decompose=_erfc),
    "special_erfcx": OP(decompose=partial(_erfc, scaled=True)),
    "sinh": OP(decompose=lambda x: _series_near_zero(x, (1, 0, 1 / 6), torch.sub(*_halves_of_exp(x)))),
    "cosh": OP(decompose=lambda x: torch.add(*_halves_of_exp(x))),
    "asinh": OP(decompose=_asinh),
    # The added root makes the result NaN below 1.
    "acosh": OP(decompose=lambda x: _inverse_hyperbolic(x, -1) + (x.clamp_max(1) - 1.0).sqrt()),
    "atanh": OP(decompose=lambda x: (x.log1p() - (-_floats(x)).log1p()) / 2),
}

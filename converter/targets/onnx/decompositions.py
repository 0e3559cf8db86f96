"""Torch's ops in terms of other torch ops, where the exporter's translation is wrong at some sizes or values.

Each gets the op's arguments as the schema has them, and returns `NotImplemented` where the translation is right.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table

aten = torch.ops.aten


def _expm1(x: Tensor) -> Tensor:
    """The error that rounding leaves in `exp(x) - 1` is also in its logarithm, and cancels."""
    power = x.exp()
    return torch.where(power == 1, x, torch.where(x.abs() < 1, (power - 1) * (x / power.log()), power - 1))


def _log1p(x: Tensor) -> Tensor:
    total = x + 1
    return torch.where(total == 1, x, torch.where(x.abs() < 1, total.log() * (x / (total - 1)), total.log()))


def _erfc(x: Tensor, *, scaled: bool = False) -> Tensor:
    """`1 - erf(x)` cancels for a large x, where the continued fraction converges."""
    fraction = functools.reduce(lambda rest, depth: x + depth / 2 / rest, range(20, 0, -1), x)
    tail, head = 1 / math.sqrt(math.pi) / fraction, 1 - x.erf()
    return torch.where(x > 2, tail, head * (x * x).exp()) if scaled else torch.where(x > 2, tail * (-x * x).exp(), head)


def _signbit(x: Tensor) -> Tensor:
    return (x < 0) | (x.reciprocal() < 0) if x.is_floating_point() else x < 0


def _sign(x: Tensor) -> Any:
    return (x > 0).to(x.dtype) - (x < 0).to(x.dtype) if x.is_floating_point() else NotImplemented


def _atan2(y: Tensor, x: Tensor) -> Tensor:
    ratio = torch.where((y == 0) & (x == 0), 0, torch.where(y.abs() == x.abs(), 1, y.abs() / x.abs()))
    angle = torch.where(_signbit(x), math.pi - ratio.atan(), ratio.atan())
    return angle * (1 - 2 * _signbit(y).to(angle.dtype))


def _angle(x: Tensor) -> Tensor:
    if x.is_complex():
        return _atan2(*torch.view_as_real(x).unbind(-1)[::-1])
    return torch.where(x.isnan(), x, (x < 0) * math.pi)


def _abs(x: Tensor) -> Any:
    if x.dtype != torch.complex64:
        return NotImplemented
    return torch.view_as_real(x).double().square().sum(-1).sqrt().float()


def _promoted(first: Any, second: Any) -> tuple[Tensor, Tensor]:
    dtype = torch.result_type(first, second)
    first, second = (x.to(dtype) if isinstance(x, Tensor) else torch.full((), x, dtype=dtype) for x in (first, second))
    return first, second


def _wraps(rest: Tensor, divisor: Tensor) -> Tensor:
    """Whether the remainder of a division that rounds towards zero has the wrong sign for one that rounds down."""
    return (rest != 0) & ((rest < 0) != (divisor < 0))


def _remainder(first: Any, second: Any) -> Any:
    if not torch.result_type(first, second).is_floating_point:
        return NotImplemented
    first, second = _promoted(first, second)
    rest = first.fmod(second)
    return torch.where(_wraps(rest, second), rest + second, rest)


def _divide(first: Any, second: Any, *, rounding_mode: str | None = None) -> Any:
    is_float = torch.result_type(first, second).is_floating_point
    if rounding_mode is None or (is_float and rounding_mode == "trunc"):
        return NotImplemented
    first, second = _promoted(first, second)
    if not is_float:
        return (first if rounding_mode == "floor" else first - first.fmod(second)) // second
    rest = first.fmod(second)
    quotient = (first - rest) / second - _wraps(rest, second).to(rest.dtype)
    whole = quotient.floor()
    return torch.where(second == 0, first / second, whole + (quotient - whole > 0.5).to(rest.dtype))


def _floor_divide(first: Any, second: Any) -> Any:
    is_float = torch.result_type(first, second).is_floating_point
    return _divide(first, second, rounding_mode="floor") if is_float else NotImplemented


def _power(base: Any, exponent: Any) -> Any:
    """onnxruntime raises integers to a power in float64."""
    dtype = torch.result_type(base, exponent)
    if dtype.is_floating_point or dtype.is_complex:
        is_root = isinstance(exponent, float) and abs(exponent) == 0.5  # for which torch has other results at -inf
        return (base.sqrt() if exponent > 0 else base.rsqrt()) if is_root else NotImplemented
    bits = exponent.bit_length() if isinstance(exponent, int) else torch.iinfo(dtype).bits - 1
    base, exponent = _promoted(base, exponent)
    result, square = ((exponent >= 0) | (base.abs() == 1)).to(dtype), base
    for bit in range(bits):
        result, square = torch.where(exponent & 1 << bit != 0, result * square, result), square * square
    return result


def _logaddexp(first: Tensor, second: Tensor, base: float = math.e) -> Tensor:
    gap = torch.where(first == second, 0, (first - second).abs())  # also of two infinities
    return torch.maximum(first, second) + (-gap * math.log(base)).exp().log1p() / math.log(base)


def _logcumsumexp(*_: Any) -> Tensor:
    raise NotImplementedError("ONNX can only add up the exponentials, which overflow or vanish")


def _in_dtype(reduce: Callable[..., Tensor], x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """The translation casts the result, not the terms."""
    return NotImplemented if dtype is None else reduce(x.to(dtype), *args)


def _product(x: Tensor, *args: Any, dtype: torch.dtype | None = None) -> Any:
    """onnxruntime multiplies integers in float64."""
    if (dtype := dtype or (x.dtype if x.is_floating_point() else torch.int64)).is_floating_point:
        return NotImplemented
    result = x.to(dtype).double().prod(*args)
    aten._assert_async.msg((result.abs() < 2**53).all(), "a product of integers is below 2**53")
    return result.long().to(dtype)


def _in_float64(statistic: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    """As torch does. In float32 the variance of a flat image is the square of the error in its mean."""
    if x.dtype == torch.float64 or x.is_complex():
        return decomposition_table[statistic](x, *args, **kwargs)
    result = statistic(x.double(), *args, **kwargs)
    return result.to(x.dtype) if isinstance(result, Tensor) else tuple(part.to(x.dtype) for part in result)


def _arange(start: Any, end: Any, step: Any = 1, *, dtype: torch.dtype | None = None, **_: Any) -> Any:
    """onnxruntime adds up the steps, and their errors with them."""
    if not any(isinstance(number, float | torch.SymFloat) for number in (start, end, step)):
        return NotImplemented
    if dtype and not dtype.is_floating_point:
        return NotImplemented
    return (torch.arange(math.ceil((end - start) / step)).double() * step + start).to(dtype or torch.float32)


def _split(x: Tensor, size: Any, dim: int = 0) -> Any:
    """The exporter cannot handle a list of parts whose size is free."""
    if not isinstance(size, torch.SymInt):
        return NotImplemented
    count = int((x.size(dim) + size - 1) // size)
    return [aten.slice(x, dim, part * size, (part + 1) * size if part < count - 1 else None) for part in range(count)]


def _average_pool(*args: Any) -> Any:
    if len(args) > 6 and args[6] is not None:
        raise NotImplementedError("ONNX has no divisor_override")
    return NotImplemented


def _diagonal(x: Tensor, offset: int = 0, first: int = 0, second: int = 1) -> Tensor:
    """The translation multiplies by a mask, so that one infinity spoils it."""
    x = x.movedim((first, second), (-2, -1))[..., max(-offset, 0) :, max(offset, 0) :]
    return x.flatten(-2).index_select(-1, torch.arange(torch.sym_min(*x.shape[-2:])) * (x.size(-1) + 1))


def _adaptive_pool(x: Tensor, size: Sequence[Any], *, is_max: bool = False) -> Any:
    """Gather windows of the greatest width along each axis in turn. The translation fixes the example's."""
    axes = range(x.dim() - len(size), x.dim())
    if all(isinstance(count, int) and count == 1 for count in size) and not is_max:
        return x.mean(list(axes), keepdim=True)
    pairs = zip(x.shape[axes[0] :], size, strict=True)
    if all(isinstance(old, int) and isinstance(new, int) and old % new == 0 for old, new in pairs) and not is_max:
        return getattr(F, f"avg_pool{len(size)}d")(x, [x.size(axis) // size[axis - axes[0]] for axis in axes])
    places = torch.arange(math.prod(x.shape[axes[0] :])).view(x.shape[axes[0] :]).expand(x.shape) if is_max else x
    for axis, count in reversed(list(zip(axes, size, strict=True))):
        length, steps = x.size(axis), torch.arange(count)[:, None]
        starts, ends = steps * length // count, ((steps + 1) * length + count - 1) // count
        taps = starts + torch.arange((length + count - 1) // count + 1)
        window: Any = (*[slice(None)] * axis, torch.minimum(taps, ends - 1))
        if is_max:
            x, best = x[window].max(axis + 1)
            places = places[window].gather(axis + 1, best.unsqueeze(axis + 1)).squeeze(axis + 1)
        else:
            later: Any = (..., *[None] * (x.dim() - axis - 1))
            x = torch.where((taps < ends)[later], x[window], 0).sum(axis + 1) / (ends - starts)[:, 0][later]
    return (x, places) if is_max else x


def resize_nearest(x: Tensor, size: Sequence[Any] | None, factors: Sequence[float] | None, offset: float = 0) -> Any:
    """onnxruntime divides by the factor where torch multiplies by its inverse, so now and then it takes another row."""
    old = x.shape[2:]
    size = size or [torch.sym_int(length * factor) for length, factor in zip(old, factors or (), strict=True)]
    ratios = factors or [new / length for length, new in zip(old, size, strict=True)]
    if not offset and all(isinstance(ratio, float) and math.log2(ratio).is_integer() for ratio in ratios):
        return NotImplemented
    for axis, (length, new) in reversed(list(enumerate(zip(old, size, strict=True), 2))):
        step = 1 / factors[axis - 2] if factors else length / new
        rows = ((torch.arange(new, dtype=torch.float32) + offset) * step).long()
        x = x.index_select(axis, torch.minimum(rows, torch.full((), length - 1)))
    return x


def _overloads(decomposition: Callable[..., Any], *names: str) -> dict[Any, Callable[..., Any]]:
    parts = (name.partition(".") for name in names)
    return {getattr(getattr(aten, op), overload or "default"): decomposition for op, _, overload in parts}


_TORCHS_OWN = (aten.logit.default, aten.heaviside.default, aten.logsumexp.default, aten.xlogy.Tensor)
_STATISTICS = (aten.var.correction, aten.std.correction, aten.var_mean.correction, aten.std_mean.correction)
_SUMS = (aten.sum.default, aten.sum.dim_IntList, aten.mean.dim)
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    **{op: decomposition_table[op] for op in _TORCHS_OWN},
    **{op: partial(_in_float64, op) for op in _STATISTICS},
    **{op: partial(_in_dtype, op) for op in _SUMS},
    **_overloads(_expm1, "expm1", "special_expm1"),
    **_overloads(_log1p, "log1p"),
    **_overloads(_erfc, "erfc", "special_erfc"),
    **_overloads(partial(_erfc, scaled=True), "special_erfcx"),
    **_overloads(_signbit, "signbit"),
    **_overloads(_sign, "sign"),
    **_overloads(_atan2, "atan2"),
    **_overloads(_angle, "angle"),
    **_overloads(_abs, "abs"),
    **_overloads(_remainder, "remainder.Tensor", "remainder.Scalar", "remainder.Scalar_Tensor"),
    **_overloads(_divide, "div.Tensor_mode", "div.Scalar_mode"),
    **_overloads(_floor_divide, "floor_divide"),
    **_overloads(_power, "pow.Tensor_Tensor", "pow.Tensor_Scalar", "pow.Scalar"),
    **_overloads(lambda x: -F.softplus(-x), "log_sigmoid"),
    **_overloads(_logaddexp, "logaddexp"),
    **_overloads(partial(_logaddexp, base=2), "logaddexp2"),
    **_overloads(_logcumsumexp, "logcumsumexp"),
    **_overloads(_product, "prod", "prod.dim_int"),
    **_overloads(_arange, "arange.start", "arange.start_step"),
    **_overloads(_split, "split.Tensor"),
    **_overloads(_average_pool, "avg_pool2d", "avg_pool3d"),
    **_overloads(_diagonal, "diagonal", "diagonal_copy"),
    **_overloads(_adaptive_pool, *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3))),
    **_overloads(partial(_adaptive_pool, is_max=True), *(f"adaptive_max_pool{rank}d" for rank in (1, 2, 3))),
    **_overloads(resize_nearest, *(f"upsample_nearest{rank}d.vec" for rank in (1, 2, 3))),
    **_overloads(partial(resize_nearest, offset=0.5), *(f"_upsample_nearest_exact{rank}d.vec" for rank in (1, 2, 3))),
}

"""Functions that `model.py` gets for ONNX's number types and quantization."""

from __future__ import annotations

import torch
from torch import Tensor


def as_int64(x: Tensor) -> Tensor:
    """Convert uint64, which torch cannot compute with, to int64."""
    signed = x.long()
    if (signed < 0).any():
        raise OverflowError("a uint64 value does not fit into int64")
    return signed


def shift(x: Tensor, by: Tensor, *, left: bool) -> Tensor:
    """Shift the bits of any integer type. A negative shift, or one of the full width, leaves only the sign."""
    bits, wide, by = 8 * x.element_size(), x.long(), by.long()
    by = torch.where((by < 0) | (by >= bits), 64, by)
    if left:
        return (wide << by).to(x.dtype)
    return (wide >> by if x.dtype.is_signed else (wide >> by) & ~(-1 << 64 - by)).to(x.dtype)


def to_narrow_integer(x: Tensor, low: int, high: int) -> Tensor:
    """An integer of 2 or 4 bits, in a byte. Beyond its range an integer wraps around, and a float gives 0."""
    whole = x.long()
    if x.is_floating_point():
        whole = whole * ((low <= whole) & (whole <= high))
    return ((whole - low) % (high - low + 1) + low).to(torch.int8 if low else torch.uint8)


def to_float4(x: Tensor) -> Tensor:
    """The nearest float4_e2m1, in a byte."""
    x = x.float().nan_to_num(-0.0).clamp(-6, 6)
    step = torch.where(x.abs() < 2, 0.5, torch.where(x.abs() < 4, 1.0, 2.0))
    return ((x / step).round() * step).to(torch.float8_e4m3fn)


def to_float8(x: Tensor, dtype: torch.dtype, *, saturate: bool) -> Tensor:
    """Cast to float8. Overflow gives the largest value if `saturate`, else infinity, or NaN if the type has none."""
    x, info = x.float(), torch.finfo(dtype)
    if saturate:
        return x.clamp(info.min, info.max).to(dtype)
    return (x.masked_fill(x.abs() > 464, torch.nan) if dtype == torch.float8_e4m3fn else x).to(dtype)


def to_power_of_two(x: Tensor) -> Tensor:
    """Round up to the next float8_e8m0fnu, within its range."""
    mantissa, exponent = x.double().abs().clamp(2.0**-127, 2.0**127).frexp()
    bits = (exponent + 127 - (mantissa == 0.5).int()).masked_fill(x.isnan(), 255)
    return bits.to(torch.uint8).view(torch.float8_e8m0fnu)


def spread_along(values: Tensor, x: Tensor, axis: int | None, block: int) -> Tensor:
    """Scales or zero points, in a shape that broadcasts against `x`."""
    if axis is None or values.dim() == 0:
        return values.reshape(())
    if block:
        return values.repeat_interleave(block, axis).narrow(axis, 0, x.size(axis))
    return values.reshape(-1, *[1] * (x.dim() - 1 - axis % x.dim()))


def quantize(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    dtype: torch.dtype,
    bounds: tuple[float, float],
    axis: int | None = None,
    block: int = 0,
) -> Tensor:
    steps = (x / spread_along(scale, x, axis, block)).float()
    steps = steps if dtype.is_floating_point else steps.round()
    if zero is not None:
        steps = steps + spread_along(zero.float(), x, axis, block)
    return steps.clamp(*bounds).to(dtype)


def dequantize(x: Tensor, scale: Tensor, zero: Tensor | None, axis: int | None = None, block: int = 0) -> Tensor:
    steps = x.float() if zero is None else x.float() - spread_along(zero.float(), x, axis, block)
    return steps * spread_along(scale.float(), x, axis, block)


def quantize_dynamically(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Quantize to uint8, with a scale and a zero point that cover the range of `x` and zero."""
    low, high = x.min().clamp(max=0), x.max().clamp(min=0)
    scale = torch.where(high == low, 1.0, (high - low) / 255)
    zero = (-low / scale).round().clamp(0, 255)
    return ((x / scale).round() + zero).clamp(0, 255).to(torch.uint8), scale, zero.to(torch.uint8)


def matmul_integer(a: Tensor, b: Tensor, a_zero: Tensor | None, b_zero: Tensor | None) -> Tensor:
    """Multiply in float64, where the sums are exact. 1-d zero points are per row of `a`, or per column of `b`."""
    rows = a.double() if a_zero is None else a.double() - (a_zero[:, None] if a_zero.dim() == 1 else a_zero)
    return (rows @ (b.double() if b_zero is None else b.double() - b_zero)).int()


def dynamic_matmul(x: Tensor, weight: Tensor, scale: Tensor, zero: Tensor | None) -> Tensor:
    """`x @ weight` for a weight in integers, with `x` quantized for this call."""
    steps, step, middle = quantize_dynamically(x)
    return matmul_integer(steps, weight, middle, zero).float() * (step * scale)

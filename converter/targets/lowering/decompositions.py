"""Torch's ops in terms of other torch ops, where torch's own decomposition is missing or leads nowhere.

Each gets the op's arguments in the order of the schema, as real tensors, and may return `NotImplemented`.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_NEAR_ZERO = 0.03  # below this, four terms of a series have more digits than a difference from 1
_FAR_FROM_ZERO = 1e9  # from where 1 counts for nothing beside a square


def _split(x: Tensor, sizes: int | Sequence[int], dim: int) -> list[Tensor]:
    if isinstance(sizes, int):
        sizes = [min(sizes, x.size(dim) - start) for start in range(0, x.size(dim), sizes)]
    return [x.narrow(dim, end - size, size) for size, end in zip(sizes, itertools.accumulate(sizes), strict=True)]


def _tensor_split(x: Tensor, places: Any, dim: int) -> Any:
    """Torch reads a tensor of places straight from its memory, where the recorder would not notice."""
    if not isinstance(places, Tensor):
        return NotImplemented
    return x.tensor_split(list(map(int, places)) if places.dim() else int(places), dim)


def _extreme(name: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return getattr(torch, f"{name}imum")(x, dim)
    if dim is None:
        return getattr(x, f"a{name}")()
    return getattr(x, f"a{name}")(dim, keepdim), getattr(x, f"arg{name}")(dim, keepdim)


def _variance(x: Tensor, *settings: Any) -> Any:
    if len(settings) != 3 or isinstance(settings[1], bool):
        return NotImplemented  # an older overload, which torch leads here
    dims, correction, keepdim = settings
    centered = x - x.mean(dims, keepdim=True)
    total = (centered * centered).sum(dims, keepdim=keepdim)
    return total / (x.numel() // total.numel() - (1 if correction is None else correction))


def _deviation(x: Tensor, *settings: Any) -> Any:
    variance = _variance(x, *settings)
    return variance if variance is NotImplemented else variance.sqrt()


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    if threshold < 20:
        return NotImplemented
    return (torch.relu(x * beta) + (-(x * beta).abs()).exp().log1p()) / beta


def _log_softmax(x: Tensor, dim: int, *_: Any) -> Tensor:
    shifted = x - x.amax(dim, keepdim=True)
    return shifted - shifted.exp().sum(dim, keepdim=True).clamp_min(1).log()  # it is 1 or more already


def _trunc(x: Tensor) -> Tensor:
    return x.clamp_min(0).floor() + x.clamp_max(0).ceil() if x.is_floating_point() else x


def _div(first: Tensor, second: Any, rounding: str | None = None) -> Any:
    if rounding != "trunc":
        return NotImplemented
    if torch.result_type(first, second).is_floating_point:
        return _trunc(first / second)
    second = torch.as_tensor(second)
    return first.abs() // second.abs() * first.sign() * second.sign()


def _fmod(first: Tensor, second: Any) -> Tensor:
    return first.abs() % abs(second) * first.sign()


def _series_near_zero(x: Tensor, coefficients: Sequence[float], otherwise: Tensor) -> Tensor:
    """The coefficients are those of x, its square and so on."""
    x = x.to(otherwise.dtype)
    near = x.clamp(-_NEAR_ZERO, _NEAR_ZERO)
    series = near * coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        series = (series + coefficient) * near
    return torch.where(x.abs() < _NEAR_ZERO, series, otherwise)


def _halves_of_exp(x: Tensor) -> tuple[Tensor, Tensor]:
    return (x - math.log(2)).exp(), (-x - math.log(2)).exp()


def _inverse_hyperbolic(x: Tensor, one: int) -> Tensor:
    """The logarithm of x + sqrt(x * x + one), without squaring a large x."""
    near = x.clamp(-_FAR_FROM_ZERO, _FAR_FROM_ZERO)
    root = (near * near + 1 if one > 0 else (near - 1) * (near + 1)).sqrt()
    return (near + root).log() + (x / _FAR_FROM_ZERO).clamp_min(1).log()


def _asinh(x: Tensor) -> Tensor:
    return _series_near_zero(x, (1, 0, -1 / 6), _inverse_hyperbolic(x.abs(), 1) * x.sign())


def _logaddexp(first: Tensor, second: Tensor) -> Tensor:
    distance = torch.where(first == second, 0, (first - second).abs())  # two infinities are no distance apart
    return first.maximum(second) + (-distance).exp().log1p()


def _channel_shuffle(x: Tensor, groups: int) -> Tensor:
    return x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2)


def _roll(x: Tensor, shifts: Sequence[int], dims: Sequence[int]) -> Tensor:
    rolled = x if dims else x.flatten()
    for shift, dim in zip(shifts, dims or [0], strict=True):
        size = rolled.size(dim)
        rolled = torch.cat(rolled.split([-shift % size, size - -shift % size], dim)[::-1], dim)
    return rolled


def _unfold(x: Tensor, kernel: Sequence[int], dilation: Any, padding: Any, stride: Any) -> Tensor:
    """A convolution of each channel with one unit kernel for each tap."""
    taps, channels = math.prod(kernel), x.size(-3)
    units = torch.eye(taps, dtype=x.dtype).view(taps, 1, *kernel).repeat(channels, 1, 1, 1)
    return F.conv2d(x, units, None, stride, padding, dilation, channels).flatten(-2)


DECOMPOSITIONS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("split", "split_with_sizes", "unsafe_split", "unsafe_split_with_sizes"), _split),
    "unbind": lambda x, dim: [x.select(dim, index) for index in range(x.size(dim))],
    "tensor_split": _tensor_split,
    "roll": _roll,
    "channel_shuffle": _channel_shuffle,
    "im2col": _unfold,
    "fill": lambda x, value: torch.as_tensor(value).expand(x.shape),
    "max": partial(_extreme, "max"),
    "min": partial(_extreme, "min"),
    "var": _variance,
    "std": _deviation,
    "_log_softmax": _log_softmax,
    "softplus": _softplus,
    "log_sigmoid": lambda x: -_softplus(-x),
    "_prelu_kernel": lambda x, slope: x.clamp_min(0) + x.clamp_max(0) * slope,
    "reciprocal": lambda x: torch.div(torch.ones(()), x),
    "log1p": lambda x: _series_near_zero(x, (1, -1 / 2, 1 / 3, -1 / 4), (x + 1).log()),
    "expm1": lambda x: _series_near_zero(x, (1, 1 / 2, 1 / 6, 1 / 24), x.exp() - 1),
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "exp2": lambda x: torch.pow(2.0, x),
    "erfc": lambda x: 1 - x.erf(),
    "sinh": lambda x: _series_near_zero(x, (1, 0, 1 / 6), torch.sub(*_halves_of_exp(x))),
    "cosh": lambda x: torch.add(*_halves_of_exp(x)),
    "asinh": _asinh,
    "acosh": lambda x: _inverse_hyperbolic(x, -1) + (x.clamp_max(1) - 1).sqrt(),  # which is NaN below 1
    "atanh": lambda x: (x.log1p() - (-x).log1p()) / 2,
    "logaddexp": _logaddexp,
    "sign": lambda x: (x > 0).to(x.dtype) - (x < 0).to(x.dtype),
    "trunc": _trunc,
    "div": _div,
    "fmod": _fmod,
    "isnan": lambda x: x != x,
}

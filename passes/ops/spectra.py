"""Complex numbers and Fourier transforms. A complex node becomes a pair of real ones in `small/pairs.py`."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.ir.guards import require
from unjit.passes.ir.sizes import Dim, apply, product_of
from unjit.passes.ops.record import (
    OP,
    Result,
    each,
)
from unjit.passes.small import fourier, make, pairs
from unjit.passes.small.graph import Node

_LONGEST_BY_CONVOLUTION = 1024  # the longest STFT window that becomes a convolution, whose weights then take 4 MB


def _stacked(real: Node, imaginary: Node) -> Node:
    return make.concat([make.reshape(x, (*x.shape, 1)) for x in (real, imaginary)], real.rank)


def _unstacked(x: Node) -> list[Node]:
    return [make.reshape(make.part(x, x.rank - 1, which, 1), x.shape[:-1]) for which in (0, 1)]


def _conjugate(x: Node) -> Node:
    return pairs.pair(pairs.part_of(x, 0), make.unary("neg", pairs.part_of(x, 1))) if x.dtype.is_complex else x


def _transformed(x: Node, axes: Sequence[int], *, forwards: bool) -> Node:
    """An unscaled FFT. The inverse is the forward one, with real and imaginary parts swapped before and after."""
    order = 1 if forwards else -1
    both = _stacked(*pairs.parts_of(x)[::order])
    for axis in axes:
        require("ge", x.shape[axis], 1)
        both = make.like("Fourier transform", both, both.shape, axis=axis)
    return pairs.pair(*_unstacked(both)[::order])


def _scaled(x: Node, count: Dim, how: int) -> Node:
    """Divide by 1, sqrt(count) or count, for `how` of 0, 1 or 2."""
    if not how:
        return x
    factor = apply("pow", count, -0.5 * how)
    return (
        pairs.pair(*(make.mul(part, factor) for part in pairs.parts_of(x)))
        if x.dtype.is_complex
        else make.mul(x, factor)
    )


def _between_complex(out: Result, x: Node, axes: Sequence[int], scaling: int, forwards: bool) -> Node:
    return _scaled(_transformed(x, axes, forwards=forwards), product_of(x.shape[axis] for axis in axes), scaling)


def _from_real(out: Result, x: Node, axes: Sequence[int], scaling: int, is_half: bool) -> Node:
    spectrum = _between_complex(out, x, axes, scaling, forwards=True)
    return make.part(spectrum, axes[-1], 0, x.shape[axes[-1]] // 2 + 1) if is_half else spectrum


def _to_real(out: Result, x: Node, axes: Sequence[int], scaling: int, length: Dim) -> Node:
    """The missing half of the spectrum mirrors the given one."""
    *others, last = axes
    half = make.part(_transformed(x, others, forwards=False) if others else x, last, 0, length // 2 + 1)
    whole = make.concat([half, make.flip(_conjugate(make.part(half, last, 1, (length - 1) // 2)), last)], last)
    signal = pairs.part_of(_transformed(whole, [last], forwards=False), 0)
    return _scaled(signal, product_of(signal.shape[axis] for axis in axes), scaling)


def _full_window(window: Tensor | None, width: int | None, length: int, dtype: torch.dtype) -> Tensor:
    window = torch.ones(width or length, dtype=dtype) if window is None else window
    spare = length - window.size(0)
    return F.pad(window, (spare // 2, spare - spare // 2))


def _stft(x: Tensor, length: int, hop: int | None, width: int | None, window: Tensor | None, *settings: Any) -> Any:
    *centring, is_scaled, is_half, gives_complex, aligns = settings
    if aligns:
        return NotImplemented
    if centring and centring[0]:
        x = F.pad(x[None], (length // 2, length // 2), centring[1])[0]
    window, hop = _full_window(window, width, length, x.dtype), hop or length // 4
    if x.dtype == window.dtype == torch.float32 and length <= _LONGEST_BY_CONVOLUTION:
        basis = fourier.turns(length if is_half is False else length // 2 + 1, length, length) * length ** (
            -0.5 * is_scaled
        )
        weights = (torch.cat([basis.real, basis.imag]).float() * window)[:, None]
        parts = F.conv1d(x.unsqueeze(-2), weights, stride=hop).chunk(2, -2)
        return torch.complex(*parts) if gives_complex else torch.stack(parts, -1)
    frames = x.unfold(-1, length, hop) * window
    transform = torch.fft.rfft if is_half or (is_half is None and not frames.is_complex()) else torch.fft.fft
    spectra = transform(frames, norm="ortho" if is_scaled else None).transpose(-1, -2)
    return spectra if gives_complex or (gives_complex is None and frames.is_complex()) else torch.view_as_real(spectra)


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """Overlap-add: sum the columns, each shifted by one hop more than the one before."""
    length, count = frames.shape[-2:]
    pieces = F.pad(frames, (0, 0, 0, -length % hop)).split(hop, -2)
    rows = functools.reduce(torch.add, (F.pad(each, (at, len(pieces) - 1 - at)) for at, each in enumerate(pieces)))
    return rows.mT.flatten(-2)[..., : length + hop * (count - 1)]


def _istft(x: Tensor, length: int, hop: int | None, width: int | None, window: Tensor | None, *settings: Any) -> Any:
    is_centred, is_scaled, is_half, wanted, gives_complex = settings
    if gives_complex or is_half is False:
        return NotImplemented
    window, hop = _full_window(window, width, length, x.dtype.to_real()), hop or length // 4
    frames, start = torch.fft.irfft(x, length, -2, "ortho" if is_scaled else None), length // 2 * is_centred
    signal, envelope = (
        _overlapped(each * window[:, None], hop)[..., start : None if wanted else -start or None]
        for each in (frames, window[:, None].expand(-1, x.size(-1)))
    )
    result = signal / envelope
    return F.pad(result, (0, wanted - result.size(-1))) if wanted else result


RECORDS = {
    "complex": OP(lower=lambda out, real, imaginary: pairs.pair(real, imaginary)),
    "polar": OP(decompose=lambda size, angle: torch.complex(size * angle.cos(), size * angle.sin())),
    "view_as_complex": OP(lower=lambda out, x: pairs.pair(*_unstacked(x))),
    "view_as_real": OP(lower=lambda out, x: _stacked(*pairs.parts_of(x))),
    "real": OP(lower=lambda out, x: pairs.part_of(x, 0)),
    "imag": OP(lower=lambda out, x: pairs.part_of(x, 1)),
    **each("_conj _conj_physical", OP(lower=lambda out, x: _conjugate(x))),
    "_fft_c2c": OP(lower=_between_complex),
    "_fft_r2c": OP(lower=_from_real),
    "_fft_c2r": OP(lower=_to_real),
    "stft": OP(decompose=_stft),
    "istft": OP(decompose=_istft),
}

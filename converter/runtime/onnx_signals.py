"""Functions that `model.py` gets for ONNX's Fourier transforms and its norm over neighbouring channels."""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor


def as_complex(x: Tensor) -> Tensor:
    """The last axis of `x` holds the real part, or the real and the imaginary part."""
    x = x if x.element_size() >= 4 else x.float()
    return x[..., 0] if x.size(-1) == 1 else torch.complex(x[..., 0], x[..., 1])


def dft(x: Tensor, length: int | None, axis: int, *, inverse: bool, onesided: bool) -> Tensor:
    signal, axis = as_complex(x), axis % x.dim()
    if inverse and onesided:
        return torch.fft.irfft(signal, length, axis)[..., None].to(x.dtype)
    transform = torch.fft.ifft if inverse else torch.fft.rfft if onesided else torch.fft.fft
    return torch.view_as_real(transform(signal, length, axis).resolve_conj()).to(x.dtype)


def stft(x: Tensor, length: int, step: int, window: Tensor | None, onesided: bool) -> Tensor:
    frames = as_complex(x if x.dim() == 3 else x[..., None]).unfold(1, length, step)
    spectra = torch.fft.fft(frames if window is None else frames * window)
    return torch.view_as_real(spectra[..., : length // 2 + 1] if onesided else spectra).to(x.dtype)


def local_response_norm(x: Tensor, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    """Unlike in torch, a window of even size covers one more channel after its centre than before it."""
    squares = F.pad(x.square().movedim(1, -1), ((size - 1) // 2, size // 2))
    return x / (bias + alpha * squares.unfold(-1, size, 1).mean(-1).movedim(-1, 1)) ** beta

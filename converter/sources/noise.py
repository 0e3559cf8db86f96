"""The numbers that stand in for random ones while two models are compared."""

from __future__ import annotations

import functools

import torch
from torch import Tensor


@functools.cache
def noise_table(kind: str) -> Tensor:
    """Evenly spread quantiles, in a scrambled order that is the same on every machine."""
    shares = ((torch.arange(4099) ** 3 * 1237 + 1500) % 4099 + 0.5).double() / 4099
    return (torch.special.ndtri(shares) if kind == "normal" else shares).float()

"""Round a layer's weights so that their errors cancel on the inputs that it usually gets.

The weights of a row are rounded one at a time, and the remaining ones are adjusted by least squares to offset each
error. That is the method of GPTQ (Frantar and others, 2022), within blocks of neighbouring inputs.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.small.graph import Node

_BLOCK = 288  # inputs per block; errors are offset only within a block
_ROWS = 256  # input rows that are sampled from each call
_DAMPING = 0.02  # added to the diagonal, as a fraction of its mean, for inputs that the examples leave at zero


def _in_blocks(x: Tensor) -> Tensor:
    """From (groups, rows, inputs) to (blocks, rows, inputs of a block)."""
    width = min(x.size(2), _BLOCK)
    return F.pad(x, (0, -x.size(2) % width)).unflatten(2, (-1, width)).transpose(1, 2).flatten(0, 1)


def moments(layer: Node, x: Tensor, generator: torch.Generator) -> Tensor | None:
    """The second moments `X.T @ X` of the layer's inputs, per block, over a sample of positions in `x`."""
    if layer.op == "conv" and layer.rank == 4:
        x = F.pad(x, [amount for pair in reversed(layer["padding"]) for amount in pair])
        for axis, taps, gap, step in zip(
            (2, 3), layer["weight"].shape[2:], layer["dilation"], layer["stride"], strict=True
        ):
            x = x.unfold(axis, gap * (taps - 1) + 1, step)[..., ::gap]
        x = x.movedim(1, 3)
    elif layer.op != "linear":
        return None
    places = x.shape[:3] if layer.op == "conv" else x.shape[:-1]
    chosen = torch.unravel_index(torch.randperm(places.numel(), generator=generator)[:_ROWS], places or (1,))
    rows = (x if places else x[None])[chosen].flatten(1)
    blocks = _in_blocks(rows.unflatten(1, (layer.attrs.get("groups", 1), -1)).transpose(0, 1))
    return blocks.mT @ blocks


def rounded(weight: Tensor, moments: Tensor | None = None, groups: int = 1) -> tuple[Tensor, Tensor]:
    """The integers, and a scale for each output."""
    scales = weight.flatten(1).abs().amax(1) / 127
    scales = torch.where(scales > 1e-30, scales, 1e-12)
    steps = weight.flatten(1) / scales[:, None]
    if moments is not None and moments.isfinite().all():
        blocks = _compensated(_in_blocks(steps.unflatten(0, (groups, -1))), moments)
        steps = blocks.unflatten(0, (groups, -1)).transpose(1, 2).flatten(2).flatten(0, 1)[:, : steps.size(1)]
    return steps.round().to(torch.int8).reshape(weight.shape), scales


def _compensated(steps: Tensor, moments: Tensor) -> Tensor:
    size = moments.diagonal(0, 1, 2).mean(1).clamp_min(1e-30)[:, None, None]
    damped = moments.double() / size + _DAMPING * torch.eye(moments.size(1))
    spread = torch.linalg.cholesky(damped.inverse(), upper=True).float()
    columns, errors = steps.mT.clone(memory_format=torch.contiguous_format), torch.zeros_like(steps.mT)
    for at in range(columns.size(1)):
        wanted = columns[:, at] - (spread[:, None, :at, at] @ errors[:, :at])[:, 0]
        columns[:, at] = wanted.round().clamp(-127, 127)
        errors[:, at] = (wanted - columns[:, at]) / spread[:, at, at, None]
    return columns.mT

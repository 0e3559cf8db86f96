"""Functions that `model.py` gets for onnxruntime's weights of a few bits, and for its dynamically quantized LSTM."""

from __future__ import annotations

import torch
from torch import Tensor

from unjit.converter.runtime.onnx_numbers import dynamic_matmul


def unpack_bits(packed: Tensor, bits: int) -> Tensor:
    """The numbers in each byte, the lowest bits first."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=packed.device)
    return (packed[..., None] >> shifts & 2**bits - 1).flatten(-2)


def scale_blocks(steps: Tensor, scales: Tensor, zeros: Tensor | int, block: int) -> Tensor:
    """Each run of `block` steps on the last axis has its own scale and zero point."""
    width = steps.size(-1)
    if isinstance(zeros, Tensor):
        zeros = zeros.repeat_interleave(block, -1)[..., :width]
    return (steps.to(scales.dtype) - zeros) * scales.repeat_interleave(block, -1)[..., :width]


def unpack_weight(
    packed: Tensor, scales: Tensor, zeros: Tensor | None, shape: tuple[int, int], bits: int, block: int
) -> Tensor:
    """Dequantize a linear layer's weight. uint8 zero points are packed too; the default is the middle of the range."""
    rows, width = shape
    if zeros is not None:
        zeros = unpack_bits(zeros.view(rows, -1), bits) if zeros.dtype == torch.uint8 else zeros.view(rows, -1)
    steps = unpack_bits(packed.view(rows, -1), bits)[:, :width]
    return scale_blocks(steps, scales.view(rows, -1), 2 ** (bits - 1) if zeros is None else zeros, block)


def unpack_floats(packed: Tensor, peaks: Tensor, shape: tuple[int, int], block: int, is_normal: bool) -> Tensor:
    """A weight in bitsandbytes' NF4 or FP4, with the highest bits of a byte first."""
    plain = [0.0, 1 / 192, 2 / 3, 1.0, 1 / 3, 1 / 2, 1 / 6, 1 / 4]
    below = [-1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0]
    above = [0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0]
    levels = peaks.new_tensor(below + above if is_normal else plain + [-level for level in plain])
    codes = unpack_bits(packed.view(-1, 1), 4).flip(1).flatten()[: shape[0] * shape[1]]
    return scale_blocks(levels[codes.long()], peaks, 0, block).view(shape)


def dynamic_lstm(
    x: Tensor,
    weight: tuple[Tensor, Tensor, Tensor],
    recurrence: tuple[Tensor, Tensor, Tensor],
    bias: Tensor | None,
    lengths: Tensor | None,
    hidden: Tensor | None,
    cell: Tensor | None,
    is_reversed: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """A quantized LSTM. Each weight is (integers, scales, zero points). The state is quantized anew at each step."""
    steps = torch.arange(len(x), device=x.device)[:, None].expand(x.shape[:2])
    lengths = torch.full_like(steps[0], len(x)) if lengths is None else lengths
    backwards, sides = torch.where(steps < lengths, lengths - 1 - steps, steps)[..., None], []
    for side in range(len(weight[0])):
        order = backwards if side or is_reversed else steps[..., None]
        given = dynamic_matmul(x.take_along_dim(order, 0)[: int(lengths.max())], *(part[side] for part in weight))
        given = given if bias is None else given + bias[side].view(2, -1).sum(0)
        zeros = x.new_zeros(x.size(1), recurrence[0].size(1))
        last = state = zeros if hidden is None else hidden[side]
        memory, states = zeros if cell is None else cell[side], [zeros] * len(x)
        for step, own in enumerate(given):
            takes, shows, keeps, new = (own + dynamic_matmul(state, *(part[side] for part in recurrence))).chunk(4, -1)
            goes_on = step < lengths[:, None]
            memory = torch.where(goes_on, keeps.sigmoid() * memory + takes.sigmoid() * new.tanh(), memory)
            states[step] = state = torch.where(goes_on, shows.sigmoid() * memory.tanh(), 0)
            last = torch.where(goes_on, state, last)
        sides.append((torch.stack(states).take_along_dim(order, 0), last, memory))
    outputs, lasts, memories = zip(*sides, strict=True)
    return torch.stack(outputs, 1), torch.stack(lasts), torch.stack(memories)

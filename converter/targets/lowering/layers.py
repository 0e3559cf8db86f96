"""The rules for layers: products, convolutions, norms, pools, interpolation and recurrence. See `rules.py`."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.converter.targets.lowering import ops
from unjit.converter.targets.lowering.graph import Limit, Node, Shape


def _linear(out: Tensor, x: Node, weight: Node, bias: Node | None) -> Any:
    if weight.data is None or weight.rank != 2 or (bias and (bias.data is None or bias.shape != weight.shape[:1])):
        return NotImplemented
    return ops.linear(x, weight.data, ops.weights(bias))


def _matmul(out: Tensor, first: Node, second: Node) -> Node:
    first = ops.reshape(first, (1, -1)) if first.rank == 1 else first
    return ops.matmul(first, ops.reshape(second, (-1, 1)) if second.rank == 1 else second)


def _each(sizes: int | Sequence[int], rank: int) -> Shape:
    sizes = [sizes] if isinstance(sizes, int) else sizes
    return tuple(sizes) * (rank // len(sizes))


def _convolution(out: Tensor, x: Node, weight: Node, bias: Node | None, *geometry: Any) -> Node:
    kernel, offset, rank = ops.weights(weight), ops.weights(bias), x.rank - 2
    stride, padding, dilation, extra = (_each(geometry[at], rank) for at in (0, 1, 2, 4))
    transposed, groups = geometry[3], geometry[5]
    offset = kernel.new_zeros(out.shape[1]) if offset is None else offset
    if not transposed:
        return ops.conv(x, kernel, offset, stride, [(amount, amount) for amount in padding], dilation, groups)
    kernel = kernel.unflatten(0, (groups, -1)).transpose(1, 2).flatten(0, 1)
    borders = [(-amount, more - amount) for amount, more in zip(padding, extra, strict=True)]
    if all(after <= 0 for _, after in borders):
        return ops.pad(ops.conv_transpose(x, kernel, offset, stride, dilation, groups), borders)
    spread = ops.conv_transpose(x, kernel, torch.zeros_like(offset), stride, dilation, groups)
    return ops.add(ops.pad(spread, borders), offset.view(-1, *[1] * rank))


def _attention(out: Tensor, query: Node, key: Node, value: Node, mask: Node | None, *settings: Any) -> Node:
    """A query that may attend to nothing gives zeros. The softmax gets such a row unmasked, so that it makes no NaN."""
    dropout, is_causal, scale, is_grouped = settings
    if dropout:
        raise Limit("random numbers")
    if is_grouped:
        key, value = (_for_each_head(x, query.shape[-3]) for x in (key, value))
    query = ops.mul(query, query.shape[-1] ** -0.5 if scale is None else scale)
    scores = ops.matmul(query, ops.swap(key, key.rank - 2, key.rank - 1))
    if is_causal:
        scores = ops.add(scores, torch.full(scores.shape[-2:], -math.inf).triu(1))
    if mask is None:
        return ops.matmul(ops.along("softmax", scores, scores.rank - 1, is_alive=True), value)
    zero, last = ops.cast(0, scores.dtype), [mask.rank - 1]
    if mask.dtype == torch.bool:
        is_alive = ops.binary("gt", ops.reduce("amax", ops.cast(mask, scores.dtype), last), 0)
        mask = ops.where(mask, zero, ops.cast(-math.inf, scores.dtype))
    else:
        is_alive = ops.binary("gt", ops.reduce("amax", mask, last), -math.inf)
    scores = ops.add(scores, ops.where(is_alive, ops.cast(mask, scores.dtype), zero))
    result = ops.matmul(ops.along("softmax", scores, scores.rank - 1, is_alive=True), value)
    return ops.mul(result, ops.cast(is_alive, result.dtype))


def _for_each_head(x: Node, heads: int) -> Node:
    groups, rest = x.shape[:-2], x.shape[-2:]
    repeated = ops.expand(ops.reshape(x, (*groups, 1, *rest)), (*groups, heads // groups[-1], *rest))
    return ops.reshape(repeated, (*groups[:-1], heads, *rest))


# Norms


def _affine(x: Node, weight: Node | None, bias: Node | None, shape: Sequence[int]) -> Node:
    x = ops.mul(x, ops.reshape(weight, shape)) if weight else x
    return ops.add(x, ops.reshape(bias, shape)) if bias else x


def _per_channel(x: Node) -> Shape:
    return (-1, *[1] * (x.rank - 2))


def _layer_norm(out: Tensor, x: Node, shape: Shape, weight: Node, bias: Node, epsilon: float, *_: Any) -> Node:
    rows = ops.reshape(x, (*x.shape[: -len(shape)], -1))
    return _affine(ops.normalize(rows, epsilon), weight, bias, [-1])


def _group_norm(out: Tensor, x: Node, groups: int, weight: Node, bias: Node, epsilon: float, *_: Any) -> Node:
    rows = ops.normalize(ops.reshape(x, (x.shape[0], groups, -1)), epsilon)
    return _affine(ops.reshape(rows, x.shape), weight, bias, _per_channel(x))


def _batch_norm(
    is_instance: bool, out: Tensor, x: Node, weight: Node, bias: Node, mean: Node, variance: Node, *rest: Any
) -> Any:
    measures, _, epsilon = rest[:3]
    if measures and mean:
        raise Limit("running statistics that are being updated")
    if measures and is_instance:
        return _group_norm(out, x, x.shape[1], weight, bias, epsilon)
    if measures:
        channels = ops.swap(x, 0, 1)
        rows = ops.normalize(ops.reshape(channels, (x.shape[1], -1)), epsilon)
        return _affine(ops.swap(ops.reshape(rows, channels.shape), 0, 1), weight, bias, _per_channel(x))
    scale = (ops.weights(variance).double() + epsilon).rsqrt() * (ops.weights(weight) if weight else 1)
    shift = (ops.weights(bias) if bias else 0) - ops.weights(mean) * scale
    return _affine(x, ops.constant(scale), ops.constant(shift), _per_channel(x))


# Pools


def _batched(x: Node, rank: int) -> Node:
    return ops.reshape(x, (1,) * (rank + 2 - x.rank) + x.shape)


def _window_padding(out: Tensor, x: Node, reach: Shape, stride: Shape, padding: Shape) -> list[tuple[int, int]]:
    """With enough at the end for the last window, which `ceil_mode` may have added."""
    axes = zip(x.shape[2:], out.shape[-len(reach) :], reach, stride, padding, strict=True)
    return [(edge, max((count - 1) * step + window - size - edge, edge)) for size, count, window, step, edge in axes]


def _max_pool(rank: int, out: Tensor, x: Node, *geometry: Any) -> Node:
    if not x.dtype.is_floating_point:  # the runtimes pool only floats
        x = ops.cast(ops.bounded(x, -(2**24), 2**24), torch.float32)
    x = _batched(x, rank)
    kernel, stride, padding, dilation = (_each(sizes or geometry[0], rank) for sizes in _listed(geometry[:4]))
    reach = tuple(gap * (taps - 1) + 1 for gap, taps in zip(dilation, kernel, strict=True))
    amounts = _window_padding(out, x, reach, stride, padding)
    if reach == kernel:
        return ops.pool("max_pool", x, kernel, stride, amounts)
    return ops.dilated_max_pool(x, kernel, stride, amounts, dilation)


def _listed(arguments: Sequence[Any]) -> list[list[int]]:
    return [[sizes] if isinstance(sizes, int) else sizes for sizes in arguments]


def _avg_pool(rank: int, out: Tensor, x: Node, *geometry: Any) -> Node:
    if not x.dtype.is_floating_point:
        raise Limit("integers")
    x = _batched(x, rank)
    kernel, stride, padding = (_each(sizes or geometry[0], rank) for sizes in _listed(geometry[:3]))
    amounts = _window_padding(out, x, kernel, stride, padding)
    result = ops.pool("avg_pool", ops.pad(x, amounts), kernel, stride)
    # Torch may leave the padding out of the divisor. Its result on ones, beside ours, shows how.
    ones, op = torch.ones(1, 1, *x.shape[2:]), getattr(torch.ops.aten, f"avg_pool{rank}d")
    ours = op(F.pad(ones, [amount for pair in amounts[::-1] for amount in pair]), kernel, stride)
    correction = op(ones, *geometry) / ours
    return result if bool((correction == 1).all()) else ops.mul(result, correction)


def _adaptive_pool(op: str, rank: int, out: Tensor, x: Node, *_: Any) -> Node:
    x, counts = _batched(x, rank), out.shape[-rank:]
    reduction = "amax" if op == "max_pool" else "mean"
    if set(counts) == {1}:
        return ops.reduce(reduction, x, range(2, x.rank))
    if all(size % count == 0 for size, count in zip(x.shape[2:], counts, strict=True)):
        kernel = tuple(size // count for size, count in zip(x.shape[2:], counts, strict=True))
        return x if set(kernel) == {1} else ops.pool(op, x, kernel, kernel)
    for axis, count in enumerate(counts, 2):
        size = x.shape[axis]
        bins = [ops.narrow(x, axis, at * size // count, -(-(at + 1) * size // count)) for at in range(count)]
        x = ops.concat([ops.reduce(reduction, part, [axis]) for part in bins], axis)
    return x


def _with_indices(pool: Callable[..., Node], out: Sequence[Tensor], x: Node, *settings: Any) -> list[Node]:
    """No target has the second, which is refused only if it is used."""
    return [pool(out[0], x, *settings), Node("pool indices", (x,), tuple(out[1].shape), out[1].dtype)]


# Interpolation


def _upsample(name: str, rank: int, out: Tensor, x: Node, *settings: Any) -> Any:
    """`settings` are the size, whether corners are aligned unless it is to nearest, and a scale for each axis."""
    is_nearest = "nearest" in name
    if len(settings) == 3 - is_nearest and not isinstance(settings[-1], float) and (rank > 1 or settings[-1]):
        return NotImplemented  # the overload that takes all the scales as one list
    align, scales = not is_nearest and settings[1], settings[-rank:]
    axes = list(zip(x.shape[2:], out.shape[2:], scales, strict=True))
    if all(align or scale is None or size * scale == count for size, count, scale in axes):
        if name == "upsample_bilinear2d" and min(*x.shape[2:], *out.shape[2:]) > 1:
            return ops.resize(x, out.shape[2:], "bilinear", align)
        if is_nearest and rank == 2 and all(count % size == 0 for size, count, _ in axes):
            return ops.resize(x, out.shape[2:], "nearest", align_corners=False)
    # Every mode is a linear map along each axis in turn. Its matrix is what it makes of the unit vectors.
    op = getattr(torch.ops.aten, name).default
    for axis, (size, count, scale) in enumerate(axes):
        # The other axes have two elements, since antialiasing skips an image that is one wide.
        units = torch.eye(size).view(1, size, *ops.with_size([1] * rank, axis, size))
        units = units.expand(1, size, *ops.with_size([2] * rank, axis, size))
        only = [scale if at == axis else None for at in range(rank)]
        scaled = op(units, ops.with_size([2] * rank, axis, count), *[align] * (not is_nearest), *only)
        matrix = scaled.movedim(axis + 2, 2).reshape(size, count, -1)[..., 0]
        x = ops.swap(ops.linear(ops.swap(x, axis + 2, x.rank - 1), matrix.T), axis + 2, x.rank - 1)
    return x


_UPSAMPLERS = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)


# Recurrence


def _recurrent(cell: str, out: Any, x: Node, state: Any, parameters: Any, *settings: Any) -> list[Node]:
    if isinstance(settings[0], list):
        raise Limit("a packed sequence")
    has_bias, layers, _, _, is_bidirectional, batch_first = settings
    states, directions = state if cell == "lstm" else [state], 1 + is_bidirectional
    if len(parameters) != layers * directions * (2 + 2 * has_bias):
        raise Limit("a projection")
    x, remaining, finals = ops.swap(x, 0, 1) if batch_first else x, iter(parameters), []
    for layer in range(layers):
        outputs = []
        for backwards in range(directions):
            own = [ops.weights(next(remaining)) for _ in range(2 + 2 * has_bias)]
            own += [own[0].new_zeros(len(own[0]))] * (4 - len(own))
            at, steps = layer * directions + backwards, x.shape[0]
            first = [ops.narrow(part, 0, at, at + 1) for part in states]
            result = ops.recurrent(cell, ops.flip(x, 0) if backwards else x, first, own)
            output = ops.narrow(result, 0, 0, steps)
            outputs.append(ops.flip(output, 0) if backwards else output)
            finals.append([ops.narrow(result, 0, row, row + 1) for row in range(steps - 1, result.shape[0])])
        x = ops.concat(outputs, 2)
    return [ops.swap(x, 0, 1) if batch_first else x, *(ops.concat(parts, 0) for parts in zip(*finals, strict=True))]


RULES: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    **dict.fromkeys(("matmul", "mm", "bmm", "mv", "dot"), _matmul),
    **dict.fromkeys(("convolution", "_convolution"), _convolution),
    "scaled_dot_product_attention": _attention,
    "layer_norm": _layer_norm,
    "group_norm": _group_norm,
    "batch_norm": partial(_batch_norm, False),
    "instance_norm": partial(_batch_norm, True),
    **{f"max_pool{rank}d": partial(_max_pool, rank) for rank in (1, 2, 3)},
    **{f"avg_pool{rank}d": partial(_avg_pool, rank) for rank in (1, 2, 3)},
    **{f"adaptive_avg_pool{rank}d": partial(_adaptive_pool, "avg_pool", rank) for rank in (1, 2, 3)},
    **{f"max_pool{rank}d_with_indices": partial(_with_indices, partial(_max_pool, rank)) for rank in (1, 2, 3)},
    **{
        f"adaptive_max_pool{rank}d": partial(_with_indices, partial(_adaptive_pool, "max_pool", rank))
        for rank in (1, 2, 3)
    },
    **{name: partial(_upsample, name, int(name.removesuffix("_aa")[-2])) for name in _UPSAMPLERS},
    **{cell: partial(_recurrent, cell) for cell in ("lstm", "gru", "rnn_tanh", "rnn_relu")},
}

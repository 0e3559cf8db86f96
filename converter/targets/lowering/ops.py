"""The small op set: one function makes each kind of node, and works out its shape.

Axes are torch's, and never negative. The operands of an elementwise op have one dtype and one rank, and broadcast
along axes of size 1. Weights are attributes, not inputs. A function may return its input if it has nothing to do.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from unjit.converter.targets.lowering.graph import Limit, Node, Shape

Operand: TypeAlias = Node | Tensor | float
Amounts: TypeAlias = Sequence[tuple[int, int]]  # before and after, for each axis

UNARY = (
    *("abs", "neg", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "log", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("relu", "sigmoid", "tanh", "silu", "mish", "hardswish", "hardsigmoid"),
)
BINARY = ("add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "maximum", "minimum", "atan2")
COMPARISONS = ("eq", "ne", "lt", "le", "gt", "ge")
REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")
LAYOUT = ("reshape", "transpose", "slice", "pad", "concat")
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FOLDED = {*BINARY, *COMPARISONS, "where"} - {"div"}  # which rounds integers in a runtime


def constant(data: Tensor) -> Node:
    return Node("constant", (), tuple(data.shape), data.dtype, {"data": data})


def _like(op: str, x: Node, shape: Sequence[int], **attrs: Any) -> Node:
    return Node(op, (x,), tuple(shape), x.dtype, attrs)


def with_size(shape: Sequence[int], axis: int, *sizes: int) -> Shape:
    """The shape with these sizes in place of one axis."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


# Layout


def reshape(x: Node, shape: Sequence[int]) -> Node:
    if x.data is not None:
        return constant(x.data.reshape(tuple(shape)))
    shape = tuple(math.prod(x.shape) // -math.prod(shape) if size == -1 else size for size in shape)
    return x if shape == x.shape else _like("reshape", x, shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.data is not None:
        return constant(x.data.permute(tuple(order)))
    if list(order) == sorted(order):
        return x
    return _like("transpose", x, [x.shape[axis] for axis in order], order=tuple(order))


def swap(x: Node, first: int, second: int) -> Node:
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


def crop(x: Node, ranges: Sequence[range]) -> Node:
    """Keep a range of each axis. Steps are positive, and a range ends just behind its last index."""
    if x.data is not None:
        return constant(x.data[tuple(slice(kept.start, kept.stop, kept.step) for kept in ranges)])
    shape = tuple(map(len, ranges))
    if 0 in shape:
        return constant(torch.empty(shape, dtype=x.dtype))
    tight = tuple(range(kept[0], kept[-1] + 1, kept.step if len(kept) > 1 else 1) for kept in ranges)
    return x if shape == x.shape else _like("slice", x, shape, ranges=tight)


def narrow(x: Node, axis: int, start: int | None, stop: int | None, step: int = 1) -> Node:
    return crop(x, [range(size)[start:stop:step] if at == axis else range(size) for at, size in enumerate(x.shape)])


def pad(x: Node, amounts: Amounts, mode: str = "constant", value: float = 0) -> Node:
    """The mode is constant, reflect, replicate or circular. The amounts of the last axes are enough.

    No runtime can be trusted with a negative amount, so that becomes a slice, and comes last since a mirror sees
    what is cut off.
    """
    amounts = [(0, 0)] * (x.rank - len(amounts)) + list(amounts)
    grow = tuple((max(before, 0), max(after, 0)) for before, after in amounts)
    if any(map(any, grow)):
        shape = [size + sum(pair) for size, pair in zip(x.shape, grow, strict=True)]
        if 0 in x.shape:
            x = constant(torch.full(shape, value, dtype=x.dtype))
        else:
            x = _like("pad", x, shape, amounts=grow, mode=mode, value=value)
    return crop(x, [range(max(-b, 0), size + min(a, 0)) for size, (b, a) in zip(x.shape, amounts, strict=True)])


def pad_axis(x: Node, axis: int, amounts: tuple[int, int], mode: str = "constant", value: float = 0) -> Node:
    return pad(x, [amounts] + [(0, 0)] * (x.rank - 1 - axis), mode, value)


def pad_by(x: Node, amounts: Node, value: float, shape: Sequence[int]) -> Node:
    """A constant pad by a tensor of (before, after) for each axis. `shape` holds only for the example."""
    return Node("pad_by", (x, amounts), tuple(shape), x.dtype, {"value": value})


def concat(parts: Sequence[Node], axis: int) -> Node:
    parts = [part for part in parts if 0 not in part.shape] or parts[:1]
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return parts[0] if len(parts) == 1 else Node("concat", tuple(parts), shape, parts[0].dtype, {"axis": axis})


def expand(x: Node, shape: Sequence[int]) -> Node:
    x = _with_rank(x, len(shape))
    if x.data is not None:
        return constant(x.data.expand(tuple(shape)))
    return x if x.shape == tuple(shape) else _like("expand", x, shape)


def flip(x: Node, axis: int) -> Node:
    return x if x.shape[axis] == 1 else _like("flip", x, x.shape, axis=axis)


def take(x: Node, axis: int, indices: Node) -> Node:
    """The node has a vector of indices, none of them negative."""
    flat, shape = reshape(indices, [-1]), with_size(x.shape, axis, *indices.shape)
    if flat.data is None or not torch.equal(flat.data.long(), torch.arange(x.shape[axis])):
        x = Node("take", (x, flat), with_size(x.shape, axis, *flat.shape), x.dtype, {"axis": axis})
    return reshape(x, shape)


def bounded(x: Node, low: int, high: int) -> Node:
    """Integers that are rejected outside these bounds. `exact.py` leaves no such node."""
    if x.data is None:
        return _like("bounded", x, x.shape, low=low, high=high)
    if ((x.data < low) | (x.data > high)).any():
        raise Limit(f"an integer outside {low:,} to {high:,}")
    return x


def _with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


# Elementwise


def cast(x: Operand, dtype: torch.dtype) -> Node:
    if not isinstance(x, Node):
        exact = torch.float64 if isinstance(x, float) else None
        return constant(torch.as_tensor(x, dtype=exact).to(dtype))
    if x.dtype == dtype:
        return x
    if x.data is not None:
        return constant(x.data.to(dtype))
    return binary("ne", x, 0) if dtype == torch.bool else Node("cast", (x,), x.shape, dtype)


def unary(op: str, x: Node, **attrs: float) -> Node:
    """One of `UNARY`, or gelu, gelu_tanh, leaky_relu (slope), elu (alpha), or clip (low, high)."""
    if x.data is not None and op in UNARY:
        return constant((getattr(torch, op, None) or getattr(torch.nn.functional, op))(x.data))
    return _like(op, x, x.shape, **attrs)


def clip(x: Node, low: float, high: float) -> Node:
    return unary("clip", x, low=low, high=high)


def binary(op: str, first: Operand, second: Operand) -> Node:
    """One of `BINARY` or `COMPARISONS`. A number or a tensor takes the dtype of the node beside it."""
    dtype = next(x.dtype for x in (first, second) if isinstance(x, Node))
    return _broadcast(op, [cast(first, dtype), cast(second, dtype)], torch.bool if op in COMPARISONS else dtype)


def add(first: Operand, second: Operand) -> Node:
    return binary("add", first, second)


def sub(first: Operand, second: Operand) -> Node:
    return binary("sub", first, second)


def mul(first: Operand, second: Operand) -> Node:
    return binary("mul", first, second)


def div(first: Operand, second: Operand) -> Node:
    return binary("div", first, second)


def where(condition: Node, yes: Node, no: Node) -> Node:
    """No node is two of its operands, on which LiteRT's GPU accelerator crashes."""
    yes, no = (cast(truth, torch.bool) if x is condition else x for x, truth in ((yes, True), (no, False)))
    result = _broadcast("where", [condition, yes, no], yes.dtype)
    return expand(yes, result.shape) if yes is no else result


def _broadcast(op: str, operands: Sequence[Node], dtype: torch.dtype) -> Node:
    rank = max(x.rank for x in operands)
    operands = [_with_rank(x, rank) for x in operands]
    shape = tuple(max(sizes) if all(sizes) else 0 for sizes in zip(*(x.shape for x in operands), strict=True))
    if op in _FOLDED and all(x.data is not None for x in operands):
        return constant(getattr(torch, op)(*(x.data for x in operands)))
    return Node(op, tuple(operands), shape, dtype)


def quantize(x: Node, scale: float, zero_point: int, dtype: torch.dtype) -> Node:
    """The result is quint8 or qint8, which layout ops keep. `int_repr` and `dequantize` lead back."""
    return Node("quantize", (x,), x.shape, dtype, {"scale": scale, "zero_point": zero_point})


# Along axes


def reduce(op: str, x: Node, axes: Sequence[int]) -> Node:
    """One of `REDUCTIONS`. The axes stay, with size 1."""
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    return _like(op, x, [1 if at in axes else size for at, size in enumerate(x.shape)], axes=axes) if axes else x


def argmax(x: Node, axis: int) -> Node:
    return Node("argmax", (x,), with_size(x.shape, axis, 1), torch.int64, {"axis": axis})


def along(op: str, x: Node, axis: int, **attrs: bool) -> Node:
    """softmax or cumsum. A softmax `is_alive` if each row is known to have a finite number."""
    return _like(op, x, x.shape, axis=axis, **attrs)


def normalize(x: Node, epsilon: float) -> Node:
    """To mean 0 and variance 1 along the last axis."""
    return _like("normalize", x, x.shape, epsilon=epsilon)


# Layers


def weights(x: Node | None) -> Any:
    if x is not None and x.data is None:
        raise Limit("weights that are computed from the input")
    return None if x is None else x.data


def linear(x: Node, weight: Tensor, bias: Tensor | None = None) -> Node:
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return _like("linear", x, (*x.shape[:-1], len(weight)), weight=weight, bias=bias)


def matmul(first: Node, second: Node) -> Node:
    """The node's operands have the same batch axes."""
    if second.data is not None and second.rank == 2 and second.dtype.is_floating_point:
        return linear(first, second.data.T)
    batch = _broadcast("add", [Node("", (), x.shape[:-2], x.dtype) for x in (first, second)], first.dtype).shape
    operands = tuple(expand(x, (*batch, *x.shape[-2:])) for x in (first, second))
    return Node("matmul", operands, (*batch, first.shape[-2], second.shape[-1]), first.dtype)


def conv(x: Node, weight: Tensor, bias: Tensor, stride: Shape, padding: Amounts, dilation: Shape, groups: int) -> Node:
    """Over one to three axes. It pads with zeros."""
    reach = [step * (size - 1) + 1 for step, size in zip(dilation, weight.shape[2:], strict=True)]
    shape = (x.shape[0], len(weight), *_windows(x, reach, stride, padding))
    geometry = {"stride": stride, "padding": tuple(padding), "dilation": dilation, "groups": groups}
    return _like("conv", x, shape, weight=weight, bias=bias, **geometry)


def conv_transpose(x: Node, weight: Tensor, bias: Tensor, stride: Shape, dilation: Shape, groups: int) -> Node:
    """Without padding. The weight is laid out as a convolution's: outputs, inputs of a group, kernel."""
    axes = zip(x.shape[2:], weight.shape[2:], stride, dilation, strict=True)
    shape = (x.shape[0], len(weight), *((size - 1) * step + gap * (taps - 1) + 1 for size, taps, step, gap in axes))
    return _like("conv_transpose", x, shape, weight=weight, bias=bias, stride=stride, dilation=dilation, groups=groups)


def pool(op: str, x: Node, kernel: Shape, stride: Shape, padding: Amounts | None = None) -> Node:
    """max_pool, whose padding never wins, or avg_pool, which has none. No window reaches past the padding."""
    padding = tuple(padding or [(0, 0)] * len(kernel))
    shape = (*x.shape[:2], *_windows(x, kernel, stride, padding))
    return _like(op, x, shape, kernel=kernel, stride=stride, padding=padding)


def dilated_max_pool(x: Node, kernel: Shape, stride: Shape, padding: Amounts, dilation: Shape) -> Node:
    """No runtime has it, and `exact.py` leaves no such node."""
    reach = [gap * (taps - 1) + 1 for gap, taps in zip(dilation, kernel, strict=True)]
    shape = (*x.shape[:2], *_windows(x, reach, stride, padding))
    return _like("max_pool", x, shape, kernel=kernel, stride=stride, padding=tuple(padding), dilation=dilation)


def _windows(x: Node, reach: Sequence[int], stride: Shape, padding: Amounts) -> list[int]:
    axes = zip(x.shape[2:], reach, stride, padding, strict=True)
    return [(size + sum(pair) - window) // step + 1 for size, window, step, pair in axes]


def resize(x: Node, size: Sequence[int], mode: str, align_corners: bool) -> Node:
    """An image, to nearest by whole factors, or bilinear with the scale that the two sizes imply."""
    return _like("resize", x, (*x.shape[:2], *size), mode=mode, align_corners=align_corners)


def recurrent(cell: str, x: Node, state: Sequence[Node], parameters: Sequence[Tensor]) -> Node:
    """One layer of lstm, gru, rnn_tanh or rnn_relu, forwards over (time, batch, features).

    Each state is (1, batch, hidden). The parameters are torch's four. The result is the output at each time,
    followed for an LSTM by the last cell state.
    """
    shape = (x.shape[0] + len(state) - 1, *state[0].shape[1:])
    return Node("recurrent", (x, *state), shape, x.dtype, {"cell": cell, "parameters": tuple(parameters)})

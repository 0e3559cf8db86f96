"""The small op set: one function makes each kind of node, and works out its shape.

Axes are in torch's order, and never negative. The operands of an elementwise op have the same dtype and rank, and
broadcast along axes of the fixed size 1. Weights are attributes, not inputs. A function may return its input if it has
nothing to do. Where sizes must match, the function adds a guard.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from unjit.passes.ir import sizes
from unjit.passes.ir.guards import decide, is_certain, require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import LEAF, Dim, Size, Symbolic, Term, apply, example, is_free, least, most, product_of
from unjit.passes.small.graph import Node, Shape, Span
from unjit.passes.small.grids import Grid

Operand: TypeAlias = Node | Tensor | Symbolic | complex
Amounts: TypeAlias = Sequence[tuple[Dim, Dim]]  # before and after, for each axis
Steps: TypeAlias = tuple[int, ...]  # a setting for each spatial axis

UNARY = (
    *("abs", "neg", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "log", "erf"),
    *("sin", "cos", "tan", "asin", "acos", "atan"),
    *("relu", "sigmoid", "tanh", "silu", "mish", "hardswish", "hardsigmoid"),
)
BINARY = ("add", "sub", "mul", "div", "floor_divide", "remainder", "pow", "maximum", "minimum", "atan2")
BITWISE = ("bitwise_and", "bitwise_or", "bitwise_xor")
COMPARISONS = sizes.COMPARISONS
REDUCTIONS = ("sum", "mean", "prod", "amax", "amin")
LAYOUT = ("reshape", "transpose", "slice", "pad", "concat")
WEIGHTS = ("weight", "bias", "parameters")  # the attributes that hold tensors
INTEGERS = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
_FOLDED = {*BINARY, *COMPARISONS, "where"} - {"div"}  # not div: runtimes truncate integers, and torch does not
_NODE_OPS = {"truediv": "div", "floordiv": "floor_divide", "mod": "remainder", "min": "minimum", "max": "maximum"}


def constant(data: Tensor) -> Node:
    return Node("constant", (), tuple(data.shape), data.dtype, {"data": data})


def like(op: str, x: Node, shape: Sequence[Dim], **attrs: Any) -> Node:
    return Node(op, (x,), tuple(shape), x.dtype, attrs)


def with_size(shape: Sequence[Dim], axis: int, *new: Dim) -> Shape:
    """The shape with these sizes in place of one axis."""
    return (*shape[:axis], *new, *shape[axis + 1 :])


def fixed(values: Sequence[Dim]) -> Steps:
    """The sizes as plain ints. Raises a `Limit` if one is free."""
    return tuple(map(int, values))


# Sizes as tensors


def dimension(x: Node, axis: int) -> Node:
    return Node("dimension", (x,), (1,), torch.int64, {"axis": axis})


def arange(length: Dim) -> Node:
    return Node("arange", (), (length,), torch.int64) if is_free(length) else constant(torch.arange(int(length)))


def places_along(x: Node, axis: int) -> Node:
    """The index of each element along one axis, in a shape that broadcasts against the node."""
    return reshape(arange(x.shape[axis]), with_size([1] * x.rank, axis, x.shape[axis]))


def full(shape: Sequence[Dim], value: Operand, dtype: torch.dtype) -> Node:
    return expand(cast(value, dtype), shape)


def _number(x: Symbolic, floats: torch.dtype) -> Node:
    """A node for a symbolic number. An integer expression stays one node, while float arithmetic is taken apart."""
    if not isinstance(x, Term) or x.op == LEAF:
        dtype = {int: torch.int64, float: floats, bool: torch.bool}[x.kind]
        return Node("number", (), (), dtype, {"value": x})
    dtype = {int: torch.int64, float: floats, bool: torch.int32}[sizes.kind_of(x.args[0])]
    operands = [cast(_number(own, floats) if isinstance(own, Symbolic) else own, dtype) for own in x.args]
    if x.op in ("float", "float32"):
        return cast(cast(operands[0], torch.float32 if x.op == "float32" else floats), floats)
    if x.op in ("and", "or", "not"):
        return binary("eq", operands[0], 0) if x.op == "not" else binary("gt", add(*operands), int(x.op == "and"))
    return (binary if len(operands) == 2 else unary)(_NODE_OPS.get(x.op, x.op), *operands)


# Layout


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    if -1 in shape:
        old, new = list(x.shape), [size for size in shape if size != -1]
        for size in [size for size in new if size]:  # most sizes cancel, and need not be multiplied out
            if size in old:
                old.remove(size)
                new.remove(size)
        rest = product_of(old) // product_of(new) if 0 not in new else 0
        shape = [rest if size == -1 else size for size in shape]
    if x.data is not None and not is_free(shape):
        return constant(x.data.reshape(fixed(shape)))
    return x if tuple(shape) == x.shape else like("reshape", x, shape)


def transpose(x: Node, order: Sequence[int]) -> Node:
    if x.data is not None:
        return constant(x.data.permute(tuple(order)))
    if list(order) == sorted(order):
        return x
    return like("transpose", x, [x.shape[axis] for axis in order], order=tuple(order))


def swap(x: Node, first: int, second: int) -> Node:
    return transpose(x, [{first: second, second: first}.get(axis, axis) for axis in range(x.rank)])


def move(x: Node, axis: int, place: int) -> Node:
    order = [other for other in range(x.rank) if other != axis]
    return transpose(x, [*order[:place], axis, *order[place:]])


def crop(x: Node, spans: Sequence[Span]) -> Node:
    """Keep a span of each axis. A span must lie within its axis, unless it is empty."""
    spans = [span._replace(step=1) if span.length == 1 else span for span in spans]
    shape = tuple(span.length for span in spans)
    if 0 in shape and not is_free(shape):
        return constant(torch.empty(fixed(shape), dtype=x.dtype))
    if x.op == "slice" and shape == (1,) and spans[0].start == 0:  # this often reaches a constant part of a concat
        return part(x.inputs[0], 0, x["spans"][0].start, 1)
    if x.op == "concat" and shape == x.inputs[0].shape and all(span[::2] == (0, 1) for span in spans):
        return x.inputs[0]
    if x.data is not None and not is_free(spans):
        return constant(x.data[tuple(slice(span.start, span.stop, span.step) for span in spans)])
    return x if shape == x.shape else like("slice", x, shape, spans=tuple(spans))


def part(x: Node, axis: int, start: Dim, length: Dim, step: int = 1) -> Node:
    return crop(x, [Span(start, length, step) if at == axis else Span(0, size) for at, size in enumerate(x.shape)])


def from_end(index: Dim, size: Dim) -> Dim:
    """Resolve an index that counts from the end if it is negative."""
    is_negative = apply("lt", index, 0)
    if isinstance(is_negative, Term) and (is_negative.from_data or len(set(is_negative.values)) > 1):
        return index + size * apply("int", is_negative)
    return index + size if decide("lt", index, 0) else index


def narrow(x: Node, axis: int, start: Dim | None, stop: Dim | None, step: int = 1) -> Node:
    """The bounds mean what they do in Python's slices."""
    size = x.shape[axis]
    is_open = stop is None or (isinstance(stop, int) and stop >= 2**31 - 1)
    start, stop = most(from_end(start or 0, size), 0), size if is_open else least(from_end(stop or 0, size), size)
    return part(x, axis, start, (most(stop - start, 0) + step - 1) // step, step)


def pad(x: Node, amounts: Amounts, mode: str = "constant", value: float = 0) -> Node:
    """Pad in the mode constant, reflect, replicate or circular. `amounts` may cover only the last axes.

    Runtimes are unreliable with negative amounts, so those become a slice. The slice comes after the pad, since a
    reflection also reads the part that is cut off.
    """
    amounts = [(0, 0)] * (x.rank - len(amounts)) + list(amounts)
    grow = tuple((most(before, 0), most(after, 0)) for before, after in amounts)
    spans = [
        Span(most(-before, 0), size + before + after) for size, (before, after) in zip(x.shape, amounts, strict=True)
    ]
    if any(map(any, grow)):
        shape = [size + before + after for size, (before, after) in zip(x.shape, grow, strict=True)]
        x = full(shape, value, x.dtype) if 0 in x.shape else like("pad", x, shape, amounts=grow, mode=mode, value=value)
    return crop(x, spans)


def pad_axis(x: Node, axis: int, amounts: tuple[Dim, Dim], mode: str = "constant", value: float = 0) -> Node:
    return pad(x, [amounts] + [(0, 0)] * (x.rank - 1 - axis), mode, value)


def concat(parts: Sequence[Node], axis: int) -> Node:
    parts = [each for each in parts if each.shape[axis] != 0] or parts[:1]
    shape = [
        sum(column) if at == axis else _common(column)
        for at, column in enumerate(zip(*(each.shape for each in parts), strict=True))
    ]
    return parts[0] if len(parts) == 1 else Node("concat", tuple(parts), tuple(shape), parts[0].dtype, {"axis": axis})


def _common(column: Sequence[Dim]) -> Dim:
    for size in column[1:]:
        if size != column[0]:
            require("eq", size, column[0])
    return min(column, key=_intricacy)


def _intricacy(size: Dim) -> int:
    return sum(1 + term.serial for product in size.parts for term in product) if isinstance(size, Size) else 0


def expand(x: Node, shape: Sequence[Dim]) -> Node:
    x = with_rank(x, len(shape))
    shape = [size if own == 1 else own for own, size in zip(x.shape, shape, strict=True)]
    if x.data is not None and not is_free(shape):
        return constant(x.data.expand(fixed(shape)))
    return x if x.shape == tuple(shape) else like("expand", x, shape)


def flip(x: Node, axis: int) -> Node:
    return x if x.shape[axis] == 1 else like("flip", x, x.shape, axis=axis)


def take(x: Node, axis: int, indices: Node) -> Node:
    """Select along an axis by indices that are not negative. The `take` node gets them as a vector."""
    flat, shape = reshape(indices, [product_of(indices.shape)]), with_size(x.shape, axis, *indices.shape)
    if x.data is not None and flat.data is not None:
        x = constant(x.data.index_select(axis, flat.data.long()))
    elif _counts_up(flat):
        x = part(x, axis, 0, flat.shape[0])
    elif (
        flat.data is None or flat.shape[0] != x.shape[axis] or not flat.data.long().equal(torch.arange(len(flat.data)))
    ):
        x = Node("take", (x, flat), with_size(x.shape, axis, *flat.shape), x.dtype, {"axis": axis})
    return reshape(x, shape)


def _counts_up(x: Node) -> bool:
    return _counts_up(x.inputs[0]) if x.op == "reshape" else x.op == "arange"


def gather(x: Node, axis: int, indices: Node) -> Node:
    """As torch's, for indices that are known to be within the axis."""
    if all(size == 1 for size in with_size(x.shape, axis)):
        return reshape(take(reshape(x, [x.shape[axis]]), 0, indices), indices.shape)
    return Node("gather", (x, cast(indices, torch.int64)), indices.shape, x.dtype, {"axis": axis})


def scatter(x: Node, axis: int, indices: Node, values: Node, how: str = "none") -> Node:
    """`values` have the shape of the indices. Each replaces an element, or is combined by add, mul, max or min."""
    if 0 in indices.shape:
        return x
    if indices.data is None or how != "none" or is_free(x.shape):
        return Node("scatter", (x, cast(indices, torch.int64), values), x.shape, x.dtype, {"axis": axis, "how": how})
    both = concat([reshape(x, [-1]), reshape(values, [-1])], 0)
    old, new = torch.arange(int(both.shape[0])).tensor_split([int(product_of(x.shape))])
    return take(
        both, 0, constant(old.view(fixed(x.shape)).scatter(axis, indices.data.long(), new.view(indices.data.shape)))
    )


def bounded(x: Node, low: Dim, high: Dim, case: str = "") -> Node:
    """Check that the integers lie within the bounds. `case` is the error message, if they are not indices."""
    if 0 in x.shape:
        return x
    if (extent := _extent(x)) is None:
        return like("bounded", x, x.shape, low=low, high=high, case=case)
    if example(extent[0]) < example(low) or example(extent[1]) > example(high):
        raise Limit(case or f"an integer outside {example(low):,} to {example(high):,}")
    require("ge", extent[0], low)
    require("le", extent[1], high)
    return x


def _extent(x: Node) -> tuple[Dim, Dim] | None:
    """The least and the greatest integer, if the sizes decide them, as for `arange(length) + 2`."""
    if x.data is not None:
        return int(x.data.min()), int(x.data.max())
    if x.op in ("arange", "number"):
        return (0, x.shape[0] - 1) if x.op == "arange" else (x["value"], x["value"])
    is_shifted = x.op == "add" and any(product_of(operand.shape) == 1 for operand in x.inputs)
    if x.dtype != torch.int64 or not (is_shifted or x.op in ("reshape", "transpose", "expand", "flip")):
        return None
    extents = list(filter(None, map(_extent, x.inputs)))
    lows, highs = ([extent[side] for extent in extents] for side in (0, 1))
    return (sum(lows), sum(highs)) if len(extents) == len(x.inputs) else None


def with_rank(x: Node, rank: int) -> Node:
    return reshape(x, (1,) * (rank - x.rank) + x.shape)


# Elementwise


def cast(x: Operand, dtype: torch.dtype) -> Node:
    if isinstance(x, Symbolic):
        x = _number(x, dtype if dtype == torch.float32 else torch.float64)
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
    return like(op, x, x.shape, **attrs)


def clip(x: Node, low: float, high: float) -> Node:
    return unary("clip", x, low=low, high=high)


def binary(op: str, first: Operand, second: Operand) -> Node:
    """One of `BINARY`, `BITWISE` or `COMPARISONS`. A number or a tensor takes the dtype of the node beside it."""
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
    """Select by a condition. The three operands are kept distinct, since LiteRT's GPU accelerator crashes otherwise."""
    yes, no = (cast(truth, torch.bool) if x is condition else x for x, truth in ((yes, True), (no, False)))
    result = _broadcast("where", [condition, yes, no], yes.dtype)
    return expand(yes, result.shape) if yes is no else result


def broadcast_shape(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True)
    return tuple(_broadcast_size([size for size in column if size != 1] or [1]) for column in columns)


def _broadcast_size(column: Sequence[Dim]) -> Dim:
    if len(set(column)) > 1 and len(set(example(column))) > 1:  # a free size that is 1 in the examples
        column = [size for size in column if example(size) != 1 or not decide("eq", size, 1)]
    return _common(column)


def _broadcast(op: str, operands: Sequence[Node], dtype: torch.dtype) -> Node:
    shape = broadcast_shape(*(x.shape for x in operands))
    operands = [with_rank(x, len(shape)) for x in operands]
    if op in _FOLDED and all(x.data is not None for x in operands):
        return constant(getattr(torch, op)(*(x.data for x in operands)))
    return Node(op, tuple(operands), shape, dtype)


def quantize(x: Node, grid: Grid) -> Node:
    """Round floats to the grid. The result is still float, and an `int_repr` node gives its integers."""
    return like("quantize", x, x.shape, grid=grid)


# Along axes


def reduce(op: str, x: Node, axes: Sequence[int]) -> Node:
    """One of `REDUCTIONS`. The axes stay, with size 1."""
    axes = tuple(sorted(axis for axis in axes if x.shape[axis] != 1))
    for axis in axes if op in ("amax", "amin") else ():
        require("ge", x.shape[axis], 1)
    return like(op, x, [1 if at in axes else size for at, size in enumerate(x.shape)], axes=axes) if axes else x


def argmax(x: Node, axis: int) -> Node:
    require("ge", x.shape[axis], 1)
    return Node("argmax", (x,), with_size(x.shape, axis, 1), torch.int64, {"axis": axis})


def top_k(x: Node, axis: int, count: Dim) -> Node:
    """The indices of the `count` largest elements, largest first. Equal elements keep their order."""
    require("le", count, x.shape[axis])
    if count == 0 or x.shape[axis] == 1:
        return full(with_size(x.shape, axis, count), 0, torch.int64)
    return Node("top_k", (x,), with_size(x.shape, axis, count), torch.int64, {"axis": axis})


def along(op: str, x: Node, axis: int, **attrs: bool) -> Node:
    """A softmax or a cumsum. `is_alive` marks a softmax in which every row is known to have a finite number."""
    return like(op, x, x.shape, axis=axis, **attrs)


def normalize(x: Node, epsilon: float, weight: Tensor | None = None, bias: Tensor | None = None) -> Node:
    """Normalize the last axis to mean 0 and variance 1. Give both a weight and a bias, or neither."""
    return like("normalize", x, x.shape, epsilon=epsilon, weight=weight, bias=bias)


# Layers


def linear(x: Node, weight: Tensor, bias: Tensor | None = None) -> Node:
    require("eq", x.shape[-1], weight.size(1))
    bias = weight.new_zeros(len(weight)) if bias is None else bias
    return like("linear", x, (*x.shape[:-1], len(weight)), weight=weight, bias=bias)


def matmul(first: Node, second: Node) -> Node:
    """A matrix product. The operands are expanded to the same batch axes."""
    if second.data is not None and second.rank == 2 and second.dtype.is_floating_point:
        return linear(first, second.data.T)
    require("eq", first.shape[-1], second.shape[-2])
    batch = broadcast_shape(first.shape[:-2], second.shape[:-2])
    operands = tuple(expand(x, (*batch, *x.shape[-2:])) for x in (first, second))
    return Node("matmul", operands, (*batch, first.shape[-2], second.shape[-1]), first.dtype)


def conv(x: Node, weight: Tensor, bias: Tensor, stride: Steps, padding: Amounts, dilation: Steps, groups: int) -> Node:
    """A convolution over one to three axes, with zero padding."""
    require("eq", x.shape[1], weight.size(1) * groups)
    shape = (x.shape[0], len(weight), *windows(x, reach_of(weight.shape[2:], dilation), stride, padding))
    geometry = {"stride": stride, "padding": tuple(padding), "dilation": dilation, "groups": groups}
    return like("conv", x, shape, weight=weight, bias=bias, **geometry)


def conv_transpose(x: Node, weight: Tensor, bias: Tensor, stride: Steps, dilation: Steps, groups: int) -> Node:
    """A transposed convolution without padding. The weight's axes are (outputs, inputs of a group, *kernel)."""
    require("eq", x.shape[1], weight.size(1) * groups)
    shape = (x.shape[0], len(weight), *spread(x, reach_of(weight.shape[2:], dilation), stride))
    return like("conv_transpose", x, shape, weight=weight, bias=bias, stride=stride, dilation=dilation, groups=groups)


def pool(op: str, x: Node, kernel: Steps, stride: Steps, padding: Amounts | None = None, **dilation: Steps) -> Node:
    """A max_pool, which ignores its padding, or an avg_pool, which has none. No window reaches past the padding."""
    padding = tuple(padding or [(0, 0)] * len(kernel))
    shape = (*x.shape[:2], *windows(x, reach_of(kernel, dilation.get("dilation", (1,) * len(kernel))), stride, padding))
    return like(op, x, shape, kernel=kernel, stride=stride, padding=padding, **dilation)


def reach_of(kernel: Sequence[int], dilation: Steps) -> Steps:
    return tuple(gap * (taps - 1) + 1 for gap, taps in zip(dilation, kernel, strict=True))


def windows(x: Node, reach: Steps, stride: Steps, padding: Amounts) -> list[Dim]:
    counts = []
    for size, window, step, (before, after) in zip(x.shape[2:], reach, stride, padding, strict=True):
        require("ge", size, most(window - before - after, 1))
        counts.append((size + before + after - window) // step + 1)
    return counts


def spread(x: Node, reach: Steps, stride: Steps) -> list[Dim]:
    for size in x.shape[2:]:
        require("ge", size, 1)
    return [(size - 1) * step + window for size, window, step in zip(x.shape[2:], reach, stride, strict=True)]


def resize(x: Node, new: Sequence[Dim], mode: str, scales: Sequence[float | None], *, align_corners: bool) -> Node:
    """Resize the spatial axes, in one of torch's modes. A scale is None where the old and new sizes imply it."""
    for size in (*x.shape[2:], *new):
        require("ge", size, 1)
    return like("resize", x, (*x.shape[:2], *new), mode=mode, scales=tuple(scales), align_corners=align_corners)


def whole_factors(node: Node) -> Steps | None:
    """The integer factors by which a resize multiplies its sizes, or None unless they hold at every size."""
    pairs = list(zip(node.inputs[0].shape[2:], node.shape[2:], strict=True))
    factors = tuple(example(new) // example(old) for old, new in pairs)
    is_exact = all(is_certain("eq", old * factor, new) for (old, new), factor in zip(pairs, factors, strict=True))
    return factors if is_exact and not any(node["scales"]) else None


def recurrent(cell: str, x: Node, state: Sequence[Node], parameters: Sequence[Tensor]) -> Node:
    """One layer of lstm, gru, rnn_tanh or rnn_relu, forwards over (time, batch, features).

    Each state is (1, batch, hidden). The parameters are torch's four. The result is the output at each time,
    followed for an LSTM by the last cell state.
    """
    require("ge", x.shape[0], 1)
    require("eq", x.shape[2], parameters[0].size(1))
    shape = (x.shape[0] + len(state) - 1, _common([each.shape[1] for each in (x, *state)]), parameters[1].size(1))
    for each in state:
        require("eq", each.shape[2], shape[2])
    return Node("recurrent", (x, *state), shape, x.dtype, {"cell": cell, "parameters": tuple(parameters)})

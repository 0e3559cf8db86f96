"""The small op set as LiteRT's built-in operators."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from unjit.converter.targets.litert import masks
from unjit.converter.targets.litert.merges import LOWEST_POOLED
from unjit.converter.targets.litert.model import Held, Model, Order
from unjit.converter.targets.litert.operands import Operand, Operator, Quantizer
from unjit.converter.targets.writer import OPEN_END, cuts_of, image_of
from unjit.passes.fitting.float16 import LARGEST_HALF
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import example, is_free, least, most, product_of
from unjit.passes.quantizing.layers import Style
from unjit.passes.small import expansions, loops, make, moves, ordering, quantized, resampling
from unjit.passes.small.graph import Node
from unjit.passes.small.grids import Grid

_NHWC = (0, 2, 3, 1)
_SAME, _VALID = 0, 1
_INT32 = 2
_MOST_AXES, _GPU_AXES = 5, 4
_COMMUTATIVE = ("ADD", "MUL", "MAXIMUM", "MINIMUM", "EQUAL", "NOT_EQUAL")
_STRIDED: tuple[str, dict[str, Any]] = ("StridedSlice", {})

STYLE = Style("all")
KERNELS = Kernels(
    largest_integer=2**31 - 1,
    exact=frozenset({"div"}),
    selects=True,
    suppresses=True,
    largest_angle=2**20,
    lowest_pooled=LOWEST_POOLED,
)


def _in_order(values: Sequence[Any], order: Order) -> list[Any]:
    return [values[axis] for axis in order]


def _plain(model: Model, node: Node, operand: Operand) -> Held:
    return Held(model.reshaped(operand, node.shape), tuple(range(node.rank)))


def _anyhow(
    model: Model, node: Node, kind: str, more: Callable[[Order], Sequence[Any]] = lambda order: (), options: Any = None
) -> Held:
    """An operator that works in any order of axes. `more` gives its further inputs for that order."""
    order = model.shared_order(node)
    inputs = [*(model.ordered(x, order) for x in node.inputs), *more(order)]
    dtype = None if node.dtype == node.inputs[0].dtype else model.dtype(node.dtype)
    return Held(model.add(kind, inputs, _in_order(node.shape, order), dtype, options), order)


def _unbatched(
    model: Model, node: Node, kind: str, order: Order, more: Sequence[Any] = (), options: Any = None
) -> Held:
    """An operator whose operands get a first axis of 1, which `more` and `options` must count.

    The GPU accelerator takes the first axis for a batch, whatever the rank. Several of its kernels are silently wrong
    along that axis.
    """
    inputs, shape = [model.behind_a_batch(x, order) for x in node.inputs], tuple(_in_order(node.shape, order))
    dtype = None if node.dtype == node.inputs[0].dtype else model.dtype(node.dtype)
    return Held(model.reshaped(model.add(kind, [*inputs, *more], (1, *shape), dtype, options), shape), order)


def _require_axes(node: Node, most: int = _MOST_AXES) -> None:
    if node.rank > most:
        raise Limit(f"more than {most} axes")


# Layout


def _transpose(model: Model, node: Node) -> Held:
    _require_axes(node, 6)
    operand, order = model[node.inputs[0]]
    return Held(operand, tuple(node["order"].index(axis) for axis in order))


def _reshape(model: Model, node: Node) -> Held:
    """The axis order can stay if the reshape only splits one axis, or merges axes that are adjacent in memory."""
    (x,), (operand, order) = node.inputs, model[node.inputs[0]]
    if order != tuple(sorted(order)) and node.rank:
        for axis in range(min(x.rank, node.rank)):
            more = node.rank - x.rank
            old, new = list(range(axis, axis + 1 + max(-more, 0))), list(range(axis, axis + 1 + max(more, 0)))
            at = order.index(axis)
            rest_stays = x.shape[:axis] == node.shape[:axis] and x.shape[old[-1] + 1 :] == node.shape[new[-1] + 1 :]
            if rest_stays and (list(order[at : at + len(old)]) == old or node.rank == 4 < x.rank):
                at = min(map(order.index, old))  # a channel shuffle moves only the channels
                order = (*order[:at], *old, *(own for own in order[at:] if own not in old))
                operand = model.ordered(x, order)
                shifted = [own + more * (own > axis) for own in order]
                kept = (*shifted[:at], *new, *shifted[at + len(old) :])
                return Held(model.reshaped(operand, tuple(_in_order(node.shape, kept))), kept)
    return _plain(model, node, model.ordered(x))


def _dimension(model: Model, node: Node) -> Held:
    operand, order = model[node.inputs[0]]
    shape = model.add("SHAPE", [operand], (len(order),), torch.int32, ("Shape", {"outType": _INT32}))
    at = order.index(node["axis"])
    return _plain(model, node, model.add("STRIDED_SLICE", [shape, [at], [at + 1], [1]], (1,), options=_STRIDED))


def _arange(model: Model, node: Node) -> Held:
    bounds = [model.ordered(make.cast(size, torch.int64)) for size in (0, node.shape[0], 1)]
    return _plain(model, node, model.add("RANGE", bounds, node.shape))


def _slice(model: Model, node: Node) -> Held:
    """For SLICE, a length of -1 means up to the end of the axis."""
    _require_axes(node, _GPU_AXES)
    cuts = {cut.axis: cut[1:] for cut in cuts_of(node)}
    starts, stops, steps = zip(*(cuts.get(axis, (0, OPEN_END, 1)) for axis in range(node.rank)), strict=True)
    lengths = [-1 if is_free(size) and stop == OPEN_END else size for size, stop in zip(node.shape, stops, strict=True)]
    if set(steps) == {1} and not is_free(starts, lengths) and min(starts) >= 0:
        return _anyhow(model, node, "SLICE", lambda order: [_in_order(row, order) for row in (starts, lengths)])
    ends = [
        stop if is_free(size) else least(stop, size) for stop, size in zip(stops, node.inputs[0].shape, strict=True)
    ]
    rows = starts, ends, steps
    return _anyhow(model, node, "STRIDED_SLICE", lambda order: [_in_order(row, order) for row in rows], _STRIDED)


def _pad(model: Model, node: Node) -> Held:
    """The GPU accelerator is wrong in each case that is expanded or given another axis here."""
    _require_axes(node)
    if node["mode"] not in ("constant", "reflect") or node.dtype == torch.bool or abs(node["value"]) > LARGEST_HALF:
        raise Limit(f"this {node['mode']} pad")
    if node["mode"] == "reflect" and node.dtype == torch.float32 and max(map(max, example(node["amounts"]))) == 1:
        raise Limit("a border that slices make several times as fast")
    if node["mode"] == "constant" and node.rank > 2 and model.dtype(node.dtype) == torch.int32:
        raise Limit("integers")
    order = model.shared_order(node)
    amounts, is_batched = _in_order(node["amounts"], order), node.shape[order[0]] != 1
    if node.rank == _GPU_AXES and is_batched and node.inputs[0].shape[order[0]] == 1:
        raise Limit("a batch of 1")
    # Without a fill, a quantized tensor is padded with its zero point.
    fills = [model.ordered(make.cast(node["value"], node.dtype))] if node["value"] else []
    kind, options = "PADV2" if fills else "PAD", None
    if node["mode"] == "reflect":
        kind, options, fills = "MIRROR_PAD", ("MirrorPad", {"mode": 0}), []
    if node.rank == 3 and is_batched:
        return _unbatched(model, node, kind, order, [[(0, 0), *amounts], *fills], options)
    return _anyhow(model, node, kind, lambda _: [amounts, *fills], options)


def _concat(model: Model, node: Node) -> Held:
    _require_axes(node, _GPU_AXES)
    axis = model.shared_order(node).index(node["axis"])
    return _anyhow(model, node, "CONCATENATION", options=("Concatenation", {"axis": axis}))


def _expand(model: Model, node: Node) -> Held:
    repeats = [size if own == 1 else 1 for size, own in zip(node.shape, node.inputs[0].shape, strict=True)]
    return _anyhow(model, node, "TILE", lambda order: [_in_order(repeats, order)])


def _take(model: Model, node: Node) -> Held:
    operands = list(map(model.ordered, node.inputs))
    return _plain(model, node, model.add("GATHER", operands, node.shape, options=("Gather", {"axis": node["axis"]})))


# Elementwise


def _with_computed_first(node: Node) -> Node:
    """The same op, with its constant first operand disguised as a computed tensor."""
    constant, other = node.inputs
    return replace(node, inputs=(make.add(make.mul(other, 0), constant), other))


def _elementwise(kind: str, options: Any, model: Model, node: Node) -> Held | Node:
    """The GPU accelerator misreads a constant with a batch, unless both operands have four axes and that batch.

    It also swaps the operands if the first is a constant of several integers.
    """
    if node.rank > _GPU_AXES:
        return expansions.fewer_axes(node, 4)
    first = node.inputs[0].data
    if first is not None and first.numel() > 1 and not first.is_floating_point() and kind not in _COMMUTATIVE:
        return _with_computed_first(node)
    order = model.shared_order(node)
    if node.rank and any(x.data is not None and x.shape[order[0]] != 1 for x in node.inputs):
        if node.rank < _GPU_AXES:
            return _unbatched(model, node, kind, order, options=options)
        shapes = [make.with_size(x.shape, order[0], node.shape[order[0]]) for x in node.inputs]
        if shapes != [x.shape for x in node.inputs]:
            return replace(node, inputs=tuple(map(make.expand, node.inputs, shapes)))
    return _anyhow(model, node, kind, options=options)


def _where(model: Model, node: Node) -> Held | Node:
    """The GPU accelerator takes a constant of one element only as a scalar."""
    if node.rank > 4:
        return expansions.fewer_axes(node, 4)
    order = model.shared_order(node)
    inputs = [
        model.constant(x.data.reshape(())) if x.data is not None and x.data.numel() == 1 else model.ordered(x, order)
        for x in node.inputs
    ]
    return Held(model.add("SELECT_V2", inputs, _in_order(node.shape, order), model.dtype(node.dtype)), order)


def _pow(model: Model, node: Node) -> Held | Node:
    """The GPU accelerator is wrong for a constant base."""
    return _elementwise("POW", None, model, node) if node.inputs[0].data is None else _with_computed_first(node)


def _floor_divide(model: Model, node: Node) -> Held | Node:
    if node.dtype.is_floating_point:
        raise Limit("floats, of which it floors the rounded quotient")
    return _elementwise("FLOOR_DIV", None, model, node)


def _of_floats(kind: str, model: Model, node: Node) -> Held:
    if not node.dtype.is_floating_point:
        raise Limit("integers")
    return _anyhow(model, node, kind)


def _cast(model: Model, node: Node) -> Held:
    held = model[node.inputs[0]]
    return held if held.operand.dtype == model.dtype(node.dtype) else _anyhow(model, node, "CAST")


def _clip(model: Model, node: Node) -> Held:
    kind = {(0, 6): "RELU6", (-1, 1): "RELU_N1_TO_1"}.get((node["low"], node["high"]))
    if kind is None:
        raise Limit("these bounds")
    return _anyhow(model, node, kind)


def _sigmoid(model: Model, node: Node) -> Held:
    """With AVX-512 the kernel gives NaN from 1e27 on. The result is 0 or 1 long before."""
    x, order = model[node.inputs[0] if quantized.grid_of(node.inputs[0]) else make.clip(node.inputs[0], -128, 128)]
    return Held(model.add("LOGISTIC", [x], x.shape), order)


def _integers(model: Model, x: Node, grid: Grid) -> Held:
    """Kernels with a scale for each channel want int8. A graph that has none keeps the source's dtype."""
    (floats, order), grid = model[x], grid.signed if model.graph.weights8 else grid
    integers = model.add("QUANTIZE", [floats], floats.shape, grid.dtype)
    integers.quantizer = Quantizer((grid.scale,), (grid.zero_point,))
    return Held(integers, order)


def _quantize(model: Model, node: Node) -> Held:
    integers, order = _integers(model, node.inputs[0], node["grid"])
    return Held(model.add("DEQUANTIZE", [integers], integers.shape, torch.float32), order)


def _int_repr(model: Model, node: Node) -> Held:
    """An output keeps its scale and zero point. Whatever else reads it gets plain integers."""
    if node not in model.only_returned or (model.graph.weights8 and node.dtype == torch.uint8):
        raise Limit("integers that are computed with")
    return _integers(model, node.inputs[0], node["grid"])


def _integer_rows(model: Model, node: Node) -> Held:
    table = Operand(
        tuple(node["table"].shape), torch.int8, model.weights.first_like(node["table"]), Quantizer((1.0,), (0,))
    )
    rows = model.add("GATHER", [table, model.ordered(node.inputs[0])], node.shape, options=("Gather", {"axis": 0}))
    return _plain(model, node, model.add("DEQUANTIZE", [rows], node.shape, torch.float32))


# Along axes


def _reduce(kind: str, model: Model, node: Node) -> Held | Node:
    if node.rank > _GPU_AXES:
        return expansions.reduce_in_turn(node)
    options = ("Reducer", {"keepDims": True})
    return _anyhow(model, node, kind, lambda order: [sorted(order.index(axis) for axis in node["axes"])], options)


def _argmax(model: Model, node: Node) -> Held:
    """Reduce along the width of an image. Along the channels, the GPU accelerator may return a padding channel."""
    rows = moves.around(node.inputs[0], node["axis"])
    image, options = model.ordered(make.reshape(rows, (1, *rows.shape))), ("ArgMax", {"outputType": _INT32})
    return _plain(model, node, model.add("ARG_MAX", [image, [2]], make.with_size(image.shape, 2), torch.int32, options))


def _top_k(model: Model, node: Node) -> Held | Node:
    if rows := ordering.on_rows(node):
        return rows
    inputs = [model.ordered(node.inputs[0]), model.ordered(make.cast(node.shape[1], torch.int64))]
    values, places = Operand(node.shape, inputs[0].dtype), Operand(node.shape, torch.int32)
    model.operators.append(Operator("TOPK_V2", inputs, values, ("TopKV2", {}), [places]))
    return _plain(model, node, places)


def _survivors(model: Model, node: Node) -> Held | Node:
    """Non-maximum suppression.

    The kernel also drops a box whose overlap equals the threshold, and pads its result with index 0, which is the box
    that always stays.

    The kernel would select a box without area repeatedly. Such a box overlaps nothing, so it bypasses the kernel.
    """
    (boxes,), (count,) = node.inputs, node.shape
    overlap = torch.tensor(node["overlap"]).float().nextafter(torch.tensor(2.0)).clamp_max(1)
    sides = make.sub(make.part(boxes, 1, 2, 2), make.part(boxes, 1, 0, 2))
    is_flat = make.reshape(ordering.holds("le", make.reduce("prod", sides, [1]), 0), [count])
    scores = make.sub(make.mul(make.sub(1, is_flat), make.sub(count + 1, make.arange(count))), 1)
    settings = [make.cast(count, torch.int64), make.constant(overlap), make.cast(0, torch.float32)]
    inputs, places = list(map(model.ordered, (boxes, scores, *settings))), Operand(node.shape, torch.int32)
    model.operators.append(Operator("NON_MAX_SUPPRESSION_V4", inputs, places, None, [Operand((), torch.int32)]))
    inputs = [model.reshaped(places, (count, 1)), model.ordered(make.full([count], 1, torch.float32))]
    marks = model.add("SCATTER_ND", [*inputs, [count]], node.shape, torch.float32)
    marks = model.add("MAXIMUM", [marks, model.ordered(is_flat)], node.shape)
    return _plain(model, node, model.add("MINIMUM", [marks, model.constant(torch.tensor(1.0))], node.shape))


def _cumsum(model: Model, node: Node) -> Held:
    if not is_free(length := node.shape[node["axis"]]) and (int(length) <= 1024 or node.dtype.is_floating_point):
        raise Limit("a fixed length, for which a few sums stay on an accelerator")
    order = model.shared_order(node)
    axis = order.index(node["axis"])
    if not axis and node.rank < _GPU_AXES:
        return _unbatched(model, node, "CUMSUM", order, [model.constant(torch.tensor(1))], ("Cumsum", {}))
    return _anyhow(model, node, "CUMSUM", lambda _: [model.constant(torch.tensor(axis))], ("Cumsum", {}))


def _softmax(model: Model, node: Node) -> Held | Node:
    (x,) = node.inputs
    if not node.attrs.get("is_alive") and masks.has_large_fill(x):
        if scores := masks.with_uniform_rows(x, node["axis"]):
            return make.along("softmax", scores, node["axis"], is_alive=True)
        model.needs_float32 = True
    if node.rank > _GPU_AXES:
        return expansions.on_three_axes(node)
    order = (*(axis for axis in model.shared_order(node) if axis != node["axis"]), node["axis"])
    options = "Softmax", {"beta": 1.0}
    if node.rank == 1:
        return _unbatched(model, node, "SOFTMAX", order, options=options)
    rows = model.ordered(x, order)
    return Held(model.add("SOFTMAX", [rows], rows.shape, options=options), order)


# Layers


def _linear(model: Model, node: Node) -> Held | Node:
    """With integer weights and a float input, the kernel computes the input's scale in each call."""
    found, rows = model.graph.weights8.of(node["weight"]), (product_of(node.shape[:-1]), node.shape[-1])
    if found and not found.is_dynamic and quantized.grid_of(node.inputs[0]):
        return quantized.as_convolution(node)
    is_dynamic = bool(found and found.is_dynamic)
    weight = model.stored(found) if found and is_dynamic else model.kernel(node["weight"], 0)
    x = model.ordered(node.inputs[0])
    if is_dynamic or node.rank == 1:  # the GPU accelerator is then right only for a matrix
        x = model.reshaped(x, (rows[0], x.shape[-1]))
    inputs = [x, weight, model.constant(node["bias"])]
    options = "FullyConnected", {"asymmetricQuantizeInputs": is_dynamic}
    return _plain(model, node, model.add("FULLY_CONNECTED", inputs, rows, options=options))


def _matmul(model: Model, node: Node) -> Held | Node:
    if not node.dtype.is_floating_point:
        raise Limit("integers")
    if node.rank > 4:
        return make.reshape(make.matmul(*(make.reshape(x, (-1, *x.shape[-2:])) for x in node.inputs)), node.shape)
    operands = list(map(model.ordered, node.inputs))
    return _plain(model, node, model.add("BATCH_MATMUL", operands, node.shape, options=("BatchMatMul", {})))


def _image(model: Model, node: Node, kind: str, inputs: Sequence[Any], options: tuple[str, dict[str, Any]]) -> Held:
    return Held(model.add(kind, inputs, _in_order(node.shape, _NHWC), torch.float32, options), _NHWC)


def _padded(model: Model, node: Node, reach: Sequence[int], fill: float) -> tuple[Operand, dict[str, Any]]:
    """The input and the options of a sliding window, whose own padding can only be SAME or VALID."""
    image_of(node)
    (x,), (height, width) = node.inputs, node["stride"]
    axes = zip(x.shape[2:], reach, node["stride"], strict=True)
    totals = [most((-(-size // step) - 1) * step + window - size, 0) for size, window, step in axes]
    is_same = any(totals) and node["padding"] == tuple((total // 2, total - total // 2) for total in totals)
    operand = model.ordered(x, _NHWC)
    if not is_same and any(map(any, node["padding"])):
        amounts = [(0, 0), *node["padding"], (0, 0)]
        shape = [size + sum(pair) for size, pair in zip(operand.shape, amounts, strict=True)]
        fills = [model.constant(torch.tensor(fill))] if fill else []
        operand = model.add("PADV2" if fill else "PAD", [operand, amounts, *fills], shape)
    return operand, {"padding": _SAME if is_same else _VALID, "strideH": height, "strideW": width}


def _conv(model: Model, node: Node) -> Held:
    weight, channels = node["weight"], node.inputs[0].shape[1]
    reach = make.reach_of(weight.shape[2:], node["dilation"])
    x, options = _padded(model, node, reach, 0)
    options |= dict(zip(("dilationHFactor", "dilationWFactor"), node["dilation"], strict=True))
    if node["groups"] == channels > 1:
        inputs = [x, model.kernel(weight.permute(1, 2, 3, 0), 3), model.constant(node["bias"])]
        options["depthMultiplier"] = len(weight) // channels
        return _image(model, node, "DEPTHWISE_CONV_2D", inputs, ("DepthwiseConv2D", options))
    inputs = [x, model.kernel(weight.permute(_NHWC), 0), model.constant(node["bias"])]
    return _image(model, node, "CONV_2D", inputs, ("Conv2D", options))


def _conv_transpose(model: Model, node: Node) -> Held:
    image_of(node)
    weight, (height, width) = node["weight"], node["stride"]
    if node["groups"] > 1 or max(node["dilation"]) > 1 or height > weight.shape[2] or width > weight.shape[3]:
        raise Limit("this case")
    x, shape = model.ordered(node.inputs[0], _NHWC), _in_order(node.shape, _NHWC)
    inputs = [shape, model.kernel(weight.permute(_NHWC), 0), x, model.constant(node["bias"])]
    options = {"padding": _VALID, "strideH": height, "strideW": width}
    return _image(model, node, "TRANSPOSE_CONV", inputs, ("TransposeConv", options))


def _pool(kind: str, model: Model, node: Node) -> Held:
    grid = quantized.grid_of(node.inputs[0])  # if its lowest value is zero, a fill of zero keeps the pool in integers
    x, options = _padded(model, node, node["kernel"], 0 if grid and not grid.steps[0] else KERNELS.lowest_pooled)
    options |= dict(zip(("filterHeight", "filterWidth"), node["kernel"], strict=True))
    return _image(model, node, kind, [x], ("Pool2D", options))


def _resize(model: Model, node: Node) -> Held:
    if not resampling.is_plain(node):
        raise Limit("this interpolation")
    inputs = [model.ordered(node.inputs[0], _NHWC), node.shape[2:]]
    if node["mode"] != "linear":
        return _image(model, node, "RESIZE_NEAREST_NEIGHBOR", inputs, ("ResizeNearestNeighbor", {}))
    options = {"alignCorners": node["align_corners"], "halfPixelCenters": not node["align_corners"]}
    return _image(model, node, "RESIZE_BILINEAR", inputs, ("ResizeBilinear", options))


def _pixel_shuffle(model: Model, node: Node) -> Held | Node:
    """DEPTH_TO_SPACE orders the channels by position in the block first, and torch by output channel first."""
    (x,), factor = node.inputs, node["factor"]
    order = torch.arange(int(x.shape[1])).view(-1, factor**2).T.flatten()
    if x.op == "conv" and x["groups"] == 1 and model.uses[x] == 1:
        x = replace(x, attrs=x.attrs | {name: x[name][order] for name in ("weight", "bias")})
    elif x.dtype.is_floating_point:
        x = make.move(make.take(make.move(x, 1, 3), 3, make.constant(order)), 3, 1)
    else:
        raise Limit("integers")
    return _image(model, node, "DEPTH_TO_SPACE", [model.ordered(x, _NHWC)], ("DepthToSpace", {"blockSize": factor}))


def _recurrent(model: Model, node: Node) -> Held:
    """A WHILE, which takes a row of the input at each step, and puts one into the output."""
    (x, *first), (weight, own_weight, bias, own_bias) = node.inputs, node["parameters"]
    if x.shape[0] == 1:
        raise Limit("a single step")
    given = make.linear(x, weight, bias)
    start = [model.number(0), model.number(x.shape[0]), given, make.part(given, 2, 0, node.shape[2]), *first]
    carried, tested = ([Node("input", (), each.shape, each.dtype) for each in start] for _ in range(2))
    step, count, rows, outputs, *state = carried
    state = loops.next_state(node["cell"], make.take(rows, 0, step), state, own_weight, own_bias)
    outputs = Node("update", (outputs, state[0], make.pad(step, [(0, 2)])), outputs.shape, outputs.dtype)
    blocks = [
        model.inner_block(tested, [make.binary("lt", *tested[:2])]),
        model.inner_block(carried, [make.add(step, 1), count, rows, outputs, *state]),
    ]
    inputs = list(map(model.ordered, start))
    results = [Operand(each.shape, each.dtype) for each in inputs]
    model.operators.append(Operator("WHILE", inputs, results[0], ("While", {}), results[1:], blocks))
    if len(first) == 1:
        return _plain(model, node, results[3])
    return _plain(model, node, model.add("CONCATENATION", results[3::2], node.shape, options=("Concatenation", {})))


def _update(model: Model, node: Node) -> Held:
    return _plain(model, node, model.add("DYNAMIC_UPDATE_SLICE", list(map(model.ordered, node.inputs)), node.shape))


_SAME_NAME = ("neg", "floor", "ceil", "round", "sqrt", "exp", "log", "sin", "cos", "tanh", "maximum", "minimum")
_RENAMED = {"hardswish": "HARD_SWISH"}
_RENAMED |= {"eq": "EQUAL", "ne": "NOT_EQUAL", "lt": "LESS", "le": "LESS_EQUAL", "gt": "GREATER", "ge": "GREATER_EQUAL"}
_REDUCTIONS = {"sum": "SUM", "mean": "MEAN", "prod": "REDUCE_PROD", "amax": "REDUCE_MAX", "amin": "REDUCE_MIN"}

TABLE: dict[str, Callable[[Model, Node], Held | Node]] = {
    "input": lambda model, node: _plain(
        model, node, Operand(node.shape, node.dtype if node in model.images else model.dtype(node.dtype))
    ),
    "constant": lambda model, node: _plain(model, node, model.ordered(node)),
    "dimension": _dimension,
    "arange": _arange,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "concat": _concat,
    "expand": _expand,
    "take": _take,
    "cast": _cast,
    "quantize": _quantize,
    "integer rows": _integer_rows,
    "int_repr": _int_repr,
    **{op: partial(_elementwise, op.upper(), None) for op in _SAME_NAME},
    **{op: partial(_elementwise, kind, None) for op, kind in _RENAMED.items()},
    **{op: partial(_elementwise, op.upper(), (op.capitalize(), {})) for op in ("add", "sub", "div")},
    "mul": lambda model, node: masks.guarded_product(node) or _elementwise("MUL", ("Mul", {}), model, node),
    "sigmoid": _sigmoid,
    "where": _where,
    "exact_div": partial(_elementwise, "DIV", ("Div", {})),
    "pow": _pow,
    "floor_divide": _floor_divide,
    **{op: partial(_of_floats, op.upper()) for op in ("abs", "relu")},
    "clip": _clip,
    "leaky_relu": lambda model, node: _anyhow(
        model, node, "LEAKY_RELU", options=("LeakyRelu", {"alpha": node["slope"]})
    ),
    "gelu": partial(_elementwise, "GELU", ("Gelu", {"approximate": False})),
    **{op: partial(_reduce, kind) for op, kind in _REDUCTIONS.items()},
    "argmax": _argmax,
    "top_k": _top_k,
    "survivors": _survivors,
    "softmax": _softmax,
    "cumsum": _cumsum,
    "linear": _linear,
    "matmul": _matmul,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": partial(_pool, "MAX_POOL_2D"),
    "avg_pool": partial(_pool, "AVERAGE_POOL_2D"),
    "resize": _resize,
    "pixel_shuffle": _pixel_shuffle,
    "recurrent": _recurrent,
    "update": _update,
}

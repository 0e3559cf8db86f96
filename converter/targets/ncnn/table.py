"""The small op set as ncnn's layers. The numbers that key a layer's settings are ncnn's own."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from unjit.converter.targets.ncnn import layers, sampling
from unjit.converter.targets.ncnn.files import raw
from unjit.converter.targets.ncnn.net import MOST_AXES, Blob, Net, mat_shape, sizes, spare_axes
from unjit.converter.targets.writer import cuts_of
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import is_free, product_of
from unjit.passes.small import division, expansions, make
from unjit.passes.small.graph import Node

_LARGEST = torch.finfo(torch.float32).max  # a setting cannot be infinite
_UNSET = -233  # ncnn's value for a setting that is not given

KERNELS = Kernels(
    largest_integer=2**24,
    exact=frozenset({"div", "exp", "log"}),
    rounds_quotients=False,
    largest_angle=2**20,
)


def planar_axes(rank: int) -> list[int]:
    return [*range(rank - 3), rank - 1, rank - 3, rank - 2]


def planar(image: Node) -> Node:
    return Node("input", (), tuple(image.shape[axis] for axis in planar_axes(image.rank)), torch.float32)


def _input(net: Net, node: Node) -> Blob | Node:
    if node in net.images:
        return make.move(net.images[node], node.rank - 3, node.rank - 1)
    blob = net.add("Input", [], mat_shape(node.shape), {} if is_free(node.shape) else sizes(mat_shape(node.shape)))
    return blob._replace(is_int32=not node.dtype.is_floating_point and node.dtype != torch.bool)


def _plain(net: Net, node: Node, kind: str, spare: int, settings: dict[int, Any]) -> Blob:
    """A layer whose Mats are the node's tensors, less some leading axes."""
    if node.rank - spare > MOST_AXES:
        raise Limit(f"more than {MOST_AXES} axes")
    return net.add(kind, [net.floats(x, x.shape[spare:]) for x in node.inputs], node.shape[spare:], settings)


def _spare(node: Node) -> int:
    return spare_axes(node.shape, *(x.shape for x in node.inputs))


# Layout


def _is_one_image(x: Node) -> bool:
    return x.shape[0] == 1 and not is_free(x.shape[1:3])


def _transpose(net: Net, node: Node) -> Blob:
    (x,), order = node.inputs, node["order"]
    if x in net.images and list(order) == planar_axes(x.rank):
        return net[net.images[x]]
    moved = [axis for axis in order if x.shape[axis] != 1]
    if moved == sorted(moved):
        return net[x]
    if order == (0, 2, 1, 3, 4) and net[x].shape == (product_of(x.shape[:3]), *x.shape[3:]) and _is_one_image(x):
        return net.add("ShuffleChannel", [net.floats(x)], net[x].shape, {0: x.shape[1]})
    spare = int(order[0] == 0 and x.shape[0] == 1)
    kept = tuple(axis - spare for axis in order[spare:])
    orders = list(itertools.permutations(range(min(len(kept), MOST_AXES))))
    blob = _plain(net, node, "Permute", spare, {0: orders.index(kept) if kept in orders else 0})
    net.producers[blob.name].nodes = [None]  # Vulkan gets some sizes wrong, so it stays in float32, on the CPU
    return blob


def _dimension(net: Net, node: Node) -> Node:
    length = node.inputs[0].shape[node["axis"]]
    return (
        make.reduce("sum", Node("ones", (), (length,), torch.float32), [0]) if is_free(length) else net.number(length)
    )


def _slice(net: Net, node: Node) -> Blob:
    (x,), spare, cuts = node.inputs, _spare(node), list(cuts_of(node))
    if any(cut.step > 1 for cut in cuts) or node.rank - spare > MOST_AXES:
        raise Limit("a step")
    if pieces := _pieces(net, node, spare):
        return pieces
    axes, starts, stops = [cut.axis - spare for cut in cuts], [cut.start for cut in cuts], [cut.stop for cut in cuts]
    if not is_free(starts, stops) and _UNSET not in (*starts, *stops):
        return _plain(net, node, "Crop", spare, {9: starts, 10: stops, 11: axes})
    spans = [node["spans"][cut.axis] for cut in cuts]
    lists = {19: [span.start for span in spans], 20: [span.stop for span in spans], 21: axes}
    return net.add_by_sizes("Crop", net.floats(x, x.shape[spare:]), node.shape[spare:], lists, {})


def _pieces(net: Net, node: Node, spare: int) -> Blob | None:
    """One Slice for all the pieces of a tensor, if nothing else reads that."""
    (x,), axes = node.inputs, {cut.axis for cut in cuts_of(node)}
    siblings = [each for each in net.readers[x] if each.op == "slice" and {cut.axis for cut in cuts_of(each)} == axes]
    if len(axes) > 1 or node not in siblings or is_free([each["spans"][axis] for each in siblings for axis in axes]):
        return None
    (axis,) = axes
    spans = sorted(each["spans"][axis] for each in siblings)
    if [0, *(span.stop for span in spans)] != [*(span.start for span in spans), x.shape[axis]] or any(
        span.step > 1 for span in spans
    ):
        return None
    first = net.once(
        ("pieces", x, axis),
        lambda: net.add(
            "Slice", [net.floats(x, x.shape[spare:])], (), {0: [span.length for span in spans], 1: axis - spare}
        ),
    )
    layer = net.producers[first.name]
    layer.outputs[1:] = [f"{first.name}#piece{number}" for number in range(1, len(spans))]
    layer.nodes.append(node)
    net.producers |= dict.fromkeys(layer.outputs, layer)
    return Blob(layer.outputs[spans.index(node["spans"][axis])], node.shape[spare:])


def _pad(net: Net, node: Node) -> Blob:
    modes, amounts, spare = ("constant", "replicate", "reflect"), node["amounts"], _spare(node)
    if (
        is_free(amounts)
        or node["mode"] not in modes
        or not abs(node["value"]) <= _LARGEST
        or any(map(any, amounts[:-3]))
        or product_of(node.inputs[0].shape) == 1  # which is wrong on Vulkan
    ):
        raise Limit("this pad")
    keys = itertools.chain(*[(7, 8), (0, 1), (2, 3)][-node.rank :])
    settings: dict[int, Any] = dict(zip(keys, itertools.chain(*amounts[-3:]), strict=True))
    return _plain(net, node, "Padding", spare, {**settings, 4: modes.index(node["mode"]), 5: float(node["value"])})


def _along(kind: str, settings: Callable[[int], dict[int, Any]], net: Net, node: Node) -> Blob | Node:
    spare = min(_spare(node), node["axis"])
    if node.rank - spare > MOST_AXES - (kind == "CumulativeSum") and node.op != "concat":
        return expansions.on_three_axes(node)
    return _plain(net, node, kind, spare, settings(node["axis"] - spare))


def _expand(net: Net, node: Node) -> Blob:
    spare = _spare(node)
    repeats = [size if own == 1 else 1 for size, own in zip(node.shape, node.inputs[0].shape, strict=True)]
    return _plain(net, node, "Tile", spare, {2: make.fixed(repeats[spare:])})


# Elementwise


def _elementwise(kind: str, settings: dict[int, Any], net: Net, node: Node) -> Blob:
    x = net.floats(node.inputs[0])
    return net.add(kind, [x], x.shape, settings)


def _activation(kind: str, fused: int, numbers: Callable[[Node], Sequence[float]], net: Net, node: Node) -> Blob:
    """Fuse the activation into the preceding convolution or inner product, if nothing else reads that layer."""
    (x,), values = node.inputs, [max(-_LARGEST, min(float(number), _LARGEST)) for number in numbers(node)]
    if x.op in ("conv", "conv_transpose", "linear") and net.uses[x] == 1:
        layer = net.producers[net[x].name]
        if len(layer.inputs) == 1 and layer.type.startswith(("Convolution", "Deconvolution", "InnerProduct")):
            layer.settings |= {9: fused, 10: values} if values else {9: fused}
            layer.nodes.append(net.current)
            return net[x]
    return _elementwise(kind, dict(enumerate(values)), net, node)


def _cast(net: Net, node: Node) -> Blob:
    if node.inputs[0].dtype.is_floating_point and not node.dtype.is_floating_point:
        return _elementwise("UnaryOp", {0: 19}, net, node)  # towards zero
    return net[node.inputs[0]]


def _binary(code: int, swapped_code: int, net: Net, node: Node) -> Blob | Node:
    first, second = node.inputs
    for x, number, own_code in ((first, second, code), (second, first, swapped_code)):
        if number.data is not None and number.data.numel() == 1 and number.data.isfinite():
            blob = net.floats(x)
            return net.add("BinaryOp", [blob], blob.shape, {0: own_code, 1: 1, 2: float(number.data)})
    if not 0 < node.rank - _spare(node) <= MOST_AXES:
        return expansions.fewer_axes(node, MOST_AXES)
    return _plain(net, node, "BinaryOp", _spare(node), {0: code})


def _div(net: Net, node: Node) -> Node:
    """BinaryOp gives NaN for a divisor of zero or infinity. The Power layer is the C library's."""
    first, second = node.inputs
    return make.mul(first, make.binary("pow", second, -1) if second.data is None else second.data.reciprocal())


def _pow(net: Net, node: Node) -> Blob | Node:
    base, exponent = node.inputs
    if exponent.data is not None and exponent.data.numel() == 1:  # adding -0 keeps the sign of a zero
        return _elementwise("Power", {0: float(exponent.data), 1: 1.0, 2: -0.0}, net, node)
    if base.data is not None and base.data.numel() == 1 and base.data > 0:
        power = net.floats(exponent)
        return net.add("Exp", [power], power.shape, {0: float(base.data)})
    return make.unary("exp", make.mul(make.unary("log", base), exponent))


def _atan2(net: Net, node: Node) -> Node:
    """On x86, ncnn's atan2 treats -0 as 0, so the sign is applied separately."""
    first, second = node.inputs
    is_negative = make.cast(make.binary("lt", make.div(1, first), 0), node.dtype)
    return make.mul(make.binary("upper_atan2", make.unary("abs", first), second), make.sub(1, make.mul(is_negative, 2)))


def _mish(net: Net, node: Node) -> Node:
    """Clip the input: on x86, ncnn's Mish gives 6e-8 times a very negative input instead of 0."""
    return make.unary("plain_mish", make.clip(node.inputs[0], -20, math.inf))


def _compare(net: Net, node: Node) -> Node:
    """The sign of the difference decides."""
    first, second = (make.cast(x, torch.float32) for x in node.inputs)
    difference = make.sub(second, first) if node.op in ("lt", "ge") else make.sub(first, second)
    result = make.unary("is_positive", make.unary("abs", difference) if node.op in ("eq", "ne") else difference)
    return make.sub(1, result) if node.op in ("eq", "le", "ge") else result


# Along axes


def _reduce(code: int, net: Net, node: Node) -> Blob | Node:
    (x,), spare = node.inputs, _spare(node)
    if node.op == "mean" and x.rank == 4 and spare and node["axes"] == (2, 3):
        return net.add("Pooling", [net.floats(x, x.shape[1:])], x.shape[1:2], {0: 1, 4: 1})
    if node.rank - spare > MOST_AXES:
        return expansions.reduce_in_turn(node)
    return _plain(
        net, node, "Reduction", spare, {0: code, 1: 0, 3: [axis - spare for axis in node["axes"]], 4: 1, 5: 1}
    )


def _normalize(net: Net, node: Node) -> Blob:
    shape, is_affine = (product_of(node.shape[:-1]), node.shape[-1]), node["weight"] is not None
    settings = {0: 0 if is_free(shape[1]) else shape[1], 1: float(node["epsilon"]), 2: int(is_affine)}
    weights = [raw(node["weight"]), raw(node["bias"])] if is_affine else []
    return net.add("LayerNorm", [net.floats(node.inputs[0], shape)], shape, settings, weights)


# Not asin and acos, which on ARM are off by 5e-4 near 1.
_UNARY_CODES = {"abs": 0, "neg": 1, "floor": 2, "ceil": 3, "sqrt": 5, "sin": 9, "cos": 10}
_UNARY_CODES |= {"tan": 11, "atan": 14, "tanh": 16, "round": 18}
# The second is for when the operands have changed places.
_BINARY_CODES = {"add": (0, 0), "sub": (1, 7), "mul": (2, 2), "maximum": (4, 4), "minimum": (5, 5)}
_BINARY_CODES |= {"upper_atan2": (10, 11)}

TABLE: dict[str, Callable[[Net, Node], Blob | Node]] = {
    "input": _input,
    "constant": lambda net, node: net.floats(node),
    "ones": lambda net, node: net.ones(node.shape[0]),
    "dimension": _dimension,
    "reshape": lambda net, node: net[node.inputs[0]],
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "concat": partial(_along, "Concat", lambda axis: {0: axis}),
    "expand": _expand,
    "flip": partial(_along, "Flip", lambda axis: {0: [axis]}),
    "cast": _cast,
    **{op: partial(_elementwise, "UnaryOp", {0: code}) for op, code in _UNARY_CODES.items()},
    "relu": partial(_activation, "ReLU", 1, lambda node: []),
    "leaky_relu": partial(_activation, "ReLU", 2, lambda node: [node["slope"]]),
    "clip": partial(_activation, "Clip", 3, lambda node: [node["low"], node["high"]]),
    "sigmoid": partial(_activation, "Sigmoid", 4, lambda node: []),
    "mish": _mish,
    "plain_mish": partial(_elementwise, "Mish", {}),
    "exp": partial(_elementwise, "Exp", {}),  # UnaryOp's own are wrong at zero and infinity
    "log": partial(_elementwise, "Log", {}),
    "hardswish": partial(_activation, "HardSwish", 6, lambda node: [1 / 6, 0.5]),
    "hardsigmoid": partial(_elementwise, "HardSigmoid", {0: 1 / 6, 1: 0.5}),
    "silu": partial(_elementwise, "Swish", {}),
    "erf": partial(_elementwise, "Erf", {}),
    "gelu": partial(_elementwise, "GELU", {0: 0}),
    "gelu_tanh": partial(_elementwise, "GELU", {0: 1}),
    "elu": lambda net, node: _elementwise("ELU", {0: float(node["alpha"])}, net, node),
    "is_positive": partial(_elementwise, "Threshold", {0: 0.0}),
    **{op: partial(_binary, *codes) for op, codes in _BINARY_CODES.items()},
    "div": _div,
    "pow": _pow,
    "atan2": _atan2,
    "floor_divide": lambda net, node: division.floor_divide_as_floats(node),
    **dict.fromkeys(make.COMPARISONS, _compare),
    "where": lambda net, node: expansions.where_as_floats(node),
    **{op: partial(_reduce, code) for op, code in {"sum": 0, "mean": 3, "amax": 4, "amin": 5, "prod": 6}.items()},
    "softmax": partial(_along, "Softmax", lambda axis: {0: axis, 1: 1}),
    "cumsum": partial(_along, "CumulativeSum", lambda axis: {0: axis}),
    "normalize": _normalize,
    **layers.ROWS,
    **sampling.ROWS,
}

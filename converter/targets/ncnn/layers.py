"""The table rows for network layers. ncnn's layers take one sample, so a batch is folded into another axis."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from unjit.converter.targets.ncnn import integers
from unjit.converter.targets.ncnn.files import raw, tagged
from unjit.converter.targets.ncnn.net import Blob, Net
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, is_free, product_of
from unjit.passes.small import make, quantized, resampling, windows
from unjit.passes.small.attention import attention_of
from unjit.passes.small.graph import Node, Shape

_LOWEST = torch.finfo(torch.float32).min
_MANY_ROWS = 8  # from here on, Gemm is faster than InnerProduct
_LARGE_KERNEL = 2**13  # weights; from here on, Convolution is faster than Convolution1D


def _merged(sizes: Sequence[Dim]) -> Shape:
    """As one axis, or as none if that would be of size 1."""
    return (product_of(sizes),) * (product_of(sizes) != 1)


def _stored(net: Net, node: Node) -> tuple[dict[int, Any], list[bytes]]:
    return integers.stored(node) if "integers" in node.attrs else ({}, [net.tagged(node["weight"]), raw(node["bias"])])


def _linear(net: Net, node: Node) -> Blob | Node:
    (x,), weight, bias = node.inputs, node["weight"], node["bias"]
    rows, found = _merged(x.shape[:-1]), net.graph.weights8.of(weight)
    if found and found.is_dynamic:
        return integers.dynamic_linear(node, found)
    if integers.is_static(net, node):
        return integers.around_zero(net, node)
    if net.is_shared(weight) and not found:
        shape = (product_of(rows), len(weight))
        operands = [net.floats(x, (shape[0], x.shape[-1])), net.floats(make.constant(weight), weight.shape)]
        product = net.add("MatMul", operands, shape, {0: 1})
        return net.add("BinaryOp", [product, net.floats(make.constant(bias), (1, len(bias)))], shape, {0: 0})
    if "integers" not in node.attrs and rows and (is_free(rows) or rows[0] >= _MANY_ROWS):
        # The weight is constant and transposed, and the bias is a constant row.
        layout = {3: 1, 5: 1, 6: 1, 8: len(weight), 9: weight.size(1), 10: 4}
        data = [net.tagged(weight), tagged(bias, half=False)]
        return net.add("Gemm", [net.floats(x, (*rows, x.shape[-1]))], (*rows, len(weight)), layout, data)
    settings, weights = _stored(net, node)
    settings |= {0: len(weight), 1: 1, 2: weight.numel()}
    return net.add("InnerProduct", [net.floats(x, (*rows, x.shape[-1]))], (*rows, len(weight)), settings, weights)


def _matmul(net: Net, node: Node) -> Blob:
    if node.shape[0] == 1 and (found := attention_of(node, net.uses)):
        query, key, value, mask = found
        # A block of nothing but minus infinity would give NaN.
        masks = [make.binary("maximum", mask, _LOWEST)] if mask else []
        operands = [net.floats(x, x.shape[1 + (x in masks and x.shape[1] == 1) :]) for x in (query, key, value, *masks)]
        return net.add("SDPA", operands, node.shape[1:], {5: len(masks), 6: 1.0})
    batch = _merged(node.shape[:-2])
    return net.add("MatMul", [net.floats(x, (*batch, *x.shape[-2:])) for x in node.inputs], (*batch, *node.shape[-2:]))


def by_axis(keys: Sequence[int], values: Sequence[int]) -> dict[int, int]:
    """The keys are those for width, height and depth."""
    return dict(zip(keys, reversed(values), strict=False))


def _spatial(
    kind: str, net: Net, node: Node, settings: dict[int, Any], weights: Sequence[bytes] = (), more: Sequence[Blob] = ()
) -> Blob:
    (x,), suffix = node.inputs, {3: "1D", 4: "", 5: "3D"}[node.rank]
    return net.add(kind + suffix, [net.floats(x, x.shape[1:]), *more], node.shape[1:], settings, weights)


def _conv(net: Net, node: Node) -> Blob | Node:
    if node.shape[0] != 1:
        return windows.batch_as_height(node)
    if node.op == "conv" and integers.is_static(net, node):
        if node.rank != 4:
            raise Limit("integers over these axes")
        return quantized.group_by_group(node) or integers.around_zero(net, node)  # a group has only one scale
    extents = {*node.inputs[0].shape[2:], *node.shape[2:], *node["weight"].shape[2:]}
    if node.op == "conv" and node["groups"] == 1 and extents == {1}:
        attrs = node.attrs | {"weight": node["weight"].flatten(1)}  # as behind a global pool
        return _linear(net, Node("linear", (make.reshape(node.inputs[0], (1, -1)),), node.shape[:2], node.dtype, attrs))
    weight, is_grouped = node["weight"], node["groups"] > 1
    is_large = not is_grouped and weight.numel() >= _LARGE_KERNEL
    if (node.op, node.rank) == ("conv", 3) and is_large and not net.is_shared(weight):
        return windows.as_image(node)
    settings = {0: len(weight), 5: 1, 6: weight.numel()} | ({7: node["groups"]} if is_grouped else {})
    settings |= by_axis((1, 11, 21), weight.shape[2:])
    settings |= by_axis((2, 12, 22), node["dilation"]) | by_axis((3, 13, 23), node["stride"])
    if node.op == "conv":
        before, after = zip(*node["padding"], strict=True)
        settings |= by_axis((4, 14, 24), before) | by_axis((15, 16, 17), after)
    kind = ("Convolution" if node.op == "conv" else "Deconvolution") + "DepthWise" * is_grouped
    if node.op == "conv" and node.rank < 5 and net.is_shared(weight) and "integers" not in node.attrs:
        data = [net.floats(make.constant(x), x.shape) for x in (weight, node["bias"])]
        return _spatial(kind, net, node, settings | {19: 1}, more=data)
    more, weights = _stored(net, node)
    return _spatial(kind, net, node, settings | more, weights)


def _by_computed_weights(net: Net, node: Node) -> Blob:
    x, weight = node.inputs
    if "padding" not in node.attrs or node.rank > 4 or node.shape[0] != 1:
        raise Limit("this case")
    before, after = zip(*node["padding"], strict=True)
    settings = {19: 1} | by_axis((2, 12), node["dilation"]) | by_axis((3, 13), node["stride"])
    settings |= (
        by_axis((4, 14), before) | by_axis((15, 16), after) | ({7: node["groups"]} if node["groups"] > 1 else {})
    )
    kind = "Convolution" + "DepthWise" * (node["groups"] > 1) + "1D" * (node.rank == 3)
    return net.add(kind, [net.floats(x, x.shape[1:]), net.floats(weight, weight.shape)], node.shape[1:], settings)


def _pool(code: int, net: Net, node: Node) -> Blob | Node:
    if node.shape[0] != 1:
        return windows.batch_as_channels(node)
    before, after = zip(*node["padding"], strict=True)
    settings = {0: code, 5: 1} | by_axis((1, 11, 21), node["kernel"]) | by_axis((2, 12, 22), node["stride"])
    return _spatial("Pooling", net, node, settings | by_axis((3, 13, 23), before) | by_axis((14, 15, 16), after))


def _resize(net: Net, node: Node) -> Blob | Node:
    """In nearest mode, ncnn's Interp picks the same rows as torch."""
    is_nearest = node["mode"] == "nearest" and node.rank == 4 and not any(node["scales"])
    if not is_nearest and not resampling.is_plain(node):
        raise Limit("this interpolation")
    if node.shape[0] != 1:
        return windows.batch_as_channels(node)
    (x,), settings = node.inputs, {0: 2 if node["mode"] == "linear" else 1, 6: node["align_corners"]}
    if factors := make.whole_factors(node):
        return _spatial("Interp", net, node, settings | {1: float(factors[0]), 2: float(factors[1])})
    if not is_free(node.shape[2:]):
        return _spatial("Interp", net, node, settings | dict(enumerate(node.shape[2:], 3)))
    return net.add_by_sizes("Interp", net.floats(x, x.shape[1:]), node.shape[1:], {9: node.shape[:1:-1]}, settings)


def _pixel_shuffle(net: Net, node: Node) -> Blob | Node:
    if node.shape[0] != 1:
        return windows.batch_as_channels(node)
    return _spatial("PixelShuffle", net, node, {0: node["factor"]})


def _recurrent(net: Net, node: Node) -> Blob:
    """The settings 12 and 13 of a Reshape turn an axis into ncnn's own batch, and back."""
    (input_weight, hidden_weight, input_bias, hidden_bias), (_, batch, size) = node["parameters"], node.shape
    steps, bias = node.inputs[0].shape[0], input_bias + hidden_bias
    if node["cell"] == "rnn_relu":
        net.count_uses(hidden_weight, int(steps))
        raise Limit("this cell")
    parts = [input_weight, bias, hidden_weight]
    if node["cell"] == "lstm":  # whose last two gates are the other way round
        parts = [part.unflatten(0, (4, -1))[[0, 1, 3, 2]] for part in parts]
    elif node["cell"] == "gru":
        parts[1] = torch.cat([bias[: 2 * size], input_bias[2 * size :], hidden_bias[2 * size :]])
    inputs = [
        net.floats(x, x.shape[::2]) if batch == 1 else net.reshape(net.floats(x), x.shape, {13: 1}) for x in node.inputs
    ]
    kind, settings = node["cell"].partition("_")[0].upper(), {0: size, 1: input_weight.numel(), 2: 0}
    output = net.add(kind, inputs, (steps, size), settings, list(map(net.tagged, parts)))
    states = [Blob(f"{output.name}#state{number}", (1, size)) for number in range(len(inputs) - 1)]
    net.producers[output.name].outputs += [state.name for state in states]
    if node["cell"] == "lstm":
        output = net.add("Concat", [output, states[1]], node.shape[::2], {0: 0})
    return output if batch == 1 else net.reshape(output, node.shape, {12: 1})


ROWS: dict[str, Callable[[Net, Node], Blob | Node]] = {
    "linear": _linear,
    "matmul": _matmul,
    **dict.fromkeys(("conv", "conv_transpose"), _conv),
    "convolution by computed weights": _by_computed_weights,
    "max_pool": partial(_pool, 0),
    "avg_pool": partial(_pool, 1),
    "resize": _resize,
    "pixel_shuffle": _pixel_shuffle,
    "recurrent": _recurrent,
    **integers.ROWS,
}

"""Convolutions and pools in terms of simpler ones."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import (
    product_of,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node
from unjit.passes.small.make import add


def as_image(node: Node) -> Node:
    """An op over one spatial axis, as one over an image of height 1."""
    x = node.inputs[0]
    if x.rank != 3:
        raise Limit(f"{x.rank - 2} spatial axes")
    firsts = {"kernel": 1, "stride": 1, "dilation": 1, "padding": (0, 0), "scales": None}
    attrs: dict[str, Any] = {
        name: (firsts[name], *value) if name in firsts else value for name, value in node.attrs.items()
    }
    if "weight" in attrs:
        attrs["weight"] = attrs["weight"].unsqueeze(2)
    image, shape = (make.with_size(own, 1, own[1], 1) for own in (x.shape, node.shape))
    return make.reshape(replace(node, inputs=(make.reshape(x, image),), shape=shape, attrs=attrs), node.shape)


def batch_as_channels(node: Node) -> Node:
    """Fold the batch into the channels, for an op that treats each channel alike."""
    (x,) = node.inputs
    given, result = ((1, shape[0] * shape[1], *shape[2:]) for shape in (x.shape, node.shape))
    return make.reshape(replace(node, inputs=(make.reshape(x, given),), shape=result), node.shape)


def batch_as_height(node: Node) -> Node:
    """Run a convolution on a batch of 1, by stacking the samples vertically with enough zeros between them."""
    (x,), step, weight, bias = node.inputs, node["stride"][0], node["weight"], node["bias"]
    reach, height = make.reach_of(weight.shape[2:], node["dilation"])[0], x.shape[2]
    if node.op == "conv":
        before, after = node["padding"][0]
        amounts = before, after + -(height + before + after) % step
    else:
        amounts = 0, (reach + step - 2) // step
    blocks = make.swap(make.pad_axis(x, 2, amounts), 0, 1)
    tall = make.reshape(blocks, (1, x.shape[1], x.shape[0] * blocks.shape[2], *x.shape[3:]))
    if node.op == "conv":
        padding, rows = ((0, max(reach - step, 0)), *node["padding"][1:]), blocks.shape[2] // step
        tall = make.conv(tall, weight, bias, node["stride"], padding, node["dilation"], node["groups"])
    else:
        tall = make.conv_transpose(tall, weight, bias, node["stride"], node["dilation"], node["groups"])
        tall, rows = make.pad_axis(tall, 2, (0, step - reach)), blocks.shape[2] * step
    blocks = make.reshape(tall, (node.shape[1], x.shape[0], rows, *node.shape[3:]))
    return make.swap(make.part(blocks, 2, 0, node.shape[2]), 0, 1)


def _conv(node: Node, x: Node) -> Node:
    """A 1-d or 3-d convolution by 2-d ones. In 3-d, the depth joins the batch and the kernel's slices are summed."""
    if x.rank != 5:
        return as_image(node)
    x = make.swap(make.pad_axis(x, 2, node["padding"][0]), 1, 2)
    (step, *stride), (gap, *dilation), depth = node["stride"], node["dilation"], node.shape[2]
    terms = []
    for tap, weight in enumerate(node["weight"].unbind(2)):
        images = make.reshape(make.part(x, 1, tap * gap, depth, step), (x.shape[0] * depth, *x.shape[2:]))
        bias = node["bias"] * (tap == 0)
        terms.append(
            make.conv(images, weight, bias, tuple(stride), node["padding"][1:], tuple(dilation), node["groups"])
        )
    total = functools.reduce(add, terms)
    return make.swap(make.reshape(total, (x.shape[0], depth, *total.shape[1:])), 1, 2)


def _with_zeros_between(x: Node, stride: make.Steps) -> Node:
    for axis, step in enumerate(stride, 2):
        size = x.shape[axis]
        if step > 1:
            rows = make.reshape(x, (1, product_of(x.shape[: axis + 1]), 1, product_of(x.shape[axis + 1 :])))
            spread = make.reshape(make.pad_axis(rows, 2, (0, step - 1)), make.with_size(x.shape, axis, size * step))
            x = make.part(spread, axis, 0, (size - 1) * step + 1)
    return x


def _conv_transpose(node: Node, x: Node) -> Node:
    """Insert zeros between the elements, then convolve with the flipped kernel."""
    x = _with_zeros_between(x, node["stride"])
    weight, dilation = node["weight"].flip(list(range(2, x.rank))), node["dilation"]
    padding = [(reach - 1, reach - 1) for reach in make.reach_of(weight.shape[2:], dilation)]
    return make.conv(x, weight, node["bias"], (1,) * len(dilation), padding, dilation, node["groups"])


def _by_computed_weights(node: Node, x: Node, weight: Node) -> Node:
    """A convolution as im2col: each kernel position's inputs become channels, and one matmul sums them."""
    kernel, groups = make.fixed(weight.shape[2:]), node["groups"]
    if "padding" not in node.attrs:  # it is transposed
        turned = make.swap(make.reshape(weight, (groups, -1, *weight.shape[1:])), 1, 2)
        weight = functools.reduce(make.flip, range(2, x.rank), make.reshape(turned, (node.shape[1], -1, *kernel)))
        padding = tuple((reach - 1, reach - 1) for reach in make.reach_of(kernel, node["dilation"]))
        attrs = node.attrs | {"padding": padding, "stride": (1,) * len(kernel)}
        return replace(node, inputs=(_with_zeros_between(x, node["stride"]), weight), attrs=attrs)
    x, window = make.pad(x, node["padding"]), replace(node, attrs=node.attrs | {"kernel": kernel})
    for axis in range(2, x.rank):
        taps = [make.reshape(tap, (tap.shape[0] * tap.shape[1], 1, -1)) for tap in taps_of(window, x, axis)]
        shape = make.with_size(make.with_size(x.shape, axis, node.shape[axis]), 1, x.shape[1] * len(taps))
        x = make.reshape(make.concat(taps, 1), shape)
    columns = make.reshape(x, (x.shape[0], groups, x.shape[1] // groups, product_of(node.shape[2:])))
    return make.reshape(make.matmul(make.reshape(weight, (1, groups, -1, columns.shape[2])), columns), node.shape)


def _pool(node: Node, x: Node) -> Node:
    """A pool by 2-d pools. A 3-d pool becomes one over the last two axes and one over the first."""
    if "dilation" in node.attrs:
        return max_of_taps(node, -math.inf)
    if x.rank != 5:
        return as_image(node)
    kernel, stride, padding, (count, channels, depth) = node["kernel"], node["stride"], node["padding"], x.shape[:3]
    x = make.pool(
        node.op, make.reshape(x, (count, channels * depth, *x.shape[3:])), kernel[1:], stride[1:], padding[1:]
    )
    x = make.reshape(x, (count, channels, depth, product_of(x.shape[2:])))
    return make.reshape(make.pool(node.op, x, (kernel[0], 1), (stride[0], 1), (padding[0], (0, 0))), node.shape)


def taps_of(pool: Node, padded: Node, axis: int) -> list[Node]:
    """For each position in the pool's window along one axis, a slice with that element of every window."""
    at, gaps = axis - 2, pool.attrs.get("dilation", [1] * pool.rank)
    starts = range(0, pool["kernel"][at] * gaps[at], gaps[at])
    return [make.part(padded, axis, start, pool.shape[axis], pool["stride"][at]) for start in starts]


def max_of_taps(node: Node, fill: float) -> Node:
    """A max pool as the maximum of shifted slices, one axis at a time. `fill` must not exceed any value."""
    x = make.pad(node.inputs[0], node["padding"], value=fill)
    for axis in range(2, x.rank):
        x = functools.reduce(functools.partial(make.binary, "maximum"), taps_of(node, x, axis))
    return x


EXPANSIONS: dict[str, Callable[..., Node]] = {
    "conv": _conv,
    "convolution by computed weights": _by_computed_weights,
    "conv_transpose": _conv_transpose,
    "max_pool": _pool,
    "avg_pool": _pool,
}

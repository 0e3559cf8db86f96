"""A resize as other ops, along one axis after the other."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from unjit.passes.ir.guards import decide
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import (
    apply,
    is_free,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node
from unjit.passes.small.make import add, mul, sub, unary

_CUBIC = -0.75  # the slope of torch's kernel at its first zero


def resized(node: Node, x: Tensor, new: Sequence[int], scales: Sequence[float | None]) -> Tensor:
    """Resize a tensor with torch, in the node's mode."""
    mode, axes = node["mode"], len(new)
    if "nearest" in mode:
        name, aligns = f"{'_upsample_nearest_exact' if 'exact' in mode else 'upsample_nearest'}{axes}d", []
    else:
        name, aligns = f"upsample_{('', 'bi', 'tri')[axes - 1]}{mode.split()[-1]}{axes}d", [node["align_corners"]]
    return getattr(torch.ops.aten, f"_{name}_aa" if "antialiased" in mode else name).default(x, new, *aligns, *scales)


def is_plain(node: Node) -> bool:
    """Whether it is one of the two kinds that every runtime has: bilinear by sizes, or nearest by whole factors."""
    if node.rank != 4 or not node.dtype.is_floating_point or any(node["scales"]):
        return False
    if node["mode"] == "linear":  # the linear kernels always read a second row and column
        return all(decide("ge", size, 2) for size in (*node.inputs[0].shape[2:], *node.shape[2:]))
    return node["mode"].startswith("nearest") and make.whole_factors(node) is not None


def _along_one_axis(node: Node, rows: Tensor, axis: int) -> Tensor:
    """Resize each row. The other axes get size 2, since antialiasing skips an image of width 1."""
    axes, at, (count, size) = node.rank - 2, axis - 2, rows.shape
    thin, wide = (make.fixed(make.with_size([other] * axes, at, size)) for other in (1, 2))
    image = rows.view(1, count, *thin).expand(1, count, *wide)
    scales = [scale if other == at else None for other, scale in enumerate(node["scales"])]
    scaled = resized(node, image, make.fixed(make.with_size([2] * axes, at, node.shape[axis])), scales)
    return scaled.movedim(axis, 2).reshape(count, int(node.shape[axis]), -1)[..., 0]


def by_matrices(node: Node, x: Node) -> Node:
    """Resize by one matrix product per axis. At fixed sizes, the matrix is torch's resize of the identity."""
    if is_free(x.shape[2:], node.shape[2:]) or not x.dtype.is_floating_point or "nearest" in node["mode"]:
        return by_places(node)
    for axis in range(2, x.rank):
        matrix = _along_one_axis(node, torch.eye(int(x.shape[axis]), dtype=x.dtype), axis)
        x = make.swap(make.linear(make.swap(x, axis, x.rank - 1), matrix.T), axis, x.rank - 1)
    return x


def by_places(node: Node) -> Node:
    (x,) = node.inputs
    if "antialiased" in node["mode"] or not (x.dtype.is_floating_point or "nearest" in node["mode"]):
        raise Limit("this interpolation", x.shape[2:], node.shape[2:])
    for axis in range(2, x.rank):
        if x.shape[axis] != node.shape[axis] or node["scales"][axis - 2]:
            x = (_nearest if "nearest" in node["mode"] else _blended)(node, x, axis)
    return x


def _places(node: Node, axis: int, offset: float) -> Node:
    """The input coordinate of each output element. This must match torch's float32 arithmetic to the last bit."""
    old, new, scale = node.inputs[0].shape[axis], node.shape[axis], node["scales"][axis - 2]
    if node["align_corners"]:
        old, new = old - 1, apply("max", new - 1, 1)
    if scale or not is_free(old, new):
        step = make.cast(1 / scale if scale else int(old) / int(new), torch.float32)
    else:
        step = make.binary("exact_div", *(make.full([1], size, torch.float32) for size in (old, new)))
    counted = make.cast(make.arange(node.shape[axis]), torch.float32)
    return mul(add(counted, offset) if offset else counted, step)


def _nearest(node: Node, x: Node, axis: int) -> Node:
    size = x.shape[axis]
    if is_free(size, node.shape[axis]):
        places = make.binary("minimum", unary("floor", _places(node, axis, 0.5 * ("exact" in node["mode"]))), size - 1)
    else:
        places = make.constant(_along_one_axis(node, torch.arange(float(size))[None], axis)[0])
    return make.take(x, axis, make.cast(places, torch.int64))


def tap_weights(rest: Node, mode: str) -> Iterator[tuple[int, Node]]:
    """For a coordinate that lies `rest` past an element, yield each neighbour's offset and its weight."""
    for tap in (0, 1) if mode == "linear" else (-1, 0, 1, 2):
        gap = unary("abs", sub(rest, tap))
        if mode == "linear":
            yield tap, rest if tap else sub(1, rest)
        elif tap in (0, 1):
            yield tap, add(mul(mul(sub(mul(gap, _CUBIC + 2), _CUBIC + 3), gap), gap), 1)
        else:
            yield tap, mul(mul(mul(sub(gap, 1), sub(gap, 2)), sub(gap, 2)), _CUBIC)


def _blended(node: Node, x: Node, axis: int) -> Node:
    places = _places(node, axis, 0) if node["align_corners"] else sub(_places(node, axis, 0.5), 0.5)
    places = make.binary("maximum", places, 0) if node["mode"] == "linear" else places
    below, terms = unary("floor", places), []
    for tap, weight in tap_weights(sub(places, below), node["mode"]):
        index = make.binary("minimum", make.binary("maximum", add(below, tap), 0), x.shape[axis] - 1)
        weight = make.reshape(make.cast(weight, x.dtype), make.with_size([1] * x.rank, axis, node.shape[axis]))
        terms.append(mul(make.take(x, axis, make.cast(index, torch.int64)), weight))
    return functools.reduce(add, terms)

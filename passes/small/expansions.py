"""Ops in terms of other ops, for a target that lacks them or a case of them."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from dataclasses import replace

import torch

from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import product_of
from unjit.passes.small import division, fourier, loops, make, moves, ordering, quantized, resampling, sampling, windows
from unjit.passes.small.graph import Node, Shape
from unjit.passes.small.make import add, div, mul, sub, unary
from unjit.passes.small.moves import around

# Elementwise


def _erf(node: Node, x: Node) -> Node:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = div(1, add(mul(unary("abs", x), 0.3275911), 1))
    series = mul(t, 1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = mul(add(series, coefficient), t)
    sign = make.clip(mul(mul(x, 1e4), 1e4), -1, 1)
    return mul(sub(1, mul(series, unary("exp", mul(mul(x, x), -1)))), sign)


def _gelu_tanh(node: Node, x: Node) -> Node:
    inner = mul(x, add(mul(mul(x, x), 0.044715), 1))
    return mul(x, unary("sigmoid", mul(inner, 2 * math.sqrt(2 / math.pi))))


def _mish(node: Node, x: Node) -> Node:
    return mul(x, unary("tanh", unary("log", add(unary("exp", make.binary("minimum", x, 20)), 1))))


def _elu(node: Node, x: Node) -> Node:
    return add(unary("relu", x), mul(sub(unary("exp", make.binary("minimum", x, 0)), 1), node["alpha"]))


def _divided(node: Node, first: Node, second: Node) -> Node:
    if node.dtype.is_floating_point:
        return division.divided(first, second)[node.op == "remainder"]
    if node.op == "floor_divide":
        raise Limit("integers")
    return sub(first, mul(make.binary("floor_divide", first, second), second))


def _round(node: Node, x: Node) -> Node:
    """Round to the nearest integer, with ties to even."""
    below = unary("floor", make.clip(x, -(2.0**23), 2.0**23))  # larger floats are already integers
    rest, is_odd = sub(make.clip(x, -(2.0**23), 2.0**23), below), sub(below, mul(unary("floor", mul(below, 0.5)), 2))
    is_over, is_half = (make.cast(make.binary(test, rest, 0.5), x.dtype) for test in ("gt", "eq"))
    return add(unary("floor", x), add(is_over, mul(is_half, is_odd)))


def _atan(node: Node, x: Node) -> Node:
    """Halving the angle three times brings it near enough to zero for a short series."""
    x = make.clip(x, -1e9, 1e9)
    for _ in range(3):
        x = div(x, add(unary("sqrt", add(mul(x, x), 1)), 1))
    square, series = mul(x, x), make.cast(8 / 9, x.dtype)
    for coefficient in (-8 / 7, 8 / 5, -8 / 3, 8):
        series = add(mul(series, square), coefficient)
    return mul(series, x)


def _angle(node: Node, x: Node) -> Node:
    other = unary("sqrt", mul(sub(1, x), add(x, 1)))
    return make.binary("atan2", *((x, other) if node.op == "asin" else (other, x)))


def _atan2(node: Node, y: Node, x: Node) -> Node:
    def is_negative(z: Node) -> Node:  # true for -0.0 too
        return make.binary("lt", make.binary("minimum", z, div(1, z)), 0)

    rise, run = unary("abs", y), unary("abs", x)
    is_even = make.binary("eq", rise, run)  # two zeros, or two infinities
    angle = unary(
        "atan", make.where(is_even, make.cast(make.binary("gt", run, 0), x.dtype), unary("abs", div(rise, run)))
    )
    angle = make.where(is_negative(x), sub(math.pi, angle), angle)
    return make.where(is_negative(y), unary("neg", angle), angle)


def where_as_floats(node: Node) -> Node:
    """`where` by min and max: the unused branch is clamped to -inf. Multiplying it by 0 would turn inf into NaN."""
    condition, yes, no = (make.cast(x, torch.float32) for x in node.inputs)
    ceiling = mul(sub(condition, 0.5), math.inf)
    branches = make.binary("minimum", yes, ceiling), make.binary("minimum", no, unary("neg", ceiling))
    return make.binary("maximum", *branches)


def fewer_axes(node: Node, most: int) -> Node:
    """Rewrite an elementwise op with at most `most` axes, by merging neighbouring axes that broadcast alike."""
    alike = itertools.groupby(
        (axis for axis, size in enumerate(node.shape) if size != 1),
        lambda axis: [x.shape[axis] != 1 for x in node.inputs],
    )
    groups, operands = [list(axes) for _, axes in alike], node.inputs
    if len(groups) > most:
        groups, operands = [list(range(node.rank))], tuple(make.expand(x, node.shape) for x in operands)

    def merged(shape: Shape) -> Shape:
        return tuple(product_of(shape[axis] for axis in axes) for axes in groups) or (1,)

    inputs = tuple(make.reshape(x, merged(x.shape)) for x in operands)
    return make.reshape(replace(node, inputs=inputs, shape=merged(node.shape)), node.shape)


# Along axes


def on_three_axes(node: Node) -> Node:
    """Rewrite an op that has an `axis` on a 3-d tensor, with that axis in the middle."""
    x, axis = around(node.inputs[0], node["axis"]), node["axis"]
    shape = make.with_size(x.shape, 1, node.shape[axis])
    inner = replace(node, inputs=(x, *node.inputs[1:]), shape=shape, attrs={**node.attrs, "axis": 1})
    return make.reshape(inner, node.shape)


def along_the_last_axis(node: Node) -> Node:
    """Rewrite an op that has an `axis` and keeps the shape, so that it works on the last axis."""
    x = make.swap(node.inputs[0], node["axis"], node.rank - 1)
    inner = replace(node, inputs=(x,), shape=x.shape, attrs={**node.attrs, "axis": node.rank - 1})
    return make.swap(inner, node["axis"], node.rank - 1)


def reduce_in_turn(node: Node) -> Node:
    """Reduce one axis at a time, each as the middle axis of a 3-d tensor."""
    x = node.inputs[0]
    for axis in node["axes"]:
        x = make.reshape(make.reduce(node.op, around(x, axis), [1]), make.with_size(x.shape, axis, 1))
    return x


def _argmax(node: Node, x: Node) -> Node:
    """The first index of the maximum, found as the largest distance from the end among the maxima."""
    axis, size = node["axis"], x.shape[node["axis"]]
    is_largest = make.cast(make.binary("ge", x, make.reduce("amax", x, [axis])), torch.float32)
    remaining = sub(size, make.places_along(x, axis))
    furthest = make.reduce("amax", mul(is_largest, remaining), [axis])
    # A kernel may return a finite maximum for a row of -inf. Then no element matches, and the answer must be 0.
    return make.cast(mul(sub(size, furthest), make.binary("minimum", furthest, 1)), node.dtype)


def _cumsum(node: Node, x: Node) -> Node:
    axis, size = node["axis"], int(x.shape[node["axis"]])
    for shift in (1 << power for power in range((size - 1).bit_length())):
        x = add(x, make.pad_axis(make.narrow(x, axis, 0, -shift), axis, (shift, 0)))
    return x


def spread(node: Node, x: Node) -> Node:
    """A variance, or its root, in the dtype of the operand."""
    centered = sub(x, make.reduce("mean", x, node["axes"]))
    variance = div(make.reduce("sum", mul(centered, centered), node["axes"]), node["divisor"])
    return unary("sqrt", variance) if node["is_root"] else variance


def _normalize(node: Node, x: Node) -> Node:
    centered = sub(x, make.reduce("mean", x, [x.rank - 1]))
    variance = make.reduce("mean", mul(centered, centered), [x.rank - 1])
    result = div(centered, unary("sqrt", add(variance, node["epsilon"])))
    return result if node["weight"] is None else add(mul(result, node["weight"]), node["bias"])


EXPANSIONS: dict[str, Callable[..., Node]] = {
    **moves.EXPANSIONS,
    **windows.EXPANSIONS,
    **ordering.EXPANSIONS,
    **quantized.EXPANSIONS,
    **sampling.EXPANSIONS,
    "Fourier transform": fourier.by_matrices,
    "resize": resampling.by_matrices,
    "recurrent": loops.unrolled,
    "arange": lambda node: sub(make.along("cumsum", Node("ones", (), node.shape, torch.float32), 0), 1),
    "exact_div": lambda node, first, second: division.rounded_correctly(first, second, div(first, second)),
    "atan2": _atan2,
    "atan": _atan,
    **dict.fromkeys(("asin", "acos"), _angle),
    "leaky_relu": lambda node, x: add(unary("relu", x), mul(make.binary("minimum", x, 0), node["slope"])),
    "neg": lambda node, x: mul(x, -1),
    "abs": lambda node, x: make.binary("maximum", x, unary("neg", x)),
    "ceil": lambda node, x: unary("neg", unary("floor", unary("neg", x))),
    "rsqrt": lambda node, x: div(1, unary("sqrt", x)),
    "tan": lambda node, x: div(unary("sin", x), unary("cos", x)),
    "erf": _erf,
    "relu": lambda node, x: make.binary("maximum", x, 0),
    "clip": lambda node, x: make.binary("minimum", make.binary("maximum", x, node["low"]), node["high"]),
    "elu": _elu,
    "silu": lambda node, x: mul(x, unary("sigmoid", x)),
    "mish": _mish,
    "hardsigmoid": lambda node, x: mul(make.clip(add(x, 3), 0, 6), 1 / 6),
    "hardswish": lambda node, x: mul(x, unary("hardsigmoid", x)),
    "gelu": lambda node, x: mul(mul(x, 0.5), add(unary("erf", mul(x, math.sqrt(0.5))), 1)),
    "gelu_tanh": _gelu_tanh,
    **dict.fromkeys(("floor_divide", "remainder"), _divided),
    "round": _round,
    "amin": lambda node, x: unary("neg", make.reduce("amax", unary("neg", x), node["axes"])),
    "argmax": _argmax,
    "cumsum": _cumsum,
    "normalize": _normalize,
    "spread": spread,
}

"""Ops in terms of other ops, for a target that lacks them or a case of them. Those of layout ops are exact."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from unjit.converter.targets.lowering import division, ops
from unjit.converter.targets.lowering.graph import Limit, Node
from unjit.converter.targets.lowering.ops import add, div, mul, sub, unary

_MOST_PIECES = 256  # that a fixed choice of indices is cut into

# Layout


def padded_axes(node: Node) -> list[int]:
    return [axis for axis, pair in enumerate(node["amounts"]) if any(pair)]


def pad_in_turn(node: Node) -> Node:
    """One pad for each axis."""
    x = node.inputs[0]
    for axis in padded_axes(node):
        x = ops.pad_axis(x, axis, node["amounts"][axis], node["mode"], node["value"])
    return x


def _pad(node: Node, x: Node) -> Node:
    axis, *others = padded_axes(node)
    if others:
        return pad_in_turn(node)
    (before, after), size = node["amounts"][axis], x.shape[axis]
    front, back = (ops.with_size(x.shape, axis, amount) for amount in (before, after))
    borders = {
        "constant": lambda: [ops.expand(ops.cast(node["value"], x.dtype), shape) for shape in (front, back)],
        "circular": lambda: [ops.narrow(x, axis, size - before, size), ops.narrow(x, axis, 0, after)],
        "replicate": lambda: [
            ops.expand(ops.narrow(x, axis, 0, 1), front),
            ops.expand(ops.narrow(x, axis, -1, size), back),
        ],
        "reflect": lambda: [
            ops.flip(ops.narrow(x, axis, 1, before + 1), axis),
            ops.flip(ops.narrow(x, axis, size - 1 - after, size - 1), axis),
        ],
    }[node["mode"]]()
    return ops.concat([borders[0], x, borders[1]], axis)


def around(x: Node, axis: int) -> Node:
    """As three axes: all before this one, this one, and all behind it."""
    return ops.reshape(x, (math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])))


def _slice(node: Node, x: Node) -> Node:
    """Each axis on its own, as the middle one of three. A step becomes the first of each row of that length."""
    for axis, kept in enumerate(node["ranges"]):
        shape, part = ops.with_size(x.shape, axis, len(kept)), ops.narrow(around(x, axis), 1, kept.start, kept.stop)
        if kept.step > 1:
            rows = ops.reshape(ops.pad_axis(part, 1, (0, kept.step - 1)), (-1, kept.step, part.shape[2]))
            part = ops.narrow(rows, 1, 0, 1)
        x = x if shape == x.shape else ops.reshape(part, shape)
    return x


def _transpose(node: Node, x: Node) -> Node:
    """With the axes that stay together merged, or else by moving one axis at a time."""
    order = [axis for axis in node["order"] if x.shape[axis] > 1]
    kept = sorted(order)
    starts = [axis for at, axis in enumerate(order) if not at or kept.index(order[at - 1]) + 1 != kept.index(axis)]
    if len(starts) < x.rank:
        bounds = itertools.pairwise([*sorted(starts), x.rank])
        merged = ops.reshape(x, [math.prod(x.shape[start:stop]) for start, stop in bounds])
        return ops.reshape(ops.transpose(merged, [sorted(starts).index(axis) for axis in starts]), node.shape)
    if x.rank <= 4:
        raise Limit("this transposition")
    now, sizes = list(range(x.rank)), x.shape
    for place, axis in enumerate(order):
        at = now.index(axis)
        blocks = (now[:place], now[place:at], [axis], now[at + 1 :])
        if at > place:
            x = ops.swap(ops.reshape(x, [math.prod(sizes[axis] for axis in block) for block in blocks]), 1, 2)
            now.insert(place, now.pop(at))
    return ops.reshape(x, node.shape)


def _concat(node: Node, *parts: Node) -> Node:
    if node.rank <= 3:
        raise Limit("this concatenation")
    return ops.reshape(ops.concat([around(x, node["axis"]) for x in parts], 1), node.shape)


def _expand(node: Node, x: Node) -> Node:
    """Doubling keeps the number of operands small."""
    for axis, size in enumerate(node.shape):
        while x.shape[axis] < size:
            x = ops.concat([x, ops.narrow(x, axis, 0, size - x.shape[axis])], axis)
    return x


def _take(node: Node, x: Node, indices: Node) -> Node:
    if indices.data is None:
        raise Limit("indices that are computed from the input")
    places = indices.data.tolist()
    starts = [at for at, place in enumerate(places) if not at or place != places[at - 1] + 1]
    if len(starts) > _MOST_PIECES:
        raise Limit(f"indices in more than {_MOST_PIECES} runs")
    runs = [(places[start], places[stop - 1] + 1) for start, stop in itertools.pairwise([*starts, len(places)])]
    pieces = {run: ops.narrow(x, node["axis"], *run) for run in runs}
    return ops.concat([pieces[run] for run in runs], node["axis"])


# Elementwise


def _erf(node: Node, x: Node) -> Node:
    """Abramowitz and Stegun's formula 7.1.26, which is within 1.5e-7."""
    t = div(1, add(mul(unary("abs", x), 0.3275911), 1))
    series = mul(t, 1.061405429)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        series = mul(add(series, coefficient), t)
    sign = ops.clip(mul(mul(x, 1e4), 1e4), -1, 1)
    return mul(sub(1, mul(series, unary("exp", mul(mul(x, x), -1)))), sign)


def _gelu_tanh(node: Node, x: Node) -> Node:
    inner = mul(x, add(mul(mul(x, x), 0.044715), 1))
    return mul(x, unary("sigmoid", mul(inner, 2 * math.sqrt(2 / math.pi))))


def _mish(node: Node, x: Node) -> Node:
    return mul(x, unary("tanh", unary("log", add(unary("exp", ops.binary("minimum", x, 20)), 1))))


def _elu(node: Node, x: Node) -> Node:
    return add(unary("relu", x), mul(sub(unary("exp", ops.binary("minimum", x, 0)), 1), node["alpha"]))


def _divided(node: Node, first: Node, second: Node) -> Node:
    if node.dtype.is_floating_point:
        return division.divided(first, second)[node.op == "remainder"]
    if node.op == "floor_divide":
        raise Limit("integers")
    return sub(first, mul(ops.binary("floor_divide", first, second), second))


def _round(node: Node, x: Node) -> Node:
    """To the nearest whole number, and from a half to the even one."""
    below = unary("floor", ops.clip(x, -(2.0**23), 2.0**23))  # from there on, every float is whole
    rest, is_odd = sub(ops.clip(x, -(2.0**23), 2.0**23), below), sub(below, mul(unary("floor", mul(below, 0.5)), 2))
    is_over, is_half = (ops.cast(ops.binary(test, rest, 0.5), x.dtype) for test in ("gt", "eq"))
    return add(unary("floor", x), add(is_over, mul(is_half, is_odd)))


def where_as_floats(node: Node) -> Node:
    """The branch that is not taken is held down to minus infinity. A product with 0 would spoil infinities."""
    condition, yes, no = (ops.cast(x, torch.float32) for x in node.inputs)
    ceiling = mul(sub(condition, 0.5), math.inf)
    branches = ops.binary("minimum", yes, ceiling), ops.binary("minimum", no, unary("neg", ceiling))
    return ops.binary("maximum", *branches)


def fewer_axes(node: Node, most: int) -> Node:
    """An elementwise op on at most so many axes: neighbours that broadcast alike are merged."""
    alike = itertools.groupby(
        (axis for axis, size in enumerate(node.shape) if size > 1),
        lambda axis: [x.shape[axis] > 1 for x in node.inputs],
    )
    groups, operands = [list(axes) for _, axes in alike], node.inputs
    if len(groups) > most:
        groups, operands = [list(range(node.rank))], tuple(ops.expand(x, node.shape) for x in operands)

    def merged(shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(math.prod(shape[axis] for axis in axes) for axes in groups) or (1,)

    inputs = tuple(ops.reshape(x, merged(x.shape)) for x in operands)
    return ops.reshape(replace(node, inputs=inputs, shape=merged(node.shape)), node.shape)


# Along axes


def on_three_axes(node: Node) -> Node:
    """An op that has an `axis`, with that as the middle one of three."""
    x, axis = around(node.inputs[0], node["axis"]), node["axis"]
    shape = ops.with_size(x.shape, 1, node.shape[axis])
    inner = replace(node, inputs=(x, *node.inputs[1:]), shape=shape, attrs={**node.attrs, "axis": 1})
    return ops.reshape(inner, node.shape)


def along_the_last_axis(node: Node) -> Node:
    """An op that has an `axis` and keeps the shape, with that as the last one."""
    x = ops.swap(node.inputs[0], node["axis"], node.rank - 1)
    inner = replace(node, inputs=(x,), shape=x.shape, attrs={**node.attrs, "axis": node.rank - 1})
    return ops.swap(inner, node["axis"], node.rank - 1)


def reduce_in_turn(node: Node) -> Node:
    """Each axis on its own, as the middle one of three."""
    x = node.inputs[0]
    for axis in node["axes"]:
        x = ops.reshape(ops.reduce(node.op, around(x, axis), [1]), ops.with_size(x.shape, axis, 1))
    return x


def _argmax(node: Node, x: Node) -> Node:
    """Of the places that hold the maximum, the one that is furthest from the end."""
    axis, size = node["axis"], x.shape[node["axis"]]
    is_largest = ops.cast(ops.binary("ge", x, ops.reduce("amax", x, [axis])), torch.float32)
    remaining = torch.arange(size, 0, -1).view(-1, *[1] * (x.rank - 1 - axis))
    furthest = ops.reduce("amax", mul(is_largest, remaining), [axis])
    # A kernel's maximum of nothing but minus infinity may be finite. No place holds that, and the answer is 0.
    return ops.cast(mul(sub(size, furthest), ops.binary("minimum", furthest, 1)), node.dtype)


def _cumsum(node: Node, x: Node) -> Node:
    axis, size = node["axis"], x.shape[node["axis"]]
    for shift in (1 << power for power in range((size - 1).bit_length())):
        x = add(x, ops.pad_axis(ops.narrow(x, axis, 0, -shift), axis, (shift, 0)))
    return x


def _normalize(node: Node, x: Node) -> Node:
    centered = sub(x, ops.reduce("mean", x, [x.rank - 1]))
    variance = ops.reduce("mean", mul(centered, centered), [x.rank - 1])
    return div(centered, unary("sqrt", add(variance, node["epsilon"])))


# Layers


def as_image(node: Node) -> Node:
    """A convolution or a pool over one axis, as one over an image of height 1."""
    x = node.inputs[0]
    if x.rank != 3:
        raise Limit(f"{x.rank - 2} spatial axes")
    firsts = {"kernel": 1, "stride": 1, "dilation": 1, "padding": (0, 0)}
    attrs: dict[str, Any] = {
        name: (firsts[name], *value) if name in firsts else value for name, value in node.attrs.items()
    }
    if "weight" in attrs:
        attrs["weight"] = attrs["weight"].unsqueeze(2)
    image = ops.reshape(x, (*x.shape[:2], 1, x.shape[2]))
    return ops.reshape(
        replace(node, inputs=(image,), shape=(*node.shape[:2], 1, node.shape[2]), attrs=attrs), node.shape
    )


def one_at_a_time(node: Node, axis: int = 0) -> Node:
    """An op on a batch, as one op for each sample."""
    shape = ops.with_size(node.shape, axis, 1)
    samples = [tuple(ops.narrow(x, axis, at, at + 1) for x in node.inputs) for at in range(node.shape[axis])]
    return ops.concat([replace(node, inputs=inputs, shape=shape) for inputs in samples], axis)


def _conv(node: Node, x: Node) -> Node:
    """Over three axes, as a sum over the kernel's depth of convolutions whose batch is the volume's depth."""
    if x.rank != 5:
        return as_image(node)
    x = ops.swap(ops.pad_axis(x, 2, node["padding"][0]), 1, 2)
    (step, *stride), (gap, *dilation), depth = node["stride"], node["dilation"], node.shape[2]
    terms = []
    for tap, weight in enumerate(node["weight"].unbind(2)):
        images = ops.reshape(ops.narrow(x, 1, tap * gap, tap * gap + depth * step, step), (-1, *x.shape[2:]))
        bias = node["bias"] * (tap == 0)
        terms.append(
            ops.conv(images, weight, bias, tuple(stride), node["padding"][1:], tuple(dilation), node["groups"])
        )
    total = functools.reduce(add, terms)
    return ops.swap(ops.reshape(total, (-1, depth, *total.shape[1:])), 1, 2)


def _conv_transpose(node: Node, x: Node) -> Node:
    """Zeros between the elements, then a convolution with the mirrored kernel."""
    for axis, step in enumerate(node["stride"], 2):
        rows = ops.reshape(x, (1, math.prod(x.shape[: axis + 1]), 1, -1))
        spread = ops.reshape(ops.pad_axis(rows, 2, (0, step - 1)), ops.with_size(x.shape, axis, -1))
        x = ops.narrow(spread, axis, 0, spread.shape[axis] - step + 1)
    weight, dilation = node["weight"].flip(list(range(2, x.rank))), node["dilation"]
    padding = [(gap * (taps - 1),) * 2 for gap, taps in zip(dilation, weight.shape[2:], strict=True)]
    return ops.conv(x, weight, node["bias"], (1,) * len(dilation), padding, dilation, node["groups"])


def _pool(node: Node, x: Node) -> Node:
    """Over three axes, as one pool over the last two and one over the first."""
    if x.rank != 5:
        return as_image(node)
    kernel, stride, padding = node["kernel"], node["stride"], node["padding"]
    x = ops.pool(node.op, ops.reshape(x, (x.shape[0], -1, *x.shape[3:])), kernel[1:], stride[1:], padding[1:])
    x = ops.reshape(x, (*node.shape[:2], -1, math.prod(x.shape[2:])))
    return ops.reshape(ops.pool(node.op, x, (kernel[0], 1), (stride[0], 1), (padding[0], (0, 0))), node.shape)


def max_of_taps(node: Node, fill: float) -> Node:
    """A max pool as the maximum of shifted slices, along one axis after the other. No value is below the fill."""
    x = ops.pad(node.inputs[0], node["padding"], value=fill)
    gaps = node.attrs.get("dilation", [1] * (x.rank - 2))
    for axis, (taps, step, gap) in enumerate(zip(node["kernel"], node["stride"], gaps, strict=True), 2):
        last = (node.shape[axis] - 1) * step
        shifted = [ops.narrow(x, axis, at, at + last + 1, step) for at in range(0, taps * gap, gap)]
        x = functools.reduce(functools.partial(ops.binary, "maximum"), shifted)
    return x


def _recurrent(node: Node, x: Node, *state: Node) -> Node:
    input_weight, hidden_weight, input_bias, hidden_bias = node["parameters"]
    projected, size = ops.linear(x, input_weight, input_bias), node.shape[2]
    (hidden, *memory), outputs = state, []

    def gates(row: Node) -> list[Node]:
        return [ops.narrow(row, 2, start, start + size) for start in range(0, row.shape[2], size)]

    for step in range(x.shape[0]):
        given, held = ops.narrow(projected, 0, step, step + 1), ops.linear(hidden, hidden_weight, hidden_bias)
        if node["cell"] == "lstm":
            admit, keep, news, show = gates(add(given, held))
            memory = [add(mul(unary("sigmoid", keep), memory[0]), mul(unary("sigmoid", admit), unary("tanh", news)))]
            hidden = mul(unary("sigmoid", show), unary("tanh", memory[0]))
        elif node["cell"] == "gru":
            reset, keep, _ = gates(unary("sigmoid", add(given, held)))
            news = unary("tanh", add(gates(given)[2], mul(reset, gates(held)[2])))
            hidden = add(news, mul(keep, sub(hidden, news)))
        else:
            hidden = unary(node["cell"].removeprefix("rnn_"), add(given, held))
        outputs.append(hidden)
    return ops.concat([*outputs, *memory], 0)


EXPANSIONS: dict[str, Callable[..., Node]] = {
    "pad": _pad,
    "slice": _slice,
    "transpose": _transpose,
    "concat": _concat,
    "expand": _expand,
    "flip": lambda node, x: ops.take(x, node["axis"], ops.constant(torch.arange(x.shape[node["axis"]]).flip(0))),
    "take": _take,
    "neg": lambda node, x: mul(x, -1),
    "abs": lambda node, x: ops.binary("maximum", x, unary("neg", x)),
    "ceil": lambda node, x: unary("neg", unary("floor", unary("neg", x))),
    "rsqrt": lambda node, x: div(1, unary("sqrt", x)),
    "tan": lambda node, x: div(unary("sin", x), unary("cos", x)),
    "erf": _erf,
    "relu": lambda node, x: ops.binary("maximum", x, 0),
    "clip": lambda node, x: ops.binary("minimum", ops.binary("maximum", x, node["low"]), node["high"]),
    "elu": _elu,
    "silu": lambda node, x: mul(x, unary("sigmoid", x)),
    "mish": _mish,
    "hardsigmoid": lambda node, x: mul(ops.clip(add(x, 3), 0, 6), 1 / 6),
    "hardswish": lambda node, x: mul(x, unary("hardsigmoid", x)),
    "gelu": lambda node, x: mul(mul(x, 0.5), add(unary("erf", mul(x, math.sqrt(0.5))), 1)),
    "gelu_tanh": _gelu_tanh,
    **dict.fromkeys(("floor_divide", "remainder"), _divided),
    "round": _round,
    "amin": lambda node, x: unary("neg", ops.reduce("amax", unary("neg", x), node["axes"])),
    "argmax": _argmax,
    "cumsum": _cumsum,
    "normalize": _normalize,
    "conv": _conv,
    "conv_transpose": _conv_transpose,
    "max_pool": _pool,
    "avg_pool": _pool,
    "recurrent": _recurrent,
}

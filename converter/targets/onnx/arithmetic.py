"""The rows for the elementwise ops, and for those along axes."""

from __future__ import annotations

import math
from functools import partial
from typing import Any

import torch

from unjit.converter.targets.onnx.checks import checked
from unjit.converter.targets.onnx.model import Input, Model, Row
from unjit.passes.ir.guards import is_certain
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import product_of
from unjit.passes.small import expansions, make
from unjit.passes.small.graph import Node
from unjit.passes.small.make import add, binary, div, sub, unary, where

SHORT = 16384  # The longest sum that stays accurate in float32: onnxruntime adds in sequence, torch pairwise.
_TILE = 64


def plain(kind: str, out: Model, node: Node, **attributes: Any) -> str:
    return out.add(kind, *node.inputs, **attributes)


def of_floats(kind: str, out: Model, node: Node, since: int = 0, **attributes: Any) -> str:
    """Use the kernel only for float32, from opset `since` on. Other cases fall back to the op's expansion."""
    if node.dtype != torch.float32 or out.opset < since:
        raise Limit(str(node.dtype).removeprefix("torch."))
    return plain(kind, out, node, **attributes)


def _narrow(kind: str, out: Model, node: Node) -> str:
    """Compute in float32, since neither the kernel nor the expansion reaches float64's precision."""
    if node.dtype == torch.float32:
        return plain(kind, out, node)
    out.narrows = True
    return out.cast(out.add(kind, make.cast(node.inputs[0], torch.float32)), node.dtype)


def _clip(out: Model, node: Node) -> str:
    if node.dtype != torch.float32:
        out.needs(12)
    return out.add("Clip", node.inputs[0], *(make.cast(node[end], node.dtype) for end in ("low", "high")))


def _sigmoid(out: Model, node: Node) -> str | Node:
    """The kernel is faster but off by 1e-7, which would ruin a small probability. So only gates use it."""
    if node.dtype == torch.float32 and node in out.gates:
        return plain("Sigmoid", out, node)
    return div(1, add(unary("exp", unary("neg", node.inputs[0])), 1))


def _gelu(out: Model, node: Node) -> str | Node:
    """Before opset 20, in the form that runtimes fuse."""
    (x,) = node.inputs
    if out.opset >= 20:
        return of_floats("Gelu", out, node)
    if x.dtype != torch.float32:
        raise Limit("float64")
    root, one, half = torch.tensor([math.sqrt(2), 1, 0.5])
    return out.add("Mul", out.add("Mul", x, out.add("Add", out.add("Erf", out.add("Div", x, root)), one)), half)


def _extreme_of_two(kind: str, test: str, out: Model, node: Node) -> str | Node:
    if node.dtype.is_floating_point or out.opset >= 12:
        return plain(kind, out, node)
    return where(binary(test, *node.inputs), *node.inputs)


def _or_equal(kind: str, out: Model, node: Node) -> str:
    if out.opset >= 12:
        return plain(f"{kind}OrEqual", out, node)
    return out.add("Or", plain(kind, out, node), plain("Equal", out, node))


def _divided(out: Model, node: Node) -> str | Node:
    """ONNX's `Div` rounds integers towards zero, and its `Mod` has the divisor's sign."""
    if node.dtype.is_floating_point:
        return _floats_divided(*node.inputs)[node.op == "remainder"]
    first, second = node.inputs
    is_safe = second.data is not None and bool(second.data.all())
    divisor = second if is_safe else checked(out, second, binary("eq", second, 0), "no divisor of zero")
    if node.attrs.get("is_natural"):
        return out.add("Div", first, divisor)
    rest = out.add("Mod", first, divisor)
    return rest if node.op == "remainder" else out.add("Div", out.add("Sub", first, rest), divisor)


def _floats_divided(first: Node, second: Node) -> tuple[Node, Node]:
    """The quotient, rounded down, and the remainder. The remainder of a division towards zero is exact."""
    rest, dtype = binary("fmod", first, second), first.dtype
    has_other_sign = binary(
        "lt", make.mul(rest, where(binary("lt", second, 0), *(make.cast(x, dtype) for x in (-1, 1)))), 0
    )
    quotient = sub(div(sub(first, rest), second), make.cast(has_other_sign, dtype))
    whole = add(unary("floor", quotient), make.cast(binary("gt", sub(quotient, unary("floor", quotient)), 0.5), dtype))
    return where(binary("eq", second, 0), div(first, second), whole), where(has_other_sign, add(rest, second), rest)


def _bitwise(kind: str, out: Model, node: Node) -> str:
    out.needs(18)
    return plain(kind, out, node)


# Along axes


def reduced(kind: str, out: Model, x: Input, axes: tuple[int, ...]) -> str:
    if out.opset >= (13 if kind == "ReduceSum" else 18):
        return out.add(kind, x, axes, keepdims=1)
    return out.add(kind, x, axes=axes, keepdims=1)


def _sum(kind: str, out: Model, node: Node) -> str | Node:
    (x,), axes = node.inputs, node["axes"]
    count = product_of(x.shape[axis] for axis in axes)
    if x.dtype == torch.int64:  # the kernel adds in float64, so the 32-bit halves are summed separately
        high = div(x, 2**32)
        parts = [reduced(kind, out, part, axes) for part in (high, sub(x, make.mul(high, 2**32)))]
        return out.add("Add", out.add("Mul", parts[0], torch.tensor(2**32)), parts[1])
    is_image = x.rank == 4 and axes == (2, 3) and x.dtype == torch.float32
    if x.dtype != torch.float32 or is_certain("le", count, SHORT):
        is_pool = is_image and node.op == "mean" and is_certain("ge", count, 1)
        result = plain("GlobalAveragePool", out, node) if is_pool else reduced(kind, out, x, axes)
    elif is_image and is_certain("ge", count, 1):
        return _by_tiles(node, x)
    else:
        result = out.cast(reduced(kind, out, make.cast(x, torch.float64), axes), x.dtype)
    if node.op == "sum" or is_certain("ge", count, 1):
        return result
    is_empty = binary("eq", make.cast(count, torch.int64), 0)
    return out.add("Where", is_empty, make.cast(math.nan, x.dtype), result)


def _by_tiles(node: Node, x: Node) -> Node:
    """The sum or the mean of a large image, by two pools. Unlike a reduction, those keep a runtime's own layout."""
    tiles = make.like("tile means", x, (*x.shape[:2], *((size + _TILE - 1) // _TILE for size in x.shape[2:])))
    share = make.cast(product_of(tiles.shape[2:]) * _TILE**2, x.dtype)
    return make.mul(
        make.like("image mean", tiles, node.shape), share if node.op == "sum" else div(share, product_of(x.shape[2:]))
    )


def _tile_means(out: Model, node: Node) -> str:
    tile = {"kernel_shape": [_TILE] * 2, "strides": [_TILE] * 2, "pads": [0, 0, _TILE - 1, _TILE - 1]}
    return plain("AveragePool", out, node, count_include_pad=1, **tile)


def _spread(out: Model, node: Node) -> Node:
    """In float64, as torch has it. In float32 the variance of a flat image is the square of the error in its mean."""
    return make.cast(expansions.spread(node, make.cast(node.inputs[0], torch.float64)), node.dtype)


def _prod(out: Model, node: Node) -> str | Node:
    """onnxruntime multiplies integers in float64."""
    if node.dtype.is_floating_point:
        return reduced("ReduceProd", out, node.inputs[0], node["axes"])
    product = make.reduce("prod", make.cast(node.inputs[0], torch.float64), node["axes"])
    is_rounded = binary("ge", unary("abs", product), 2**53)
    return out.cast(checked(out, make.cast(product, torch.int64), is_rounded, "a product below 2**53"), node.dtype)


def _nans(out: Model, x: Node) -> str:
    return out.cast(out.add("IsNaN", x), torch.float32)


def _extreme(kind: str, out: Model, node: Node) -> str:
    """Propagate NaN as torch does. onnxruntime's reductions mostly skip it."""
    (x,), axes = node.inputs, node["axes"]
    result = reduced(kind, out, x, axes)
    if not x.dtype.is_floating_point:
        return result
    has_nan = out.cast(reduced("ReduceMax", out, _nans(out, x), axes), torch.bool)
    return out.add("Where", has_nan, make.cast(math.nan, x.dtype), result)


def _argmax(out: Model, node: Node) -> str:
    (x,), axis = node.inputs, node["axis"]
    result = out.add("ArgMax", x, axis=axis, keepdims=1)
    if not x.dtype.is_floating_point:
        return result
    has_nan = out.cast(reduced("ReduceMax", out, _nans(out, x), (axis,)), torch.bool)
    return out.add("Where", has_nan, out.add("ArgMax", _nans(out, x), axis=axis, keepdims=1), result)


def _softmax(out: Model, node: Node) -> str | Node:
    if out.opset < 13 and node["axis"] < node.rank - 1:  # the old Softmax also covers all later axes
        return expansions.along_the_last_axis(node)
    return plain("Softmax", out, node, axis=node["axis"])


def _cumsum(out: Model, node: Node) -> str | Node:
    if node.dtype == torch.float32:
        return make.cast(make.along("cumsum", make.cast(node.inputs[0], torch.float64), node["axis"]), node.dtype)
    return out.add("CumSum", node.inputs[0], torch.tensor(node["axis"]))


_SAME_NAME = ["abs", "neg", "floor", "ceil", "round", "sqrt", "exp", "log", "sin", "cos", "tanh"]
_SAME_NAME += ["add", "sub", "mul", "div", "pow", "where"]

ROWS: dict[str, Row] = {
    **{op: partial(plain, op.capitalize()) for op in _SAME_NAME},
    **{op: partial(of_floats, op.capitalize()) for op in ("tan", "asin", "acos", "relu")},
    **{op: partial(_narrow, op.capitalize()) for op in ("erf", "atan")},
    "leaky_relu": lambda out, node: of_floats("LeakyRelu", out, node, alpha=float(node["slope"])),
    "hardsigmoid": partial(of_floats, "HardSigmoid", alpha=1 / 6, beta=0.5),
    "hardswish": partial(of_floats, "HardSwish", since=14),
    "elu": lambda out, node: of_floats("Elu", out, node, alpha=float(node["alpha"])),
    "gelu": _gelu,
    "gelu_tanh": partial(of_floats, "Gelu", since=20, approximate="tanh"),
    "mish": lambda out, node: out.add("Mul", *node.inputs, out.add("Tanh", of_floats("Softplus", out, node))),
    "silu": lambda out, node: out.add("Mul", *node.inputs, plain("Sigmoid", out, node)),
    "sigmoid": _sigmoid,
    "clip": _clip,
    "exact_div": partial(plain, "Div"),
    "maximum": partial(_extreme_of_two, "Max", "gt"),
    "minimum": partial(_extreme_of_two, "Min", "lt"),
    "fmod": partial(plain, "Mod", fmod=1),
    **dict.fromkeys(("floor_divide", "remainder"), _divided),
    **{op: partial(_bitwise, op.title().replace("_", "")) for op in make.BITWISE},
    "eq": partial(plain, "Equal"),
    "ne": lambda out, node: out.add("Not", plain("Equal", out, node)),
    "lt": partial(plain, "Less"),
    "gt": partial(plain, "Greater"),
    "le": partial(_or_equal, "Less"),
    "ge": partial(_or_equal, "Greater"),
    **{op: partial(_sum, f"Reduce{op.capitalize()}") for op in ("sum", "mean")},
    "tile means": _tile_means,
    "image mean": partial(plain, "GlobalAveragePool"),
    "spread": _spread,
    "prod": _prod,
    "amax": partial(_extreme, "ReduceMax"),
    "amin": partial(_extreme, "ReduceMin"),
    "argmax": _argmax,
    "softmax": _softmax,
    "cumsum": _cumsum,
}

"""From torch's ops to the small op set.

A rule gets the op's real result, then its arguments in the order of the schema, with a node for each tensor. What it
returns is cast and reshaped to that result. An op without a rule, or whose rule returns `NotImplemented`, is taken
apart: see `decompositions.py`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.converter.targets.lowering import layers, ops
from unjit.converter.targets.lowering.graph import Limit, Node, Shape

# Their results depend on the sizes of their inputs, not on the values.
SIZE_ONLY = {
    *(f"{fill}_like" for fill in ("zeros", "ones", "full", "empty")),
    *(f"new_{fill}" for fill in ("zeros", "ones", "full", "empty", "empty_strided")),
    "_shape_as_tensor",
}


def picked(x: Node, pick: Callable[[Tensor], Tensor]) -> Node:
    """Any op that only picks elements from fixed places, by letting it pick from their numbers."""
    return ops.take(ops.reshape(x, [-1]), 0, ops.constant(pick(torch.arange(math.prod(x.shape)).view(x.shape))))


def _axis(x: Node, dim: int) -> int:
    return dim % max(x.rank, 1)


def _select(shape: Shape, x: Node, dim: int, index: int) -> Node:
    index %= x.shape[dim]
    return ops.reshape(ops.narrow(x, _axis(x, dim), index, index + 1), shape)


# A view's rule gets the shape of the result in place of the result.
VIEWS: dict[str, Callable[..., Node]] = {
    **dict.fromkeys(
        ("view", "_reshape_alias", "squeeze", "unsqueeze", "alias", "detach", "lift_fresh"),
        lambda shape, x, *_: ops.reshape(x, shape),
    ),
    "permute": lambda shape, x, dims: ops.transpose(x, [_axis(x, dim) for dim in dims]),
    "transpose": lambda shape, x, first, second: ops.swap(x, _axis(x, first), _axis(x, second)),
    "t": lambda shape, x: ops.transpose(x, range(x.rank)[::-1]),
    "slice": lambda shape, x, dim, start, stop, step: ops.narrow(x, _axis(x, dim), start, stop, step),
    "select": _select,
    "expand": lambda shape, x, *_: ops.expand(x, shape),
}


# Layout


def _pad(out: Tensor, x: Node, amounts: Sequence[int], mode: str, value: float | None = None) -> Node:
    pairs = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode == "circular":  # the one mode that crops first
        x = ops.pad(x, [(min(before, 0), min(after, 0)) for before, after in pairs])
        pairs = [(max(before, 0), max(after, 0)) for before, after in pairs]
    if out.is_quantized and value:
        raise Limit("a quantized tensor filled with another value than 0")
    return ops.pad(x, pairs, mode, value or 0)


def _cat(out: Tensor, parts: Sequence[Node], dim: int) -> Node:
    if out.is_quantized:
        raise Limit("quantized tensors")
    return ops.concat([ops.cast(x, out.dtype) for x in parts if x.rank == out.dim()], dim % out.dim())


def _repeat(out: Tensor, x: Node, repeats: Sequence[int]) -> Node:
    x = ops.reshape(x, (1,) * (len(repeats) - x.rank) + x.shape)
    for axis, times in enumerate(repeats):
        size = x.shape[axis]
        apart = ops.reshape(x, ops.with_size(x.shape, axis, 1, size))
        x = ops.reshape(ops.expand(apart, ops.with_size(x.shape, axis, times, size)), ops.with_size(x.shape, axis, -1))
    return x


def _index(out: Tensor, x: Node, indices: Sequence[Node | None]) -> Node:
    given = [(axis, index) for axis, index in enumerate(indices) if index is not None]
    if any(index.data is None and index.dtype in (torch.bool, torch.uint8) for _, index in given):
        raise Limit("a size that depends on the values in a tensor")
    if len(given) == 1 and given[0][1].dtype in (torch.int32, torch.int64):
        axis, index = given[0]
        if index.data is not None:
            return ops.take(x, axis, ops.constant(index.data % x.shape[axis]))
        index = ops.bounded(index, -x.shape[axis], x.shape[axis] - 1)
        return ops.take(x, axis, ops.where(ops.binary("lt", index, 0), ops.add(index, x.shape[axis]), index))
    if any(index.data is None for _, index in given):
        raise Limit("several indices that are computed from the input")
    return picked(x, lambda places: torch.ops.aten.index(places, [index and index.data for index in indices]))


def _rows(x: Node, axis: int, index: Node) -> Node:
    x = ops.reshape(x, x.shape or [1])
    return ops.take(x, axis, ops.bounded(index, 0, x.shape[axis] - 1))


def _index_put(out: Tensor, x: Node, indices: Sequence[Node | None], values: Node, accumulates: bool) -> Node:
    mask, *others = indices
    if mask and not others and mask.dtype == torch.bool and math.prod(values.shape) == 1 and not accumulates:
        return _where(out, ops.reshape(mask, mask.shape + (1,) * (x.rank - mask.rank)), ops.reshape(values, []), x)
    if accumulates or any(index and index.data is None for index in indices):
        raise Limit("accumulation, or indices that are computed from the input")
    both = ops.concat([ops.reshape(part, [-1]) for part in (x, ops.cast(values, x.dtype))], 0)
    old, new = torch.arange(both.shape[0]).tensor_split([math.prod(x.shape)])
    places = torch.ops.aten.index_put(
        old.view(x.shape), [index and index.data for index in indices], new.view(values.shape)
    )
    return ops.take(both, 0, ops.constant(places))


def _gather(out: Tensor, x: Node, dim: int, index: Node, *_: Any) -> Node:
    if (fixed := index.data) is not None:
        return picked(x, lambda places: places.gather(dim, fixed))
    places = torch.arange(math.prod(x.shape)).view(x.shape)
    firsts = places.gather(dim, torch.zeros(index.shape, dtype=torch.int64))
    index = ops.bounded(index, 0, (x.shape or [1])[dim] - 1)
    return ops.take(ops.reshape(x, [-1]), 0, ops.add(ops.mul(index, places.stride(dim)), firsts))


# Elementwise


def _unary(op: str, out: Tensor, x: Node) -> Node:
    is_whole_already = op in ("floor", "ceil", "round") and not out.is_floating_point()
    return x if is_whole_already else ops.unary(op, ops.cast(x, out.dtype))


def _binary(op: str, out: Tensor, first: Any, second: Any, alpha: float = 1) -> Node:
    if out.dtype == torch.bool:
        return _logical("minimum" if op in ("mul", "minimum") else "maximum", out, first, second)
    first, second = ops.cast(first, out.dtype), ops.cast(second, out.dtype)
    return ops.binary(op, first, second if alpha == 1 else ops.mul(second, alpha))


def _div(out: Tensor, first: Any, second: Any, rounding: str | None = None) -> Any:
    if rounding == "trunc":
        return NotImplemented
    return _binary("floor_divide" if rounding else "div", out, first, second)


def _pow(out: Tensor, base: Any, exponent: Any) -> Node:
    base = ops.cast(base, out.dtype)
    if isinstance(exponent, Node) and exponent.data is not None and exponent.data.numel() == 1:
        exponent = exponent.data.item()
    if isinstance(exponent, Node):
        if not out.is_floating_point():
            return _integer_power(base, ops.cast(exponent, out.dtype))
    elif exponent == 0:
        return ops.constant(torch.ones_like(out))
    elif exponent in range(-64, 65) or not out.is_floating_point():
        if exponent < 0 and not out.is_floating_point():
            raise Limit("integers to a negative power")
        power = _product(base, abs(int(exponent)))
        return power if exponent > 0 else ops.div(1, power)
    elif abs(exponent) == 0.5:
        return ops.unary("sqrt" if exponent > 0 else "rsqrt", base)
    return _binary("pow", out, base, exponent)


def _integer_power(base: Node, exponent: Node) -> Node:
    """By squaring, one bit of the exponent after the other. A square that is not needed is not made."""
    one, result, exponent = ops.cast(1, base.dtype), ops.cast(1, base.dtype), ops.bounded(exponent, 0, 63)
    for _ in range(6):
        result = ops.mul(result, ops.where(ops.binary("eq", ops.binary("remainder", exponent, 2), 1), base, one))
        exponent = ops.binary("floor_divide", exponent, 2)
        base = _product(ops.where(ops.binary("gt", exponent, 0), base, one), 2)
    return result


def _product(x: Node, count: int) -> Node:
    if count == 1:
        return x
    root = _product(x, count // 2)
    return ops.mul(ops.mul(root, root), x) if count % 2 else ops.mul(root, root)


def _compare(op: str, out: Tensor, *operands: Any) -> Node:
    stand_ins = [torch.empty([0] * min(x.rank, 1), dtype=x.dtype) if isinstance(x, Node) else x for x in operands]
    dtype = torch.result_type(*stand_ins)
    return ops.binary(op, *(ops.cast(x, torch.int32 if dtype == torch.bool else dtype) for x in operands))


def _logical(op: str, out: Tensor, *operands: Any) -> Node:
    """Truth values are computed as the numbers 0 and 1."""
    return ops.cast(ops.binary(op, *(ops.cast(ops.cast(x, torch.bool), torch.int32) for x in operands)), torch.bool)


def _bitwise(op: str, out: Tensor, *operands: Any) -> Node:
    if out.dtype != torch.bool:
        raise Limit("integers")
    return _logical(op, out, *operands)


def _clamp(out: Tensor, x: Node, low: Any = None, high: Any = None) -> Node:
    x = ops.cast(x, out.dtype)
    if out.is_floating_point() and isinstance(low, int | float) and isinstance(high, int | float) and low <= high:
        return ops.clip(x, low, high)
    x = x if low is None else ops.binary("maximum", x, low)
    return x if high is None else ops.binary("minimum", x, high)


def _where(out: Tensor, condition: Node, *branches: Any) -> Any:
    if not branches:
        return NotImplemented
    return ops.where(ops.cast(condition, torch.bool), *(ops.cast(x, out.dtype) for x in branches))


def _elu(out: Tensor, x: Node, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale <= 0:
        return NotImplemented
    result = ops.unary("elu", x if input_scale == 1 else ops.mul(x, input_scale), alpha=alpha * input_scale)
    return result if scale == input_scale else ops.mul(result, scale / input_scale)


def _quantize(out: Tensor, x: Node, *quantizer: Any) -> Node:
    if any(isinstance(arg, Node) and arg.data is None for arg in quantizer):
        raise Limit("a scale that is computed from the input")
    return ops.quantize(x, out.q_scale(), out.q_zero_point(), out.dtype)


# Along axes


def _axes(x: Node, dims: Any) -> list[int]:
    """No dims mean all. An overload without them has its dtype in their place."""
    dims = [dims] if isinstance(dims, int) else dims if isinstance(dims, list | tuple) else None
    return [_axis(x, dim) for dim in dims or range(x.rank) if x.rank]


def _reduce(op: str, out: Tensor, x: Node, dims: Any = None, *_: Any) -> Node:
    return ops.reduce(op, ops.cast(x, torch.int32 if out.dtype == torch.bool else out.dtype), _axes(x, dims))


def _argmax(out: Tensor, x: Node, dim: int | None, *_: Any) -> Node:
    return ops.argmax(ops.reshape(x, [-1]), 0) if dim is None or not x.rank else ops.argmax(x, _axis(x, dim))


def _along(op: str, out: Tensor, x: Node, dim: int, *_: Any) -> Node:
    return ops.along(op, ops.reshape(ops.cast(x, out.dtype), x.shape or [1]), _axis(x, dim))


RULES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("clone", "_to_copy", "_unsafe_view"), lambda out, x, *_: x),
    "pad": _pad,
    "constant_pad_nd": lambda out, x, amounts, value: _pad(out, x, amounts, "constant", value),
    **{f"reflection_pad{rank}d": partial(_pad, mode="reflect") for rank in (1, 2, 3)},
    **{f"replication_pad{rank}d": partial(_pad, mode="replicate") for rank in (1, 2, 3)},
    "cat": _cat,
    "repeat": _repeat,
    "flip": lambda out, x, dims: functools.reduce(ops.flip, _axes(x, dims) if dims else [], x),
    "embedding": lambda out, weight, indices, *_: _rows(weight, 0, indices),
    "index_select": lambda out, x, dim, index: _rows(x, _axis(x, dim), index),
    **dict.fromkeys(("index", "_unsafe_index"), _index),
    "index_put": _index_put,
    "gather": _gather,
    **{op: partial(_unary, op) for op in ops.UNARY},
    "round": lambda out, x, decimals=0: NotImplemented if decimals else _unary("round", out, x),
    "gelu": lambda out, x, approximate: ops.unary("gelu_tanh" if approximate == "tanh" else "gelu", x),
    "leaky_relu": lambda out, x, slope: ops.unary("leaky_relu", x, slope=slope),
    "elu": _elu,
    **dict.fromkeys(("clamp", "clamp_min", "hardtanh"), _clamp),
    "clamp_max": lambda out, x, high: _clamp(out, x, None, high),
    **{op: partial(_binary, op) for op in ops.BINARY},
    "rsub": lambda out, first, second, alpha: _binary("sub", out, second, first, alpha),
    "div": _div,
    "pow": _pow,
    **{op: partial(_compare, op) for op in ops.COMPARISONS},
    **{f"logical_{name}": partial(_logical, op) for name, op in (("and", "minimum"), ("or", "maximum"), ("xor", "ne"))},
    **{f"bitwise_{name}": partial(_bitwise, op) for name, op in (("and", "minimum"), ("or", "maximum"), ("xor", "ne"))},
    "logical_not": lambda out, x: _logical("ne", out, x, True),
    "bitwise_not": lambda out, x: _bitwise("ne", out, x, True),
    "where": _where,
    "masked_fill": lambda out, x, mask, value: _where(out, mask, value, x),
    "quantize_per_tensor": _quantize,
    **{op: lambda out, x, op=op: Node(op, (x,), x.shape, out.dtype) for op in ("int_repr", "dequantize")},
    **{op: partial(_reduce, op) for op in ops.REDUCTIONS},
    "any": lambda out, x, *rest: _reduce("amax", out, ops.cast(x, torch.bool), *rest),
    "all": lambda out, x, *rest: _reduce("amin", out, ops.cast(x, torch.bool), *rest),
    "argmax": _argmax,
    "argmin": lambda out, x, *rest: _argmax(out, ops.unary("neg", x), *rest),
    "_softmax": partial(_along, "softmax"),
    "cumsum": partial(_along, "cumsum"),
    **layers.RULES,
}

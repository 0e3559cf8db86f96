"""Ops that rearrange a tensor: reshapes, transposes, slices, pads, joins and splits."""

from __future__ import annotations

from collections.abc import Sequence

from unjit.converter.runtime import onnx_movement as support
from unjit.converter.sources.onnx.builder import Builder, Rule, known_number, literals, require
from unjit.converter.sources.onnx.symbols import broadcast, lesser, with_rest
from unjit.converter.sources.onnx.terms import Dim, Node, Term
from unjit.passes.ir import Arg, Value
from unjit.passes.ir.types import TENSOR, list_of

_ENDLESS = 2**31 - 1  # exporters write an open end as the largest int32 or int64
_PAD_MODES = {"constant": "constant", "reflect": "reflect", "edge": "replicate", "wrap": "circular"}


def _reshape(b: Builder, n: Node) -> Arg:
    shape = n.given("shape")
    assert shape
    if shape.items is None:
        if shape.numel is not None:
            n.refine([None] * shape.numel)
        sizes = b.listed(shape)
        return b.op("reshape", n.x, sizes) if n.get("allowzero") else b.call(support.reshape_keeping, n.x, sizes)
    keeps = not n.get("allowzero")
    sizes = tuple(b.size(n.x, axis) if size == 0 and keeps else size for axis, size in enumerate(shape.items))
    if keeps and (doubtful := _may_be_kept(b, n.x, sizes)):
        n.refine([None if axis in doubtful else dim for axis, dim in enumerate(b.dims(sizes))])
        return b.call(support.reshape_keeping, n.x, sizes)
    n.refine(with_rest(b.dims(sizes), n.x.shape))
    return b.op("reshape", n.x, sizes)


def _may_be_kept(b: Builder, x: Term, sizes: tuple[Arg, ...]) -> list[int]:
    """The axes whose size may be 0 at run time, and would then stand for another size of the tensor."""
    computed = {axis: size for axis, size in enumerate(sizes) if isinstance(size, Value)}
    if x.shape is None:
        return list(computed)
    doubtful = [
        axis
        for axis, size in computed.items()
        if axis < x.rank and (symbol := b.symbols.get(size, "")) != x.dims[axis] and symbol not in b.positive
    ]
    # If a 0 can only come from an empty tensor, torch raises when a size is -1, and ONNX unless a second size is 0.
    is_refused = -1 in sizes or len(computed) == 1
    return [] if is_refused and all(_is_factor(b, computed[axis], x) for axis in doubtful) else doubtful


def _is_factor(b: Builder, size: Arg, x: Term) -> bool:
    """Whether the tensor is empty if the size is 0."""
    if not isinstance(size, Value):
        return bool(size)
    if size.op and size.comes_from("aten::mul.int"):
        return all(_is_factor(b, factor, x) for factor in size.op.args.values())
    return b.symbols.get(size, "") in x.dims


def _flatten(b: Builder, n: Node) -> Arg:
    axis = n.get("axis")
    if n.x.shape is None:
        n.refine([None, None])
        return b.call(support.flatten_at, n.x, axis)
    if axis == 1 and n.x.rank > 1:
        return b.op("flatten.using_ints", n.x, 1)
    sizes = [b.size(n.x, each) for each in range(n.x.rank)]
    return b.op("reshape", n.x, (b.product(sizes[:axis]), b.product(sizes[axis:])))


def _squeeze(b: Builder, n: Node) -> Arg:
    given = n.given("axes")
    axes = given and b.numbers(given)
    if not axes:
        return b.op("squeeze", n.x)
    if isinstance(axes, tuple) and n.x.shape:
        n.refine([None] * (n.x.rank - len(axes)))
    is_one = isinstance(axes, tuple) and len(axes) == 1
    return b.op("squeeze.dim", n.x, axes[0]) if is_one else b.op("squeeze.dims", n.x, axes)


def _unsqueeze(b: Builder, n: Node) -> Arg:
    given = n.given("axes")
    assert given
    if given.numel is not None and n.x.shape is not None:
        n.refine([None] * (n.x.rank + given.numel))
    axes = literals(given)
    if axes is None or (n.x.shape is None and min(axes, default=0) < 0 <= max(axes, default=0)):
        return b.call(support.unsqueeze_all, n.x, b.listed(given))
    x: Arg = n.x
    # Those that count from the start go in first to last, and those that count from the end last to first.
    is_mixed = min(axes, default=0) < 0 <= max(axes, default=0)
    for axis in sorted([axis % n.result.rank for axis in axes] if is_mixed else axes, key=abs):
        x = b.op("unsqueeze", x, axis)
    return x


def _transpose(b: Builder, n: Node) -> Arg:
    if not n.get("perm") and n.x.shape is None:
        return b.call(support.reverse_axes, n.x)
    order = n.get("perm") or tuple(reversed(range(n.x.rank)))
    n.refine([None] * len(order))
    moved = [axis for axis, source in enumerate(order) if axis != source]
    if len(moved) == 2:
        return b.op("transpose.int", n.x, *moved)
    return b.op("permute", n.x, order) if moved else n.x


def _expand(b: Builder, n: Node) -> Arg:
    """Unlike torch's `expand`, ONNX's broadcasts both ways: a 1 in the shape keeps the tensor's size."""
    wanted, own = n[1].items, n.x.shape
    if wanted is None or own is None:
        if n[1].numel is not None and own is not None:
            n.refine([None] * max(n[1].numel, len(own)))
        return b.call(support.broadcast, n.x, b.listed(n[1]))
    rank = max(len(wanted), len(own))
    pairs = list(zip((1,) * (rank - len(wanted)) + wanted, (1,) * (rank - len(own)) + own, strict=True))
    n.refine(broadcast(b.dims(wanted), own))
    if any(isinstance(size, Value) and dim != 1 and not _is_at_least(b, size, dim) for size, dim in pairs):
        return b.call(support.broadcast, n.x, wanted)
    return b.op("expand", n.x, tuple(-1 if size == 1 and dim != 1 else size for size, dim in pairs))


def _is_at_least(b: Builder, size: Value, dim: Dim) -> bool:
    return size in b.symbols and broadcast([b.symbols[size]], [dim]) == [b.symbols[size]]


def _slice(b: Builder, n: Node) -> Arg:
    starts, ends, given_axes, given_steps = map(n.given, ("starts", "ends", "axes", "steps"))
    assert starts and ends
    count = starts.numel if starts.numel == ends.numel else None
    axes = literals(given_axes) if given_axes else tuple(range(count or 0))
    steps = literals(given_steps) if given_steps else (1,) * (count or 0)
    if n.x.shape is not None:
        cut = range(n.x.rank) if axes is None or count is None else [axis % n.x.rank for axis in axes]
        n.refine([None if axis in cut else size for axis, size in enumerate(n.x.dims)])
        if axes and (literals(starts), steps) == ((0,), (1,)) and ends.items and isinstance(ends.items[0], Value):
            length = lesser(b.symbols.get(ends.items[0]), n.x.dims[axes[0]])
            n.refine([length if axis in cut else None for axis in range(n.x.rank)])
    if count is None or axes is None or steps is None:
        return b.call(support.slice_axes, n.x, *map(b.listed, (starts, ends, given_axes, given_steps)))
    x: Arg = n.x
    for axis, start, end, step in sorted(
        zip(axes, b.numbers(starts), b.numbers(ends), steps, strict=True), key=lambda s: s[0]
    ):
        if step > 0:
            size = n.x.shape and n.x.dims[axis]
            is_open = _is_endless(end, 1) or (type(end) is int and type(size) is int and end >= max(size, 10**6))
            bounds = None if start == 0 else start, None if is_open else end
            x = (
                x
                if bounds == (None, None) and step == 1
                else b.op("slice.Tensor", x, axis, *bounds, min(step, _ENDLESS))
            )
        elif not isinstance(start, Value) and start >= -1 and _is_endless(end, -1):
            if start != -1 and not _is_endless(start, 1):
                x = b.op("slice.Tensor", x, axis, None, start + 1)
            x = b.op("flip", x, (axis,))
            x = x if step == -1 else b.op("slice.Tensor", x, axis, None, None, min(-step, _ENDLESS))
        else:
            x = b.call(support.slice_axes, x, (start,), (end,), (axis,), (step,))
    return x


def _is_endless(bound: Arg, sign: int) -> bool:
    return not isinstance(bound, Value) and bound * sign >= _ENDLESS


def torch_pads(pads: Sequence[Arg]) -> tuple[Arg, ...]:
    """ONNX lists all beginnings and then all ends. Torch lists pairs, last axis first, and needs no leading zeros."""
    pairs = list(zip(pads[: len(pads) // 2], pads[len(pads) // 2 :], strict=True))
    while pairs and pairs[0] == (0, 0):
        del pairs[0]
    return tuple(amount for pair in reversed(pairs) for amount in pair)


def _pad(b: Builder, n: Node) -> Arg:
    given, axes, mode = n.given("pads") or n.given("paddings"), n.given("axes"), n.get("mode")
    assert given
    require(mode in _PAD_MODES, f"with the mode {mode}")
    fill = n.given("constant_value") or n.given("value")
    value = b.number(fill) if fill and fill.numel != 0 and mode == "constant" else 0
    if n.x.shape is not None:
        n.refine([None] * n.x.rank)
    pads = given.items
    if axes and pads is not None:
        pads = _for_all_axes(pads, literals(axes), n.x.rank) if axes.const is not None and n.x.shape else None
    if pads is None or not _torch_can_pad(b, n.x, torch_pads(pads), mode, fill):
        return b.call(support.pad_axes, n.x, b.listed(given), mode, value, b.listed(axes))
    amounts = torch_pads(pads)
    if mode != "constant" and amounts:
        amounts += (0, 0) * (n.x.rank - 2 - len(amounts) // 2)
    return (
        b.op("pad", n.x, amounts, _PAD_MODES[mode], None if repr(value) in ("0", "0.0") else value) if amounts else n.x
    )


def _for_all_axes(pads: tuple[Arg, ...], axes: Sequence[int] | None, rank: int) -> tuple[Arg, ...]:
    every: list[Arg] = [0] * 2 * rank
    for index, axis in enumerate(axes or ()):
        every[axis % rank], every[axis % rank + rank] = pads[index], pads[index + len(pads) // 2]
    return tuple(every)


def _torch_can_pad(b: Builder, x: Term, amounts: tuple[Arg, ...], mode: str, fill: Term | None) -> bool:
    pairs = zip(amounts[::2], amounts[1::2], strict=True)
    if any(min(pair) < 0 < max(pair) for pair in pairs if Value not in map(type, pair)):
        return False  # the crop may reach into the pad at the other end
    if mode == "constant":  # its fill passes through a double
        number = fill and known_number(fill)
        return (
            not fill
            or fill.dtype.itemsize < 8
            or fill.dtype.is_floating_point
            or (type(number) is int and abs(number) < 2**53)
        )
    if x.shape is None or not x.dtype.is_floating_point or not all(map(b.is_non_negative, amounts)):
        return False
    sizes = [size for size in reversed(x.shape) for _ in range(2)]
    is_short = all(a < s for a, s in zip(amounts, sizes, strict=False) if isinstance(a, int) and isinstance(s, int))
    return 2 <= x.rank <= 5 and len(amounts) // 2 <= min(3, x.rank - 1) and (is_short or mode == "edge")


def _split(b: Builder, n: Node) -> list[Value]:
    count, axis, given = len(n.wanted), n.get("axis", 0), n.given("split")
    if given:
        parts = b.op("split_with_sizes", n.x, b.listed(given), axis, type=list_of(TENSOR))
    else:
        parts = b.op("chunk", n.x, count, axis, type=list_of(TENSOR))
    if n.x.shape and n.result.shape is None:
        n.refine([None if each == axis % n.x.rank else size for each, size in enumerate(n.x.dims)])
        n.types[1:] = n.types[:1] * (count - 1)
    return b.prim("Unpack", [TENSOR] * count, self=parts)


def _concat(b: Builder, n: Node) -> Arg:
    if rank := next((term.rank for term in n.operands if term.shape), 0):
        n.refine([None] * rank)
    return n.x if len(n.operands) == 1 else b.op("cat", tuple(n.operands), n.get("axis", 1))


def _depth_to_space(b: Builder, n: Node) -> Arg:
    size = n.get("blocksize")
    x = n.x if n.get("mode") == "CRD" else b.op("channel_shuffle", n.x, size * size)
    return b.op("pixel_shuffle", x, size)


def _space_to_depth(b: Builder, n: Node) -> Arg:
    x = b.op("pixel_unshuffle", n.x, n.get("blocksize"))
    return x if n.get("mode") == "CRD" else b.op("channel_shuffle", x, b.size(n.x, 1))


def _tile(b: Builder, n: Node) -> Arg:
    require(n.version > 1, "of opset 1")
    return b.op("repeat", n.x, b.listed(n[1]))


def _trilu(b: Builder, n: Node) -> Arg:
    return b.op("triu" if n.get("upper") else "tril", n.x, b.number(n[1]) if n.optional(1) else 0)


RULES: dict[str, Rule] = {
    "Concat": _concat,
    "DepthToSpace": _depth_to_space,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": lambda _, n: n.x,
    "Pad": _pad,
    "Reshape": _reshape,
    "Slice": _slice,
    "SpaceToDepth": _space_to_depth,
    "Split": _split,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Trilu": _trilu,
    "Unsqueeze": _unsqueeze,
}

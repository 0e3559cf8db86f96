"""Replace a shuffle that is written out as reshapes and a transpose by `F.channel_shuffle` or `F.pixel_shuffle`.

    before:  x.view(n, 2, c // 2, h, w).transpose(1, 2).reshape(n, c, h, w)
    after:   F.channel_shuffle(x, 2)

    before:  x.view(n, -1, 2, 2, h, w).permute(0, 1, 4, 2, 5, 3).reshape(n, -1, h * 2, w * 2)
    after:   F.pixel_shuffle(x, 2)

`n`, `h` and `w` must provably be the sizes of `x`: other sizes with the same product shuffle differently.
"""

from __future__ import annotations

from unjit.passes.context import Context
from unjit.passes.fast.match import Match
from unjit.passes.ir import Arg, Method, Op, Value
from unjit.passes.ir.schemas import make_op
from unjit.passes.layout.moves import is_move, read_move

_CHANNEL_ORDER = [0, 2, 1, 3, 4]
_PIXEL_ORDER = [0, 1, 4, 2, 5, 3]


def fuse_shuffles(method: Method, context: Context) -> int:
    return sum(_fuse(op, context) for op in method.walk("aten::view", "aten::reshape"))


def _fuse(last: Op, context: Context) -> bool:
    match = Match(last, context)
    moved, joined = last.args.values()
    if copy := match.take(moved, "contiguous"):
        moved = copy.args["self"]
    transpose = match.take(moved, "transpose", "permute")
    split = match.take(transpose.args["self"], "view", "reshape") if is_move(transpose) else None
    if transpose is None or split is None:
        return False
    x, parts = split.args.values()
    if type(parts) is not tuple or type(joined) is not tuple or len(joined) != 4 or len(parts) not in (5, 6):
        return False
    move, rank = read_move(transpose, len(parts)), len(parts)
    order = [dict(move.permutation).get(axis, axis) + rank for axis in range(-rank, 0)] if move else None
    factor = (
        parts[1] if order == _CHANNEL_ORDER else parts[2] if order == _PIXEL_ORDER and parts[2] == parts[3] else None
    )
    if type(factor) is not int or factor < 2 or not (context.shapes.rank(x) == 4 or _unpacked_axis(parts[0], x) == 0):
        return False
    growth = 1 if order == _CHANNEL_ORDER else factor
    sizes = [
        (parts[0], 0, 1),
        (parts[-2], 2, 1),
        (parts[-1], 3, 1),
        (joined[0], 0, 1),
        (joined[2], 2, growth),
        (joined[3], 3, growth),
    ]
    if not all(_is_size(size, x, axis, times, context) for size, axis, times in sizes) or not match.is_closed([x]):
        return False
    shuffle = make_op("aten::channel_shuffle" if order == _CHANNEL_ORDER else "aten::pixel_shuffle", x, factor)
    match.replace(shuffle, make_op("aten::contiguous", shuffle.result))  # the op would keep channels-last
    return True


def _is_size(size: Arg, x: Arg, axis: int, times: int, context: Context) -> bool:
    """Whether `size` provably equals `times * x.size(axis)`."""
    if not isinstance(size, Value) or size.op is None:
        proven = (context.shapes.sizes(x) or [None] * 4)[axis]
        return proven is not None and size == proven * times
    if times > 1:
        factors = list(size.op.args.values()) if size.comes_from("aten::mul.int") else []
        return times in factors and any(_is_size(factor, x, axis, 1, context) for factor in factors if factor != times)
    if size.comes_from("aten::size.int"):
        return size.op.args["self"] is x and size.op.args["dim"] in (axis, axis - 4)
    return _unpacked_axis(size, x) == axis


def _unpacked_axis(size: Arg, x: Arg) -> int | None:
    """Which of `n, c, h, w = x.shape` the number is."""
    unpack = size.op if isinstance(size, Value) and size.comes_from("prim::Unpack") else None
    shape: Arg = unpack.args["self"] if unpack and len(unpack.results) == 4 else None
    is_shape = isinstance(shape, Value) and shape.only_user and shape.comes_from("aten::size", "prim::shape")
    return unpack.results.index(size) if unpack and is_shape and shape.op.operands == [x] else None

"""Turn spelled-out attention into its op.

    before:  ((q * 0.125) @ k.transpose(-2, -1) + mask).softmax(-1) @ v
    after:   F.scaled_dot_product_attention(q, k, v, mask, scale=0.125)

Several masks are added up first, also where the scores are reshaped between them, as for shifted
windows. The scores and the weights may have no other reader. A row that is masked whole by -inf gives
zeros, where the source gives NaN.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from passes import traits
from passes.context import Context
from passes.fast.match import Match, is_floating, is_number, is_tensor, name_of
from passes.ir import Arg, Method, Op, Value
from passes.layout.moves import TRANSPOSES, is_move, read_move
from passes.schemas import make_op
from passes.shapes import Observation
from passes.traits import names
from passes.types import INT

_MOST_STEPS = 6
_HIDES = -1e4  # a score this low gets no weight beside any real one
_ABSORBS = -1e30  # and a real score added to this one is lost in rounding, as if it had been overwritten

_Maskings = list[tuple[Op, Arg]]  # ops on the scores, each with its mask or its new sizes


class _Scores(NamedTuple):
    op: Op
    matrices: tuple[Arg, Arg, bool]
    scale: float
    computed: Op | None  # a further scaling, by a number that is known only at run time


def fuse_attention(method: Method, context: Context) -> int:
    return sum(_fuse(op, context) for op in method.walk("aten::matmul", "aten::bmm", "aten::einsum"))


def _fuse(last: Op, context: Context) -> bool:
    match = Match(last, context)
    if (matrices := _matrices(last)) is None or matrices[2]:
        return False
    weights, value, _ = matrices
    softmax = match.take(weights, "softmax")
    seen = context.shapes.observed(weights) if softmax else None
    if softmax is None or seen is None or len(seen.sizes) < 3 or softmax.args["dtype"] not in (None, seen.dtype):
        return False
    if softmax.args["dim"] != -1 and softmax.args["dim"] != (context.shapes.rank(weights) or 0) - 1:
        return False
    scores, maskings = _before_masking(match, softmax.args["self"])
    found = _scaled_product(match, scores)
    if found is None or (shown := context.shapes.observed(found.op.result)) is None or shown.sizes != seen.sizes:
        return False
    query, keys, has_key_rows = found.matrices
    query_scale, query = _unscaled(match, query)
    key_scale, keys = _unscaled(match, keys)
    if not all(is_floating(x, context) and _rank(x, context) >= 2 for x in (query, keys, value)):
        return False
    transpose = keys.op if isinstance(keys, Value) and keys.only_user and _swaps_last_axes(keys.op, context) else None
    if transpose and transpose.block is last.block and not has_key_rows:
        match.ops[transpose] = None
    if not _are_usable(maskings, query, seen, context):
        return False
    factor = found.computed.args["other"] if found.computed else None
    if not match.is_closed([query, keys, value, factor, *(mask for _, mask in maskings)]):
        return False

    new: list[Op] = []

    def add(kind: str, *args: Arg, **keywords: Arg) -> Value:
        new.append(make_op(kind, *args, **keywords))
        return new[-1].result

    key = transpose.args["self"] if transpose and transpose in match.ops else keys
    if key is keys and not has_key_rows:
        key = add("aten::transpose.int", keys, -2, -1)
    mask = _one_mask(maskings, query, key, len(seen.sizes), add)
    if found.computed:
        query = add(found.computed.kind.replace("_.", "."), query, factor)
    scale = found.scale * query_scale * key_scale
    fused = add("aten::scaled_dot_product_attention", query, key, value, mask, scale=scale)
    if _may_be_viewed(last.result):
        add("aten::contiguous", fused)
    match.replace(*new)
    return True


def _matrices(product: Op) -> tuple[Arg, Arg, bool] | None:
    """The two sides of a batched product of matrices, and whether the second is to be transposed."""
    first, second = list(product.args.values())[:2]
    if product.kind != "aten::einsum":
        return first, second, False
    if not isinstance(first, str) or type(second) is not tuple or len(second) != 2:
        return None
    found = re.fullmatch(r"(\w*|\.{3})(\w)(\w),\1(?:\3(\w)|(\w)\3)->\1\2(?:\4|\5)", first.replace(" ", ""))
    letters = "".join(filter(None, found.groups())).lstrip(".") if found else ""
    return (second[0], second[1], found[5] is not None) if found and len(set(letters)) == len(letters) else None


def _scaled_product(match: Match, scores: Arg) -> _Scores | None:
    computed = match.peek(scores, "mul", "div")
    factor = computed.args["other"] if computed else None
    seen = match.context.shapes.observed(factor) if isinstance(factor, Value) else None
    if computed and isinstance(factor, Value) and (not is_tensor(factor) or (seen and not seen.sizes)):
        match.take(scores, "mul", "div")
        scores = computed.args["self"]
    else:
        computed = None
    scale, (scores, *others) = match.product(scores)
    product = match.take(scores, "matmul", "bmm", "einsum")
    matrices = _matrices(product) if product and not others else None
    return _Scores(product, matrices, scale, computed) if product and matrices else None


def _before_masking(match: Match, scores: Arg) -> tuple[Arg, _Maskings]:
    """The scores as they were before masks were applied, and those steps in their order."""
    if fill := match.take(scores, "masked_fill"):
        return fill.args["self"], [(fill, fill.args["mask"])]
    steps = _additions(match, scores, _MOST_STEPS)
    if not steps:
        return scores, []
    match.ops |= dict.fromkeys(op for op, _ in steps)
    first, mask = steps[0]
    return first.args["self" if first.args.get("other", mask) is mask else "other"], steps


def _additions(match: Match, scores: Arg, depth: int) -> _Maskings | None:
    """The sums and reshapes on the way from a scaled product of matrices. None if there is no such way."""
    if _scaled_product(Match(match.last, match.context), scores):
        return []
    op = match.peek(scores, "add", "view", "reshape") if depth else None
    if op is None or op.kind == "aten::view.dtype":
        return None
    first, second = list(op.args.values())[:2]
    for earlier, operand in ((first, second), (second, first)) if name_of(op) == "add" else ((first, second),):
        if (steps := _additions(match, earlier, depth - 1)) is not None:
            return [*steps, (op, operand)]
    return None


def _are_usable(maskings: _Maskings, query: Arg, scores: Observation, context: Context) -> bool:
    for index, (op, mask) in enumerate(maskings):
        if name_of(op) in ("view", "reshape"):
            seen = context.shapes.observed(query) if isinstance(query, Value) else None
            if not index or seen is None or seen.sizes[:-1] != scores.sizes[:-1] or not context.shapes.rank(query):
                return False
        elif not is_tensor(mask) or _rank(mask, context) < 2:
            return False
        elif name_of(op) == "add":
            seen = context.shapes.observed(mask) if isinstance(mask, Value) else None
            if (seen.dtype if seen else context.shapes.dtype(mask)) != scores.dtype:
                return False
        else:
            fill = op.args["value"]
            return is_number(fill) and (fill == -math.inf or (fill <= _HIDES and scores.dtype == torch.float32))
    return True


def _one_mask(maskings: _Maskings, query: Arg, key: Arg, rank: int, add: Callable[..., Value]) -> Arg:
    """What the steps would have made of scores that were all zero."""
    if not maskings:
        return None
    (first, mask), *steps = maskings
    if name_of(first) == "masked_fill":
        hides_all = first.args["value"] == -math.inf
        return add("aten::bitwise_not", mask) if hides_all else add("aten::where.Scalar", mask, _ABSORBS, 0.0)
    if any(name_of(op) != "add" for op, _ in steps):
        axes = [*((query, axis) for axis in range(rank - 1)), (key, -2)]
        mask = add("aten::expand", mask, tuple(add("aten::size.int", *axis, types=[INT]) for axis in axes))
    for op, operand in steps:
        mask = add("aten::add.Tensor" if name_of(op) == "add" else "aten::reshape", mask, operand)
    return mask


def _rank(arg: Arg, context: Context) -> int:
    seen = context.shapes.observed(arg) if isinstance(arg, Value) else None
    return len(seen.sizes) if seen else context.shapes.rank(arg) or 0


def _unscaled(match: Match, arg: Arg) -> tuple[float, Arg]:
    op = match.peek(arg, "mul", "div")
    if op is None or not arg.only_user or not is_number(number := op.args["other"]) or not number:
        return 1.0, arg
    match.take(arg, name_of(op))
    return number if name_of(op) == "mul" else 1 / number, op.args["self"]


def _swaps_last_axes(op: Op | None, context: Context) -> bool:
    if not is_move(op) or op.kind not in TRANSPOSES:
        return False
    move = read_move(op, context.shapes.rank(op.result))
    return move is not None and sorted(move.permutation) == [(-2, -1), (-1, -2)]


def _may_be_viewed(value: Value) -> bool:
    """The fused op's result may lie in another order than a matmul's. Whether anything could mind."""
    for user in value.users:
        if not isinstance(user, Op):
            return True
        if user.kind in TRANSPOSES:
            if _may_be_viewed(user.result):
                return True
        elif traits.base_of(user.kind) not in names("reshape flatten contiguous linear matmul size"):
            return True
    return False

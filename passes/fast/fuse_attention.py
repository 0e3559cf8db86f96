"""Turn spelled-out attention into its op.

    before:  ((q * 0.125) @ k.transpose(-2, -1) + mask).softmax(-1) @ v
    after:   F.scaled_dot_product_attention(q, k, v, mask, scale=0.125)

The scores and the weights may have no other reader. A row that is masked whole by -inf gives
zeros, where the source gives NaN.
"""

from __future__ import annotations

import math

import torch

from passes import traits
from passes.context import Context
from passes.fast.match import Match, is_floating, is_number, is_tensor, name_of
from passes.ir import Arg, Method, Op, Value
from passes.layout.moves import TRANSPOSES, is_move, read_move
from passes.schemas import make_op
from passes.traits import names

_PRODUCTS = ("matmul", "bmm")
_HIDES = -1e4  # a score this low gets no weight beside any real one
_ABSORBS = -1e30  # and a real score added to this one is lost in rounding, as if it had been overwritten


def fuse_attention(method: Method, context: Context) -> int:
    return sum(_fuse(op, context) for op in method.walk("aten::matmul", "aten::bmm"))


def _fuse(last: Op, context: Context) -> bool:
    match = Match(last, context)
    weights, value = last.args.values()
    softmax = match.take(weights, "softmax")
    seen = context.shapes.observed(weights) if softmax else None
    if softmax is None or seen is None or len(seen.sizes) < 3 or softmax.args["dtype"] not in (None, seen.dtype):
        return False
    if softmax.args["dim"] != -1 and softmax.args["dim"] != (context.shapes.rank(weights) or 0) - 1:
        return False
    scores, masking = _before_masking(match, softmax.args["self"])
    scale, (scores, *others) = match.product(scores)
    product = match.take(scores, *_PRODUCTS)
    if product is None or others or context.shapes.observed(scores) != seen:
        return False
    query, keys = product.args.values()
    query_scale, query = _unscaled(match, query)
    key_scale, keys = _unscaled(match, keys)
    mask = _mask_of(masking, scores) if masking else None
    if not all(is_floating(x, context) and _rank(x, context) >= 2 for x in (query, keys, value)):
        return False
    if masking and not _is_usable(masking, mask, seen.dtype, context):
        return False
    transpose = keys.op if isinstance(keys, Value) and keys.only_user and _swaps_last_axes(keys.op, context) else None
    if transpose and transpose.block is last.block:
        match.ops[transpose] = None
    if not match.is_closed([query, keys, value, mask]):
        return False

    new = [] if transpose in match.ops else [make_op("aten::transpose.int", keys, -2, -1)]
    key = new[0].result if new or transpose is None else transpose.args["self"]
    if masking and name_of(masking) == "masked_fill":
        hides_all = masking.args["value"] == -math.inf
        new.append(
            make_op("aten::bitwise_not", mask) if hides_all else make_op("aten::where.Scalar", mask, _ABSORBS, 0.0)
        )
        mask = new[-1].result
    scale *= query_scale * key_scale
    new.append(make_op("aten::scaled_dot_product_attention", query, key, value, mask, scale=scale))
    if _may_be_viewed(last.result):
        new.append(make_op("aten::contiguous", new[-1].result))
    match.replace(*new)
    return True


def _before_masking(match: Match, scores: Arg) -> tuple[Arg, Op | None]:
    if masking := match.take(scores, "masked_fill"):
        return masking.args["self"], masking
    if masking := match.take(scores, "add"):
        for side in (masking.args["self"], masking.args["other"]):
            trial = Match(match.last, match.context)
            if is_tensor(side) and trial.peek(trial.product(side)[1][0], *_PRODUCTS):
                return side, masking
    return scores, None


def _mask_of(masking: Op, scores: Arg) -> Arg:
    if name_of(masking) == "masked_fill":
        return masking.args["mask"]
    first = masking.args["self"]
    while isinstance(first, Value) and first is not scores and first.op and name_of(first.op) in ("mul", "div"):
        first = first.op.args["self"]
    return masking.args["other" if first is scores else "self"]


def _is_usable(masking: Op, mask: Arg, dtype: torch.dtype, context: Context) -> bool:
    if not is_tensor(mask) or _rank(mask, context) < 2:
        return False
    if name_of(masking) == "add":
        seen = context.shapes.observed(mask) if isinstance(mask, Value) else None
        return (seen.dtype if seen else context.shapes.dtype(mask)) == dtype
    fill = masking.args["value"]
    return is_number(fill) and (fill == -math.inf or (fill <= _HIDES and dtype == torch.float32))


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

"""Replace attention that is written out as matmuls and a softmax by `F.scaled_dot_product_attention`.

    before:  ((q * 0.125) @ k.transpose(-2, -1) + mask).softmax(-1) @ v
    after:   F.scaled_dot_product_attention(q, k, v, mask, scale=0.125)

Several masks are added up first, even if the scores are reshaped between them, as in shifted-window attention. The
scores and the weights must have no other reader. For a row that is fully masked by -inf, the fused op gives zeros where
a softmax gives NaN. To keep the NaN, the result is divided by a flag that is 0 for such rows.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from typing import NamedTuple

import torch

from unjit.passes.context import Context
from unjit.passes.fast.match import Match, is_number, is_tensor, name_of
from unjit.passes.ir import Arg, Attribute, Method, Op, Value, traits
from unjit.passes.ir.schemas import make_op
from unjit.passes.ir.traits import names
from unjit.passes.ir.types import INT, TENSOR, list_of
from unjit.passes.layout.moves import TRANSPOSES, is_move, read_move

_MOST_STEPS = 6
_HIDES = -1e4  # softmax gives a score this low no weight next to a real score
_ABSORBS = -1e30  # adding this to a real score rounds the score away, as if it had been overwritten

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
    dtype = context.shapes.dtype(value)
    if softmax is None or seen is None or len(seen.sizes) < 3 or dtype is None or not dtype.is_floating_point:
        return False
    if softmax.args["dtype"] not in (None, dtype) or context.shapes.dtype(softmax.args["self"]) != dtype:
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
    if not all(context.shapes.dtype(x) == dtype and min(context.shapes.ranks(x)) >= 2 for x in (query, keys, value)):
        return False
    transpose = keys.op if isinstance(keys, Value) and keys.only_user and _swaps_last_axes(keys.op, context) else None
    if transpose and transpose.block is last.block and not has_key_rows:
        match.ops[transpose] = None
    if not _are_usable(maskings, query, keys, weights, context):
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
    mask = _one_mask(maskings, query, key, add, context)
    if maskings:
        query, mask = _broadcast(query, mask, maskings, add, context)
    if found.computed:
        query = add(found.computed.kind.replace("_.", "."), query, factor)
    scale = found.scale * query_scale * key_scale
    fused = add("aten::scaled_dot_product_attention", query, key, value, mask, scale=scale)
    if _may_hide_a_row(maskings, context):
        if name_of(maskings[0][0]) == "masked_fill":
            sees = add("aten::any.dim", mask, -1, True)
        else:
            sees = add("aten::ne.Scalar", add("aten::amax", mask, (-1,), True), -math.inf)
        sees.name = "sees_any"
        fused = add("aten::div.Tensor", fused, sees)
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
    if computed and isinstance(factor, Value) and (not is_tensor(factor) or match.context.shapes.rank(factor) == 0):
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
    """The additions and reshapes that lead from a scaled matrix product to the scores, or None if there are none."""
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


def _are_usable(maskings: _Maskings, query: Arg, keys: Arg, weights: Value, context: Context) -> bool:
    shapes = context.shapes
    for index, (op, mask) in enumerate(maskings):
        if name_of(op) in ("view", "reshape"):
            seen, scores = (shapes.observed(x) if isinstance(x, Value) else None for x in (query, weights))
            if not index or seen is None or scores is None or seen.sizes[:-1] != scores.sizes[:-1]:
                return False
            rank = shapes.rank(weights)
            if rank is None or {shapes.rank(query), shapes.rank(keys)} != {rank}:
                return False
            if any(name_of(step) == "add" and max(shapes.ranks(x)) > rank for step, x in maskings[:1]):
                return False
        elif not is_tensor(mask):
            return False
        elif name_of(op) == "masked_fill":
            fill = op.args["value"]
            return is_number(fill) and (fill == -math.inf or (fill <= _HIDES and shapes.dtype(query) == torch.float32))
    return True


def _one_mask(maskings: _Maskings, query: Arg, key: Arg, add: Callable[..., Value], context: Context) -> Arg:
    """Combine the masking steps into one mask, by applying them to scores of zero."""

    def promoted(mask: Arg) -> Arg:
        dtype = context.shapes.dtype(query)
        return mask if context.shapes.dtype(mask) == dtype else add("aten::to.dtype", mask, dtype)

    if not maskings:
        return None
    (first, mask), *steps = maskings
    if name_of(first) == "masked_fill":
        hides_all = first.args["value"] == -math.inf
        return add("aten::bitwise_not", mask) if hides_all else add("aten::where.Scalar", mask, _ABSORBS, 0.0)
    mask = promoted(mask)
    if any(name_of(op) != "add" for op, _ in steps):
        axes = [*((query, axis) for axis in range(min(context.shapes.ranks(query)) - 1)), (key, -2)]
        mask = add("aten::expand", mask, tuple(add("aten::size.int", *axis, types=[INT]) for axis in axes))
    for op, operand in steps:
        is_sum = name_of(op) == "add"
        mask = add("aten::add.Tensor", mask, promoted(operand)) if is_sum else add("aten::reshape", mask, operand)
    return mask


def _broadcast(
    query: Arg, mask: Arg, maskings: _Maskings, add: Callable[..., Value], context: Context
) -> tuple[Arg, Arg]:
    """Broadcast the query and the mask: the fused op needs a mask with at least 2 axes and no more than the query."""
    if any(name_of(op) in ("view", "reshape") for op, _ in maskings):
        return query, mask
    ranks = [context.shapes.ranks(each) for _, each in maskings]
    if max(map(min, ranks)) < 2:
        mask = add("aten::atleast_2d", mask)
    if max(map(max, ranks)) > min(context.shapes.ranks(query)):
        column = add("aten::slice.Tensor", mask, -1, None, 1)
        both = add("aten::broadcast_tensors", (query, column), types=[list_of(TENSOR)])
        query = add("aten::__getitem__.t", both, 0)
    return query, mask


def _may_hide_a_row(maskings: _Maskings, context: Context) -> bool:
    if not maskings:
        return False
    op, mask = maskings[0]
    is_filled = name_of(op) == "masked_fill"
    if is_filled and op.args["value"] != -math.inf:
        return False
    if len(maskings) > 1 or not isinstance(mask, Attribute) or context.effects.is_written(mask):
        return True
    return bool((mask.value if is_filled else mask.value == -math.inf).all(-1).any())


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
    """Whether a reader may depend on the value's strides, which can differ between the fused op and a matmul."""
    for user in value.users:
        if not isinstance(user, Op):
            return True
        if user.kind in TRANSPOSES:
            if _may_be_viewed(user.result):
                return True
        elif traits.base_of(user.kind) not in names("reshape flatten contiguous linear matmul size"):
            return True
    return False

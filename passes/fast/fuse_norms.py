"""Replace a normalisation that is written out as arithmetic by `F.layer_norm` or `F.rms_norm`.

    before:  d = x - x.mean(-1, keepdim=True);  d / (d.pow(2).mean(-1, keepdim=True) + eps).sqrt() * weight + bias
    after:   F.layer_norm(x, (64,), weight, bias, eps)

Only the last axis may be normalised. Without the subtraction the result is `F.rms_norm`. The variance must be the
biased one, with `eps` under the root.
The weight and the bias join the op only if they provably have the width and the dtype of `x`.
"""

from __future__ import annotations

from unjit.passes.analysis.forms.network import COMPLEX
from unjit.passes.context import Context
from unjit.passes.fast.match import Match, name_of
from unjit.passes.ir import Arg, Attribute, Method, Op, Value
from unjit.passes.ir.schemas import make_op
from unjit.passes.ir.types import INT


def fuse_norms(method: Method, context: Context) -> int:
    fused = 0
    for root in method.walk("aten::rsqrt", "aten::sqrt", "aten::pow.Tensor_Scalar"):
        scaling = root.result.only_user
        if scaling and name_of(scaling) in ("mul", "div") and len(scaling.results) == 1:
            fused += _fuse(root, scaling, context)
    return fused


def _fuse(root: Op, scaling: Op, context: Context) -> bool:
    match = Match(scaling, context)
    power = {"aten::rsqrt": -0.5, "aten::sqrt": 0.5}.get(root.kind) or root.args["exponent"]
    first, second = scaling.args["self"], scaling.args["other"]
    divides = name_of(scaling) == "div" and power == 0.5 and second is root.result
    if not (divides or (name_of(scaling) == "mul" and power == -0.5)) or not match.peek(scaling.result, "mul", "div"):
        return False
    match.take(root.result, name_of(root))
    scaled = first if second is root.result else second
    variance, eps = match.shifted(root.args["self"]) or (None, 0)
    weight = None
    if not _is_mean_square(match, variance, scaled) and (early := match.take(scaled, "mul")):  # weight * d / std
        weight, scaled = _split_off_attribute(early)
    x = _before_centering(match, scaled)
    if not (_is_mean_square(match, variance, scaled) or (x is not None and _is_variance(match, variance, x))):
        return False
    if x is not None:
        _take_centering(match, scaled)
    source = scaled if x is None else x
    shapes = context.shapes
    if shapes.dtypes(source) & COMPLEX or 0 in shapes.ranks(source):  # integers need no check: `mean` rejects them
        return False
    if (seen := shapes.observed(scaling.result)) is None or not seen.is_contiguous():
        return False  # the fused op's result is contiguous, and a later `view` may rely on the old strides
    if weight is not None and not _fits(weight, source, context):
        return False
    weight = weight or _take_affine(match, "mul", source, context)
    bias = _take_affine(match, "add", source, context) if weight and x is not None else None
    if not match.is_closed([source, weight, bias]):
        return False
    size = None if weight else make_op("aten::size.int", source, -1, types=[INT])
    shape = (size.result if size else shapes.width(source),)
    if x is None:
        norm = make_op("aten::rms_norm", source, shape, weight, float(eps))
    else:
        norm = make_op("aten::layer_norm", source, shape, weight, bias, float(eps))
    match.replace(*filter(None, (size, norm)))
    return True


def _reduces_last_axis(op: Op, context: Context) -> bool:
    if op.args.get("keepdim") is not True or op.args.get("dtype") is not None:
        return False
    return op.args["dim"] == (-1,) or op.args["dim"] == ((context.shapes.rank(op.args["self"]) or 0) - 1,)


def _is_mean_square(match: Match, arg: Arg, x: Arg) -> bool:
    mean = match.peek(arg, "mean")
    square = match.peek(mean.args["self"], "pow", "square", "mul") if mean else None
    if mean is None or square is None or not _reduces_last_axis(mean, match.context):
        return False
    if list(square.args.values()) != {"pow": [x, 2], "square": [x], "mul": [x, x]}[name_of(square)]:
        return False
    match.ops |= {mean: None, square: None}
    return True


def _is_variance(match: Match, arg: Arg, x: Arg) -> bool:
    var = match.take(arg, "var")
    if var is None or var.args["self"] is not x or not _reduces_last_axis(var, match.context):
        return False
    return var.args.get("unbiased") is False or var.args.get("correction") == 0


def _before_centering(match: Match, arg: Arg) -> Arg:
    """Return x if the value is `x - x.mean(-1, keepdim=True)`, else None."""
    sub = match.peek(arg, "sub")
    mean = match.peek(sub.args["other"], "mean") if sub else None
    if sub is None or mean is None or mean.args["self"] is not sub.args["self"]:
        return None
    return sub.args["self"] if _reduces_last_axis(mean, match.context) else None


def _take_centering(match: Match, centered: Value) -> None:
    sub = match.take(centered, "sub")
    assert sub is not None
    match.take(sub.args["other"], "mean")


def _split_off_attribute(op: Op) -> tuple[Attribute | None, Arg]:
    first, second = op.args["self"], op.args["other"]
    if isinstance(first, Attribute):
        return first, second
    return (second, first) if isinstance(second, Attribute) else (None, None)


def _fits(attribute: Attribute, source: Arg, context: Context) -> bool:
    """Whether the attribute has the source's width and dtype. The fused op neither broadcasts nor promotes."""
    shapes = context.shapes
    return shapes.sizes(attribute) == (shapes.width(source),) and shapes.dtype(attribute) == shapes.dtype(source)


def _take_affine(match: Match, name: str, source: Arg, context: Context) -> Attribute | None:
    """Extend the match by a product or a sum with one stored number per feature."""
    user = match.last.result.only_user
    if user is None or len(user.results) != 1 or not match.peek(user.result, name):
        return None
    attribute, _ = _split_off_attribute(user)
    if attribute is None or not _fits(attribute, source, context):
        return None
    match.last, match.ops[user] = user, None
    return attribute

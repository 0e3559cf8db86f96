"""Batch, instance, group, layer and RMS norms."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir import Attribute, Value, traits
from unjit.passes.ir.guards import require
from unjit.passes.ir.sizes import Dim, product_of
from unjit.passes.ops import activations, convolutions
from unjit.passes.ops.record import (
    OP,
    Args,
    Layer,
    Result,
    Settings,
    Trait,
    weight_shape,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node, Shape


def _affine(x: Node, weight: Node | None, bias: Node | None, shape: Sequence[Dim]) -> Node:
    x = make.mul(x, make.reshape(weight, shape)) if weight else x
    return make.add(x, make.reshape(bias, shape)) if bias else x


def _per_channel(x: Node) -> Shape:
    return (-1, *[1] * (x.rank - 2))


def _layer_norm(
    out: Result, x: Node, shape: Shape, weight: Node | None, bias: Node | None, epsilon: float, *_: Any
) -> Node:
    for own, size in zip(x.shape[-len(shape) :], shape, strict=True):
        require("eq", own, size)
    rows = make.reshape(x, (*x.shape[: -len(shape)], product_of(shape)))
    if weight is None or weight.data is None or (bias and bias.data is None):
        return make.reshape(_affine(make.normalize(rows, epsilon), weight, bias, [-1]), x.shape)
    shift = bias["data"] if bias else torch.zeros_like(weight.data)
    return make.reshape(make.normalize(rows, epsilon, weight.data.flatten(), shift.flatten()), x.shape)


def _group_norm(
    out: Result, x: Node, groups: Dim, weight: Node | None, bias: Node | None, epsilon: float, *_: Any
) -> Node:
    require("eq", x.shape[1] % groups, 0)
    rows = make.reshape(x, (x.shape[0], groups, x.shape[1] // groups * product_of(x.shape[2:])))
    return _affine(make.reshape(make.normalize(rows, epsilon), x.shape), weight, bias, _per_channel(x))


def _batch_norm(is_instance: bool, out: Result, x: Node, weight: Node | None, bias: Node | None, *rest: Any) -> Node:
    mean, variance, measures, _, epsilon = rest[:5]
    if measures and is_instance:
        return _group_norm(out, x, x.shape[1], weight, bias, epsilon)
    if measures:
        channels = make.swap(x, 0, 1)
        rows = make.normalize(make.reshape(channels, (x.shape[1], -1)), epsilon)
        return _affine(make.swap(make.reshape(rows, channels.shape), 0, 1), weight, bias, _per_channel(x))
    # If all operands are constants, the scale and the shift are folded now, in float64.
    wide = torch.float64 if all(own.data is not None for own in (weight, bias, mean, variance) if own) else x.dtype
    scale = make.mul(make.unary("rsqrt", make.add(make.cast(variance, wide), epsilon)), make.cast(weight or 1, wide))
    shift = make.sub(make.cast(bias or 0, wide), make.mul(scale, mean))
    return _affine(x, scale, shift, _per_channel(x))


def _updating(is_instance: bool, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, *rest: Any) -> Any:
    """A norm in training mode, which also updates its running statistics from the input."""
    measures, momentum, epsilon = rest[:3]
    if not measures or mean is None:
        return NotImplemented
    spread, centre = torch.var_mean(x, [*[0] * (not is_instance), *range(2, x.dim())])
    for running, seen in ((mean, centre), (variance, spread)):
        running.lerp_(seen.mean(0) if is_instance else seen, momentum)
    return (F.instance_norm if is_instance else F.batch_norm)(x, None, None, weight, bias, True, 0.0, epsilon)


def _rms_norm(x: Tensor, shape: Sequence[int], weight: Tensor | None, epsilon: float | None) -> Tensor:
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    squares = (wide * wide).mean(list(range(-len(shape), 0)), keepdim=True)
    result = wide * (squares + (torch.finfo(wide.dtype).eps if epsilon is None else epsilon)).rsqrt()
    return result if weight is None else result * weight


def _channels(a: Args) -> int | None:
    """The norm's number of channels. A norm without weights does not store it, so a preceding convolution is asked."""
    if sized := a["weight"] or a.get("running_mean"):
        return weight_shape(sized)[0]
    source = a["input"]
    while isinstance(source, Value) and source.op and source.op.operands:
        op, kind = source.op, traits.base_of(source.op.kind)
        if kind in traits.CONVOLUTIONS | traits.TRANSPOSED_CONVOLUTIONS and isinstance(op.args["weight"], Attribute):
            return convolutions.settings(op.args)["out_channels"] if isinstance(op.args["groups"], int) else None
        name = kind.removeprefix("aten::").removesuffix("_")
        source = op.operands[0] if name in RECORDS or name in activations.RECORDS.keys() - {"glu"} else None
    return None


def _weights(a: Args, name: str = "affine") -> Settings:
    affine = a["weight"] is not None
    return {name: affine} | ({"bias": False} if affine and a.get("bias", True) is None else {})


def _running_settings(a: Args) -> Settings | None:
    tracks, channels = a["running_mean"] is not None, _channels(a)
    if channels is None or a.get("training", a.get("use_input_stats")) is tracks:
        return None
    return {"num_features": channels, "track_running_stats": tracks} | _weights(a)


def _group_settings(a: Args) -> Settings | None:
    channels = _channels(a)
    return None if channels is None else {"num_channels": channels} | _weights(a)


def _layer_settings(a: Args) -> Settings:
    return _weights(a, "elementwise_affine")


def _guess_layer_settings(a: Args) -> Settings:
    return _layer_settings(a) | {"normalized_shape": weight_shape(a["weight"])}


_NORM = OP(Trait.FRESH, rank=ranks.norm, dtype=dtypes.kept, sizes=shape_rules.same)

RECORDS = {
    "batch_norm": _NORM(
        Trait.DENSE | Trait.FORGETS_ITS_RESULT,
        *(Layer(f"BatchNorm{axes}d", "eps momentum", _running_settings, guess=_running_settings) for axes in (1, 2, 3)),
        Layer("SyncBatchNorm", "eps momentum", _running_settings),
        decompose=partial(_updating, False),
        lower=partial(_batch_norm, False),
    ),
    "instance_norm": _NORM(
        *(Layer(f"InstanceNorm{axes}d", "eps momentum", _running_settings) for axes in (1, 2, 3)),
        decompose=partial(_updating, True),
        lower=partial(_batch_norm, True),
    ),
    "group_norm": _NORM(
        Trait.FORGETS_ITS_RESULT, Layer("GroupNorm", "num_groups eps", _group_settings), lower=_group_norm
    ),
    "layer_norm": _NORM(
        Trait.CONTIGUOUS | Trait.FORGETS_ITS_RESULT,
        Layer("LayerNorm", "normalized_shape eps", _layer_settings, guess=_guess_layer_settings),
        sizes=shape_rules.normalized,
        lower=_layer_norm,
    ),
    "rms_norm": _NORM(
        Layer("RMSNorm", "normalized_shape eps", _layer_settings),
        dtype=None,
        sizes=shape_rules.normalized,
        decompose=_rms_norm,
    ),
    "_weight_norm": OP(rank=ranks.same),
}

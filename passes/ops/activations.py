"""The activations of `torch.nn`, and the dropouts."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ops import arithmetic
from unjit.passes.ops.functions import unary
from unjit.passes.ops.record import (
    IN_PLACE_TOO,
    OP,
    Layer,
    Record,
    Result,
    Trait,
    weight_shape,
    when,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _elu(out: Result, x: Node, alpha: float, scale: float, input_scale: float) -> Any:
    if input_scale <= 0:
        return NotImplemented
    result = make.unary("elu", x if input_scale == 1 else make.mul(x, input_scale), alpha=alpha * input_scale)
    return result if scale == input_scale else make.mul(result, scale / input_scale)


def _softplus(x: Tensor, beta: float = 1, threshold: float = 20) -> Any:
    if threshold < 20:
        return NotImplemented
    return (torch.relu(x * beta) + (-(x * beta).abs()).exp().log1p()) / beta


def _prelu(x: Tensor, slopes: Tensor) -> Tensor:
    return x.clamp_min(0) + x.clamp_max(0) * slopes.view([-1, *[1] * (x.dim() - 2)][: x.dim()])


def _glu(x: Tensor, dim: int) -> Tensor:
    values, gates = x.split([x.size(dim) // 2] * 2, dim)
    return values * gates.sigmoid()


def _in_place_too(name: str, copied: str = "", **required: Any) -> Layer:
    return Layer(name, copied, when(**required), IN_PLACE_TOO)


def _dropout(*names: str, endings: tuple[str, ...] = ("",)) -> Record:
    layers = (Layer(name, "p", when(train=False), endings) for name in names)
    return OP(*layers, rank=ranks.same, dtype=dtypes.kept_if_floating, sizes=shape_rules.same)


_KEPT = OP(dtype=dtypes.kept)
_SAME = _KEPT(rank=ranks.same)
_SQUASHING = OP(dtype=partial(dtypes.for_whole, torch.float32), sizes=shape_rules.same)

RECORDS = {
    "relu": _KEPT(Trait.ORDER_BLIND, _in_place_too("ReLU"), sizes=shape_rules.same, lower=partial(unary, "relu")),
    "relu6": _SAME(Trait.FRESH),
    "hardtanh": _SAME(
        _in_place_too("ReLU6", min_val=0, max_val=6),
        _in_place_too("Hardtanh", "min_val max_val"),
        sizes=shape_rules.same,
        lower=arithmetic.RECORDS["clamp"].lower,
    ),
    "leaky_relu": _SAME(
        _in_place_too("LeakyReLU", "negative_slope"),
        lower=lambda out, x, slope: make.unary("leaky_relu", x, slope=slope),
    ),
    "prelu": _SAME(
        Trait.FRESH,
        Layer("PReLU", "", lambda a: {"num_parameters": weight_shape(a["weight"])[0]}),
        dtype=partial(dtypes.like, "self weight"),
        decompose=_prelu,
    ),
    "rrelu": OP(_in_place_too("RReLU", "lower upper", training=False)),
    "elu": _KEPT(_in_place_too("ELU", "alpha", scale=1, input_scale=1), lower=_elu),
    "celu": _KEPT(_in_place_too("CELU", "alpha")),
    "selu": _SAME(Trait.FRESH, _in_place_too("SELU")),
    "gelu": _SAME(
        Layer("GELU", "approximate"),
        sizes=shape_rules.same,
        lower=lambda out, x, approximate: make.unary("gelu_tanh" if approximate == "tanh" else "gelu", x),
    ),
    "silu": _KEPT(_in_place_too("SiLU"), sizes=shape_rules.same, lower=partial(unary, "silu")),
    "mish": _KEPT(_in_place_too("Mish"), lower=partial(unary, "mish")),
    "glu": _SAME(Layer("GLU", "dim"), decompose=_glu),
    "hardswish": _SAME(_in_place_too("Hardswish"), sizes=shape_rules.same, lower=partial(unary, "hardswish")),
    "hardsigmoid": _KEPT(_in_place_too("Hardsigmoid"), lower=partial(unary, "hardsigmoid")),
    "hardshrink": OP(Layer("Hardshrink", "lambd")),
    "softshrink": OP(Layer("Softshrink", "lambd")),
    "softplus": _KEPT(Layer("Softplus", "beta threshold"), decompose=_softplus),
    "threshold": OP(_in_place_too("Threshold", "threshold value")),
    "sigmoid": _SQUASHING(Layer("Sigmoid"), lower=partial(unary, "sigmoid")),
    "tanh": _SQUASHING(Layer("Tanh"), lower=partial(unary, "tanh")),
    "log_sigmoid": _SAME(Layer("LogSigmoid"), decompose=lambda x: -_softplus(-x)),
    "dropout": _dropout("Dropout", endings=IN_PLACE_TOO),
    "feature_dropout": _dropout("Dropout1d", "Dropout2d", "Dropout3d", endings=IN_PLACE_TOO),
    "alpha_dropout": _dropout("AlphaDropout"),
    "feature_alpha_dropout": _dropout("FeatureAlphaDropout"),
}

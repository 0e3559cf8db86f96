"""Norms, activations and layers that onnxruntime has fused with their neighbours."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from onnx import TensorProto

from unjit.converter.sources.onnx.builder import require
from unjit.converter.sources.onnx.contrib.standard import Definition, Standard
from unjit.converter.sources.onnx.terms import Node, Term

WINDOW = "auto_pad dilations group kernel_shape pads strides"
_PARAMETERS = {"LeakyRelu": ["alpha"], "HardSigmoid": ["alpha", "beta"], "Elu": ["alpha"], "Selu": ["alpha", "gamma"]}
_PARAMETERS |= {"ThresholdedRelu": ["alpha"], "Relu": [], "Sigmoid": [], "Tanh": [], "Softplus": [], "Softsign": []}


def given(n: Node, names: str) -> dict[str, Any]:
    return {name: n.attributes[name] for name in names.split() if name in n.attributes}


def _norm(op_type: str, g: Standard, n: Node) -> Term:
    return g.several(op_type, 1, *n.inputs, **given(n, "axis epsilon"))[0]


def _skip_norm(op_type: str, g: Standard, n: Node) -> list[Term | None]:
    weights = [n[2], n.optional(3)] if op_type == "LayerNormalization" else [n[2]]
    total = g.sum(n[0], n[1], n.optional(2 + len(weights)))
    return [*g.several(op_type, 1, total, *weights, epsilon=n.get("epsilon", 1e-12)), None, None, total]


def embed(g: Standard, n: Node, places: Term | None, floats: Callable[[Term, int], Term]) -> list[Term | None]:
    """`floats` gets what was read from one of the five weights, and its place among the inputs."""
    ids, mask = n.x, n.optional(7)
    places = places or g.Range(0, g.Gather(g.Shape(ids), 1), 1)
    segments = n.optional(1) and n.optional(4) and floats(g.Gather(n[4], n[1]), 4)
    total = g.sum(floats(g.Gather(n[2], ids), 2), floats(g.Gather(n[3], places), 3), segments)
    seen = g.Equal(mask or ids, g.CastLike(Term.whole(1 if mask else -1), mask or ids))
    lengths = g.Cast(g.ReduceSum(g.Cast(seen, to=TensorProto.INT64), [1], keepdims=0), to=TensorProto.INT32)
    return [
        g.LayerNormalization(total, floats(n[5], 5), floats(n[6], 6), epsilon=n.get("epsilon", 1e-12)),
        lengths,
        total,
    ]


def _activated(g: Standard, x: Term, kind: str | None, parameters: list[float | None]) -> Term:
    if kind == "Clip":
        return g.Clip(x, *parameters)
    require(not kind or kind in _PARAMETERS, f"with the activation {kind}")
    return g.several(kind, 1, x, **dict(zip(_PARAMETERS[kind], parameters, strict=False)))[0] if kind else x


def _conv(g: Standard, n: Node) -> Term:
    x = g.sum(g.Conv(n.x, n[1], n.optional(2), **given(n, WINDOW)), n.optional(3))
    return _activated(g, x, n.get("activation"), list(n.get("activation_params", ())))


def _gemm(g: Standard, n: Node) -> Term:
    x, kind = g.Gemm(*n.inputs, **given(n, "alpha beta transA transB")), n.get("activation")
    return _activated(g, x, kind, [n.get(f"activation_{name}") for name in _PARAMETERS.get(kind, ())])


def _matmul(g: Standard, n: Node) -> Term:
    def arranged(x: Term, side: str) -> Term:
        if not (n.get(f"trans{side}") or n.get(f"transBatch{side}")) or x.rank < 2:
            return x
        *batch, rows, columns = [*range(1, x.rank - 1), 0, x.rank - 1] if n.get(f"transBatch{side}") else range(x.rank)
        return g.Transpose(x, perm=[*batch, *((columns, rows) if n.get(f"trans{side}") else (rows, columns))])

    product = g.MatMul(arranged(n[0], "A"), arranged(n[1], "B"))
    return product if n.get("alpha", 1) == 1 else g.Mul(product, n.get("alpha"))


def _quick_gelu(g: Standard, n: Node) -> Term:
    alpha = n.get("alpha", 1.702)
    return g.Mul(n.x, g.Sigmoid(n.x if alpha == 1 else g.Mul(n.x, alpha)))


DEFINITIONS = {
    "LayerNormalization": Definition(partial(_norm, "LayerNormalization"), 3, "axis epsilon stash_type"),
    "SimplifiedLayerNormalization": Definition(partial(_norm, "RMSNormalization"), 2, "axis epsilon stash_type"),
    "SkipLayerNormalization": Definition(partial(_skip_norm, "LayerNormalization"), 5, "epsilon"),
    "SkipSimplifiedLayerNormalization": Definition(partial(_skip_norm, "RMSNormalization"), 4, "epsilon"),
    "EmbedLayerNormalization": Definition(
        lambda g, n: embed(g, n, n.optional(8), lambda x, _: x), 9, "epsilon mask_index_type"
    ),
    "Gelu": Definition(lambda g, n: g.Gelu(n.x), 1),
    "BiasGelu": Definition(lambda g, n: g.Gelu(g.Add(n.x, n[1])), 2),
    "FastGelu": Definition(lambda g, n: g.Gelu(g.sum(*n.inputs), approximate="tanh"), 2),
    "QuickGelu": Definition(_quick_gelu, 1, "alpha"),
    "FusedConv": Definition(_conv, 4, f"{WINDOW} activation activation_params"),
    "FusedGemm": Definition(
        _gemm, 3, "alpha beta transA transB activation activation_alpha activation_beta activation_gamma"
    ),
    **dict.fromkeys(
        ("FusedMatMul", "TransposeMatMul"), Definition(_matmul, 2, "alpha transA transB transBatchA transBatchB")
    ),
    "GridSample": Definition(
        lambda g, n: g.GridSample(
            *n.inputs, **given(n, "padding_mode align_corners"), mode=n.get("mode", "linear").removeprefix("bi")
        ),
        2,
        "mode padding_mode align_corners",
    ),
    "Trilu": Definition(lambda g, n: g.Trilu(*n.inputs, **given(n, "upper")), 2, "upper"),
}

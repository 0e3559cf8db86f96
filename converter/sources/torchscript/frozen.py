"""Give a frozen module its layers back. Freezing made their weights constants of one flat graph."""

from __future__ import annotations

import re
from collections import Counter

import torch

from unjit.passes.analysis.standard_layers import describe
from unjit.passes.ir import Attribute, Module, Op, Value
from unjit.passes.ir.traits import base_of

# By op: the layer's class, where `{}` is its rank, and the stem of its name.
_LAYERS = {
    **{f"aten::conv{rank}d": (f"conv.Conv{rank}d", "conv") for rank in (1, 2, 3)},
    **{f"aten::conv_transpose{rank}d": (f"conv.ConvTranspose{rank}d", "deconv") for rank in (1, 2, 3)},
    "aten::linear": ("linear.Linear", "linear"),
    "aten::embedding": ("sparse.Embedding", "embedding"),
    "aten::batch_norm": ("batchnorm.BatchNorm{}d", "bn"),
    "aten::layer_norm": ("normalization.LayerNorm", "norm"),
    "aten::group_norm": ("normalization.GroupNorm", "norm"),
    "aten::prelu": ("activation.PReLU", "prelu"),
}
_ROLES = {"weight": "parameter", "bias": "parameter", "running_mean": "buffer", "running_var": "buffer"}


def restore_frozen_layers(root: Module) -> None:
    counts: Counter[str] = Counter()
    layers: dict[tuple[object, ...], Module] = {}
    taken: set[Attribute] = set()
    for op in (op for method in root.methods.values() for op in method.walk()):
        weights = {name: arg for name, arg in op.args.items() if name in _ROLES and arg is not None}
        if (
            base_of(op.kind) not in _LAYERS
            or not weights
            or not all(getattr(w, "role", "") == "constant" for w in weights.values())
        ):
            continue
        path, stem = _LAYERS[base_of(op.kind)]
        key = (op.kind, *weights.values())
        layer = layers.get(key) or _new_layer(
            root, f"{stem}{counts[stem] + 1}", path.format(_rank_before(op)), weights, taken
        )
        before = dict(op.args)
        op.become(op.kind, before | {name: layer.attributes[name] for name in weights})
        op.layer = layer
        if describe(op) is None:
            op.become(op.kind, before)
            op.layer = None
        elif key not in layers:
            layers[key] = root.children[layer.name] = layer
            counts[stem] += 1
            taken.update(weights.values())


def _new_layer(root: Module, name: str, path: str, weights: dict[str, Attribute], taken: set[Attribute]) -> Module:
    layer = Module(root.free_name(name), f"torch.nn.modules.{path}", root)
    for key, constant in weights.items():
        # Freezing merges equal constants, which are no tie.
        is_shared = constant in taken or list(weights.values()).count(constant) > 1
        tensor = constant.value.clone() if is_shared else constant.value
        layer.attributes[key] = Attribute(layer, key, tensor, _ROLES[key])  # type: ignore[arg-type]
    if "running_mean" in weights:
        layer.attributes["num_batches_tracked"] = Attribute(layer, "num_batches_tracked", torch.tensor(0), "buffer")
    return layer


def _rank_before(op: Op) -> str:
    """How many spatial axes the nearest convolution or pool before the op has. Empty if there is none."""
    source: object = op.args.get("input")
    while isinstance(source, Value) and source.op and source.op.operands:
        if found := re.search(r"(?:conv|conv_transpose|pool)(\d)d", source.op.kind):
            return found[1]
        if source.op.kind not in ("aten::relu", "aten::relu_", "aten::add.Tensor", "aten::add_.Tensor", "aten::cat"):
            break
        source = source.op.operands[0]
    return ""

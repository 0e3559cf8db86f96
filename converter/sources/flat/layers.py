"""The standard layer that an op may have been, where a graph does not say."""

from __future__ import annotations

from unjit.passes.ir import Attribute, Op
from unjit.passes.ops.resizing import UPSAMPLE_MODES

_RANKS = (1, 2, 3)
_ACTIVATIONS = "ReLU ELU CELU SELU GELU SiLU Mish Hardswish Hardsigmoid Softplus Sigmoid Tanh"
# By op: the layer, and what to call one that has no name. `{}` is the rank of its input, less two.
_WITH_WEIGHTS = {
    **{f"conv{n}d": (f"Conv{n}d", "conv") for n in _RANKS},
    **{f"conv_transpose{n}d{'.input' * (n > 1)}": (f"ConvTranspose{n}d", "deconv") for n in _RANKS},
    "linear": ("Linear", "linear"),
    "embedding": ("Embedding", "embedding"),
    "batch_norm": ("BatchNorm{}d", "bn"),
    "instance_norm": ("InstanceNorm{}d", "norm"),
    "layer_norm": ("LayerNorm", "norm"),
    "rms_norm": ("RMSNorm", "norm"),
    "group_norm": ("GroupNorm", "norm"),
    "prelu": ("PReLU", "prelu"),
    "lstm.input": ("LSTM", "lstm"),
    "gru.input": ("GRU", "gru"),
}
# These are layers only where they were a module of their own.
_WITHOUT_WEIGHTS = {
    **{f"max_pool{n}d": f"MaxPool{n}d" for n in _RANKS},
    **{f"avg_pool{n}d": f"AvgPool{n}d" for n in _RANKS},
    **{f"adaptive_avg_pool{n}d": f"AdaptiveAvgPool{n}d" for n in _RANKS},
    **dict.fromkeys(UPSAMPLE_MODES, "Upsample"),
    **{name.lower(): name for name in _ACTIVATIONS.split()},
    "hardtanh": "ReLU6",
    "leaky_relu": "LeakyReLU",
    "layer_norm": "LayerNorm",
    "softmax.int": "Softmax",
    "log_softmax.int": "LogSoftmax",
    "flatten.using_ints": "Flatten",
    "pixel_shuffle": "PixelShuffle",
}
ROLES = {"weight": "parameter", "bias": "parameter", "running_mean": "buffer", "running_var": "buffer"}


def layer_for(op: Op) -> tuple[str, str]:
    kind = op.kind.removeprefix("aten::")
    if kind in _WITH_WEIGHTS and weights_of(op):
        name, stem = _WITH_WEIGHTS[kind]
        return name.format(max(1, op.results[0].rank - 2) if op.results[0].rank else ""), stem
    return _WITHOUT_WEIGHTS.get(kind, ""), ""


def weights_of(op: Op) -> dict[str, Attribute]:
    if "params" in op.args:
        kinds = ["weight_ih", "weight_hh", *["bias_ih", "bias_hh"] * op.args["has_biases"]]
        names = [f"{kind}_l0{direction}" for direction in ("", "_reverse") for kind in kinds]
        return dict(zip(names, op.args["params"], strict=False))
    return {name: arg for name, arg in op.args.items() if name in ROLES and arg is not None and not op.callee}

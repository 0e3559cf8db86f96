"""Which `nn` layer runs exactly a given op: its class, its constructor's arguments and its inputs."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

import torch
from torch import nn

from passes.ir import Arg, Attribute, Module, Op, Value, identity, is_literal, leaves

Settings: TypeAlias = dict[str, Any]
Args: TypeAlias = Mapping[str, Arg]


@dataclass
class LayerCall:
    settings: Settings
    inputs: list[Arg]
    absorbed: list[Op] = field(default_factory=list)  # further ops that the layer runs itself


@dataclass(frozen=True)
class Row:
    """The ops by which a layer is known, and how to read its settings from one.

    `copied` names the op's arguments that are settings, as `name` or `setting=name`. `computed`
    gives further settings, or None if the layer cannot run this op.
    """

    ops: str
    copied: str = ""
    computed: Callable[[Args], Settings | None] = lambda _: {}


def _shape(arg: Arg) -> tuple[int, ...]:
    return tuple(arg.value.shape)


def _conv(a: Args) -> Settings:
    outputs, inputs, *kernel = _shape(a["weight"])
    if "output_padding" in a:
        inputs, outputs = outputs, inputs * a["groups"]
    else:
        inputs *= a["groups"]
    return {"in_channels": inputs, "out_channels": outputs, "kernel_size": tuple(kernel), "bias": a["bias"] is not None}


def _linear(a: Args) -> Settings:
    outputs, inputs = _shape(a["weight"])
    return {"in_features": inputs, "out_features": outputs, "bias": a["bias"] is not None}


def _bilinear(a: Args) -> Settings:
    sizes = dict(zip(("out_features", "in1_features", "in2_features"), _shape(a["weight"]), strict=True))
    return sizes | {"bias": a["bias"] is not None}


def _running_norm(a: Args) -> Settings | None:
    tracks, sized = a["running_mean"] is not None, a["weight"] or a["running_mean"]
    if sized is None or a.get("training", a.get("use_input_stats")) is tracks:
        return None
    return {"num_features": _shape(sized)[0], "affine": a["weight"] is not None, "track_running_stats": tracks}


def _layer_norm(a: Args) -> Settings:
    affine = a["weight"] is not None
    return {"elementwise_affine": affine} | ({"bias": False} if affine and a.get("bias", True) is None else {})


def _embedding(a: Args) -> Settings:
    rows, width = _shape(a["weight"])
    return {
        "num_embeddings": rows,
        "embedding_dim": width,
        "padding_idx": None if a["padding_idx"] < 0 else a["padding_idx"],
    }


def _pool(a: Args) -> Settings:
    return {"stride": None if a["stride"] in ((), a["kernel_size"]) else a["stride"]}


def _pad(mode: str, rank: int, fill: str) -> Callable[[Args], Settings | None]:
    def settings(a: Args) -> Settings | None:
        value = a["value"] if a["value"] is not None else 0.0
        if a["mode"] != mode or len(a["pad"]) != 2 * rank or (not fill and identity(float(value)) != identity(0.0)):
            return None
        return {fill: value} if fill else {}

    return settings


def _upsample(mode: str) -> Callable[[Args], Settings | None]:
    def settings(a: Args) -> Settings:
        corners = {"align_corners": True} if a.get("align_corners") else {}
        return {"size": a["output_size"], "scale_factor": a["scale_factors"], "mode": mode} | corners

    return settings


def _recurrent(a: Args) -> Settings | None:
    weights = {weight.name: _shape(weight) for weight in a["params"]}
    gates = 4 if type(a["hx"]) is tuple else weights["weight_hh_l0"][0] // weights["weight_hh_l0"][1]
    sizes = {"input_size": weights["weight_ih_l0"][1], "hidden_size": weights["weight_ih_l0"][0] // gates}
    projection = {"proj_size": weights["weight_hr_l0"][0]} if "weight_hr_l0" in weights else {}
    return None if a["train"] and a["dropout"] else sizes | projection


def _cell(gates: int) -> Callable[[Args], Settings]:
    def settings(a: Args) -> Settings:
        rows, inputs = _shape(a["w_ih"])
        return {"input_size": inputs, "hidden_size": rows // gates, "bias": a["b_ih"] is not None}

    return settings


def _when(**required: Any) -> Callable[[Args], Settings | None]:
    return lambda a: {} if all(a.get(name, value) == value for name, value in required.items()) else None


def _with(base: Callable[[Args], Settings | None], **more: Any) -> Callable[[Args], Settings | None]:
    return lambda a: None if (settings := base(a)) is None else settings | more


_RANKS = (1, 2, 3)
_RECURRENT = "bias=has_biases num_layers dropout bidirectional batch_first"
UPSAMPLE_MODES = {
    **{f"upsample_nearest{n}d.vec": "nearest" for n in _RANKS},
    **{f"_upsample_nearest_exact{n}d.vec": "nearest-exact" for n in _RANKS},
    "upsample_linear1d.vec": "linear",
    "upsample_bilinear2d.vec": "bilinear",
    "upsample_trilinear3d.vec": "trilinear",
    "upsample_bicubic2d.vec": "bicubic",
}

_TABLE: list[tuple[str, Row]] = [
    *((f"Conv{n}d", Row(f"conv{n}d conv{n}d.padding", "stride padding dilation groups", _conv)) for n in _RANKS),
    *(
        (
            f"ConvTranspose{n}d",
            Row(f"conv_transpose{n}d conv_transpose{n}d.input", "stride padding output_padding groups dilation", _conv),
        )
        for n in _RANKS
    ),
    ("Linear", Row("linear", "", _linear)),
    ("Bilinear", Row("bilinear", "", _bilinear)),
    ("Embedding", Row("embedding", "scale_grad_by_freq sparse", _embedding)),
    *((f"BatchNorm{n}d", Row("batch_norm", "eps momentum", _running_norm)) for n in _RANKS),
    ("SyncBatchNorm", Row("batch_norm", "eps momentum", _running_norm)),
    *((f"InstanceNorm{n}d", Row("instance_norm", "eps momentum", _running_norm)) for n in _RANKS),
    ("LayerNorm", Row("layer_norm", "normalized_shape eps", _layer_norm)),
    ("RMSNorm", Row("rms_norm", "normalized_shape eps", _layer_norm)),
    ("GroupNorm", Row("group_norm", "num_groups eps", lambda a: {"num_channels": _shape(a["weight"])[0]})),
    *((f"MaxPool{n}d", Row(f"max_pool{n}d", "kernel_size padding dilation ceil_mode", _pool)) for n in _RANKS),
    ("AvgPool1d", Row("avg_pool1d", "kernel_size padding ceil_mode count_include_pad", _pool)),
    *(
        (
            f"AvgPool{n}d",
            Row(f"avg_pool{n}d", "kernel_size padding ceil_mode count_include_pad divisor_override", _pool),
        )
        for n in (2, 3)
    ),
    *((f"AdaptiveAvgPool{n}d", Row(f"adaptive_avg_pool{n}d", "output_size")) for n in _RANKS),
    *((f"AdaptiveMaxPool{n}d", Row(f"adaptive_max_pool{n}d", "output_size")) for n in _RANKS),
    *(
        (f"{name}Pad{n}d", Row("pad", "padding=pad", _pad(mode, n, fill)))
        for name, mode, fill in [
            ("Zero", "constant", ""),
            ("Constant", "constant", "value"),
            ("Reflection", "reflect", ""),
            ("Replication", "replicate", ""),
            ("Circular", "circular", ""),
        ]
        for n in _RANKS
    ),
    *(("Upsample", Row(op, "", _upsample(mode))) for op, mode in UPSAMPLE_MODES.items()),
    ("Dropout", Row("dropout dropout_", "p", _when(train=False))),
    *((f"Dropout{n}d", Row("feature_dropout feature_dropout_", "p", _when(train=False))) for n in _RANKS),
    ("AlphaDropout", Row("alpha_dropout", "p", _when(train=False))),
    ("ReLU", Row("relu relu_")),
    ("ReLU6", Row("hardtanh hardtanh_", "", _when(min_val=0, max_val=6))),
    ("LeakyReLU", Row("leaky_relu leaky_relu_", "negative_slope")),
    ("PReLU", Row("prelu", "", lambda a: {"num_parameters": _shape(a["weight"])[0]})),
    ("RReLU", Row("rrelu rrelu_", "lower upper", _when(training=False))),
    ("ELU", Row("elu elu_", "alpha", _when(scale=1, input_scale=1))),
    ("CELU", Row("celu celu_", "alpha")),
    ("SELU", Row("selu selu_")),
    ("GELU", Row("gelu", "approximate")),
    ("SiLU", Row("silu silu_")),
    ("Mish", Row("mish mish_")),
    ("GLU", Row("glu", "dim")),
    ("Hardswish", Row("hardswish hardswish_")),
    ("Hardsigmoid", Row("hardsigmoid hardsigmoid_")),
    ("Hardtanh", Row("hardtanh hardtanh_", "min_val max_val")),
    ("Hardshrink", Row("hardshrink", "lambd")),
    ("Softshrink", Row("softshrink", "lambd")),
    ("Softplus", Row("softplus", "beta threshold")),
    ("Threshold", Row("threshold threshold_", "threshold value")),
    ("Sigmoid", Row("sigmoid")),
    ("LogSigmoid", Row("log_sigmoid")),
    ("Tanh", Row("tanh")),
    ("Softmax", Row("softmax.int", "dim", _when(dtype=None))),
    ("LogSoftmax", Row("log_softmax.int", "dim", _when(dtype=None))),
    ("Flatten", Row("flatten.using_ints", "start_dim end_dim")),
    ("Unflatten", Row("unflatten.int", "dim unflattened_size=sizes")),
    ("PixelShuffle", Row("pixel_shuffle", "upscale_factor")),
    ("PixelUnshuffle", Row("pixel_unshuffle", "downscale_factor")),
    ("ChannelShuffle", Row("channel_shuffle", "groups")),
    ("Unfold", Row("im2col", "kernel_size dilation padding stride")),
    ("Fold", Row("col2im", "output_size kernel_size dilation padding stride")),
    ("CosineSimilarity", Row("cosine_similarity", "dim eps")),
    ("LSTM", Row("lstm.input", _RECURRENT, _recurrent)),
    ("GRU", Row("gru.input", _RECURRENT, _recurrent)),
    ("RNN", Row("rnn_tanh.input", _RECURRENT, _recurrent)),
    ("RNN", Row("rnn_relu.input", _RECURRENT, _with(_recurrent, nonlinearity="relu"))),
    ("LSTMCell", Row("lstm_cell", "", _cell(4))),
    ("GRUCell", Row("gru_cell", "", _cell(3))),
]
_ROWS = {(name, f"aten::{op}"): row for name, row in _TABLE for op in row.ops.split()}
_INPUTS = ("self", "input", "indices", "input1", "input2", "x1", "x2", "hx")
_ATTRIBUTE_NAMES = {"w_ih": "weight_ih", "w_hh": "weight_hh", "b_ih": "bias_ih", "b_hh": "bias_hh"}
# Settings for which one number stands for the same number on every axis.
_PER_AXIS = {"kernel_size", "stride", "padding", "output_padding", "dilation", "output_size", "size", "scale_factor"}


def layer_class(module: Module) -> type[nn.Module] | None:
    """The class in `torch.nn` that the module is an instance of."""
    if not re.fullmatch(r"torch\.nn\.modules\.\w+\.\w+", module.class_name):
        return None
    name = module.short_class_name
    return getattr(nn, "Linear" if name == "NonDynamicallyQuantizableLinear" else name, None)


def describe(op: Op) -> LayerCall | None:
    """The call of `op.layer` that computes the op's results. None if no setting of that layer does."""
    cls = layer_class(op.layer) if op.layer else None
    row = _ROWS.get((cls.__name__, op.kind)) if cls else None
    if op.layer is None or cls is None or row is None or not _reads_own_weights(op, op.layer):
        return None
    if (op.args.get("weight", ...) is None and cls is nn.GroupNorm) or (computed := row.computed(op.args)) is None:
        return None
    copied = {pair.partition("=")[0]: op.args[pair.rpartition("=")[2]] for pair in row.copied.split()}
    inplace = {"inplace": True} if op.kind.endswith("_") else {}
    call = LayerCall(copied | computed | inplace, [op.args[name] for name in _INPUTS if name in op.args])
    _absorb_padding(op, call)
    _absorb_initial_state(op, call)
    if cls.__name__.startswith("AdaptiveMax") and op.results[1].users:
        call.settings["return_indices"] = True
    call.settings = {name: _shortest(name, value) for name, value in call.settings.items()}
    return call if fits(op.layer, cls, call.settings) else None


def _reads_own_weights(op: Op, layer: Module) -> bool:
    """Whether every argument but the inputs is a literal, or the layer's attribute of that name."""
    for name, arg in op.args.items():
        if name in _INPUTS or (is_literal(arg) and (arg is not None or name not in layer.attributes)):
            continue
        if name == "params":
            if list(arg) != [a for a in layer.attributes.values() if a.role == "parameter"]:
                return False
        elif arg is None or arg is not layer.attributes.get(_ATTRIBUTE_NAMES.get(name, name)):
            return False
    return True


def _own_op(arg: Arg, kind: str, user: Op) -> Op | None:
    own = isinstance(arg, Value) and arg.comes_from(kind) and arg.users == [user]
    return arg.op if own and arg.op.layer is user.layer else None


def _absorb_padding(op: Op, call: LayerCall) -> None:
    """A convolution with a `padding_mode` pads first."""
    pad = _own_op(op.args["input"], "aten::pad", op) if re.fullmatch(r"aten::conv\dd", op.kind) else None
    if (
        pad
        and is_literal(amounts := pad.args["pad"])
        and pad.args["mode"] != "constant"
        and not any(op.args["padding"])
    ):
        if amounts[::2] == amounts[1::2] and len(amounts) == 2 * len(op.args["stride"]) and min(amounts) >= 0:
            call.settings |= {"padding": amounts[::-2], "padding_mode": pad.args["mode"]}
            call.inputs, call.absorbed = [pad.args["self"]], [pad]


def _absorb_initial_state(op: Op, call: LayerCall) -> None:
    """A recurrent layer that is given no state starts from zeros."""
    zeros = [_own_op(state, "aten::zeros", op) for state in leaves(op.args.get("hx"))]
    if all(zeros):
        call.inputs, call.absorbed = call.inputs[:1], [zero for zero in dict.fromkeys(zeros) if zero]


def _shortest(name: str, value: Any) -> Any:
    if (
        type(value) is tuple
        and len(set(value)) == 1
        and (name in _PER_AXIS or (name == "normalized_shape" and len(value) == 1))
    ):
        return value[0]
    return value


def fits(module: Module, cls: type[nn.Module], settings: Settings) -> bool:
    """Whether the layer that these settings build has the module's parameters and buffers, and no others."""
    stored = {
        f"{prefix}{attribute.name}": (attribute.role, tuple(attribute.value.shape))
        for below in module.walk()
        for prefix in [below.path[len(module.path) + 1 :] + "." if below is not module else ""]
        for attribute in below.attributes.values()
        if attribute.role in ("parameter", "buffer")
    }
    return stored == _tensors_of(cls, tuple(settings.items()))


class _SkipInit(torch.overrides.TorchFunctionMode):
    """Random initialisation on the meta device would import half of torch."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return None if func.__name__.endswith(("uniform_", "normal_")) else func(*args, **(kwargs or {}))


@cache
def _tensors_of(cls: type[nn.Module], settings: tuple[tuple[str, Any], ...]) -> dict[str, Any] | None:
    try:
        with torch.device("meta"), _SkipInit():
            layer = cls(**dict(settings))
    except (TypeError, ValueError, AssertionError, RuntimeError):
        return None
    tensors = (("parameter", layer.named_parameters()), ("buffer", layer.named_buffers()))
    return {name: (role, tuple(tensor.shape)) for role, named in tensors for name, tensor in named}


def guess_settings(module: Module) -> Settings | None:
    """For a layer that never runs: settings that give it the tensors it has. The others are unknown."""
    cls = layer_class(module)
    a: dict[str, Attribute | int | None] = {"groups": 1, "padding_idx": -1, "training": False}
    a |= {name: module.attributes.get(name) for name in ("weight", "bias", "running_mean")}
    if cls is None or not isinstance(weight := a["weight"], Attribute):
        return {} if cls and fits(module, cls, {}) else None
    guesses: dict[str, Callable[[Args], Settings | None]] = {
        r"Linear": _linear,
        r"Embedding": _embedding,
        r"Conv\dd": _conv,
        r"BatchNorm\dd": _running_norm,
        r"LayerNorm": _with(_layer_norm, normalized_shape=_shape(weight)),
    }
    settings = next((guess(a) for name, guess in guesses.items() if re.fullmatch(name, cls.__name__)), None)
    if settings is None or not fits(module, cls, settings):
        return None
    return {name: _shortest(name, value) for name, value in settings.items()}

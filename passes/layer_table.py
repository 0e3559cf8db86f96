"""For each `nn` layer that runs one op: that op, and how to read the layer's settings from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

from unjit.passes.ir import Arg, Attribute, Value, identity
from unjit.passes.ir.traits import CONVOLUTIONS, TRANSPOSED_CONVOLUTIONS, base_of, names

Settings: TypeAlias = dict[str, Any]
Args: TypeAlias = Mapping[str, Arg]

# By the number that stands for each in an op.
REDUCTIONS = ("none", "mean", "sum")
BAG_MODES = ("sum", "mean", "max")
_KEEP_CHANNELS = names("relu relu_ leaky_relu leaky_relu_ silu gelu dropout instance_norm group_norm batch_norm")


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


def _channels(a: Args) -> int | None:
    """A norm without weights keeps no trace of its width, and runs at any. The convolution before it tells."""
    if sized := a["weight"] or a.get("running_mean"):
        return _shape(sized)[0]
    source = a["input"]
    while isinstance(source, Value) and source.op and source.op.operands:
        kind, args = base_of(source.op.kind), source.op.args
        if kind in CONVOLUTIONS | TRANSPOSED_CONVOLUTIONS and isinstance(args["weight"], Attribute):
            return _conv(args)["out_channels"] if isinstance(args["groups"], int) else None
        source = source.op.operands[0] if kind in _KEEP_CHANNELS else None
    return None


def _affine(a: Args, name: str = "affine") -> Settings:
    affine = a["weight"] is not None
    return {name: affine} | ({"bias": False} if affine and a.get("bias", True) is None else {})


def _running_norm(a: Args) -> Settings | None:
    tracks, channels = a["running_mean"] is not None, _channels(a)
    if channels is None or a.get("training", a.get("use_input_stats")) is tracks:
        return None
    return {"num_features": channels, "track_running_stats": tracks} | _affine(a)


def _group_norm(a: Args) -> Settings | None:
    channels = _channels(a)
    return None if channels is None else {"num_channels": channels} | _affine(a)


def _layer_norm(a: Args) -> Settings:
    return _affine(a, "elementwise_affine")


def _embedding(a: Args) -> Settings:
    rows, width = _shape(a["weight"])
    return {
        "num_embeddings": rows,
        "embedding_dim": width,
        "padding_idx": None if a["padding_idx"] < 0 else a["padding_idx"],
    }


def _embedding_bag(a: Args) -> Settings:
    padding = a.get("padding_idx")
    return _embedding({**a, "padding_idx": -1 if padding is None else padding}) | {"mode": BAG_MODES[a["mode"]]}


def _loss(a: Args) -> Settings | None:
    """A loss with weights would need them for its constructor."""
    return None if a.get("weight") or a.get("pos_weight") else {"reduction": REDUCTIONS[a["reduction"]]}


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
    (
        "EmbeddingBag",
        Row("embedding_bag embedding_bag.padding_idx", "scale_grad_by_freq sparse include_last_offset", _embedding_bag),
    ),
    *((f"BatchNorm{n}d", Row("batch_norm", "eps momentum", _running_norm)) for n in _RANKS),
    ("SyncBatchNorm", Row("batch_norm", "eps momentum", _running_norm)),
    *((f"InstanceNorm{n}d", Row("instance_norm", "eps momentum", _running_norm)) for n in _RANKS),
    ("LayerNorm", Row("layer_norm", "normalized_shape eps", _layer_norm)),
    ("RMSNorm", Row("rms_norm", "normalized_shape eps", _layer_norm)),
    ("GroupNorm", Row("group_norm", "num_groups eps", _group_norm)),
    *((f"MaxPool{n}d", Row(f"max_pool{n}d", "kernel_size padding dilation ceil_mode", _pool)) for n in _RANKS),
    *(
        (
            f"MaxPool{n}d",
            Row(
                f"max_pool{n}d_with_indices",
                "kernel_size padding dilation ceil_mode",
                _with(_pool, return_indices=True),
            ),
        )
        for n in _RANKS
    ),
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
    ("FeatureAlphaDropout", Row("feature_alpha_dropout", "p", _when(train=False))),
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
    ("Softmax2d", Row("softmax.int", "", _when(dim=-3, dtype=None))),
    ("LogSoftmax", Row("log_softmax.int", "dim", _when(dtype=None))),
    ("Flatten", Row("flatten.using_ints", "start_dim end_dim")),
    ("Unflatten", Row("unflatten.int", "dim unflattened_size=sizes")),
    ("PixelShuffle", Row("pixel_shuffle", "upscale_factor")),
    ("PixelUnshuffle", Row("pixel_unshuffle", "downscale_factor")),
    ("ChannelShuffle", Row("channel_shuffle", "groups")),
    ("Unfold", Row("im2col", "kernel_size dilation padding stride")),
    ("Fold", Row("col2im", "output_size kernel_size dilation padding stride")),
    ("CosineSimilarity", Row("cosine_similarity", "dim eps")),
    ("PairwiseDistance", Row("pairwise_distance", "p eps keepdim")),
    ("LSTM", Row("lstm.input", _RECURRENT, _recurrent)),
    ("GRU", Row("gru.input", _RECURRENT, _recurrent)),
    ("RNN", Row("rnn_tanh.input", _RECURRENT, _recurrent)),
    ("RNN", Row("rnn_relu.input", _RECURRENT, _with(_recurrent, nonlinearity="relu"))),
    ("LSTMCell", Row("lstm_cell", "", _cell(4))),
    ("GRUCell", Row("gru_cell", "", _cell(3))),
    ("RNNCell", Row("rnn_tanh_cell", "", _cell(1))),
    ("RNNCell", Row("rnn_relu_cell", "", _with(_cell(1), nonlinearity="relu"))),
    ("L1Loss", Row("l1_loss", "", _loss)),
    ("MSELoss", Row("mse_loss", "", _loss)),
    ("SmoothL1Loss", Row("smooth_l1_loss", "beta", _loss)),
    ("SmoothL1Loss", Row("l1_loss", "", _with(_loss, beta=0.0))),
    ("HuberLoss", Row("huber_loss", "delta", _loss)),
    ("BCELoss", Row("binary_cross_entropy", "", _loss)),
    ("BCEWithLogitsLoss", Row("binary_cross_entropy_with_logits", "", _loss)),
    ("NLLLoss", Row("nll_loss_nd", "ignore_index", _loss)),
    ("CrossEntropyLoss", Row("cross_entropy_loss", "ignore_index label_smoothing", _loss)),
    ("KLDivLoss", Row("kl_div", "log_target", _loss)),
    ("PoissonNLLLoss", Row("poisson_nll_loss", "log_input full eps", _loss)),
    ("SoftMarginLoss", Row("soft_margin_loss", "", _loss)),
    ("MultiMarginLoss", Row("multi_margin_loss", "p margin", _loss)),
    ("MultiLabelMarginLoss", Row("multilabel_margin_loss", "", _loss)),
    ("HingeEmbeddingLoss", Row("hinge_embedding_loss", "margin", _loss)),
    ("CosineEmbeddingLoss", Row("cosine_embedding_loss", "margin", _loss)),
    ("MarginRankingLoss", Row("margin_ranking_loss", "margin", _loss)),
    ("TripletMarginLoss", Row("triplet_margin_loss", "margin p eps swap", _loss)),
    ("CTCLoss", Row("ctc_loss.IntList ctc_loss.Tensor", "blank zero_infinity", _loss)),
]
ROWS = {(name, f"aten::{op}"): row for name, row in _TABLE for op in row.ops.split()}
# For a layer that never runs, by its name: settings that give it the tensors it has.
GUESSES: dict[str, Callable[[Args], Settings | None]] = {
    r"Linear": _linear,
    r"Embedding": _embedding,
    r"Conv\dd": _conv,
    r"BatchNorm\dd": _running_norm,
    r"LayerNorm": lambda a: _layer_norm(a) | {"normalized_shape": _shape(a["weight"])},
}

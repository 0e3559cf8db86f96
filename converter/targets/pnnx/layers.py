"""The `nn.*` nodes: an op whose weights are constants, or a weightless op that came from a layer."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unjit.converter.targets.pnnx.forms import Form, is_constant, operands_in, sample_of
from unjit.converter.targets.pnnx.graph import Graph
from unjit.converter.targets.pnnx.operators import Args, upsampling
from unjit.passes.ir import Module

# pnnx names these weightless layers. Their parameters are those of the function that they call.
_WEIGHTLESS = re.compile(
    r"""(Adaptive)?(Avg|Max)Pool\dd|[CGS]?ELU|GLU|R?ReLU|LeakyReLU|SiLU|Mish|Hard(shrink|sigmoid|swish|tanh)|Tanh|Threshold
    |(Log)?(Sigmoid|Softmax)|Soft(plus|shrink)|Pixel(Uns|S)huffle|Fold|Unfold""",
    re.VERBOSE,
)
_PADS = re.compile(r"ZeroPad2d|ConstantPad\dd|ReflectionPad[12]d|ReplicationPad\dd")
_DATA = ("self", "input", "indices", "hx")


def as_layer(name: str, args: Args, function: Form, layer: Module | None) -> Form | None:
    """`function` is the op's form otherwise, and `layer` the standard layer that it is part of, if any."""
    settings = {key: arg for key, arg in args.items() if key not in _DATA}
    if not is_constant(settings):
        return None
    data = next((args[key] for key in _DATA if key in args), None)
    title = layer.short_class_name if layer else ""
    if make := next((make for pattern, make in _WEIGHTED if re.fullmatch(pattern, name)), None):
        form = make(name, sample_of(args), title)
    else:
        form = _weightless(title, name, settings, function)
    if form:
        form.inputs = [data, *operands_in(args.get("hx"))]
        if "hx" in args and is_constant(args["hx"]) and not any(state.data.any() for state in form.inputs[1:]):
            del form.inputs[1:]
    return form


def with_padding_modes(graph: Graph) -> Graph:
    """Let each convolution do the padding that stands before it, where its `padding_mode` can."""
    pads = {node.outputs[0]: node for node in graph if node.type == "F.pad" and "pad" in node.params}
    for node in graph:
        if re.fullmatch(r"nn\.Conv\dd", node.type) and (pad := pads.get(node.inputs[0])):
            amounts, mode = pad.params["pad"], pad.params["mode"]
            is_even = amounts[::2] == amounts[1::2] and len(amounts) == 2 * len(node.params["stride"])
            if mode != "constant" and is_even and min(amounts) >= 0 and not any(node.params["padding"]):
                node.inputs = pad.inputs[:1]
                node.params |= {"padding": amounts[::-2], "padding_mode": mode}
    return graph


def _weightless(title: str, name: str, a: Args, function: Form) -> Form | None:
    if (title, name) == ("ReLU6", "hardtanh"):
        return Form("nn.ReLU6")
    if _PADS.fullmatch(title) and name == "pad":
        return Form(
            f"nn.{title}", {"padding": a["pad"]} | ({"value": a["value"] or 0.0} if "Constant" in title else {})
        )
    if title.startswith("Upsampl") and function.type.startswith(("F.upsample", "F.interpolate")):
        settings = upsampling(name, a)
        if title != "Upsample":
            settings = _picked(settings, "size scale_factor")
        return Form(f"nn.{title}", {"size": None} | settings)
    if _WEIGHTLESS.fullmatch(title) and function.type.replace("_", "") == f"F.{title.lower()}":
        settings = {key: arg for key, arg in function.args.items() if key != "input"}
        if settings.get("stride", ...) is None:
            settings["stride"] = settings["kernel_size"]
        return Form(f"nn.{title}", settings)
    return None


def _picked(a: Args, keys: str) -> Args:
    return {key: a[key] for key in keys.split() if a.get(key) is not None}


def _affine(a: Args) -> dict[str, Tensor]:
    """A norm in pnnx has both its weights or neither."""
    given = _picked(a, "weight bias")
    some = next(iter(given.values()), None)
    return {} if some is None else {"weight": torch.ones_like(some), "bias": torch.zeros_like(some)} | given


def _convolution(name: str, a: Args, _title: str) -> Form:
    outputs, inputs, *kernel = a["weight"].shape
    is_transposed = "transpose" in name
    sizes = (outputs, inputs * a["groups"])[:: 1 if is_transposed else -1]
    settings = dict(zip(("in_channels", "out_channels"), sizes, strict=True), kernel_size=kernel, groups=a["groups"])
    for key, value in _picked(a, "stride padding dilation output_padding").items():
        settings[key] = value if isinstance(value, str) or len(value) > 1 else value * len(kernel)
    settings |= {"bias": a["bias"] is not None} | ({} if is_transposed else {"padding_mode": "zeros"})
    return Form(f"nn.Conv{'Transpose' * is_transposed}{len(kernel)}d", settings, weights=_picked(a, "weight bias"))


def _linear(_name: str, a: Args, _title: str) -> Form | None:
    if a["weight"].dim() != 2 or (a["bias"] is not None and a["bias"].shape != a["weight"].shape[:1]):
        return None
    outputs, inputs = a["weight"].shape
    settings = {"in_features": inputs, "out_features": outputs, "bias": a["bias"] is not None}
    return Form("nn.Linear", settings, weights=_picked(a, "weight bias"))


def _embedding(_name: str, a: Args, _title: str) -> Form:
    rows, width = a["weight"].shape
    settings = {"num_embeddings": rows, "embedding_dim": width, "sparse": a["sparse"]}
    return Form("nn.Embedding", settings, weights=_picked(a, "weight"))


def _running_norm(name: str, a: Args, title: str) -> Form | None:
    weights = _affine(a) | _picked(a, "running_mean running_var")
    tracks, rank = "running_mean" in weights, a["input"].dim()
    is_batch = name == "batch_norm"
    if a["training" if is_batch else "use_input_stats"] is tracks or not (weights or title) or rank > 5:
        return None
    settings = {"num_features": a["input"].size(1), "eps": a["eps"], "affine": "weight" in weights}
    settings |= {} if is_batch and tracks else {"track_running_stats": tracks}
    return Form(f"nn.{'Batch' if is_batch else 'Instance'}Norm{max(rank - 2, 1)}d", settings, weights=weights)


def _layer_norm(name: str, a: Args, title: str) -> Form | None:
    weights = _affine(a) if name == "layer_norm" else _picked(a, "weight")
    settings = {"normalized_shape": a["normalized_shape"], "eps": a["eps"], "elementwise_affine": bool(weights)}
    type = "nn.LayerNorm" if name == "layer_norm" else "nn.RMSNorm"
    return Form(type, settings, weights=weights) if weights or title else None


def _group_norm(_name: str, a: Args, title: str) -> Form | None:
    weights = _affine(a)
    settings = _picked(a, "num_groups eps") | {"num_channels": a["input"].size(1), "affine": bool(weights)}
    return Form("nn.GroupNorm", settings, weights=weights) if weights or title else None


def _prelu(_name: str, a: Args, _title: str) -> Form:
    return Form("nn.PReLU", {"num_parameters": a["weight"].numel()}, weights={"weight": a["weight"].flatten()})


def _recurrent(name: str, a: Args, _title: str) -> Form | None:
    if "batch_first" not in a:  # a packed sequence
        return None
    is_lstm = name == "lstm"
    hidden, projected = (state.size(-1) for state in (a["hx"][::-1] if is_lstm else [a["hx"]] * 2))
    parts = [
        "weight_ih",
        "weight_hh",
        *["bias_ih", "bias_hh"] * a["has_biases"],
        *["weight_hr"] * (projected != hidden),
    ]
    ways = ["", "_reverse"][: 1 + a["bidirectional"]]
    keys = [f"{part}_l{layer}{way}" for layer in range(a["num_layers"]) for way in ways for part in parts]
    settings: dict[str, Any] = _picked(a, "num_layers bidirectional batch_first")
    settings |= {"input_size": a["input"].size(-1), "hidden_size": hidden, "bias": a["has_biases"]}
    if is_lstm:
        settings["proj_size"] = projected * (projected != hidden)
    elif name != "gru":
        settings["nonlinearity"] = name.removeprefix("rnn_")
    return Form(f"nn.{name.partition('_')[0].upper()}", settings, weights=dict(zip(keys, a["params"], strict=True)))


_WEIGHTED: list[tuple[str, Callable[[str, Args, str], Form | None]]] = [
    (r"conv(_transpose)?\dd", _convolution),
    ("linear", _linear),
    ("embedding", _embedding),
    ("batch_norm|instance_norm", _running_norm),
    ("layer_norm|rms_norm", _layer_norm),
    ("group_norm", _group_norm),
    ("prelu", _prelu),
    ("lstm|gru|rnn_tanh|rnn_relu", _recurrent),
]

"""pnnx's name and parameters for each aten op. An op that pnnx has no name for keeps its own, as it does there."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeAlias

import torch

from unjit.converter.targets.pnnx.expressions import UNARY
from unjit.converter.targets.pnnx.forms import Form, formula
from unjit.converter.targets.pnnx.graph import OPEN_END
from unjit.passes.ir.schemas import encode_enum
from unjit.passes.ir.sizes import is_free
from unjit.passes.ops.resizing import UPSAMPLE_MODES
from unjit.passes.small.graph import Node

Args: TypeAlias = dict[str, Any]

# These have the same name in pnnx, and the same parameters but for `self`, which is `input`.
_SAME = {
    "F": """adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d avg_pool1d avg_pool2d avg_pool3d celu conv1d
        conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d gelu glu group_norm hardshrink hardsigmoid
        hardswish hardtanh layer_norm leaky_relu linear log_softmax mish pad pairwise_distance pixel_shuffle
        pixel_unshuffle prelu relu relu6 rms_norm scaled_dot_product_attention selu sigmoid silu softmax softplus
        softshrink tanh threshold""",
    "torch": """addmm amax amin arange argmax argmin baddbmm bitwise_and bitwise_left_shift bitwise_not bitwise_or
        bitwise_right_shift bitwise_xor bmm chunk clamp clone complex cross cumprod cumsum diag eq flatten flip full
        full_like ge gt imag index_select istft le lgamma logical_and logical_not logical_or logical_xor
        logsumexp lt masked_select matmul max mean min mm mv narrow ne norm ones ones_like prod real repeat_interleave
        roll scatter_add slice_scatter squeeze std sum t tile topk transpose unbind unsqueeze var view_as_complex
        view_as_real where zeros zeros_like""",
    "Tensor": "expand_as fill index_put masked_fill new_ones new_zeros permute reshape_as select type_as unflatten",
}
_FOURIER = [f"{inverse}{kind}fft{axes}" for inverse in ("", "i") for kind in ("", "r", "h") for axes in ("", "2", "n")]
# By aten's name: pnnx's, then the parameters that it renames (`ours=aten's`) or leaves out (`-name`).
_ROWS = {
    **{name: f"{prefix}.{name}" for prefix, names in _SAME.items() for name in names.split()},
    **{f"fft_{name}": f"torch.fft.{name}" for name in _FOURIER},
    "affine_grid_generator": "F.affine_grid",
    "channel_shuffle": "nn.ChannelShuffle",
    "clamp_max": "torch.clamp",
    "clamp_min": "torch.clamp",
    "clip": "torch.clamp",
    "col2im": "F.fold",
    "copy": "Tensor.copy self=input",
    "embedding": "F.embedding input=indices -padding_idx",
    "expand": "Tensor.expand sizes=size",
    "gather": "torch.gather -sparse_grad",
    "im2col": "F.unfold",
    "index": "Tensor.index expr=indices",
    "linalg_vector_norm": "torch.norm p=ord",
    "log_sigmoid": "F.logsigmoid",
    "repeat": "Tensor.repeat sizes=repeats",
    "rrelu": "F.rrelu -training -generator",
    "split": "torch.split tensor=input split_size_or_sections=split_size",
    "split_with_sizes": "torch.split tensor=input split_size_or_sections=split_sizes",
    "stft": "torch.stft -align_to_window",
    "tensor_split": "torch.tensor_split",
    "view_as": "Tensor.reshape_as",
}
_IRRELEVANT = {"device", "layout", "pin_memory", "memory_format", "non_blocking", "implicit"}
_IRRELEVANT |= {"cudnn_enable", "cudnn_enabled"}
_LEFT_OUT_WHEN = {"dtype": None, "approximate": "none", "scale": None, "enable_gqa": False, "output_size": None}
_BINARY = {
    **{name: name for name in ("atan2", "floor_divide", "fmod", "logaddexp", "maximum", "minimum", "pow", "remainder")},
    **{name: name for name in ("add", "sub", "mul", "div", "max", "min")},
    **{f"__{name}__": name for name in ("and", "or", "xor", "lshift", "rshift")},
    "floordiv": "floor_divide",
    "multiply": "mul",
    "true_divide": "div",
    "divide": "div",
    "subtract": "sub",
}


def form_of(qualified: str, args: Args, result: Any) -> Form:
    """`qualified` has no overload. `result` is the op's first."""
    name = qualified.removeprefix("aten::")
    a = {"input" if key == "self" else key: arg for key, arg in args.items() if key not in _IRRELEVANT}
    special = next((make for pattern, make in _SPECIAL if re.fullmatch(pattern, name)), None)
    form = _arithmetic(name, a, result) or (special(name, a, result) if special else _from_row(name, a))
    return form or _by_own_name(qualified, args)


def form_of_builtin(qualified: str, args: Args, result: Any) -> Form:
    """An op on numbers or lists is not the function of tensors that has its name."""
    return _arithmetic(qualified.removeprefix("aten::"), args, result) or _by_own_name(qualified, args)


def _by_own_name(qualified: str, args: Args) -> Form:
    return Form(qualified, inputs=[encode_enum(arg) for arg in args.values()])


def _from_row(name: str, a: Args) -> Form | None:
    if name not in _ROWS:
        return None
    type, *changes = _ROWS[name].split()
    renamed = {change.partition("=")[2]: change.partition("=")[0] for change in changes if "=" in change}
    kept = {
        renamed.get(key, key): None if key == "stride" and not arg else arg
        for key, arg in a.items()
        if f"-{key}" not in changes and _LEFT_OUT_WHEN.get(key, ...) != arg
    }
    if type.startswith("nn."):
        return Form(type, kept, [kept.pop("input")])
    return Form(type, kept | ({"center": False, "pad_mode": "reflect"} if name == "stft" and "center" not in a else {}))


def _arithmetic(name: str, a: Args, result: Any) -> Form | None:
    operands = [arg for key, arg in a.items() if key not in ("alpha", "rounding_mode")]
    if name in UNARY and len(operands) == 1:
        return formula(f"{name}(@0)", *operands)
    if name in ("Int", "IntImplicit"):
        return formula("int(@0)", *operands)
    if (name not in _BINARY and name != "rsub") or len(operands) != 2 or "dim" in a:
        return None
    first, second = operands[::-1] if name == "rsub" else operands
    function = "floor_divide" if a.get("rounding_mode") == "floor" else _BINARY.get(name, "sub")
    if a.get("alpha", 1) != 1:
        return formula(f"{function}(@0,mul(@1,@2))", first, second, a["alpha"])
    if a.get("rounding_mode") == "trunc":
        return formula("trunc(div(@0,@1))", first, second) if result.dtype.is_floating_point else None
    return formula(f"{function}(@0,@1)", first, second)


def _reshape(_name: str, a: Args, result: Node) -> Form | None:
    if "dtype" in a:
        return None
    is_plain = not result.inputs[0]["is_free"] and not is_free(result.shape) and 0 not in result.shape
    shape = list(result.shape) if is_plain else a.get("size", a.get("shape"))
    return Form("Tensor.reshape", {"input": a["input"], "shape": shape})


def bounds(a: Args) -> Args:
    end = OPEN_END if a["end"] is None else min(a["end"], OPEN_END) if isinstance(a["end"], int) else a["end"]
    return {"dim": a["dim"], "start": a["start"] or 0, "end": end, "step": a["step"]}


def _max_pool(name: str, a: Args, _result: Node) -> Form:
    plain = name.removesuffix("_with_indices")
    indices = {"return_indices": name != plain or name.startswith("adaptive")}
    return Form(f"F.{plain}", a | indices | ({"stride": None} if "stride" in a and not a["stride"] else {}))


def upsampling(name: str, a: Args) -> Args:
    size = {"size": a["output_size"]} if a["output_size"] is not None else {"scale_factor": a["scale_factors"]}
    return size | {"mode": UPSAMPLE_MODES[f"{name}.vec"]} | {key: a[key] for key in a.keys() & {"align_corners"}}


def _upsample(name: str, a: Args, _result: Node) -> Form | None:
    if "scale_factors" not in a or f"{name}.vec" not in UPSAMPLE_MODES:
        return None
    args = {"input": a["input"]} | upsampling(name, a)
    if args["mode"] == "nearest" or (args["mode"] == "bilinear" and args["align_corners"]):
        args.pop("align_corners", None)
        return Form(f"F.upsample_{args.pop('mode')}", args)
    return Form("F.interpolate" if args["mode"] == "nearest-exact" else "F.upsample", args)


def _grid_sample(_name: str, a: Args, _result: Node) -> Form:
    mode = ("bilinear", "nearest", "bicubic")[a.pop("interpolation_mode")]
    return Form(
        "F.grid_sample", a | {"mode": mode, "padding_mode": ("zeros", "border", "reflection")[a["padding_mode"]]}
    )


def _running_norm(name: str, a: Args, _result: Node) -> Form:
    usual = {"training": False, "use_input_stats": True, "momentum": a["momentum"]}
    return Form(f"F.{name}", {key: arg for key, arg in a.items() if usual.get(key, ...) != arg})


def _elu(_name: str, a: Args, _result: Node) -> Form | None:
    return Form("F.elu", a) if (a.pop("scale"), a.pop("input_scale")) == (1, 1) else None


def _any(_name: str, a: Args, _result: Node) -> Form | None:
    """pnnx has no name for it, but of booleans it is the maximum."""
    is_plain = a["input"].dtype == torch.bool and type(a.get("dim")) is int and 0 not in a["input"].shape
    return Form("torch.amax", a | {"dim": [a["dim"]]}) if is_plain else None


def cast(tensor: Any, dtype: torch.dtype) -> Form:
    return Form("Tensor.to", {"input": tensor, "dtype": dtype, "copy": False})


_SPECIAL: list[tuple[str, Callable[[str, Args, Node], Form | None]]] = [
    ("view|reshape", _reshape),
    ("slice", lambda _, a, result: Form("Tensor.slice", {"input": a["input"], **bounds(a)})),
    ("cat|concat|concatenate", lambda _, a, result: Form("torch.cat", {"dim": a["dim"]}, a["tensors"])),
    ("stack", lambda _, a, result: Form("torch.stack", {"dim": a["dim"]}, a["tensors"])),
    ("einsum", lambda _, a, result: Form("torch.einsum", {"equation": a["equation"]}, a["tensors"])),
    ("to", lambda _, a, result: cast(a["input"], result.dtype)),
    ("zero", lambda _, a, result: Form("Tensor.fill", a | {"value": 0})),
    (r"(adaptive_)?max_pool\dd(_with_indices)?", _max_pool),
    (r"_?upsample_\w+", _upsample),
    ("grid_sampler", _grid_sample),
    ("batch_norm|instance_norm", _running_norm),
    ("elu", _elu),
    ("any", _any),
]

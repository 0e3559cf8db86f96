"""Float equivalents of torch's quantized kernels. Each gets its quantized operands as floats."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from unjit.passes.ir import Module
from unjit.passes.ops.record import per_axis

Floats = Callable[..., Tensor]  # gives a quantized weight's float value


def kernel_of_layer(layer: Module) -> tuple[Any, list[Any]]:
    """The op that one of torch's quantized convolutions or linear layers runs, and its arguments after the input."""
    assert layer.recipe
    (kind, settings), ops = layer.recipe, torch.ops.quantized
    weight, bias, scale, zero_point = (
        layer.attributes[name].value for name in ("weight", "bias", "scale", "zero_point")
    )
    if weight.dim() == 2:
        name, packed = "linear", ops.linear_prepack(weight, bias)
    else:
        name, geometry = (
            f"conv{weight.dim() - 2}d",
            (per_axis(settings[key], weight.dim() - 2) for key in _GEOMETRY[:3]),
        )
        packed = getattr(ops, f"{name}_prepack")(weight, bias, *geometry, settings["groups"])
    if "dynamic" in kind.__module__:
        return ops.linear_dynamic.default, [packed, True]
    overloads = getattr(ops, name + "_relu" * ("ReLU" in kind.__name__))
    return overloads.new if name != "linear" else overloads.default, [packed, float(scale), int(zero_point)]


def _convolution(floats: Floats, x: Tensor, packed: Any, *_: Any) -> Tensor:
    """For a 1-d convolution, torch packs the weights as those of a 2-d one with height 1."""
    (weight, bias), is_transposed = packed.unpack(), packed.transpose()
    first = weight.dim() - x.dim()
    weight = floats(weight).squeeze(2) if first else floats(weight)
    stride, padding, dilation, extra = (getattr(packed, name)()[first:] for name in _GEOMETRY)
    return torch.convolution(x, weight, bias, stride, padding, dilation, is_transposed, extra, packed.groups())


def _linear(floats: Floats, x: Tensor, packed: Any, *_: Any, is_dynamic: bool = False) -> Tensor:
    weight, bias = torch.ops.quantized.linear_unpack(packed)
    return F.linear(x, floats(weight, is_dynamic=is_dynamic), bias)


def _recurrent(cell: Any, floats: Floats, x: Tensor, state: Any, layers: Any, *settings: Any, **_: Any) -> Any:
    parameters = []
    for layer in layers:
        weights, biases = zip(*map(torch.ops.quantized.linear_unpack, layer.__getstate__()[0][4]), strict=True)
        parameters += [
            *(floats(weight, is_dynamic=True) for weight in weights),
            *(each for each in biases if each is not None),
        ]
    return cell(x, state, parameters, *settings[:6])


def _plain(function: Callable[..., Tensor], count: int = 1) -> Callable[..., Tensor]:
    """Wrap a function that takes the first `count` arguments. The others are the result's scale and zero point."""
    return lambda floats, *args: function(*args[:count])


def _batch_norm(
    floats: Floats, x: Tensor, weight: Any, bias: Any, mean: Any, variance: Any, eps: float, *_: Any
) -> Tensor:
    return F.batch_norm(x, mean, variance, weight, bias, eps=eps)


_GEOMETRY = ("stride", "padding", "dilation", "output_padding")
_WITHOUT_RELU: dict[str, Callable[..., Tensor]] = {
    **{f"conv{kind}{axes}d": _convolution for kind in ("", "_transpose") for axes in (1, 2, 3)},
    "linear": _linear,
    **dict.fromkeys(("add", "add_scalar"), _plain(torch.add, 2)),
    **dict.fromkeys(("mul", "mul_scalar"), _plain(torch.mul, 2)),
    "cat": _plain(torch.cat, 2),
    **{f"batch_norm{axes}": _batch_norm for axes in ("", "1d", "2d", "3d")},
}
_KERNELS: dict[str, Callable[..., Tensor]] = {
    **_WITHOUT_RELU,
    **{f"{name}_relu": lambda *args, own=own: own(*args).relu() for name, own in _WITHOUT_RELU.items()},
    "linear_dynamic": lambda *args: _linear(*args, is_dynamic=True),
    "linear_relu_dynamic": lambda *args: _linear(*args, is_dynamic=True).relu(),
    "linear_dynamic_fp16": lambda _, x, packed: F.linear(x, *torch.ops.quantized.linear_unpack_fp16(packed)),
    "matmul": _plain(torch.matmul, 2),
    **{name: _plain(getattr(F, name)) for name in ("hardswish", "sigmoid", "relu6")},
    **{name: _plain(getattr(F, name), 2) for name in ("leaky_relu", "softmax", "prelu")},
    "threshold": _plain(F.threshold, 3),
    **{name: _plain(getattr(F, name), 5) for name in ("layer_norm", "group_norm")},
    **{name: _plain(getattr(F, name), 6) for name in ("max_pool1d", "max_pool2d")},
    "clamp": _plain(torch.clamp, 3),
    "dropout": _plain(torch.clone),
    "elu": lambda _, x, scale, zero_point, *settings: torch.ops.aten.elu(x, *settings),
    "celu": lambda _, x, scale, zero_point, *settings: F.celu(x, *settings),
    "instance_norm": lambda _, x, weight, bias, eps, *rest: F.instance_norm(x, None, None, weight, bias, eps=eps),
    "embedding_byte": lambda floats, packed, ids, *_: F.embedding(
        ids, floats(torch.ops.quantized.embedding_bag_unpack(packed))
    ),
}
KERNELS = {f"quantized::{name}": kernel for name, kernel in _KERNELS.items()}
KERNELS |= {
    "aten::quantize_per_tensor": _plain(torch.clone),
    "aten::dequantize": _plain(torch.clone),
    "aten::quantized_lstm": lambda *args, **kwargs: _recurrent(torch.lstm, *args, **kwargs),
    "aten::quantized_gru": lambda *args, **kwargs: _recurrent(torch.gru, *args, **kwargs),
}

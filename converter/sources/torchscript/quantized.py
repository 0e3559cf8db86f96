"""Quantized convolutions and linear layers, as torch's own classes for them with unpacked weights."""

from __future__ import annotations

import re
from typing import Any

import torch

from unjit.passes.ir import Attribute, Module, Op
from unjit.passes.ir.traits import base_of
from unjit.passes.ir.types import NONE

_CLASSES = {
    "quantized::conv2d": "quantized.Conv2d",
    "quantized::conv3d": "quantized.Conv3d",
    "quantized::conv2d_relu": "intrinsic.quantized.ConvReLU2d",
    "quantized::conv3d_relu": "intrinsic.quantized.ConvReLU3d",
    "quantized::linear": "quantized.Linear",
    "quantized::linear_relu": "intrinsic.quantized.LinearReLU",
    "quantized::linear_dynamic": "quantized.dynamic.Linear",
}


def is_quantized_layer(module: Module) -> bool:
    return bool(re.fullmatch(r"torch\.(ao\.)?nn\.(intrinsic\.)?quantized\..*(Conv|Linear)\w*", module.class_name))


def become_quantized_layer(module: Module, op: Op) -> bool:
    """If a layer of torch's runs exactly this op, give the module its recipe and the tensors that it loads."""
    _, packed, *options = op.args.values()
    path = _CLASSES.get(base_of(op.kind))
    if (
        path is None
        or not isinstance(packed, torch.ScriptObject)
        or not all(isinstance(o, (int, float)) for o in options)
    ):
        return False
    if "dynamic" in path:
        if options != [True]:  # the layer always reduces the range
            return False
        options = [1.0, 0]
    if "Conv" in path:
        weight, bias = packed.unpack()  # type: ignore[attr-defined]
        settings = _convolution(packed, weight) | {"bias": bias is not None}
    else:
        weight, bias = torch.ops.quantized.linear_unpack(packed)
        settings = {"in_features": weight.shape[1], "out_features": weight.shape[0]}
        settings["bias" if "ReLU" in path else "bias_"] = bias is not None
    cls: Any = torch.ao.nn
    for step in path.split("."):
        cls = getattr(cls, step)
    scale, zero_point = torch.tensor(options[0], dtype=torch.float64), torch.tensor(options[1])
    state = {"weight": weight, "bias": bias, "scale": scale, "zero_point": zero_point}
    module.recipe, module.children = (cls, settings), {}
    module.attributes = {name: Attribute(module, name, value, "buffer") for name, value in state.items()}
    if bias is None:
        module.attributes["bias"].type = NONE
    return True


def _convolution(packed: Any, weight: torch.Tensor) -> dict[str, Any]:
    outputs, inputs, *kernel = weight.shape
    per_axis = {
        "kernel_size": kernel,
        "stride": packed.stride(),
        "padding": packed.padding(),
        "dilation": packed.dilation(),
    }
    sizes = {"in_channels": inputs * packed.groups(), "out_channels": outputs, "groups": packed.groups()}
    return sizes | {name: value[0] if len(set(value)) == 1 else tuple(value) for name, value in per_axis.items()}

"""The rows for quantized tensors, as the pairs of QuantizeLinear and DequantizeLinear that runtimes fuse.

All are uint8. With int8 weights, onnxruntime's sums saturate on an x86 processor that lacks VNNI.
"""

from __future__ import annotations

import torch

from unjit.converter.targets.onnx.model import Model, Row
from unjit.passes.small.graph import Node
from unjit.passes.small.grids import Grid, Weight8
from unjit.passes.small.quantized import CLAMPS, grid_of


def _parameters(grid: Grid) -> tuple[torch.Tensor, torch.Tensor]:
    return torch.tensor(grid.scale, dtype=torch.float32), torch.tensor(grid.zero_point, dtype=grid.dtype)


def _integers(out: Model, node: Node) -> str:
    """An activation is applied to the integers, or it would stand between a layer and its rounding."""
    (x,), grid = node.inputs, node["grid"].unsigned if node.op == "quantize" else node["grid"]
    if x.op not in CLAMPS or node.op != "quantize":
        return out.add("QuantizeLinear", x, *_parameters(grid))
    integers = out.add("QuantizeLinear", x.inputs[0], *_parameters(grid))
    bounds = (
        torch.tensor([x.attrs.get("low", 0), x.attrs.get("high", torch.inf)]).div(grid.scale).round().clamp(*grid.steps)
    )
    if tuple(bounds.tolist()) == grid.steps:
        return integers
    out.needs(12)
    return out.add("Clip", integers, *(bounds + grid.zero_point).to(grid.dtype))


def _unsigned(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.uint8) ^ 128 if x.dtype == torch.int8 else x


def _dequantized(out: Model, weight: Weight8, role: str) -> str:
    out.needs(13)
    return out.add(
        "DequantizeLinear",
        out.weight(_unsigned(weight.integers), role),
        weight.scales,
        _unsigned(weight.zero_points),
        axis=weight.axis,
    )


def operands(out: Model, node: Node, weight: torch.Tensor, axis: int) -> tuple[str, str]:
    """A layer's weight, whose outputs lie along this axis, and its bias."""
    bias, given = node["bias"], grid_of(node.inputs[0])
    if (found := out.graph.weights8.of(weight, axis)) is None and (
        found := out.graph.weights8.of(weight, None)
    ) is None:
        return out.weight(weight, "weight"), out.weight(bias, "bias")
    if given is None or found.axis != axis or len(found.scales) != len(bias):
        return _dequantized(out, found, "weight"), out.weight(bias, "bias")
    found, steps = found.with_bias(bias, given)
    sums = Weight8(steps, found.scales * given.scale, torch.zeros_like(steps), 0, is_dynamic=False)
    return _dequantized(out, found, "weight"), _dequantized(out, sums, "bias")


def dynamic_product(out: Model, node: Node, weight: Weight8) -> str:
    """The matrix product of a dynamically quantized linear layer, without the bias."""
    x, scale, zero_point = out.several("DynamicQuantizeLinear", 3, node.inputs[0])
    sums = out.add("MatMulInteger", x, _unsigned(weight.integers).T, zero_point, _unsigned(weight.zero_points))
    return out.add("Mul", out.cast(sums, torch.float32), out.add("Mul", scale, weight.scales))


def integer_rows(out: Model, node: Node) -> str:
    return out.cast(out.add("Gather", out.stored(node["table"], "table"), node.inputs[0], axis=0), node.dtype)


ROWS: dict[str, Row] = {
    "quantize": lambda out, node: out.add(
        "DequantizeLinear", _integers(out, node), *_parameters(node["grid"].unsigned)
    ),
    "int_repr": _integers,
    "integer rows": integer_rows,
}

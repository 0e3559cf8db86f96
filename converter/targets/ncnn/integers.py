"""The layers whose kernels multiply integers. They take and give floats, and have no zero points."""

from __future__ import annotations

import struct
from typing import Any

import torch
from torch import Tensor

from unjit.converter.targets.ncnn.files import raw
from unjit.converter.targets.ncnn.net import Blob, Net
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import product_of
from unjit.passes.small import make
from unjit.passes.small.graph import Node
from unjit.passes.small.grids import Grid, Weight8
from unjit.passes.small.quantized import grid_of, unrounded

_INT8_TAG = 0x000D4B38


def _tagged(integers: Tensor) -> bytes:
    return struct.pack("<I", _INT8_TAG) + integers.numpy().tobytes() + bytes(-integers.numel() % 4)


def is_static(net: Net, node: Node) -> bool:
    """Whether a layer has integer weights, and an input on a grid, and has not been through `around_zero` yet."""
    return "integers" not in node.attrs and bool(grid_of(node.inputs[0]) and net.graph.weights8.of(node["weight"]))


def around_zero(net: Net, node: Node) -> Node:
    """The kernel rounds to the steps from -127 to 127. So the input is shifted there, and the bias makes up for it.

    Of the grid's 256 values, that loses the last.
    """
    grid, found = grid_of(node.inputs[0]), net.graph.weights8.of(node["weight"])
    assert grid and found
    x, weight, attrs = unrounded(node.inputs[0]), found.symmetric(), dict(node.attrs)
    if shift := (grid.steps[0] + 127) * grid.scale * (grid.steps[0] != -128):
        x = make.sub(make.pad(x, attrs.get("padding", [])), shift)
        attrs["bias"] = node["bias"] + shift * weight.floats.flatten(1).sum(1)
        attrs |= {"padding": ((0, 0),) * 2} if "padding" in attrs else {}
    return Node(node.op, (x,), node.shape, node.dtype, attrs | {"integers": (weight, grid)})


def stored(node: Node) -> tuple[dict[int, Any], list[bytes]]:
    """The further settings and the weights of a layer that `around_zero` made."""
    weight: Weight8
    grid: Grid
    weight, grid = node["integers"]
    return {8: 1}, [
        _tagged(weight.integers),
        raw(node["bias"]),
        raw(1 / weight.scales),
        raw(torch.tensor([1 / grid.scale])),
    ]


def dynamic_linear(node: Node, weight: Weight8) -> Node:
    """ncnn's Gemm computes a scale for each input row, but has only one scale for all its weights."""
    weight, rows = (
        weight.symmetric(),
        make.reshape(node.inputs[0], (product_of(node.shape[:-1]), node.inputs[0].shape[-1])),
    )
    sums = make.like("integer product", rows, (rows.shape[0], node.shape[-1]), integers=weight.integers)
    return make.reshape(make.add(make.mul(sums, weight.scales), node["bias"]), node.shape)


def _product(net: Net, node: Node) -> Blob:
    (x,), integers = node.inputs, node["integers"]
    settings = {3: 1, 5: 1, 6: 1, 8: len(integers), 9: integers.size(1), 10: -1, 18: 2}
    return net.add("Gemm", [net.floats(x, x.shape)], node.shape, settings, [_tagged(integers), raw(torch.ones(1))])


def _rows(net: Net, node: Node) -> Blob:
    (ids,), table = node.inputs, node["table"]
    if not net[ids].is_int32:
        raise Limit("computed indices")
    settings, weights = (
        {0: table.size(1), 1: len(table), 2: 0, 3: table.numel(), 18: 2},
        [_tagged(table), raw(torch.ones(1))],
    )
    return net.add("Embed", [net.reshaped(net[ids], ids.shape)], node.shape, settings, weights)


ROWS = {"integer product": _product, "integer rows": _rows}

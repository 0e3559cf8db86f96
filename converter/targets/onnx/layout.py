"""The rows for the ops that make tensors, or move their elements."""

from __future__ import annotations

import torch

from unjit.converter.targets.onnx.model import Model, Row
from unjit.converter.targets.writer import cuts_of, with_kept_sizes, with_one_open
from unjit.converter.verify.comparison import identical
from unjit.passes.ir.guards import is_certain
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import apply, is_free, symbolic_in
from unjit.passes.small import make
from unjit.passes.small.graph import Node

_MOST_REPEATS = 1024  # a larger constant of one repeated value is written as an Expand


def _constant(out: Model, node: Node) -> str:
    data = node["data"]
    if data.numel() > _MOST_REPEATS:
        first, second = data[(0,) * node.rank], data[(-1,) * node.rank]
        if first == second and identical(data, first.expand_as(data)):
            return out.add("Expand", first, node.shape)
    return out.constant(data, node.attrs.get("name", ""))


def dimension(out: Model, node: Node) -> str:
    (x,) = node.inputs
    return out.add("Slice", out.add("Shape", out.input_names.get(x, x)), [node["axis"]], [node["axis"] + 1], [0])


def arange(out: Model, node: Node) -> str:
    return out.add("Range", torch.tensor(0), out.add("Squeeze", out.number(node.shape[0])), torch.tensor(1))


def _reshape(out: Model, node: Node) -> str:
    """In a new shape, 0 keeps the old size, and -1 cannot be worked out beside an empty axis."""
    (x,), shape = node.inputs, with_kept_sizes(node)
    kept = [size for size, own in zip(node.shape[1:], shape[1:], strict=True) if own == 0]
    if 0 not in node.shape:
        if not is_free(opened := with_one_open(shape)) and (
            opened == shape or all(is_certain("ge", k, 1) for k in kept)
        ):
            return out.add("Reshape", x, opened)
        if all(is_certain("ge", size, 1) for size in symbolic_in(shape)):
            return out.add("Reshape", x, shape)
        if not out.reaches(14):
            for size in symbolic_in(shape):
                size.guards.require(apply("ge", size, 1), is_choice=True)
            return out.add("Reshape", x, shape)
    out.needs(14)
    return out.add("Reshape", x, node.shape, allowzero=1)


def crop(out: Model, node: Node) -> str:
    if not (cuts := list(cuts_of(node))):
        return out[node.inputs[0]]
    axes, starts, stops, steps = zip(*cuts, strict=True)
    return out.add("Slice", node.inputs[0], starts, stops, axes, steps)


def pad(out: Model, node: Node) -> str:
    if node["mode"] == "circular":
        raise Limit("a circular pad")
    amounts = [pair[side] for side in (0, 1) for pair in node["amounts"]]
    fill = [make.cast(node["value"], node.dtype)] * (node["mode"] == "constant")
    return out.add("Pad", node.inputs[0], amounts, *fill, mode="edge" if node["mode"] == "replicate" else node["mode"])


def _expand(out: Model, node: Node) -> str | Node:
    """onnxruntime drops an Expand whose sizes are all 0 or 1, so an axis that becomes empty is sliced instead."""
    (x,) = node.inputs
    if emptied := [axis for axis, size in enumerate(node.shape) if size == 0 and x.shape[axis] == 1]:
        return make.expand(make.part(x, emptied[0], 0, 0), node.shape)
    return out.add("Expand", x, [size if own == 1 else 1 for own, size in zip(x.shape, node.shape, strict=True)])


def _take(out: Model, node: Node) -> str:
    x, indices = node.inputs
    return out.add(
        "Gather", x, indices if indices.dtype == torch.int32 else make.cast(indices, torch.int64), axis=node["axis"]
    )


def _pixel_shuffle(out: Model, node: Node) -> str:
    if node.dtype != torch.float32:
        raise Limit("this dtype")
    return out.add("DepthToSpace", node.inputs[0], blocksize=node["factor"], mode="CRD")


def _cast(out: Model, node: Node) -> str:
    if torch.bfloat16 in (node.dtype, node.inputs[0].dtype):
        out.needs(13)
    return out.cast(node.inputs[0], node.dtype)


ROWS: dict[str, Row] = {
    "input": lambda out, node: out.entries.get(node, "refused"),
    "constant": _constant,
    "dimension": dimension,
    "arange": arange,
    "reshape": _reshape,
    "transpose": lambda out, node: out.add("Transpose", node.inputs[0], perm=node["order"]),
    "slice": crop,
    "concat": lambda out, node: out.add("Concat", *node.inputs, axis=node["axis"]),
    "expand": _expand,
    "flip": lambda out, node: out.add("Slice", node.inputs[0], [-1], [-(2**63) + 1], [node["axis"]], [-1]),
    "take": _take,
    "gather": lambda out, node: out.add("GatherElements", *node.inputs, axis=node["axis"]),
    "pixel_shuffle": _pixel_shuffle,
    "cast": _cast,
}

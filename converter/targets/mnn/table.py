"""The small op set as the ONNX nodes that MNN converts and runs correctly."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets.lowering import division, expansions, ops
from unjit.converter.targets.lowering.graph import Graph, Limit, Node
from unjit.converter.targets.lowering.kernels import Kernels
from unjit.converter.targets.lowering.writer import Writer, as_int32

_OPSET = 17
_TYPES = {torch.float32: onnx.TensorProto.FLOAT, torch.int32: onnx.TensorProto.INT32}
_MOST_AXES = 6
_MOST_BYTES = 2_000_000_000

KERNELS = Kernels(
    "MNN",
    largest_integer=2**24,  # it holds int32, but some of its kernels go through float32
    exact=frozenset({"div", "log"}),
    selects=True,
    rounds_quotients=False,
    lowest_pooled=-(2**23),
)


def held_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else torch.int32


class Onnx(Writer[str]):
    """A tensor is its name. One without axes has one of size 1."""

    def __init__(self, *, half: bool) -> None:
        super().__init__("MNN", TABLE)
        self._half = half
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[onnx.TensorProto] = []
        self.input_names: dict[Node, str] = {}

    def add(self, kind: str, *inputs: str | Node | Tensor | Sequence[int], **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self[x] if isinstance(x, Node) else self.constant(x) for x in inputs]
        name = f"{kind}.{len(self._nodes)}"
        self._nodes.append(helper.make_node(kind, names, [name], name, **attributes))
        return name

    def constant(self, value: Tensor | Sequence[int]) -> str:
        data = value if isinstance(value, Tensor) else torch.tensor(value, dtype=torch.int64)
        if (
            self._half
            and data.is_floating_point()
            and data.dim() > 1
            and data.numel() > 1
            and data.half().isfinite().all()
        ):
            data = data.half()  # to nearest: the converter would cut the digits off, for several times the error
        data = data.float() if data.is_floating_point() else as_int32(data)
        self._weights.append(numpy_helper.from_array(data.contiguous().numpy(), f"constant.{len(self._weights)}"))
        return self._weights[-1].name

    def model(self, graph: Graph, input_names: Sequence[str], output_names: Sequence[str]) -> onnx.ModelProto:
        self.input_names = dict(zip(graph.inputs, input_names, strict=True))
        for result, name in zip(self.write(graph), output_names, strict=True):
            # Unlike an Identity, this is not optimised away along with the output's name.
            self._nodes.append(helper.make_node("Reshape", [result, self.add("Shape", result)], [name], name))
        inputs, outputs = (
            [
                helper.make_tensor_value_info(name, _TYPES[held_dtype(node.dtype)], node.shape or [1])
                for name, node in zip(names, nodes, strict=True)
            ]
            for names, nodes in ((input_names, graph.inputs), (output_names, graph.outputs))
        )
        if sum(weight.ByteSize() for weight in self._weights) > _MOST_BYTES:
            raise UnsupportedError("the weights take more than the 2 GB of a flatbuffer")
        body = helper.make_graph(self._nodes, "model", inputs, outputs, self._weights)
        return helper.make_model(body, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=8)


def _plain(kind: str, out: Onnx, node: Node, **attributes: Any) -> str:
    return out.add(kind, *node.inputs, **attributes)


def _transpose(out: Onnx, node: Node) -> str:
    if node.rank > _MOST_AXES:
        raise Limit(f"more than {_MOST_AXES} axes")
    return _plain("Transpose", out, node, perm=node["order"])


def _slice(out: Onnx, node: Node) -> str:
    starts, stops, steps = zip(*((kept.start, kept.stop, kept.step) for kept in node["ranges"]), strict=True)
    return out.add("Slice", node.inputs[0], starts, stops, range(node.rank), steps)


def _fill(node: Node) -> Tensor:
    return torch.tensor(node["value"], dtype=torch.float64).to(node.dtype)


def _pad(out: Onnx, node: Node) -> str | Node:
    """On several axes at once, MNN gets only zeros right."""
    if node["mode"] == "circular":
        raise Limit("a circular pad")
    if (node["mode"] != "constant" or node["value"]) and len(expansions.padded_axes(node)) > 1:
        return expansions.pad_in_turn(node)
    amounts = [pair[side] for side in (0, 1) for pair in node["amounts"]]
    mode = "edge" if node["mode"] == "replicate" else node["mode"]
    return out.add("Pad", node.inputs[0], amounts, *[_fill(node)] * (mode == "constant"), mode=mode)


def _pad_by(out: Onnx, node: Node) -> str:
    """MNN gives wrong data or crashes for a negative amount, so a slice takes those."""
    x, amounts = node.inputs
    sides = ops.transpose(amounts, (1, 0))
    grow, cut = ops.binary("maximum", sides, 0), ops.binary("minimum", sides, 0)
    starts = ops.reshape(ops.sub(0, ops.narrow(cut, 0, 0, 1)), [-1])
    stops = ops.reshape(ops.add(ops.narrow(cut, 0, 1, 2), torch.tensor(x.shape)), [-1])
    result = out.add("Slice", x, starts, stops, range(x.rank))
    for axes in torch.eye(x.rank) if node["value"] else torch.ones(1, x.rank):
        result = out.add("Pad", result, ops.reshape(ops.mul(grow, axes), [-1]), _fill(node), mode="constant")
    return result


def _cast(out: Onnx, node: Node) -> str:
    dtype = held_dtype(node.dtype)
    return (
        out[node.inputs[0]]
        if held_dtype(node.inputs[0].dtype) == dtype
        else _plain("Cast", out, node, to=_TYPES[dtype])
    )


def _of_floats(kind: str, out: Onnx, node: Node) -> str:
    if not node.dtype.is_floating_point:
        raise Limit("integers")
    return _plain(kind, out, node)


def _equal(out: Onnx, node: Node) -> str:
    """Its Equal compares bits, which tell -0 from 0."""
    if not node.inputs[0].dtype.is_floating_point:
        return _plain("Equal", out, node)
    return out.add("Mul", _plain("GreaterOrEqual", out, node), _plain("LessOrEqual", out, node))


def _where(out: Onnx, node: Node) -> str:
    return out.add("Where", *(ops.expand(x, node.shape) for x in node.inputs))


def _reduce(kind: str, out: Onnx, node: Node) -> str:
    if kind == "ReduceSum":
        return out.add(kind, node.inputs[0], node["axes"], keepdims=1)
    if kind == "ReduceMean" and node.rank == 4 and node["axes"] == (2, 3):
        return _plain("GlobalAveragePool", out, node)
    return _plain(kind, out, node, axes=node["axes"], keepdims=1)


def _softmax(out: Onnx, node: Node) -> str | Node:
    """Along any other axis than the last, it is wrong where the rows differ much in size."""
    if node["axis"] < node.rank - 1:
        return expansions.along_the_last_axis(node)
    return _plain("Softmax", out, node, axis=node["axis"])


def _normalize(out: Onnx, node: Node) -> str:
    scale, shift = torch.ones(node.shape[-1]), torch.zeros(node.shape[-1])
    return out.add("LayerNormalization", node.inputs[0], scale, shift, axis=-1, epsilon=node["epsilon"])


def _linear(out: Onnx, node: Node) -> str:
    rows = ops.reshape(node.inputs[0], (-1, node.inputs[0].shape[-1]))
    return out.add("Reshape", out.add("Gemm", rows, node["weight"], node["bias"], transB=1), node.shape)


def _matmul(out: Onnx, node: Node) -> str | Node:
    if not node.dtype.is_floating_point:
        raise Limit("integers")
    if node.rank > 4:
        return ops.reshape(ops.matmul(*(ops.reshape(x, (-1, *x.shape[-2:])) for x in node.inputs)), node.shape)
    return _plain("MatMul", out, node)


def _image(node: Node) -> Node:
    if node.rank != 4:
        raise Limit(f"{node.rank - 2} spatial axes")
    return node.inputs[0]


def _conv(out: Onnx, node: Node) -> str:
    x, weight = _image(node), node["weight"]
    geometry = {"kernel_shape": weight.shape[2:], "strides": node["stride"], "dilations": node["dilation"]}
    if node.op == "conv":
        pads = [pair[side] for side in (0, 1) for pair in node["padding"]]
        return out.add("Conv", x, weight, node["bias"], pads=pads, group=node["groups"], **geometry)
    if node["groups"] > 1:
        raise Limit("groups")
    return out.add("ConvTranspose", x, weight.transpose(0, 1), node["bias"], pads=[0] * 4, group=1, **geometry)


def _pool(kind: str, out: Onnx, node: Node) -> str:
    pads = [pair[side] for side in (0, 1) for pair in node["padding"]]
    return out.add(kind, _image(node), kernel_shape=node["kernel"], strides=node["stride"], pads=pads)


def _resize(out: Onnx, node: Node) -> str:
    if node["mode"] == "nearest":
        how = {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        how = {
            "mode": "linear",
            "coordinate_transformation_mode": "align_corners" if node["align_corners"] else "half_pixel",
        }
    return out.add("Resize", node.inputs[0], "", "", node.shape, **how)


_SAME_NAME = ["abs", "neg", "floor", "ceil", "sqrt", "exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan"]
_SAME_NAME += ["sigmoid", "tanh", "add", "sub", "mul", "div", "pow"]
_COMPARISONS = {"le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}

TABLE: dict[str, Callable[[Onnx, Node], str | Node]] = {
    "input": lambda out, node: out.input_names.get(node, "refused"),
    "constant": lambda out, node: out.constant(node["data"].reshape(node.shape or [1])),
    "reshape": lambda out, node: out.add("Reshape", node.inputs[0], node.shape or [1]),
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "pad_by": _pad_by,
    "concat": lambda out, node: _plain("Concat", out, node, axis=node["axis"]),
    "expand": lambda out, node: out.add("Expand", node.inputs[0], node.shape),
    "take": lambda out, node: _plain("Gather", out, node, axis=node["axis"]),
    "cast": _cast,
    **{op: partial(_plain, op.capitalize()) for op in _SAME_NAME},
    "relu": partial(_of_floats, "Relu"),
    "hardswish": partial(_plain, "HardSwish"),
    "leaky_relu": lambda out, node: _plain("LeakyRelu", out, node, alpha=float(node["slope"])),
    "clip": lambda out, node: out.add("Clip", node.inputs[0], *torch.tensor([node["low"], node["high"]]).float()),
    "maximum": partial(_plain, "Max"),
    "minimum": partial(_plain, "Min"),
    **{op: partial(_plain, kind) for op, kind in _COMPARISONS.items()},
    "lt": lambda out, node: out.add("Greater", *node.inputs[::-1]),  # its Less is wrong for negative floats
    "eq": _equal,
    "ne": lambda out, node: out.add("Sub", [1], _equal(out, node)),
    "floor_divide": lambda out, node: division.floor_divide_by_truncating(node),
    "where": _where,
    **{op: partial(_reduce, f"Reduce{op.removeprefix('a').capitalize()}") for op in ops.REDUCTIONS},
    "softmax": _softmax,
    "normalize": _normalize,
    "linear": _linear,
    "matmul": _matmul,
    **dict.fromkeys(("conv", "conv_transpose"), _conv),
    "max_pool": partial(_pool, "MaxPool"),
    "avg_pool": partial(_pool, "AveragePool"),
    "resize": _resize,
}

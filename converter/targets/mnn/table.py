"""The small op set as the ONNX nodes that MNN converts and runs correctly."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from unjit.converter.targets.mnn.integers import Scales
from unjit.converter.targets.onnx import layers, layout
from unjit.converter.targets.onnx.arithmetic import plain, reduced
from unjit.converter.targets.onnx.model import Model
from unjit.converter.targets.onnx.quantized import integer_rows
from unjit.converter.targets.results import Port
from unjit.converter.targets.writer import as_int32, image_of, with_kept_sizes, with_one_open
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import is_free, product_of
from unjit.passes.small import division, expansions, make, moves, ordering, quantized, resampling, sampling
from unjit.passes.small.graph import Node, Shape

OPSET = 17
_MOST_AXES = 6

KERNELS = Kernels(
    largest_integer=2**24,  # it holds int32, but some of its kernels go through float32
    exact=frozenset({"div", "log"}),
    selects=True,
    reads_sizes=True,
    rounds_quotients=False,
    lowest_pooled=-(2**23),
)


def held_dtype(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point else torch.int32


class Dialect(Model):
    """Every tensor is float32 or int32, and a scalar gets one axis of size 1."""

    takes_empty = takes_float64 = False
    largest_size = KERNELS.largest_integer

    @cached_property
    def scales(self) -> Scales:
        return Scales(self.graph)

    def constant(self, data: Tensor, name: str = "") -> str:
        """Round fp16 weights here. The converter would truncate them, with several times the error."""
        is_half = self.half and data.is_floating_point() and data.dim() > 1 and data.numel() > 1
        data = data.half() if is_half and data.half().isfinite().all() else data
        return self.stored(data.float() if data.is_floating_point() else as_int32(data), name)


def input_shape(node: Node) -> Shape:
    """A vector of free length gets a leading axis of size 1. See `declared`."""
    return (1, *node.shape) if node.rank == 1 and is_free(node.shape) else node.shape or (1,)


def declared(port: Port) -> Port:
    """If only an input's first size is free, the converter folds it in as 1. So the last size is declared free too."""
    first, *others = port.runtime_shape or port.shape
    is_alone = isinstance(first, str) and all(isinstance(size, int) for size in others)
    return replace(port, runtime_shape=[first, *others[:-1], "any"]) if is_alone else port


def _input(out: Model, node: Node) -> str:
    """The converter's rules for recurrent layers would still take a free first size for 1, so a Reshape hides it."""
    name = out.entries.get(node, "refused")
    if not is_free(node.shape[:1]):
        return name
    return out.add("Reshape", name, [-1] if node.rank == 1 else out.add("Shape", name))


def _dimension(out: Model, node: Node) -> str:
    (x,) = node.inputs
    shift = len(input_shape(x)) - x.rank if x in out.entries else 0
    return layout.dimension(out, replace(node, attrs={"axis": node["axis"] + shift}))


def _reshape(out: Model, node: Node) -> str:
    return out.add("Reshape", node.inputs[0], with_one_open(with_kept_sizes(node)) or [1])


def _transpose(out: Model, node: Node) -> str:
    if node.rank > _MOST_AXES:
        raise Limit(f"more than {_MOST_AXES} axes")
    return plain("Transpose", out, node, perm=node["order"])


def _pad(out: Model, node: Node) -> str | Node:
    """On several axes at once, MNN gets only zeros right."""
    if (node["mode"] != "constant" or node["value"]) and len(moves.padded_axes(node)) > 1:
        return moves.pad_in_turn(node)
    return layout.pad(out, node)


def _cast(out: Model, node: Node) -> str:
    (x,), dtype = node.inputs, held_dtype(node.dtype)
    return out[x] if held_dtype(x.dtype) == dtype else out.cast(x, dtype)


def _of_floats(kind: str, out: Model, node: Node) -> str:
    if not node.dtype.is_floating_point:
        raise Limit("integers")
    return plain(kind, out, node)


def _operand(out: Model, x: Node) -> str | Node:
    """Make a one-element constant a scalar. With axes, it would impose its memory layout on the result."""
    return out.constant(x.data.reshape(())) if x.data is not None and x.data.numel() == 1 else x


def _binary(kind: str, out: Model, node: Node) -> str:
    return out.add(kind, *(_operand(out, x) for x in node.inputs))


def _compare(kind: str, out: Model, node: Node, order: int = 1) -> str:
    """Expand the operands first: if both broadcast, MNN reads one of them at the wrong positions."""
    operands = [_operand(out, x) if product_of(x.shape) == 1 else make.expand(x, node.shape) for x in node.inputs]
    return out.add(kind, *operands[::order])


def _equal(out: Model, node: Node) -> str:
    """MNN's Equal compares bits, and so takes -0 and 0 for different."""
    if not node.inputs[0].dtype.is_floating_point:
        return _compare("Equal", out, node)
    return out.add("Mul", _compare("GreaterOrEqual", out, node), _compare("LessOrEqual", out, node))


def _floor_divide(out: Model, node: Node) -> str | Node:
    return plain("Div", out, node) if node.attrs.get("is_natural") else division.floor_divide_by_truncating(node)


def _reduce(kind: str, out: Model, node: Node) -> str:
    if kind == "ReduceMean" and node.rank == 4 and node["axes"] == (2, 3):
        return plain("GlobalAveragePool", out, node)
    return reduced(kind, out, node.inputs[0], node["axes"])


def _softmax(out: Model, node: Node) -> str | Node:
    """Along any axis but the last, MNN's softmax is wrong if the rows differ much in magnitude."""
    if node["axis"] < node.rank - 1:
        return expansions.along_the_last_axis(node)
    return plain("Softmax", out, node, axis=node["axis"])


def _cumsum(out: Model, node: Node) -> str:
    if not is_free(node.shape[node["axis"]]):
        raise Limit("a fixed length, for which a few sums are faster")
    return out.add("CumSum", node.inputs[0], torch.tensor(node["axis"]))


def _normalize(out: Model, node: Node) -> str:
    width = int(node.shape[-1])
    weights = (torch.ones(width), torch.zeros(width)) if node["weight"] is None else (node["weight"], node["bias"])
    return out.add("LayerNormalization", node.inputs[0], *weights, axis=-1, epsilon=float(node["epsilon"]))


def _linear(out: Dialect, node: Node) -> str | Node:
    (x,), weight, bias = node.inputs, node["weight"], node["bias"]
    if out.graph.weights8.of(weight):
        return quantized.as_convolution(node)
    if x.rank != 2:
        return make.reshape(make.linear(make.reshape(x, (-1, x.shape[-1])), weight, bias), node.shape)
    return out.add("Gemm", x, weight, bias, transB=1)


def _matmul(out: Model, node: Node) -> str | Node:
    """A plain matrix product takes over the addition after it. For one column, ARM then adds that four times."""
    is_column = node.rank == 2 and (is_free(node.shape[1]) or node.shape[1] == 1)
    if (node.rank > 4 or is_column) and node.dtype.is_floating_point:
        return make.reshape(make.matmul(*(make.reshape(x, (-1, *x.shape[-2:])) for x in node.inputs)), node.shape)
    return _of_floats("MatMul", out, node)


def _conv(out: Dialect, node: Node) -> str | Node:
    image_of(node)
    if node.op == "conv_transpose" and node["groups"] > 1:
        raise Limit("groups")
    if node.op == "conv" and out.scales.is_static(out, node):
        return out.scales.convolved(out, node)
    kind, weight = layers.kernel_of(node)
    name = out.add(kind, node.inputs[0], weight, node["bias"], **layers.geometry(node))
    if out.graph.weights8.of(node["weight"]):
        out.scales.add_weights(name)
    return name


def _pool(kind: str, out: Model, node: Node) -> str:
    image_of(node)
    return plain(kind, out, node, **layers.geometry(node))


def _resize(out: Model, node: Node) -> str:
    if not resampling.is_plain(node):
        raise Limit("this interpolation")
    return layers.resized(out, node)


def _scatter(out: Model, node: Node) -> str:
    if node["how"] != "none":
        raise Limit("a reduction")
    return plain("ScatterElements", out, node, axis=node["axis"])


def _grid_sample(out: Model, node: Node) -> str:
    settings = {"mode": "bilinear", "padding_mode": node["padding"], "align_corners": int(node["align_corners"])}
    return out.add("GridSample", *sampling.plain_operands(node), **settings)


def _recurrent(out: Model, node: Node) -> str:
    if node["cell"] == "rnn_relu":
        raise Limit("this cell")
    return layers.recurred(out, node)


_SAME_NAME = ["abs", "neg", "floor", "ceil", "sqrt", "exp", "log", "erf", "sin", "cos", "tan", "asin", "acos", "atan"]
_SAME_NAME += ["sigmoid", "tanh"]
_COMPARISONS = {"le": "LessOrEqual", "gt": "Greater", "ge": "GreaterOrEqual"}

TABLE: dict[str, Callable[[Any, Node], str | Node]] = {
    **{op: layout.ROWS[op] for op in ("arange", "slice", "concat")},
    "input": _input,
    "dimension": _dimension,
    "constant": lambda out, node: out.constant(node["data"].reshape(node.shape or [1])),
    "reshape": _reshape,
    "transpose": _transpose,
    "pad": _pad,
    "expand": lambda out, node: out.add("Expand", node.inputs[0], node.shape),
    "take": lambda out, node: plain("Gather", out, node, axis=node["axis"]),
    "cast": _cast,
    **{op: partial(plain, op.capitalize()) for op in _SAME_NAME},
    **{op: partial(_binary, op.capitalize()) for op in ("add", "sub", "mul", "div", "pow")},
    "relu": partial(_of_floats, "Relu"),
    "hardswish": partial(plain, "HardSwish"),
    "leaky_relu": lambda out, node: plain("LeakyRelu", out, node, alpha=float(node["slope"])),
    "clip": lambda out, node: out.add("Clip", node.inputs[0], *torch.tensor([node["low"], node["high"]]).float()),
    "maximum": partial(_binary, "Max"),
    "minimum": partial(_binary, "Min"),
    **{op: partial(_compare, kind) for op, kind in _COMPARISONS.items()},
    "lt": partial(_compare, "Greater", order=-1),  # its Less is wrong for negative floats
    "eq": _equal,
    "ne": lambda out, node: out.add("Sub", torch.tensor(1), _equal(out, node)),
    "floor_divide": _floor_divide,
    "where": lambda out, node: out.add("Where", *(make.expand(x, node.shape) for x in node.inputs)),
    **{op: partial(_reduce, f"Reduce{op.removeprefix('a').capitalize()}") for op in make.REDUCTIONS},
    "softmax": _softmax,
    "cumsum": _cumsum,
    "normalize": _normalize,
    "linear": _linear,
    "matmul": _matmul,
    **dict.fromkeys(("conv", "conv_transpose"), _conv),
    "max_pool": partial(_pool, "MaxPool"),
    "avg_pool": partial(_pool, "AveragePool"),
    "resize": _resize,
    "recurrent": _recurrent,
    "quantize": lambda out, node: out.scales.rounded(out, node),
    "rough_round": partial(plain, "Round"),  # MNN rounds halves away from zero
    "integer rows": integer_rows,
    "top_k": lambda out, node: ordering.by_any_top_k(node),
    "any top_k": lambda out, node: out.several("TopK", 2, *node.inputs, node.shape[1:], axis=-1)[1],
    "scatter": _scatter,
    "grid_sample": _grid_sample,
}

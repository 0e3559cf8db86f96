"""The small op set as the Paddle ops that Paddle-Lite has x86 kernels for."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from unjit.converter.targets.paddle_lite.program import BOOL, FLOAT32, INT32, INT64, Program
from unjit.converter.targets.writer import cuts_of, image_of, with_kept_sizes, with_one_open
from unjit.passes.fitting.kernels import Kernels
from unjit.passes.ir.guards import decide, is_certain, require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import is_free
from unjit.passes.small import division, expansions, loops, make, moves, ordering, resampling, sampling
from unjit.passes.small.graph import Node

_MOST_AXES = 5
_SLICE: dict[str, Any] = {"decrease_axis": []}

KERNELS = Kernels(largest_integer=2**24, largest_angle=2**20)
# The ops that the default Android and iOS libraries have. The others are "extra" in Paddle-Lite's CMake lists.
BASIC_OPS = {"reshape2", "transpose2", "slice", "concat", "pad2d", "cast", "softmax", "reduce_mean", "fc", "matmul"}
BASIC_OPS |= {"conv2d", "conv2d_transpose", "pool2d", "nearest_interp", "bilinear_interp"}
BASIC_OPS |= {"relu", "leaky_relu", "sigmoid", "tanh", "fill_constant", "scale", "relu6", "depthwise_conv2d"}
BASIC_OPS |= {f"elementwise_{op}" for op in ("add", "sub", "mul", "div", "pow", "max", "min")}


def _plain(kind: str, attributes: dict[str, Any], program: Program, node: Node) -> str:
    return program.add(kind, {"X": node.inputs}, node.shape, attributes)


def _require_axes(node: Node) -> None:
    if node.rank > _MOST_AXES:
        raise Limit(f"more than {_MOST_AXES} axes")


# Layout


def _dimension(program: Program, node: Node) -> str:
    (x,), axis = node.inputs, node["axis"]
    shape = program.converted(program.add("shape", {"Input": x}, [x.rank], dtype=INT32), [x.rank], INT32, FLOAT32)
    return program.add("slice", {"Input": shape}, [1], {"axes": [0], "starts": [axis], "ends": [axis + 1], **_SLICE})


def _ones(program: Program, node: Node) -> str:
    attributes = {"shape": [1], "dtype": FLOAT32, "value": 1.0, "force_cpu": False}
    return program.add("fill_constant", {"ShapeTensor": program.integers(node.shape)}, node.shape, attributes)


def _reshape(program: Program, node: Node) -> str:
    """Paddle-Lite reuses a reshape's last output shape while the input shapes are unchanged.

    So each free size is passed in a tensor of that length.
    """
    shape, inputs = with_one_open(with_kept_sizes(node)), {"X": [program[node.inputs[0]]]}
    if is_free(shape):
        lengths = [size if is_free(size) else 1 for size in node.shape]
        rows = (make.expand(program.number(size), [length]) for size, length in zip(node.shape, lengths, strict=True))
        inputs["ShapeTensor"], shape = [program.converted(x, x.shape, FLOAT32, INT32) for x in rows], []
    return program.add("reshape2", inputs, node.shape, {"shape": shape or [1]}, slots=("Out", "XShape"))


def _transpose(program: Program, node: Node) -> str:
    if tuple(node["order"]) == (0, 2, 1, 3, 4):
        raise Limit("an order that the optimizer takes for a channel shuffle, whatever the reshapes around it do")
    _require_axes(node)
    return program.add("transpose2", {"X": node.inputs}, node.shape, {"axis": node["order"]}, slots=("Out", "XShape"))


def _slice(program: Program, node: Node) -> str:
    _require_axes(node)
    axes, starts, stops, steps = zip(*cuts_of(node), strict=True)
    if max(steps) > 1:
        raise Limit("a step")
    inputs, attributes = {"Input": program[node.inputs[0]]}, {"axes": axes, "starts": starts, "ends": stops, **_SLICE}
    if is_free(starts, stops):
        spans = [node["spans"][axis] for axis in axes]
        inputs["StartsTensor"] = program.integers([span.start for span in spans])
        inputs["EndsTensor"] = program.integers([span.stop for span in spans])
        attributes |= {"starts": [0] * len(axes), "ends": [1] * len(axes), "infer_flags": [-1] * len(axes)}
    return program.add("slice", inputs, node.shape, attributes)


def _pad(program: Program, node: Node) -> str | Node:
    """The default libraries have only pad2d. On ARM it cannot repeat an edge beyond the image's own size."""
    _require_axes(node)
    (x,), amounts, mode = node.inputs, node["amounts"], node["mode"]
    axes = moves.padded_axes(node)
    if mode == "circular" or is_free(amounts):
        raise Limit(f"this {mode} pad")
    if mode == "replicate" and not all(decide("lt", max(amounts[axis]), x.shape[axis]) for axis in axes):
        raise Limit(f"this {mode} pad")
    if node.rank == 4 and axes[0] >= 2:
        paddings = [*itertools.chain(*amounts[2:])]
        how = {
            "mode": "edge" if mode == "replicate" else mode,
            "pad_value": float(node["value"]),
            "data_format": "NCHW",
        }
        return _plain("pad2d", {"paddings": paddings, **how}, program, node)
    if len(axes) > 1:
        return moves.pad_in_turn(node)
    image = make.reshape(x, (1, *moves.around(x, axes[0]).shape))
    return make.reshape(make.pad_axis(image, 2, amounts[axes[0]], mode, node["value"]), node.shape)


def _take(program: Program, node: Node) -> str:
    x, indices = node.inputs
    require("le", x.shape[node["axis"]], KERNELS.largest_integer)
    inputs: dict[str, Any] = {"X": x, "Index": program.converted(indices, indices.shape, FLOAT32, INT32)}
    return program.add("gather", inputs, node.shape, {"axis": node["axis"]})


# Elementwise


def _cast(program: Program, node: Node) -> str | Node:
    (x,) = node.inputs
    if node.dtype.is_floating_point or not x.dtype.is_floating_point:
        return program[x]
    return make.add(make.unary("floor", make.unary("relu", x)), make.unary("ceil", make.binary("minimum", x, 0)))


def _scale(kind: str, program: Program, node: Node) -> str | None:
    """Use the `scale` op if one operand is a single number, which an elementwise kernel is slow to broadcast."""
    for (x, other), sign in ((node.inputs, -1), (node.inputs[::-1], 1)):
        if other.data is not None and other.data.numel() == 1 and other.data.isfinite().all() and x.data is None:
            number = float(other.data)
            scale, bias = {"add": (1.0, number), "mul": (number, -0.0), "sub": (-1.0 * sign, number * sign)}[kind]
            return program.add("scale", {"X": x}, node.shape, {"scale": scale, "bias": bias, "bias_after_scale": True})
    return None


def _clip(program: Program, node: Node) -> str:
    if (node["low"], node["high"]) != (0, 6):
        raise Limit("these bounds")
    return _plain("relu6", {"threshold": 6.0}, program, node)


def _silu(program: Program, node: Node) -> str:
    """The reshape stops the optimizer from fusing a swish, which is slow on x86 and not in the default libraries."""
    (x,) = node.inputs
    same = program.add(
        "reshape2", {"X": x}, node.shape, {"shape": [0] * node.rank or [1], "inplace": True}, slots=("Out", "XShape")
    )
    return program.add("elementwise_mul", {"X": same, "Y": make.unary("sigmoid", x)}, node.shape, {"axis": -1})


def _binary(kind: str, program: Program, node: Node) -> str | Node:
    if kind in ("add", "sub", "mul") and (scaled := _scale(kind, program, node)):
        return scaled
    if node.rank > _MOST_AXES:
        return expansions.fewer_axes(node, _MOST_AXES)
    if kind == "pow" and node.inputs[0].shape != node.shape:  # on ARM, the operands would change places
        return make.binary("pow", make.expand(node.inputs[0], node.shape), node.inputs[1])
    return program.add(f"elementwise_{kind}", {"X": node.inputs[0], "Y": node.inputs[1]}, node.shape, {"axis": -1})


def _tanh(program: Program, node: Node) -> str:
    """Clip the input, since the optimizer fuses tanh into a kernel that overflows. tanh(10) is 1 in float32."""
    return program.add("tanh", {"X": make.clip(node.inputs[0], -10, 10)}, node.shape)


def _compare(program: Program, node: Node) -> str | Node:
    """Paddle-Lite's equality tests have a tolerance, so all comparisons are built from `less_than`."""
    first, second = (make.expand(make.cast(x, torch.float32), node.shape) for x in node.inputs)
    if node.op == "lt":
        attributes = {"axis": -1, "force_cpu": False}
        less = program.add("less_than", {"X": first, "Y": second}, node.shape, attributes, dtype=BOOL)
        return program.converted(less, node.shape, BOOL, FLOAT32)
    below, above = (make.cast(make.binary("lt", *pair), torch.float32) for pair in ((first, second), (second, first)))
    unequal = make.add(below, above)
    return {"gt": above, "ge": make.sub(1, below), "le": make.sub(1, above), "ne": unequal, "eq": make.sub(1, unequal)}[
        node.op
    ]


# Along axes


def _reduce(kind: str, program: Program, node: Node) -> str | Node:
    (x,), axes = node.inputs, node["axes"]
    if kind == "mean" and x.rank == 4 and axes == (2, 3):
        return _plain("pool2d", {**_POOL, "pooling_type": "avg", "global_pooling": True}, program, node)
    if x.rank != 3 or axes != (1,):
        return expansions.reduce_in_turn(node)
    return _plain(f"reduce_{kind}", {"dim": axes, "keep_dim": True, "reduce_all": False}, program, node)


def _softmax(program: Program, node: Node) -> str | Node:
    """Along any axis but the last, Paddle-Lite's softmax overflows."""
    if node["axis"] < node.rank - 1:
        return expansions.along_the_last_axis(node)
    return _plain("softmax", {"axis": node["axis"]}, program, node)


def _cumsum(program: Program, node: Node) -> str:
    if not is_free(node.shape[node["axis"]]) and program.kinds <= BASIC_OPS:
        raise Limit("a fixed length, for which the default libraries do")
    return _plain(
        "cumsum", {"axis": node["axis"], "exclusive": False, "reverse": False, "flatten": False}, program, node
    )


def _any_top_k(program: Program, node: Node) -> str:
    attributes = {"k": node.shape[1], "axis": 1, "largest": True, "sorted": True}
    places = program.add("top_k_v2", {"X": node.inputs}, node.shape, attributes, slots=("Indices", "Out"), dtype=INT64)
    return program.converted(places, node.shape, INT64, FLOAT32)


def _grid_sample(program: Program, node: Node) -> str:
    x, grid = sampling.plain_operands(node)
    attributes = {"mode": "bilinear", "padding_mode": node["padding"], "align_corners": bool(node["align_corners"])}
    return program.add("grid_sampler", {"X": x, "Grid": grid}, node.shape, attributes, slots=("Output",))


def _normalize(program: Program, node: Node) -> str | Node:
    (x,), width, weight, bias = node.inputs, int(node.shape[-1]), node["weight"], node["bias"]
    if x.rank != 2:
        return make.reshape(make.normalize(make.reshape(x, (-1, width)), node["epsilon"], weight, bias), node.shape)
    weight, bias = (torch.ones(width), torch.zeros(width)) if weight is None else (weight, bias)
    inputs: dict[str, Any] = {"X": x, "Scale": weight, "Bias": bias}
    attributes = {"begin_norm_axis": 1, "epsilon": float(node["epsilon"])}
    return program.add("layer_norm", inputs, node.shape, attributes, slots=("Y", "Mean", "Variance"))


# Layers


def _linear(program: Program, node: Node) -> str | Node:
    (x,), weight, bias = node.inputs, node["weight"], node["bias"]
    if x.rank != 2:
        return make.reshape(make.linear(make.reshape(x, (-1, x.shape[-1])), weight, bias), node.shape)
    if program.holds(weight):  # for a recurrent layer
        return make.add(replace(node, op="matmul", inputs=(x, make.constant(weight)), attrs={"transposes": True}), bias)
    return program.add("fc", {"Input": x, "W": weight.T, "Bias": bias}, node.shape, {"in_num_col_dims": 1})


def _matmul(program: Program, node: Node) -> str | Node:
    if node.rank != 3 and not node.attrs:
        return make.reshape(make.matmul(*(make.reshape(x, (-1, *x.shape[-2:])) for x in node.inputs)), node.shape)
    attributes = {"transpose_X": False, "transpose_Y": node.attrs.get("transposes", False), "alpha": 1.0}
    product = program.add("matmul", {"X": node.inputs[0], "Y": node.inputs[1]}, node.shape, attributes)
    # The reshape keeps the optimizer from taking this and an addition behind it for a linear layer.
    return program.add("reshape2", {"X": product}, node.shape, {"shape": [0] * node.rank}, slots=("Out", "XShape"))


def _conv(program: Program, node: Node) -> str:
    x, weight, kind, amounts = image_of(node), node["weight"], "conv2d", node.attrs.get("padding", [(0, 0)] * 2)
    if node.op == "conv_transpose":
        if node["groups"] > 1:
            raise Limit("groups")
        weight, kind = weight.transpose(0, 1), "conv2d_transpose"
    elif node["groups"] == x.shape[1] == len(weight) > 1:
        kind = "depthwise_conv2d"
    attributes = {"strides": node["stride"], "dilations": node["dilation"], "groups": node["groups"]}
    attributes["paddings"] = [*itertools.chain(*amounts)]
    inputs = {"Input": x, "Filter": weight, "Bias": node["bias"]}
    return program.add(kind, inputs, node.shape, attributes, slots=("Output",))


_POOL = {"ksize": (1, 1), "strides": (1, 1), "paddings": (0, 0), "global_pooling": False}


def _pool(kind: str, program: Program, node: Node) -> str | Node:
    x = image_of(node)
    if any(map(any, node["padding"])):
        return make.pool(
            node.op, make.pad(x, node["padding"], value=KERNELS.lowest_pooled), node["kernel"], node["stride"]
        )
    return _plain(
        "pool2d", {**_POOL, "pooling_type": kind, "ksize": node["kernel"], "strides": node["stride"]}, program, node
    )


def _resize(program: Program, node: Node) -> str:
    if not resampling.is_plain(node):
        raise Limit("this interpolation")
    mode, inputs = "bilinear" if node["mode"] == "linear" else "nearest", {"X": program[node.inputs[0]]}
    attributes = {"interp_method": mode, "align_corners": bool(node["align_corners"]), "align_mode": 0}
    if is_free(node.shape[2:]):
        inputs["OutSize"] = program.integers(node.shape[2:])
    else:
        attributes |= {"out_h": node.shape[2], "out_w": node.shape[3]}
    return program.add(f"{mode}_interp", inputs, node.shape, attributes)


def _recurrent(program: Program, node: Node) -> Node:
    """On x86 the kernel does not give its last states."""
    (x, *state), cell = node.inputs, node["cell"]
    if cell == "rnn_relu" or x.shape[0] == 1:
        raise Limit("this cell")
    if cell == "rnn_tanh":
        return loops.as_gru(node)
    outputs = replace(node, op="recurrent outputs", shape=(x.shape[0], *node.shape[1:]))
    if cell == "gru":
        return outputs
    readers = (other for other in program.graph.nodes() if node in other.inputs)
    is_unread = all(each.op == "slice" and is_certain("le", each["spans"][0].stop, x.shape[0]) for each in readers)
    return make.concat([outputs, state[1] if is_unread else loops.last_cell(node, outputs)], 0)


def _recurrent_outputs(program: Program, node: Node) -> str:
    (x, *state), cell, (weight, own_weight, *biases) = node.inputs, node["cell"], node["parameters"]
    inputs: dict[str, Any] = {"Input": x, "PreState": state, "WeightList": [weight, own_weight, *biases]}
    attributes = {"mode": cell.upper(), "input_size": weight.size(1), "hidden_size": own_weight.size(1)}
    attributes |= {"num_layers": 1, "is_bidirec": False, "dropout_prob": 0.0, "seed": 0, "is_test": True}
    slots = ("Out", "DropoutState", "Reserve", *["State"] * len(state))
    return program.add("rnn", inputs, node.shape, attributes, slots=slots)


# Not abs, which the optimizer fuses into kernels that lack it.
_SAME_NAME = ("floor", "sqrt", "exp", "log", "erf", "sin", "cos", "relu", "sigmoid")
_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "div": "div", "pow": "pow", "maximum": "max", "minimum": "min"}

TABLE: dict[str, Callable[[Program, Node], str | Node]] = {
    "input": Program.feed,
    "constant": lambda program, node: program.constant(node["data"]),
    "dimension": _dimension,
    "ones": _ones,
    "reshape": _reshape,
    "transpose": _transpose,
    "slice": _slice,
    "pad": _pad,
    "concat": lambda program, node: _plain("concat", {"axis": node["axis"]}, program, node),
    "take": _take,
    "cast": _cast,
    **{op: partial(_plain, op, {}) for op in _SAME_NAME},
    "tanh": _tanh,
    "clip": _clip,
    "silu": _silu,
    "gelu": partial(_plain, "gelu", {"approximate": False}),
    "leaky_relu": lambda program, node: _plain("leaky_relu", {"alpha": float(node["slope"])}, program, node),
    **{op: partial(_binary, kind) for op, kind in _BINARY.items()},
    "floor_divide": lambda program, node: division.floor_divide_as_floats(node),
    **dict.fromkeys(make.COMPARISONS, _compare),
    "where": lambda program, node: expansions.where_as_floats(node),
    **{op: partial(_reduce, op.removeprefix("a")) for op in make.REDUCTIONS},
    "softmax": _softmax,
    "cumsum": _cumsum,
    "top_k": lambda program, node: ordering.by_any_top_k(node),
    "any top_k": _any_top_k,
    "grid_sample": _grid_sample,
    "normalize": _normalize,
    "linear": _linear,
    "matmul": _matmul,
    **dict.fromkeys(("conv", "conv_transpose"), _conv),
    "max_pool": partial(_pool, "max"),
    "avg_pool": partial(_pool, "avg"),
    "resize": _resize,
    "recurrent": _recurrent,
    "recurrent outputs": _recurrent_outputs,
}

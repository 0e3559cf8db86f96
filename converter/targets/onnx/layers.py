"""The rows for the layers of networks."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
import torch

from unjit.converter.targets.onnx import quantized
from unjit.converter.targets.onnx.arithmetic import SHORT, plain, reduced
from unjit.converter.targets.onnx.model import Input, Model, Row
from unjit.passes.fitting.demands import ELEMENTWISE, feeding
from unjit.passes.fitting.narrowing import narrowed
from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import is_free, product_of
from unjit.passes.small import make, resampling, windows
from unjit.passes.small.attention import attention_of
from unjit.passes.small.graph import Graph, Node, in_order
from unjit.passes.small.moves import MOVES
from unjit.passes.small.quantized import grid_of

_NEED_FINITE = {"max_pool", "resize", "recurrent", "quantize", "top_k", "Fourier transform"}
_NEED_FINITE |= {"grid_sample", "roi_align", "deformable convolution"}
_MAKE_NANS = ("log", "sqrt", "rsqrt", "pow", "asin", "acos")
# For each of ONNX's gates, which of torch's it is.
_CELLS = {"lstm": ("LSTM", [0, 3, 1, 2]), "gru": ("GRU", [1, 0, 2]), "rnn_tanh": ("RNN", [0]), "rnn_relu": ("RNN", [0])}
_CELL_SETTINGS: dict[str, dict[str, Any]] = {"gru": {"linear_before_reset": 1}, "rnn_relu": {"activations": ["Relu"]}}


def needing_finite(graph: Graph) -> set[Node]:
    """The nodes that feed a kernel which differs from torch's for an infinity or a NaN."""
    found = feeding(graph, _needs_finite)
    # Torch's own GELU of an infinity is NaN with some processors.
    return found | feeding(graph, lambda node: node.op == "gelu", ELEMENTWISE | MOVES)


def _needs_finite(node: Node) -> bool:
    is_spectrum = node.origin is not None and node.origin.op == "aten::stft"
    return node.op in _NEED_FINITE or node.attrs.get("how") in ("max", "min") or is_spectrum


def _may_not_be_finite(node: Node) -> bool:
    if node.data is not None:
        return node.dtype.is_floating_point and not node.data.isfinite().all()
    is_filled = node.op == "pad" and not np.isfinite(node["value"])
    return is_filled or node.op in _MAKE_NANS or (node.op == "div" and node.inputs[1].data is None)


def _require_float32(node: Node) -> None:
    if node.dtype != torch.float32:
        raise Limit(str(node.dtype).removeprefix("torch."))


def geometry(node: Node) -> dict[str, Any]:
    names = {"kernel": "kernel_shape", "stride": "strides", "dilation": "dilations", "groups": "group"}
    attributes = {theirs: node[ours] for ours, theirs in names.items() if ours in node.attrs}
    if "weight" in node.attrs:
        attributes["kernel_shape"] = tuple(node["weight"].shape[2:])
    padding = node.attrs.get("padding", [(0, 0)] * (node.rank - 2))
    return attributes | {"pads": [pair[side] for side in (0, 1) for pair in padding]}


def kernel_of(node: Node) -> tuple[str, torch.Tensor]:
    if node.op == "conv":
        return "Conv", node["weight"]
    return "ConvTranspose", node["weight"].unflatten(0, (node["groups"], -1)).transpose(1, 2).flatten(0, 1)


def _convolved(out: Model, node: Node) -> str:
    kind, weight = kernel_of(node)
    return out.add(kind, node.inputs[0], *quantized.operands(out, node, weight, int(kind != "Conv")), **geometry(node))


def _max_pool(out: Model, node: Node) -> str | Node:
    """The kernel skips NaN and starts from the lowest finite number. `needing_finite` keeps such values from coming in,
    so it serves unless the graph itself can make them.
    """
    is_wide = any(max(pair) >= taps for pair, taps in zip(node["padding"], node["kernel"], strict=True))
    if is_wide or any(map(_may_not_be_finite, in_order(node.inputs))):
        return windows.max_of_taps(node, -np.inf)
    return plain("MaxPool", out, node, **geometry(node))


def _avg_pool(out: Model, node: Node) -> str:
    return plain("AveragePool", out, node, **geometry(node))


def in_float32(row: Row, out: Model, node: Node) -> str | Node:
    """onnxruntime has these layers in no other dtype."""
    if node.dtype == torch.float64:
        out.narrows = True
        return make.cast(narrowed(node), node.dtype)
    _require_float32(node)
    return row(out, node)


def _normalize(out: Model, node: Node) -> str | Node:
    """Centre long rows first: the kernels' error in the mean of a nearly flat row can exceed the row's variation."""
    (x,), weight, epsilon, axes = node.inputs, node["weight"], float(node["epsilon"]), (node.rank - 1,)
    _require_float32(node)
    if weight is not None and len(weight) <= SHORT:
        if out.opset >= 17:
            return out.add("LayerNormalization", x, weight, node["bias"], axis=-1, epsilon=epsilon)
        centered = out.add("Sub", x, reduced("ReduceMean", out, x, axes))  # the form that runtimes fuse
        variance = reduced("ReduceMean", out, out.add("Pow", centered, torch.tensor(2.0)), axes)
        result = out.add("Div", centered, out.add("Sqrt", out.add("Add", variance, torch.tensor(epsilon))))
        return out.add("Add", out.add("Mul", result, weight), out.weight(node["bias"], "bias"))
    rows = make.reshape(x, (product_of(x.shape[:-1]), 1, x.shape[-1]))
    rows = make.reshape(make.like("normalize rows", rows, rows.shape, epsilon=epsilon), x.shape)
    return rows if weight is None else make.add(make.mul(rows, weight), node["bias"])


def _normalize_rows(out: Model, node: Node) -> str:
    centered = out.add("Sub", *node.inputs, plain("GlobalAveragePool", out, node))
    return out.add("InstanceNormalization", centered, torch.ones(1), torch.zeros(1), epsilon=node["epsilon"])


def _linear(out: Model, node: Node) -> str | Node:
    (x,), weight, bias, found = node.inputs, node["weight"], node["bias"], out.graph.weights8.of(node["weight"])
    if found and found.is_dynamic:
        product = quantized.dynamic_product(out, node, found)
    elif x.rank == 2:
        return out.add("Gemm", x, *quantized.operands(out, node, weight, 0), transB=1)
    elif found and (grid := grid_of(x)):  # only Gemm adds its bias before it rounds
        return make.reshape(
            make.linear(make.quantize(make.reshape(x, (-1, x.shape[-1])), grid), weight, bias), node.shape
        )
    else:
        product = out.add("MatMul", x, quantized.operands(out, node, weight.T, 1)[0])
    return out.add("Add", product, out.weight(bias, "bias")) if bias.any() else product


def _matmul(out: Model, node: Node) -> str:
    """ONNX's Attention gives zeros for a fully masked row, so it is used only where no row can be fully masked."""
    found = attention_of(node, out.uses) if out.opset >= 23 and node.dtype == torch.float32 else None
    if found and (found.mask is None or node.inputs[0].attrs.get("is_alive")):
        return out.add("Attention", *filter(None, found), scale=1.0)
    return plain("MatMul", out, node)


def resized(out: Model, node: Node, **attributes: Any) -> str:
    """Add the Resize that gives the node's sizes."""
    (x,), factors = node.inputs, make.whole_factors(node)
    nothing: Input = "" if out.opset >= 13 else torch.empty(0)
    if node["mode"].startswith("nearest"):
        attributes |= {"mode": "nearest", "coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
    else:
        how = "align_corners" if node["align_corners"] else "half_pixel"
        attributes |= {"mode": node["mode"].split()[-1], "coordinate_transformation_mode": how}
    if not factors and not any(node["scales"]):
        return out.add("Resize", x, nothing, nothing, node.shape, **attributes)
    # Torch samples by the scales, as ONNX does, but finds the new size in float64. No row may be missing.
    exact = np.array([1, 1, *(factors or node["scales"])], np.float64)
    near = exact.astype(np.float32)
    above = np.where(near < exact, np.nextafter(near, np.float32(np.inf)), near)
    result = out.add("Resize", x, nothing, torch.from_numpy(above), **attributes)
    return result if factors else out.add("Slice", result, [0] * (node.rank - 2), node.shape[2:], range(2, node.rank))


def _resize(out: Model, node: Node) -> str | Node:
    """onnxruntime divides by a factor where torch multiplies by its inverse, so now and then it takes another row."""
    mode, factors = node["mode"], make.whole_factors(node)
    if "nearest" in mode:
        is_exact = factors and all(factor.bit_count() == 1 for factor in factors) and node.dtype == torch.float32
        return resized(out, node) if is_exact else resampling.by_places(node)
    if node.dtype != torch.float32:
        return in_float32(_resize, out, node)
    if any(node["scales"]) and not all(node["scales"]):
        raise Limit("a scale factor for only some axes", node.shape)
    if "antialiased" not in mode:
        return resized(out, node)
    if not is_free(node.shape[2:], node.inputs[0].shape[2:]):
        raise Limit("antialiasing")
    out.needs(18)
    require("ge", node.shape[-1], 2)  # torch's kernel skips an image that is one wide
    return resized(out, node, antialias=1, exclude_outside=1, cubic_coeff_a=-0.5)


def recurred(out: Model, node: Node) -> str:
    (kind, order), size = _CELLS[node["cell"]], node.shape[2]
    weight, own_weight, *biases = (x.unflatten(0, (-1, size))[order].flatten(0, 1)[None] for x in node["parameters"])
    settings = _CELL_SETTINGS.get(node["cell"], {})
    x, *state = node.inputs
    outputs, _, *cells = out.several(
        kind, 1 + len(state), x, weight, own_weight, torch.cat(biases, 1), "", *state, hidden_size=size, **settings
    )
    outputs = out.add("Squeeze", outputs, [1]) if out.opset >= 13 else out.add("Squeeze", outputs, axes=[1])
    return out.add("Concat", outputs, *cells, axis=0) if cells else outputs


ROWS: dict[str, Row] = {
    "linear": _linear,
    "matmul": _matmul,
    "normalize": _normalize,
    "normalize rows": _normalize_rows,
    **dict.fromkeys(("conv", "conv_transpose"), partial(in_float32, _convolved)),
    "max_pool": _max_pool,
    "avg_pool": partial(in_float32, _avg_pool),
    "resize": _resize,
    "recurrent": partial(in_float32, recurred),
}

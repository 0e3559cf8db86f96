"""Change an ONNX model in memory so that it can serve as a reference. check.py has this too, and imports onnx late."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from unjit.converter.sources.noise import noise_table
from unjit.converter.sources.onnx.structure import graphs_of, nodes_of

RANDOM = {f"Random{kind}{like}" for kind in ("Normal", "Uniform") for like in ("", "Like")} | {
    "Bernoulli",
    "Multinomial",
}
_FLOAT, _UINT8, _INT8, _INT32 = 1, 2, 3, 6  # ONNX's numbers for the types
# For each integer product: which inputs are the activation's zero point, the weight, and the weight's zero point.
_PRODUCTS = {"MatMulInteger": (2, 1, 3), "MatMulIntegerToFloat": (4, 1, 5), "DynamicQuantizeMatMul": (9, 1, 3)}
_PRODUCTS |= {"QAttention": (6, 1, 7), "QGemm": (2, 3, 5), "QLinearMatMul": (2, 3, 5), "QLinearConv": (2, 3, 5)}


class _Nodes:
    """The nodes that stand for one."""

    def __init__(self, stem: str) -> None:
        self.made: list[Any] = []
        self._names = (f"{stem}/unjit_{number}" for number in itertools.count())

    def __call__(self, kind: str, *inputs: str | Tensor, **attributes: Any) -> str:
        from onnx import helper, numpy_helper

        given = [
            x if isinstance(x, str) else self("Constant", value=numpy_helper.from_array(x.numpy())) for x in inputs
        ]
        self.made.append(helper.make_node(kind, given, [name := next(self._names)], **attributes))
        return name


def _rewrite(model: Any, change: Callable[[Any, _Nodes], bool]) -> bool:
    """`change` adds the nodes that go before a node, and returns whether the node itself stays."""
    is_changed = False
    for body in (*graphs_of(model), *model.functions):
        for at, node in reversed(list(enumerate(body.node))):
            new = _Nodes(next(filter(None, node.output), ""))
            if not change(node, new):
                new.made[-1].output[0] = node.output[0]
                del body.node[at]
            for each in reversed(new.made):
                body.node.insert(at, each)
            is_changed |= bool(new.made)
    return is_changed


def fix_noise(model: Any) -> bool:
    """Make each random op read from a table, as `FixedNoise` does in torch.

    Returns whether the model has such an op.
    """
    if not any(node.op_type in RANDOM for node in nodes_of(model)):
        return False
    types: dict[str, int] | None = None
    if not any(not each.domain and each.version >= 15 for each in model.opset_import):  # which has CastLike
        from onnx import shape_inference

        graphs = graphs_of(shape_inference.infer_shapes(model))
        infos = (info for graph in graphs for info in (*graph.input, *graph.value_info, *graph.output))
        types = {info.name: info.type.tensor_type.elem_type for info in infos}
    return _rewrite(model, functools.partial(_without_draw, types))


def _without_draw(types: dict[str, int] | None, node: Any, new: _Nodes) -> bool:
    from onnx import helper

    if node.op_type not in RANDOM:
        return True
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    x, kind = next(iter(node.input), ""), "normal" if "Normal" in node.op_type else "uniform"
    shape = new("Shape", x) if x else torch.tensor(given["shape"], dtype=torch.int64)
    if node.op_type == "Multinomial":
        shape = new(
            "Concat", new("Gather", shape, torch.tensor([0])), torch.tensor([given.get("sample_size", 1), 1]), axis=0
        )
    ones = new("ConstantOfShape", shape, value=helper.make_tensor("", _FLOAT, [1], [1]))
    places, length = new("NonZero", new("Reshape", ones, torch.tensor([-1]))), torch.tensor(len(noise_table(kind)))
    places = new("Sub", places, new("Mul", new("Div", places, length), length))
    drawn = new("Reshape", new("Gather", noise_table(kind), places), shape)
    if node.op_type == "Multinomial":
        bounds = new("CumSum", new("Softmax", new("Cast", x, to=_FLOAT), axis=-1), torch.tensor(1))
        below = new("Less", new("Reshape", bounds, torch.tensor([0, 1, -1])), drawn)
        drawn = new("Reshape", new("Einsum", new("Cast", below, to=_FLOAT), equation="abc->ab"), torch.tensor([0, -1]))
        given.setdefault("dtype", _INT32)
    elif node.op_type == "Bernoulli":
        drawn = new("Less", drawn, new("Cast", x, to=_FLOAT))
    else:
        offset = given.get("mean", given.get("low", 0.0))
        scale = given.get("scale", 1.0) if kind == "normal" else given.get("high", 1.0) - offset
        drawn = new("Add", new("Mul", drawn, torch.tensor(scale)), torch.tensor(offset))
    if "dtype" in given or not x:
        new("Cast", drawn, to=given.get("dtype", _FLOAT))
    elif types is None:
        new("CastLike", drawn, x)
    else:
        new("Cast", drawn, to=types.get(x) or _FLOAT)
    return False


def make_precise(model: Any) -> bool:
    """Keep onnxruntime from its two shortcuts that change results. Returns whether the model has either.

    onnxruntime quantizes the input of a MatMulNBits whose `accuracy_level` allows it. Without VNNI, its sums of uint8
    times int8 saturate.
    """
    types = {tensor.name: tensor.data_type for graph in graphs_of(model) for tensor in graph.initializer}
    levels = [a for node in nodes_of(model) for a in node.attribute if a.name == "accuracy_level" and a.i]
    for level in levels:
        level.i = 0

    def unsigned(node: Any, new: _Nodes) -> bool:
        if node.op_type in _PRODUCTS:
            own, weight, zero = _PRODUCTS[node.op_type]
            given = dict(enumerate(node.input))
            if types.get(given[weight]) == _INT8 and types.get(given.get(own, "")) != _INT8:
                node.input.extend([""] * (zero + 1 - len(node.input)))
                for at in (weight, zero):
                    wide = new("Cast", node.input[at] or torch.tensor(0), to=_INT32)
                    node.input[at] = new("Cast", new("Add", wide, torch.tensor(128, dtype=torch.int32)), to=_UINT8)
        return True

    return (any(node.op_type in _PRODUCTS for node in nodes_of(model)) and _rewrite(model, unsigned)) or bool(levels)


_ROUNDING = "Cast Ceil Floor Round Sign ArgMax ArgMin TopK Less LessOrEqual Greater GreaterOrEqual Equal"
_AMPLIFYING = "Log Sqrt Reciprocal Div Pow Sub Exp Sin Cos Softmax"
STAGES = ("roundings", "layers")  # how many inner values are shown: the second has those of the first too


def show_inner_values(model: Any, stage: str) -> None:
    """Add as outputs the intermediate values at which a rounding difference can be amplified."""
    kinds = {*_ROUNDING.split(), *_AMPLIFYING.split() * (stage == "layers")}
    made = {name for node in model.graph.node if node.op_type != "Constant" for name in node.output}
    shown: list[str] = []
    for node in model.graph.node:
        if (
            node.op_type in kinds
            or "Quantize" in node.op_type
            or (stage == "layers" and "Normalization" in node.op_type)
        ):
            shown += node.input
        if node.op_type.startswith(("QLinear", "QGemm", "QuantizeLinear", "DynamicQuantizeLSTM")):
            shown += node.output[:1]
    for name in dict.fromkeys(shown):
        if name and name in made:
            model.graph.node.add(op_type="Identity", input=[name], output=[twin := f"{name}/unjit_shown"])
            model.graph.output.add(name=twin)

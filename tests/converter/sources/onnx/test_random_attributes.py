"""Ops with many attributes, drawn at random, against onnxruntime."""

import random

import onnx
import pytest
import torch

from unjit.converter.errors import UnsupportedError
from unjit.converter.sources.onnx.program import read_program
from unjit.converter.sources.onnx.running import OnnxModel
from unjit.converter.verify.comparison import Comparison, Tolerance
from unjit.passes.analysis import interpreter
from unjit.passes.analysis.effects import Effects

DRAWS = 40


def numbers(draw, count, *choices):
    return [draw.choice(choices) for _ in range(count)]


def window(draw, rank, dilations=(1, 1, 2)):
    kernel = numbers(draw, rank, 1, 2, 3, 4)
    attributes = {"kernel_shape": kernel, "strides": numbers(draw, rank, 1, 2, 3)}
    if draw.random() < 0.3:
        attributes["strides"] = list(map(min, kernel, attributes["strides"]))  # or onnxruntime pads by less than none
        return attributes | {"auto_pad": draw.choice(["VALID", "SAME_UPPER", "SAME_LOWER"])}
    pads = [draw.randrange(size) for size in kernel * 2]
    pads = pads[:rank] * 2 if draw.random() < 0.5 else pads
    return attributes | {"pads": pads, "dilations": numbers(draw, rank, *dilations)}


def pool(draw, rank):
    attributes = window(draw, rank)
    attributes |= {"ceil_mode": draw.randrange(2)} if "pads" in attributes else {}
    if draw.random() < 0.5:
        return "MaxPool", attributes, []
    return "AveragePool", attributes | {"count_include_pad": draw.randrange(2)}, []


def convolution(draw, rank):
    attributes, op = window(draw, rank), draw.choice(["Conv", "ConvTranspose"])
    if op == "ConvTranspose" and "pads" in attributes:
        attributes["output_padding"] = [draw.randrange(stride) for stride in attributes["strides"]]
    return op, attributes, [torch.randn(2, 2, *attributes["kernel_shape"]), torch.randn(2)]


def resize(draw, rank):
    attributes = {
        "mode": draw.choice(["nearest", "linear", "cubic"][: 2 + (rank == 2)]),
        "coordinate_transformation_mode": draw.choice(
            ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric"]
        ),
        "nearest_mode": draw.choice(["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]),
    }
    if draw.random() < 0.5:
        return "Resize", attributes, [None, torch.tensor([1.0, 1.0, *numbers(draw, rank, 0.5, 0.7, 1, 1.5, 2, 3)])]
    return "Resize", attributes, [None, None, torch.tensor([1, 2, *numbers(draw, rank, 1, 4, 8, 13, 20)])]


def pad(draw, rank):
    mode = draw.choice(["constant", "reflect", "edge", "wrap"])
    pads = [amount for _ in range(2) for amount in (0, draw.choice([0, 0, 1]), *numbers(draw, rank, -1, 0, 0, 2, 3))]
    return "Pad", {"mode": mode}, [torch.tensor(pads)]


def model_of(op, attributes, stored, shape):
    helper = onnx.helper
    names = ["" if tensor is None else f"stored_{index}" for index, tensor in enumerate(stored)]
    graph = helper.make_graph(
        [helper.make_node(op, ["x", *names], ["y"], **attributes)],
        "graph",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, shape)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, None)],
        [
            onnx.numpy_helper.from_array(tensor.numpy(), name)
            for tensor, name in zip(stored, names, strict=True)
            if name
        ],
    )
    return helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 22)])


@pytest.mark.parametrize("node", [pool, convolution, resize, pad])
def test_it_agrees_or_is_refused(node, tmp_path):
    compared, faults = 0, []
    for seed in range(DRAWS):
        draw = random.Random(seed)
        rank = draw.choice([1, 2, 2, 3])
        x, made = torch.randn(1, 2, *numbers(draw, rank, 7, 8, 9, 11)), node(draw, rank)
        model = model_of(*made, draw.choice([x.shape, [1, 2, *[None] * rank]]))
        onnx.save(model, tmp_path / "model.onnx")
        try:
            program = read_program(model)
        except UnsupportedError:
            continue
        (got,) = interpreter.run(program.root.methods["forward"], (x,), Effects(program))
        expected = OnnxModel(tmp_path / "model.onnx")(x)
        faults += Comparison(Tolerance()).compare(got, expected, f"{made[:2]} on {x.shape}").differences
        compared += 1
    assert not faults and compared > 0.9 * DRAWS

"""How many of a file's convolutions and linear layers multiply integers, by each runtime's own account."""

import json
from pathlib import Path

import numpy as np

from unjit.converter.targets import mnn


def integer_layers(target, folder):
    """That number, and the number of the others."""
    kinds = globals()[f"_in_{target}"](folder)
    return sum(kinds), len(kinds) - sum(kinds)


def _in_onnx(folder):
    import onnx
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(folder.parent / "optimized.onnx"), 3
    onnxruntime.InferenceSession(folder / "model.onnx", options)
    kinds = [node.op_type for node in onnx.load(options.optimized_model_filepath).graph.node]
    layers = [kind for kind in kinds if any(word in kind for word in ("Conv", "Gemm", "MatMul"))]
    return [kind.startswith(("Q", "DynamicQuantize", "MatMulInteger")) for kind in layers]


def _in_ncnn(folder):
    rows = [line.split() for line in (folder / "model.ncnn.param").read_text().splitlines()[2:]]
    layers = [row for row in rows if row[0].startswith(("Convolution", "InnerProduct", "Gemm"))]
    return [("18=2" if row[0] == "Gemm" else "8=1") in row for row in layers]


def _in_mnn(folder):
    script, dump = folder.parent / "dump.py", folder.parent / "model.json"
    script.write_text("import sys, _tools; _tools.mnnconvert(sys.argv)")
    mnn.RUNTIME.call(Path(script), "-f", "MNN", "--modelFile", folder / "model.mnn", "--JsonFile", dump)
    ops = json.loads(dump.read_text())["oplists"]
    return ["quanParameter" in op["main"] for op in ops if op["type"].startswith("Convolution")]


def _in_litert(folder):
    from ai_edge_litert.interpreter import Interpreter

    ops = Interpreter(str(folder / "model.tflite"))._get_ops_details()
    layers = [op for op in ops if op["op_name"] in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")]
    return [op["operand_types"][1] == np.int8 for op in layers]

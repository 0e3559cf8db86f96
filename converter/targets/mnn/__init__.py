"""MNN, through its native converter. The converter gets an ONNX file with only the cases that MNN gets right."""

import json
from dataclasses import replace
from pathlib import Path

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets.interface import RuntimeFailure, Target, Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.lowered import Lowered
from unjit.converter.targets.mnn.app import LINES
from unjit.converter.targets.mnn.table import KERNELS, OPSET, TABLE, Dialect, declared, held_dtype, input_shape
from unjit.converter.targets.onnx import file
from unjit.converter.targets.running.runtime import ChildRuntime, last_words
from unjit.passes.quantizing.layers import Style

RUNTIME = ChildRuntime("MNN", "mnn", Path(__file__).with_name("start.py"), "run_mnn.py")
_STYLE = Style("results", layers=("conv", "linear"))


def walk(job: Job) -> None:
    lowered = Lowered(job, KERNELS, _STYLE)
    Dialect(TABLE, lowered.graph, lowered.input_names, lowered.output_names, opset=OPSET).write()


def write(job: Job, folder: Path) -> Written:
    lowered, half = Lowered(job, KERNELS, _STYLE), job.precision == "fp16"
    graph, source, result = lowered.graph, folder / "model.onnx", folder / "model.mnn"
    model = Dialect(TABLE, graph, lowered.input_names, lowered.output_names, opset=OPSET, half=half)
    # Unlike an Identity, a Reshape is not optimised away along with the output's name.
    results = [
        model.several("Reshape", 1, x, model.add("Shape", x), name=f"/{name}/Reshape")[0]
        for x, name in zip(model.write(), lowered.output_names, strict=True)
    ]
    written = lowered.written(
        [
            (input_shape(node), node.dtype if node in lowered.images else held_dtype(node.dtype))
            for node in graph.inputs
        ],
        [(node.shape or [1], held_dtype(node.dtype)) for node in graph.outputs],
    )
    if sum(data.nbytes for data in model.constants.values()) > file.EMBEDDED_BYTES:
        raise UnsupportedError("the weights take more than the 2 GB of a flatbuffer")
    file.save(model, results, list(map(declared, written.inputs)), written.all_outputs, source)
    options = ["--modelFile", source, "--MNNModel", result, *["--fp16"] * half]
    if scales := model.scales.as_json():
        (folder / "scales.json").write_text(json.dumps(scales))
        options = ["--modelFile", source, "--MNNModel", result, "--compressionParamsFile", folder / "scales.json"]
    printed = RUNTIME.call(Path(__file__).with_name("convert.py"), *options)
    if not result.exists():  # the converter reports success regardless
        raise RuntimeFailure(f"MNN's converter failed: {last_words(printed)}")
    if model.scales.has_dynamic:
        written.notes.append("some of its layers multiply integers only if the app sets the memory mode to low")
        written.settings["low_memory"] = True
    source.unlink()
    (folder / "scales.json").unlink(missing_ok=True)
    return written


_DUTY = "switch Winograd off, with the hint WINOGRAD_MEMORY_LEVEL at 0, and set the precision to high"
TARGET = Target(write, RUNTIME, LINES, walk, with_defaults=(replace(RUNTIME, options=("defaults",)), _DUTY))

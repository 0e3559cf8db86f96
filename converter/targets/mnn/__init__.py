"""MNN, through its native converter. It is given ONNX that holds only the cases that it gets right."""

from dataclasses import replace
from pathlib import Path

from unjit.converter.targets.interface import RuntimeFailure, Target, Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.lowered import Lowered
from unjit.converter.targets.lowering.writer import held_as
from unjit.converter.targets.mnn.table import KERNELS, Onnx, held_dtype
from unjit.converter.targets.running.runtime import ChildRuntime, last_words

RUNTIME = ChildRuntime("MNN", "mnn", Path(__file__).with_name("start.py"), "run_mnn.py")


def write(job: Job, folder: Path) -> Written:
    model = Lowered(job, KERNELS)
    graph, source, result = model.graph, folder / "model.onnx", folder / "model.mnn"
    half = job.precision == "fp16"
    names = ([port.name for port in ports] for ports in (model.inputs, model.outputs))
    source.write_bytes(Onnx(half=half).model(graph, *names).SerializeToString())
    options = ["--fp16"] if half else []
    printed = RUNTIME.call(
        Path(__file__).with_name("convert.py"), "--modelFile", source, "--MNNModel", result, *options
    )
    if not result.exists():  # the converter reports success regardless
        raise RuntimeFailure(f"MNN's converter failed: {last_words(printed)}")
    source.unlink()
    inputs, outputs = (
        [held_as(port, node.shape or [1], held_dtype(node.dtype)) for port, node in zip(ports, nodes, strict=True)]
        for ports, nodes in zip((model.inputs, model.outputs), (graph.inputs, graph.outputs), strict=True)
    )
    for index, node in enumerate(graph.outputs):
        if node.op == "pad_by":
            port = outputs[index]
            port.example, port.shape = list(node.shape), [f"{port.name}_{axis}" for axis in range(node.rank)]
    return Written(inputs, outputs)


_DUTY = "switch Winograd off, with the hint WINOGRAD_MEMORY_LEVEL at 0, and set the precision to high"
TARGET = Target(write, RUNTIME, with_defaults=(replace(RUNTIME, options=("defaults",)), _DUTY))

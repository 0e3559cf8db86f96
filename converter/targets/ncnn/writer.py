"""Write model.ncnn.param and model.ncnn.bin, with blobs named in0, out0 and so on."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from pathlib import Path

import torch

from converter.targets.interface import Written
from converter.targets.job import Job
from converter.targets.lowering.graph import Graph
from converter.targets.lowering.writer import float_integer_notes, held_as
from converter.targets.ncnn.files import Layer, param_text
from converter.targets.ncnn.net import Blob, Net, mat_shape, spare_axes
from converter.targets.ncnn.table import TABLE
from converter.targets.results import Port


def write(job: Job, folder: Path) -> Written:
    layers, inputs, outputs = _layers(job.graph, half=job.precision == "fp16")
    (folder / "model.ncnn.param").write_text(param_text(layers))
    with (folder / "model.ncnn.bin").open("wb") as file:
        file.writelines(part for layer in layers for part in layer.weights)
    ports = job.ports()
    notes = float_integer_notes(job.graph)
    return Written(list(map(_port, ports[0], inputs)), list(map(_port, ports[1], outputs)), notes)


def _layers(graph: Graph, *, half: bool) -> tuple[list[Layer], list[Blob], list[Blob]]:
    net = Net(TABLE, graph, half=half)
    net.write(graph)
    inputs = [net[node] for node in graph.inputs]
    outputs = [net.floats(node, mat_shape(node.shape)) for node in graph.outputs]
    # An output needs a blob of its own.
    uses = Counter(
        [*(blob.name for blob in inputs + outputs), *(name for layer in net.layers for name in layer.inputs)]
    )
    outputs = [blob if uses[blob.name] == 1 else net.add("Noop", [blob], blob.shape) for blob in outputs]
    names = {
        blob.name: f"{kind}{n}" for kind, blobs in (("in", inputs), ("out", outputs)) for n, blob in enumerate(blobs)
    }
    for layer in net.layers:
        layer.inputs, layer.outputs = ([names.get(name, name) for name in own] for own in (layer.inputs, layer.outputs))
    inputs, outputs = ([blob._replace(name=names[blob.name]) for blob in blobs] for blobs in (inputs, outputs))
    return net.layers, inputs, outputs


def _port(port: Port, blob: Blob) -> Port:
    port = replace(port, name=blob.name, batch_axis=0 if spare_axes(tuple(map(int, port.shape))) else None)
    return held_as(port, blob.shape, torch.int32 if blob.is_int32 else torch.float32)

"""Write model.ncnn.param and model.ncnn.bin, with blobs named in0, out0 and so on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from converter.targets.interface import Written
from converter.targets.job import Job
from converter.targets.lowering.graph import Graph
from converter.targets.lowering.writer import float_integer_notes, held_as
from converter.targets.ncnn.files import Layer, param_text
from converter.targets.ncnn.free_sizes import merged
from converter.targets.ncnn.net import Blob, Net, mat_shape, spare_axes
from converter.targets.ncnn.table import TABLE
from converter.targets.results import Port
from converter.verify.standalone import describe


def write(job: Job, folder: Path, *, free_sizes: bool = False) -> Written:
    """With `free_sizes`, the files are made to serve the sizes of all the recorded calls, if the layers allow it."""
    half = job.precision == "fp16"
    layers, inputs, outputs = _layers(job.graph, half=half)
    ports = job.ports()
    notes = float_integer_notes(job.graph)
    written = Written(list(map(_port, ports[0], inputs)), list(map(_port, ports[1], outputs)), notes)
    samples = {describe(sample.inputs): sample for sample in job.samples}
    if free_sizes and len(samples) > 1:
        others = [_layers(job.graph_at(sample), half=half)[0] for sample in list(samples.values())[1:]]
        free_inputs = list(map(_freed, written.inputs, zip(*(sample.inputs for sample in job.samples), strict=True)))
        free_outputs = list(map(_freed, written.outputs, zip(*(sample.outputs for sample in job.samples), strict=True)))
        free_ports = [port for port in (*free_inputs, *free_outputs) if port.example]
        if (shared := merged([layers, *others])) and not any(port.runtime_shape for port in free_ports):
            layers, written.inputs, written.outputs = shared, free_inputs, free_outputs
            notes.append("it takes other sizes too, and is known to be right only at those that were verified")
        else:
            notes.append("it takes only the first size, since its layers depend on it")
    (folder / "model.ncnn.param").write_text(param_text(layers))
    with (folder / "model.ncnn.bin").open("wb") as file:
        file.writelines(part for layer in layers for part in layer.weights)
    return written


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


def _freed(port: Port, tensors: Sequence[Tensor]) -> Port:
    """Its `runtime_shape` is left only where the Mat is not simply the tensor without its batch axis."""
    by_axis = enumerate(zip(*(tensor.shape for tensor in tensors), strict=True))
    shape: list[int | str] = [sizes[0] if len(set(sizes)) == 1 else f"{port.name}_{axis}" for axis, sizes in by_axis]
    if shape == port.shape:
        return port
    is_plain = port.batch_axis == 0 and shape[0] == 1 and port.runtime_shape == port.shape[1:]
    return replace(
        port, shape=shape, example=list(tensors[0].shape), runtime_shape=None if is_plain else port.runtime_shape
    )

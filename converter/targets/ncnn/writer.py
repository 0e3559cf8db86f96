"""Write model.ncnn.param and model.ncnn.bin, with blobs named in0, out0 and so on."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

import torch

from unjit.converter.targets.interface import Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.lowered import Lowered
from unjit.converter.targets.lowering.float16 import tame_nodes
from unjit.converter.targets.lowering.graph import Graph, Node
from unjit.converter.targets.lowering.writer import held_as
from unjit.converter.targets.ncnn.files import Layer, Precision, param_text
from unjit.converter.targets.ncnn.net import Blob, Net, mat_shape, spare_axes
from unjit.converter.targets.ncnn.table import KERNELS, TABLE
from unjit.converter.targets.results import Port


def write(job: Job, folder: Path) -> Written:
    """ncnn computes in float16 wherever a layer does not forbid it. At fp32 every layer does."""
    model, half = Lowered(job, KERNELS), job.precision == "fp16"
    layers, inputs, outputs = _layers(model.graph, half=half)
    written = Written(list(map(_port, model.inputs, inputs)), list(map(_port, model.outputs, outputs)))
    written.duties.append("feed exactly these sizes, which ncnn does not check")
    if half:
        tame = tame_nodes(model.graph, model.examples)
        for precision in (Precision.HALF, Precision.HALF_STORAGE):
            sums = precision is Precision.HALF
            defaults = model.in_float16("on ARM and Vulkan", tame.__contains__, sums=sums)
            if defaults and defaults.error <= defaults.tolerance / (2 if sums else 1):  # that of sums is an estimate
                written.defaults = defaults
                _allow(precision, layers, tame)
                break
        else:
            written.notes.append("float16 activations would give other results, so every layer is marked as float32")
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


def _allow(precision: Precision, layers: list[Layer], tame: Collection[Node]) -> None:
    """Several nodes may share a reshape or a constant, so those go by their readers too."""
    needs_float32: set[str] = set()
    for layer in reversed(layers):
        is_shared = layer.type in ("Reshape", "MemoryData") and not needs_float32.isdisjoint(layer.outputs)
        if all(node in tame for node in layer.nodes) and not is_shared:
            layer.precision = precision
        else:
            needs_float32.update(layer.inputs)


def _port(port: Port, blob: Blob) -> Port:
    port = replace(port, name=blob.name, batch_axis=0 if spare_axes(tuple(map(int, port.shape))) else None)
    return held_as(port, blob.shape, torch.int32 if blob.is_int32 else torch.float32)

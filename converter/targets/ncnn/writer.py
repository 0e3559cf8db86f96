"""Write model.ncnn.param and model.ncnn.bin. The blobs are named in0, out0 and so on, or as in an ONNX source."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection
from pathlib import Path

import torch

from unjit.converter.targets.interface import Written
from unjit.converter.targets.job import Job, numbered_names
from unjit.converter.targets.lowered import Lowered
from unjit.converter.targets.ncnn.files import Layer, Precision, param_text
from unjit.converter.targets.ncnn.net import Blob, Net, mat_shape, spare_axes
from unjit.converter.targets.ncnn.table import KERNELS, TABLE, planar, planar_axes
from unjit.passes.fitting.float16 import tame_nodes
from unjit.passes.quantizing.layers import Style
from unjit.passes.small.graph import Node

_STYLE = Style("inputs", is_symmetric=True, layers=("conv", "linear"))


def walk(job: Job) -> None:
    _layers(Lowered(job, KERNELS, _STYLE), half=False)


def write(job: Job, folder: Path) -> Written:
    """ncnn computes in float16 unless a layer forbids it. At fp32, every layer forbids it."""
    model, half = Lowered(job, KERNELS, _STYLE, r"[^!-~]|#|(?<=^.{200}).+"), job.precision == "fp16"
    if not job.has_own_names:
        model.input_names, model.output_names = numbered_names(len(model.input_names), len(model.output_names))
    layers, *blobs = _layers(model, half=half)
    written = model.written(*([(x.shape, torch.int32 if x.is_int32 else torch.float32) for x in own] for own in blobs))
    for port, node in zip(
        [*written.inputs, *written.all_outputs], [*model.graph.inputs, *model.graph.outputs], strict=True
    ):
        port.batch_axis = 0 if spare_axes(node.shape) else None
    for at in job.image_inputs:
        written.inputs[at].runtime_axes = planar_axes(model.graph.inputs[at].rank)
    is_free = any(port.example for port in written.inputs)
    written.duties.insert(
        0, f"feed exactly these sizes{' on the axes that are not free' * is_free}, which ncnn does not check"
    )
    if half:
        tame = tame_nodes(model.graph, model.examples)
        for precision in (Precision.HALF, Precision.HALF_STORAGE):
            sums = precision is Precision.HALF
            defaults = model.in_float16("on ARM and Vulkan", tame.__contains__, sums=sums)
            # Float16 sums are only estimated.
            if defaults and defaults.error <= defaults.tolerance / (2 if sums else 1):
                written.defaults = defaults
                _allow(precision, layers, tame)
                break
        else:
            written.notes.append("float16 activations would give other results, so every layer is marked as float32")
    (folder / "model.ncnn.param").write_text(param_text(layers))
    with (folder / "model.ncnn.bin").open("wb") as file:
        file.writelines(part for layer in layers for part in layer.weights)
    return written


def _layers(model: Lowered, *, half: bool) -> tuple[list[Layer], list[Blob], list[Blob]]:
    graph, net = model.graph, Net(TABLE, model.graph, half=half)
    net.images = {node: planar(node) for node in model.images}
    net.write()
    inputs = [net[net.images.get(node, node)] for node in graph.inputs]
    outputs = net.each(graph.outputs, lambda node: net.floats(node, mat_shape(node.shape)))
    # An output needs a blob of its own.
    uses = Counter(
        [*(blob.name for blob in inputs + outputs), *(name for layer in net.layers for name in layer.inputs)]
    )
    outputs = [blob if uses[blob.name] == 1 else net.add("Noop", [blob], blob.shape) for blob in outputs]
    names = dict(zip((blob.name for blob in inputs + outputs), model.input_names + model.output_names, strict=True))
    for layer in net.layers:
        layer.inputs, layer.outputs = ([names.get(name, name) for name in own] for own in (layer.inputs, layer.outputs))
    return _needed(net.layers, model.output_names), inputs, outputs


def _needed(layers: list[Layer], outputs: Collection[str]) -> list[Layer]:
    read, needed = set(outputs), []
    for layer in reversed(layers):
        if layer.type == "Input" or not read.isdisjoint(layer.outputs):
            read.update(layer.inputs)
            needed.append(layer)
    return needed[::-1]


def _allow(precision: Precision, layers: list[Layer], tame: Collection[Node]) -> None:
    """Lower the precision of the layers whose nodes are all `tame`.

    A reshape or a constant may be shared, so it stays float32 if any reader needs float32.
    """
    needs_float32: set[str] = set()
    for layer in reversed(layers):
        is_shared = layer.type in ("Reshape", "MemoryData") and not needs_float32.isdisjoint(layer.outputs)
        if all(node in tame for node in layer.nodes) and not is_shared:
            layer.precision = precision
        else:
            needs_float32.update(layer.inputs)

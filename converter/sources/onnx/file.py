"""Read an ONNX file and the external data beside it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, external_data_helper

from unjit.converter import limits
from unjit.converter.errors import InputError


def read_structure(path: Path) -> ModelProto:
    """The model without its external data, which is known to lie in the model's folder."""
    limits.require_memory(path.stat().st_size, str(path), copies=3)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(
            f"{path} is an ONNX file that is truncated or damaged", "Download or copy it again."
        ) from error
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is an ONNX file that is truncated or damaged: it has no outputs or no opset")
    for tensor in _external_tensors(model):
        for location in (entry.value for entry in tensor.external_data if entry.key == "location"):
            _require_beside(path, location)
    return model


def read_model(path: Path) -> ModelProto:
    model = read_structure(path)
    for tensor in _external_tensors(model):
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(path.absolute().parent))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"cannot read the external data of {tensor.name} in {path}", str(error)) from error
        tensor.data_location = TensorProto.DEFAULT
    return model


def require_valid(path: Path) -> None:
    """ONNX's strict check, which also rejects some files that run."""
    try:
        onnx.checker.check_model(onnx.load(path, format="protobuf"), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise InputError(f"{path} is not valid ONNX", " ".join(str(error).split())[:400]) from error


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in _subgraphs(node):
            yield from all_nodes(graph.node)


def nodes_of(model: ModelProto) -> Iterator[NodeProto]:
    for body in (model.graph, *model.functions):
        yield from all_nodes(body.node)


def names_read(nodes: Iterable[NodeProto]) -> list[str]:
    """The values that the nodes read, or that their subgraphs read or give."""
    return [
        name
        for node in all_nodes(nodes)
        for name in (*node.input, *(output.name for graph in _subgraphs(node) for output in graph.output))
    ]


def _subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def _external_tensors(model: ModelProto) -> list[TensorProto]:
    nodes = list(nodes_of(model))
    graphs = [model.graph, *(graph for node in nodes for graph in _subgraphs(node))]
    attributes = [attribute for node in nodes for attribute in node.attribute]
    attributes += [attribute for function in model.functions for attribute in function.attribute_proto]
    sparse = [*(s for graph in graphs for s in graph.sparse_initializer), *(a.sparse_tensor for a in attributes)]
    tensors = [
        *(tensor for graph in graphs for tensor in graph.initializer),
        *(tensor for attribute in attributes for tensor in (attribute.t, *attribute.tensors)),
        *(part for tensor in sparse for part in (tensor.values, tensor.indices)),
    ]
    return list(filter(external_data_helper.uses_external_data, tensors))


def _require_beside(model: Path, location: str) -> None:
    folder = model.absolute().parent.resolve()
    if "\0" in location or Path(location).is_absolute() or not (folder / location).resolve().is_relative_to(folder):
        raise InputError(
            f"{model} keeps weights in {location!r}, which is outside its folder",
            "unjit reads no such path. Copy the model and its data into one folder, as files and not as links.",
        )
    if not (folder / location).is_file():
        raise InputError(f"{model} keeps weights in {location!r}, which is missing", "Put that file beside the model.")

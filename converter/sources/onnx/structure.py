"""The nodes of an ONNX model, and the files of its external data. check.py has this too, so it imports no onnx."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from onnx import GraphProto, ModelProto, NodeProto, TensorProto


def subgraphs(node: NodeProto) -> list[GraphProto]:
    return [attribute.g for attribute in node.attribute if attribute.HasField("g")]


def all_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    """The nodes, and those in their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def nodes_of(model: ModelProto) -> Iterator[NodeProto]:
    for body in (model.graph, *model.functions):
        yield from all_nodes(body.node)


def graphs_of(model: ModelProto) -> list[GraphProto]:
    return [model.graph, *(graph for node in nodes_of(model) for graph in subgraphs(node))]


def external_tensors(model: ModelProto) -> list[TensorProto]:
    graphs = graphs_of(model)
    attributes = [attribute for node in nodes_of(model) for attribute in node.attribute]
    attributes += [attribute for function in model.functions for attribute in function.attribute_proto]
    sparse = [*(s for graph in graphs for s in graph.sparse_initializer), *(a.sparse_tensor for a in attributes)]
    stored = [
        *(tensor for graph in graphs for tensor in graph.initializer),
        *(tensor for attribute in attributes for tensor in (attribute.t, *attribute.tensors)),
        *(part for tensor in sparse for part in (tensor.values, tensor.indices)),
    ]
    return [tensor for tensor in stored if tensor.data_location == tensor.EXTERNAL]


def locate_data(model: ModelProto, path: Path) -> Path:
    """Return a folder, and make each external tensor name its real file below that.

    Raises a `PermissionError` or a `FileNotFoundError` with the location, for one that is not the model's own file.
    """
    folder, real = path.absolute().parent.resolve(), path.resolve()
    # Hugging Face's cache has a repository's files in REPOSITORY/blobs, and links to them in REPOSITORY/snapshots.
    is_cached = real.parent.name == "blobs" and folder.is_relative_to(real.parent.with_name("snapshots"))
    root = real.parents[1] if is_cached else folder
    for entry in (entry for tensor in external_tensors(model) for entry in tensor.external_data):
        if entry.key != "location":
            continue
        if "\0" in entry.value or not Path(os.path.abspath(folder / entry.value)).is_relative_to(folder):
            raise PermissionError(entry.value)
        file = (folder / entry.value).resolve()
        if os.path.isabs(entry.value) or not (
            file.is_relative_to(folder) or (is_cached and file.parent == real.parent)
        ):
            raise PermissionError(entry.value)
        if not file.is_file():
            raise FileNotFoundError(entry.value)
        entry.value = file.relative_to(root).as_posix()
    return root

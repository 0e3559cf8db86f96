"""Read an ONNX file and the external data beside it."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import ModelProto, NodeProto, TensorProto, external_data_helper

from unjit.converter import limits
from unjit.converter.errors import InputError
from unjit.converter.sources.onnx.structure import all_nodes, external_tensors, locate_data, subgraphs


def read_structure(path: Path) -> tuple[ModelProto, Path]:
    """The model without its external data, and the folder in which that is known to be the model's own."""
    limits.require_memory(path.stat().st_size, str(path), copies=3)
    try:
        model = onnx.load(path, format="protobuf", load_external_data=False)
    except DecodeError as error:
        raise InputError(
            f"{path} is an ONNX file that is truncated or damaged", "Download or copy it again."
        ) from error
    if not model.graph.output or not model.opset_import:
        raise InputError(f"{path} is an ONNX file that is truncated or damaged: it has no outputs or no opset")
    try:
        return model, locate_data(model, path)
    except PermissionError as error:
        raise InputError(
            f"{path} keeps weights in {str(error)!r}, which is outside its folder",
            "unjit reads weights only from the model's folder. Copy the data there, as files and not as links.",
        ) from None
    except FileNotFoundError as error:
        raise InputError(
            f"{path} keeps weights in {str(error)!r}, which is missing", "Put that file beside the model."
        ) from None


def read_model(path: Path) -> ModelProto:
    model, folder = read_structure(path)
    for tensor in external_tensors(model):
        try:
            external_data_helper.load_external_data_for_tensor(tensor, str(folder))
        except (OSError, ValueError, onnx.checker.ValidationError) as error:
            raise InputError(f"cannot read the external data of {tensor.name} in {path}", str(error)) from error
        tensor.data_location = TensorProto.DEFAULT
    return model


def require_valid(path: Path) -> None:
    """ONNX's strict check, which also rejects some files that run."""
    try:
        onnx.checker.check_model(read_model(path), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError, ValueError) as error:
        raise InputError(f"{path} is not valid ONNX", " ".join(str(error).split())[:400]) from error


def names_read(nodes: Iterable[NodeProto]) -> list[str]:
    """The values that the nodes read, or that their subgraphs read or give."""
    return [
        name
        for node in all_nodes(nodes)
        for name in (*node.input, *(output.name for graph in subgraphs(node) for output in graph.output))
    ]

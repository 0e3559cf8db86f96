"""Put a model's nodes in order, and make a protobuf of them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

import onnx
import torch
from onnx import helper
from torch import Tensor

from unjit.converter.targets.onnx.model import TYPES, Block, Model, Op
from unjit.converter.targets.protobuf import heading, message
from unjit.converter.targets.results import Port
from unjit.converter.targets.weights import bytes_of

EMBEDDED_BYTES = 1_900_000_000  # a protobuf holds 2 GB, so weights beyond this go into a file of their own
_GRAPH, _INITIALIZER, _RAW_DATA = 7, 5, 9  # the numbers of these fields in onnx.proto
_PAGE = 4096  # a runtime maps a weight that starts at a multiple of this


def save(
    model: Model, results: Sequence[str], inputs: Sequence[Port], outputs: Sequence[Port], path: Path
) -> onnx.ModelProto:
    """Write the file with the ports' shapes and dtypes. Returns the model with its weights as graph inputs."""
    names = dict(model.aliases)
    for result, port in zip(results, outputs, strict=True):
        if result in names or result not in model.producers:  # an output needs a node of its own
            (result,) = model.several("Identity", 1, result, name=f"/{port.name}/Identity")
        names[result] = port.name
    outermost = set(model.output_names)
    ops = needed_ops(model, [result for result, name in names.items() if name in outermost])

    nodes = [_node(op, names) for op in ops]
    # A runtime could not work out the shape of an input that has passed its checks.
    checked = [
        _declared(port, entry) for port, entry in zip(inputs, model.entries.values(), strict=True) if entry not in names
    ]
    read = {name for op in ops for name in op.reads}
    weights = {name: data for name, data in model.constants.items() if name in read}
    body = helper.make_graph(nodes, "model", list(map(_declared, inputs)), list(map(_declared, outputs)))
    body.value_info.extend(checked)
    opsets = [helper.make_opsetid("", model.opset)]
    settings = {"opset_imports": opsets, "ir_version": helper.find_min_ir_version_for(opsets), "producer_name": "unjit"}
    proto = helper.make_model(body, **settings)
    _write(proto, weights, path)
    proto.graph.input.extend(
        helper.make_tensor_value_info(name, TYPES[x.dtype], x.shape) for name, x in weights.items()
    )
    return proto


def _node(op: Op, names: Mapping[str, str]) -> onnx.NodeProto:
    inputs, outputs = ([names.get(name, name) for name in own] for own in (op.inputs, op.outputs))
    attributes = {
        key: _subgraph(value, f"{outputs[0]}.{key}", names) if isinstance(value, Block) else value
        for key, value in op.attributes.items()
    }
    return helper.make_node(op.kind, inputs, outputs, op.name, **attributes)


def _subgraph(block: Block, title: str, outer: Mapping[str, str]) -> onnx.GraphProto:
    """An op may be both here and outside, so its outputs get names of their own."""
    own = (name for op in block.ops for name in op.outputs)
    names = {**outer, **{name: f"{title}.{number}" for number, name in enumerate(own)}}
    inputs, outputs = (
        [helper.make_tensor_value_info(names.get(x.name, x.name), TYPES[x.dtype], [None] * x.rank) for x in side]
        for side in (block.parameters, block.results)
    )
    return helper.make_graph([_node(op, names) for op in block.ops], title, inputs, outputs)


def needed_ops(model: Model, results: Iterable[str]) -> list[Op]:
    """The ops that the results need, each after the ops whose outputs it reads."""
    ops: dict[str, Op] = {}
    pending = [(name, False) for name in reversed(list(results))]
    while pending:
        name, is_ready = pending.pop()
        if (op := model.producers.get(name)) and op.name not in ops:
            if is_ready:
                ops[op.name] = op
            else:
                pending += [(name, True), *((source, False) for source in reversed(op.reads))]
    return list(ops.values())


def _declared(port: Port, name: str = "") -> onnx.ValueInfoProto:
    dtype = TYPES[getattr(torch, port.runtime_dtype or port.dtype)]
    return helper.make_tensor_value_info(name or port.name, dtype, port.runtime_shape or port.shape)


def _write(proto: onnx.ModelProto, weights: Mapping[str, Tensor], path: Path) -> None:
    """Write each weight straight to the file. Going through a protobuf message would copy the weights three times."""
    is_large = sum(data.nbytes for data in weights.values()) > EMBEDDED_BYTES
    parts: list[bytes | Tensor] = [proto.graph.SerializeToString()]
    for name, data in weights.items():
        tensor = onnx.TensorProto(name=name, data_type=TYPES[data.dtype], dims=data.shape)
        if is_large and data.nbytes >= min(_PAGE, EMBEDDED_BYTES):
            _put_beside(tensor, data, Path(f"{path}.data"))
            parts.append(message((_INITIALIZER, tensor.SerializeToString())))
        else:
            start = tensor.SerializeToString() + heading(_RAW_DATA, data.nbytes)
            parts += [heading(_INITIALIZER, len(start) + data.nbytes), start, data]
    rest = onnx.ModelProto(
        ir_version=proto.ir_version, producer_name=proto.producer_name, opset_import=proto.opset_import
    )
    length = sum(len(part) if isinstance(part, bytes) else part.nbytes for part in parts)
    with path.open("wb") as file:
        file.write(rest.SerializeToString() + heading(_GRAPH, length))
        file.writelines(part if isinstance(part, bytes) else bytes_of(part).numpy().data for part in parts)


def _put_beside(tensor: onnx.TensorProto, data: Tensor, path: Path) -> None:
    with path.open("ab") as file:
        file.write(bytes(-file.tell() % _PAGE))
        place = {"location": path.name, "offset": file.tell(), "length": file.write(bytes_of(data).numpy().data)}
    tensor.data_location = onnx.TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))

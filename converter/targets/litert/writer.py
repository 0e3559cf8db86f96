"""Write model.tflite, a flatbuffer."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets.interface import Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.litert import nnapi
from unjit.converter.targets.litert.model import Model, Operand, Operator
from unjit.converter.targets.litert.table import KERNELS, TABLE
from unjit.converter.targets.lowered import Lowered
from unjit.converter.targets.lowering.float16 import has_headroom
from unjit.converter.targets.lowering.writer import held_as
from unjit.converter.values import dtype_name

_SCHEMA_VERSION = 3
_ALIGNMENT = 16


def write(job: Job, folder: Path) -> Written:
    lowered = Lowered(job, KERNELS)
    graph, ports = lowered.graph, (lowered.inputs, lowered.outputs)
    model = Model(TABLE, graph, half=job.precision == "fp16")
    model.write(graph)
    inputs, outputs = [model[node].operand for node in graph.inputs], []
    for operand in map(model.ordered, graph.outputs):
        if operand.data is not None or operand in inputs or operand in outputs:  # an output needs a tensor of its own
            operand = model.add("RESHAPE", [operand, operand.shape], operand.shape)
        outputs.append(operand)
    for operand, port in zip([*inputs, *outputs], itertools.chain(*ports), strict=True):
        operand.name = port.name
    operators = _needed(model.operators, outputs)
    try:
        (folder / "model.tflite").write_bytes(_flatbuffer(operators, inputs, outputs))
    except flatbuffers.builder.BuilderSizeError as error:
        raise UnsupportedError("the weights take more than the 2 GB of a flatbuffer") from error
    held = (
        [held_as(port, operand.shape, operand.dtype) for port, operand in zip(own, operands, strict=True)]
        for own, operands in zip(ports, (inputs, outputs), strict=True)
    )
    written = Written(next(held), next(held), nnapi=nnapi.check(operators, graph.peak))
    written.defaults = lowered.in_float16("on a GPU", lambda node: True, model.instead, sums=True)
    if model.needs_float32 or not written.defaults or not has_headroom(graph, lowered.examples, model.instead):
        written.duties.append("set enforce_f32 if it uses the GPU accelerator, since float16 is not enough")
        written.settings["enforce_f32"] = True
    return written


def _needed(operators: Sequence[Operator], outputs: list[Operand]) -> list[Operator]:
    """A row may have written a node anew from further back."""
    read = set(outputs)
    for operator in reversed(operators):
        if operator.output in read:
            read.update(operator.inputs)
    return [operator for operator in operators if operator.output in read]


def _flatbuffer(operators: Sequence[Operator], inputs: list[Operand], outputs: list[Operand]) -> bytes:
    operands = dict.fromkeys([*inputs, *(x for operator in operators for x in (*operator.inputs, operator.output))])
    numbers = {operand: number for number, operand in enumerate(operands)}
    kinds = list(dict.fromkeys(operator.kind for operator in operators))
    buffers = [schema.BufferT()]  # the first is for the tensors that have no data
    subgraph = schema.SubGraphT(
        name="main",
        tensors=[_tensor(operand, number, buffers) for operand, number in numbers.items()],
        inputs=[numbers[operand] for operand in inputs],
        outputs=[numbers[operand] for operand in outputs],
        operators=[_operator(operator, kinds.index(operator.kind), numbers) for operator in operators],
    )
    maps = ([schema.TensorMapT(name=x.name, tensorIndex=numbers[x]) for x in own] for own in (inputs, outputs))
    codes = [getattr(schema.BuiltinOperator, kind) for kind in kinds]
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        description="unjit",
        operatorCodes=[schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127)) for code in codes],
        subgraphs=[subgraph],
        buffers=buffers,
        signatureDefs=[schema.SignatureDefT(inputs=next(maps), outputs=next(maps), signatureKey="serving_default")],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return builder.Output()


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def _tensor(operand: Operand, number: int, buffers: list[Any]) -> Any:
    kind = getattr(schema.TensorType, dtype_name(operand.dtype).upper())
    tensor = schema.TensorT(name=operand.name or f"tensor.{number}", shape=list(operand.shape), type=kind, hasRank=True)
    if operand.data is not None:
        tensor.buffer = len(buffers)
        buffers.append(_AlignedBuffer(data=np.frombuffer(operand.data.contiguous().numpy().tobytes(), np.uint8)))
    if operand.quantizer:
        scale, zero_point = operand.quantizer
        tensor.quantization = schema.QuantizationParametersT(scale=[scale], zeroPoint=[zero_point])
    return tensor


def _operator(operator: Operator, code: int, numbers: dict[Operand, int]) -> Any:
    inputs = [numbers[operand] for operand in operator.inputs]
    result = schema.OperatorT(opcodeIndex=code, inputs=inputs, outputs=[numbers[operator.output]])
    if operator.options:
        table, fields = operator.options
        result.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
        result.builtinOptions = getattr(schema, f"{table}OptionsT")(**fields)
    return result

"""Write model.tflite, a flatbuffer."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import flatbuffers
import numpy as np
import torch
from ai_edge_litert import schema_py_generated as schema

from unjit.converter.errors import UnsupportedError
from unjit.converter.targets.interface import Written
from unjit.converter.targets.job import Job
from unjit.converter.targets.litert import nnapi
from unjit.converter.targets.litert.model import Model
from unjit.converter.targets.litert.operands import Block, Operand, Operator
from unjit.converter.targets.litert.table import KERNELS, STYLE, TABLE
from unjit.converter.targets.lowered import Lowered
from unjit.converter.values import dtype_name
from unjit.passes.fitting import float16
from unjit.passes.ir.sizes import example, is_free

_SCHEMA_VERSION = 3
_ALIGNMENT = 16
_HEADROOM = 16  # Positive floats may get this many times larger than on the examples. Negative masks do not count.


def write(job: Job, folder: Path) -> Written:
    lowered = Lowered(job, KERNELS, STYLE)
    model = Model(TABLE, lowered.graph, half=job.precision == "fp16")
    model.images = lowered.images
    main = model.block()
    for operand, name in zip(main.inputs + main.outputs, lowered.input_names + lowered.output_names, strict=True):
        operand.name = name
    try:
        (folder / "model.tflite").write_bytes(_flatbuffer(main))
    except flatbuffers.builder.BuilderSizeError as error:
        raise UnsupportedError("the weights take more than the 2 GB of a flatbuffer") from error
    written = lowered.written(*([(x.shape, x.dtype) for x in side] for side in (main.inputs, main.outputs)))
    peaks = float16.peaks(lowered.graph, lowered.examples, model.instead)
    written.nnapi = nnapi.check(main.operators, peaks.size)
    if any(map(_joins_bytes, main.operators)):
        written.duties.append("keep this file off the GPU accelerator, which cannot pad or join bytes")
        written.settings["cpu_only"] = True
        return written
    if any(port.example for port in written.inputs):
        written.notes.append("the GPU accelerator wants fixed sizes, so this file is for the CPU")
        written.settings["enforce_f32"] = True  # should the script be run on a GPU all the same
        return written
    if written.measure != "rms":  # an integer model's own rounding is far coarser than float16
        written.defaults = lowered.in_float16("on a GPU", lambda node: True, model.instead, sums=True)
    if (
        model.needs_float32
        or (written.defaults is not None and not written.defaults)
        or peaks.high > float16.LARGEST_HALF / _HEADROOM
    ):
        written.duties.append(
            "set enforce_f32 when using the GPU accelerator, since float16 is not enough for this model"
        )
        written.settings["enforce_f32"] = True
    return written


def _joins_bytes(operator: Operator) -> bool:
    """The GPU accelerator takes such an operator, and then crashes or gives garbage."""
    is_bytes = operator.output.dtype in (torch.uint8, torch.int8) and not operator.output.quantizer
    return is_bytes and operator.kind in ("PAD", "PADV2", "MIRROR_PAD", "CONCATENATION")


def _flatbuffer(main: Block) -> bytes:
    blocks = [main, *(block for operator in main.operators for block in operator.blocks)]
    kinds = list(dict.fromkeys(operator.kind for block in blocks for operator in block.operators))
    buffers: dict[int | None, Any] = {None: (0, schema.BufferT())}  # the first is for the tensors that have no data
    subgraphs = [_subgraph(block, blocks, kinds, buffers) for block in blocks]
    maps = (
        [schema.TensorMapT(name=x.name, tensorIndex=number) for x, number in zip(*side, strict=True)]
        for side in ((main.inputs, subgraphs[0].inputs), (main.outputs, subgraphs[0].outputs))
    )
    codes = [getattr(schema.BuiltinOperator, kind) for kind in kinds]
    model = schema.ModelT(
        version=_SCHEMA_VERSION,
        description="unjit",
        operatorCodes=[schema.OperatorCodeT(builtinCode=code, deprecatedBuiltinCode=min(code, 127)) for code in codes],
        subgraphs=subgraphs,
        buffers=[buffer for _, buffer in buffers.values()],
        signatureDefs=[schema.SignatureDefT(inputs=next(maps), outputs=next(maps), signatureKey="serving_default")],
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return builder.Output()


def _subgraph(block: Block, blocks: Sequence[Block], kinds: Sequence[str], buffers: dict[int | None, Any]) -> Any:
    operands = [*block.inputs, *(x for op in block.operators for x in (*op.inputs, op.output, *op.more))]
    numbers = {operand: number for number, operand in enumerate(dict.fromkeys(operands))}
    places = {id(each): number for number, each in enumerate(blocks)}
    return schema.SubGraphT(
        name=f"loop.{places[id(block)]}" if places[id(block)] else "main",
        tensors=[_tensor(operand, number, buffers) for operand, number in numbers.items()],
        inputs=[numbers[operand] for operand in block.inputs],
        outputs=[numbers[operand] for operand in block.outputs],
        operators=[_operator(operator, kinds.index(operator.kind), numbers, places) for operator in block.operators],
    )


class _AlignedBuffer(schema.BufferT):  # type: ignore[misc]
    def Pack(self, builder: Any) -> int:
        builder.Prep(_ALIGNMENT, len(self.data))
        return super().Pack(builder)


def _tensor(operand: Operand, number: int, buffers: dict[int | None, Any]) -> Any:
    """A free size is the example's, until the app resizes the inputs."""
    kind, shape = getattr(schema.TensorType, dtype_name(operand.dtype).upper()), list(example(operand.shape))
    tensor = schema.TensorT(name=operand.name or f"tensor#{number}", shape=shape, type=kind, hasRank=True)
    if is_free(operand.shape):
        tensor.shapeSignature = [-1 if is_free(size) else size for size in operand.shape]
    if (data := operand.data) is not None:
        if id(data) not in buffers:
            buffers[id(data)] = len(buffers), _AlignedBuffer(data=np.frombuffer(data.numpy().tobytes(), np.uint8))
        tensor.buffer = buffers[id(data)][0]
    if operand.quantizer:
        scales, zeros, axis = operand.quantizer
        tensor.quantization = schema.QuantizationParametersT(scale=scales, zeroPoint=zeros, quantizedDimension=axis)
    return tensor


def _operator(operator: Operator, code: int, numbers: dict[Operand, int], places: dict[int, int]) -> Any:
    inputs, outputs = ([numbers[x] for x in own] for own in (operator.inputs, (operator.output, *operator.more)))
    result = schema.OperatorT(opcodeIndex=code, inputs=inputs, outputs=outputs)
    if operator.options:
        table, fields = operator.options
        blocks = zip(("condSubgraphIndex", "bodySubgraphIndex"), operator.blocks, strict=False)
        result.builtinOptionsType = getattr(schema.BuiltinOptions, f"{table}Options")
        result.builtinOptions = getattr(schema, f"{table}OptionsT")(**fields, **{k: places[id(x)] for k, x in blocks})
    return result

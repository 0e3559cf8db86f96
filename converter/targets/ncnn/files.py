"""ncnn's two files."""

from __future__ import annotations

import enum
import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from unjit.passes.small.graph import Node

_MAGIC = 7767517
_FLOAT16_TAG = 0x01306B47
_ARRAY = -23300  # an array setting's key is this number minus its id


class Precision(enum.IntEnum):
    """A layer's setting 31, which switches options off.

    Its bits are float16 arithmetic (1), float16 storage (2), bfloat16 (4), Vulkan (16) and Winograd (64).
    """

    HALF = 64  # in float16, Winograd costs another digit
    HALF_STORAGE = 1
    FLOAT32 = 1 | 2 | 4 | 16  # on Vulkan all blobs are float16, whatever a layer says, so this one runs on the CPU
    WIDENING = 1 | 16


@dataclass
class Layer:
    type: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[int, Any] = field(default_factory=dict)  # ncnn tells floats from integers, so the types matter
    weights: list[bytes] = field(default_factory=list)
    nodes: list[Node | None] = field(default_factory=list)  # the graph nodes that this layer helps to compute
    precision: Precision = Precision.FLOAT32


def raw(data: Tensor) -> bytes:
    return data.float().contiguous().numpy().tobytes()


def tagged(data: Tensor, *, half: bool) -> bytes:
    """The weights that may be float16 start with a tag, and take a multiple of four bytes."""
    if not half or not data.half().isfinite().all():
        return bytes(4) + raw(data)
    return struct.pack("<I", _FLOAT16_TAG) + data.half().contiguous().numpy().tobytes() + bytes(data.numel() % 2 * 2)


def param_text(layers: Sequence[Layer]) -> str:
    layers = _with_splits(_with_widening(layers))
    lines = [str(_MAGIC), f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
    for number, layer in enumerate(layers):
        blobs = [len(layer.inputs), len(layer.outputs), *layer.inputs, *layer.outputs]
        own = layer.settings | ({} if layer.type == "Input" else {31: layer.precision})
        settings = [_setting(key, value) for key, value in sorted(own.items())]
        name = f"{layer.type.lower()}_{number}"
        lines.append(f"{layer.type:<24} {name:<28} {' '.join(map(str, blobs + settings))}")
    return "\n".join(lines) + "\n"


def _setting(key: int, value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"{_ARRAY - key}={','.join(map(_number, [len(value), *value]))}"
    return f'{key}="{value}"' if isinstance(value, str) else f"{key}={_number(value)}"


def _number(value: float) -> str:
    """Nine digits give a float32 back, and fill the 15 characters that ncnn reads."""
    return f"{value:.8e}" if isinstance(value, float) else str(int(value))


def _with_widening(layers: Sequence[Layer]) -> list[Layer]:
    """ncnn hands a float32 layer a float16 blob as it is, and crashes. For DeepCopy it widens the blob first."""
    halves = {blob for layer in layers for blob in layer.outputs if layer.precision is not Precision.FLOAT32}
    wide: dict[str, str] = {}
    result = []
    for layer in layers:
        if layer.precision is Precision.FLOAT32:
            for blob in dict.fromkeys(layer.inputs):
                if blob in halves and blob not in wide:
                    wide[blob] = f"{blob}#wide"
                    result.append(Layer("DeepCopy", [blob], [wide[blob]], precision=Precision.WIDENING))
            layer = replace(layer, inputs=[wide.get(blob, blob) for blob in layer.inputs])
        result.append(layer)
    return result


def _with_splits(layers: Sequence[Layer]) -> list[Layer]:
    """A blob may have only one reader."""
    readers = Counter(blob for layer in layers for blob in layer.inputs)
    needs_float32 = {blob for layer in layers for blob in layer.inputs if layer.precision is Precision.FLOAT32}
    copies: dict[str, list[str]] = defaultdict(list)
    result = []
    for layer in layers:
        inputs = [copies[blob].pop(0) if copies[blob] else blob for blob in layer.inputs]
        result.append(replace(layer, inputs=inputs))
        for blob in layer.outputs:
            if readers[blob] > 1:
                copies[blob] = [f"{blob}#{number}" for number in range(readers[blob])]
                precision = Precision.FLOAT32 if blob in needs_float32 else Precision.HALF
                result.append(Layer("Split", [blob], list(copies[blob]), precision=precision))
    return result

"""ncnn's two files."""

from __future__ import annotations

import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from converter.targets.lowering.graph import Node

_MAGIC = 7767517
_FLOAT16_TAG = 0x01306B47
_ARRAY = -23300  # less the id, is the key of an array
# Setting 31 switches a layer's options off: float16 arithmetic (1) and storage (2), bfloat16 (4) and Vulkan (16).
# On Vulkan, blobs are float16 whatever a layer says, so one that needs float32 has to run on the CPU.
_ONLY_FLOAT32 = {31: 1 | 2 | 4 | 16}


@dataclass
class Layer:
    type: str
    inputs: list[str]
    outputs: list[str]
    settings: dict[int, Any] = field(default_factory=dict)  # a float must be one, and an integer too
    weights: list[bytes] = field(default_factory=list)
    nodes: list[Node | None] = field(default_factory=list)  # of the graph, that it has a part in
    is_half: bool = False  # it may compute in float16, and on a GPU


def raw(data: Tensor) -> bytes:
    return data.float().contiguous().numpy().tobytes()


def tagged(data: Tensor, *, half: bool) -> bytes:
    """The weights that may be float16 start with a tag, and take a multiple of four bytes."""
    if not half or not data.half().isfinite().all():
        return bytes(4) + raw(data)
    return struct.pack("<I", _FLOAT16_TAG) + data.half().contiguous().numpy().tobytes() + bytes(data.numel() % 2 * 2)


def param_text(layers: Sequence[Layer]) -> str:
    layers = _with_splits(layers)
    lines = [str(_MAGIC), f"{len(layers)} {sum(len(layer.outputs) for layer in layers)}"]
    for number, layer in enumerate(layers):
        blobs = [len(layer.inputs), len(layer.outputs), *layer.inputs, *layer.outputs]
        own = layer.settings | ({} if layer.is_half or layer.type == "Input" else _ONLY_FLOAT32)
        settings = [_setting(key, value) for key, value in sorted(own.items())]
        name = f"{layer.type.lower()}_{number}"
        lines.append(f"{layer.type:<24} {name:<28} {' '.join(map(str, blobs + settings))}")
    return "\n".join(lines) + "\n"


def _setting(key: int, value: Any) -> str:
    if isinstance(value, list | tuple):
        return f"{_ARRAY - key}={','.join(map(_number, [len(value), *value]))}"
    return f"{key}={_number(value)}"


def _number(value: float) -> str:
    """Nine digits give a float32 back, and fill the 15 characters that ncnn reads."""
    return f"{value:.8e}" if isinstance(value, float) else str(int(value))


def _with_splits(layers: Sequence[Layer]) -> list[Layer]:
    """A blob may have only one reader."""
    readers = Counter(blob for layer in layers for blob in layer.inputs)
    needs_float32 = {blob for layer in layers for blob in layer.inputs if not layer.is_half}
    copies: dict[str, list[str]] = defaultdict(list)
    result = []
    for layer in layers:
        inputs = [copies[blob].pop(0) if copies[blob] else blob for blob in layer.inputs]
        result.append(replace(layer, inputs=inputs))
        for blob in layer.outputs:
            if readers[blob] > 1:
                copies[blob] = [f"{blob}_{number}" for number in range(readers[blob])]
                result.append(Layer("Split", [blob], list(copies[blob]), is_half=blob not in needs_float32))
    return result

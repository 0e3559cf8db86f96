"""A static check of a LiteRT graph against the limits in NNAPI's NeuralNetworksTypes.h.

NNAPI is part of Android, so nothing here runs it. Feature levels 1 to 5 are Android 8.1, 9, 10, 11 and 12.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import torch

from converter.targets.litert.model import Operator
from converter.targets.results import Nnapi
from converter.verify.standalone import dtype_name

_LARGEST = torch.finfo(torch.float16).max


class Support(NamedTuple):
    level: int  # from which it exists for float32
    most_axes: int | None = 4
    int32: int | None = None  # the level from which it takes int32, if any does


_SUPPORT = {
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR"), Support(1)),
    **dict.fromkeys(("FULLY_CONNECTED", "CONCATENATION", "SOFTMAX", "DEQUANTIZE"), Support(1)),
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1", "LOGISTIC", "TANH", "FLOOR"), Support(1)),
    **dict.fromkeys(("ADD", "MUL"), Support(1, int32=4)),
    **dict.fromkeys(("SUB", "DIV"), Support(2, int32=4)),
    "RESHAPE": Support(1, int32=6),
    **dict.fromkeys(("PAD", "MEAN", "STRIDED_SLICE", "TRANSPOSE"), Support(2)),
    **dict.fromkeys(("PADV2", "TRANSPOSE_CONV", "RESIZE_NEAREST_NEIGHBOR"), Support(3)),
    **dict.fromkeys(("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), Support(3)),
    **dict.fromkeys(("EXP", "LOG", "SQRT", "SIN", "POW", "ABS", "QUANTIZE", "LEAKY_RELU"), Support(3, None)),
    **dict.fromkeys(("SLICE", "GATHER", "TILE", "CAST", "NEG", "MAXIMUM", "MINIMUM"), Support(3, None, int32=3)),
    **dict.fromkeys(("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"), Support(3, None, 3)),
    "SELECT_V2": Support(3, None, int32=3),
    "HARD_SWISH": Support(4, None),
    "BATCH_MATMUL": Support(6, int32=6),
    "MIRROR_PAD": Support(7, None, int32=7),
}
_DTYPE_LEVELS = {torch.float32: 1, torch.uint8: 1, torch.float16: 3, torch.int8: 4}
_DATA_INPUT = {"TRANSPOSE_CONV": 2, "SELECT_V2": 1}  # where it is not the first


def check(operators: Sequence[Operator], peak: float) -> Nnapi:
    """`peak` is the largest magnitude among the example's activations."""
    needs = list(map(_need, operators))
    obstacles = list(dict.fromkeys(need for need in needs if isinstance(need, str)))
    level = None if obstacles else max(need for need in needs if isinstance(need, int))
    floats = [x.data for op in operators for x in op.inputs if x.data is not None and x.data.is_floating_point()]
    peak = max([peak, *(float(data.abs().nan_to_num(0, 0).max()) for data in floats)])
    return Nnapi(level, obstacles, peak <= _LARGEST)


def _need(operator: Operator) -> int | str:
    """The feature level that the operator needs, or what about it no level has."""
    kind, support = operator.kind, _SUPPORT.get(operator.kind)
    x = operator.inputs[_DATA_INPUT.get(kind, 0)]
    if support is None:
        return kind
    if support.most_axes and (rank := max(len(x.shape), len(operator.output.shape))) > support.most_axes:
        return f"{kind} on {rank} axes"
    if not x.shape or not operator.output.shape:
        return f"{kind} on a scalar"
    if kind == "SELECT_V2" and len({operand.shape for operand in operator.inputs}) > 1:
        return f"{kind} that broadcasts"
    is_raw = x.dtype in (torch.uint8, torch.int8) and x.quantizer is None
    dtype_level = support.int32 if x.dtype == torch.int32 else None if is_raw else _DTYPE_LEVELS.get(x.dtype)
    if dtype_level is None:
        return f"{kind} on {dtype_name(x.dtype)}"
    return max(support.level, dtype_level, _case_level(operator))


def _case_level(operator: Operator) -> int:
    options = operator.options[1] if operator.options else {}
    if options.get("alignCorners") or options.get("halfPixelCenters"):
        return 4
    is_dilated = max(options.get("dilationHFactor", 1), options.get("dilationWFactor", 1)) > 1
    is_grouped = operator.kind == "CONV_2D" and operator.inputs[0].shape[3] != operator.inputs[1].shape[3]
    is_quantized_pad = operator.kind == "PAD" and operator.output.quantizer  # whose fill was undefined before
    is_odd_softmax = operator.kind == "SOFTMAX" and len(operator.output.shape) not in (2, 4)
    return 3 if is_dilated or is_grouped or is_quantized_pad or is_odd_softmax else 1

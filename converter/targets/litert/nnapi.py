"""A static check of whether LiteRT's NNAPI delegate can hand a whole graph to NNAPI.

An operator has to pass `NNAPIDelegateKernel::Validate` in LiteRT's nnapi_delegate.cc, and what the delegate makes of it
has to be within the limits in NNAPI's NeuralNetworksTypes.h. The delegate also caps the operators' versions, but those
that are written are all 1.

NNAPI is part of Android, so nothing here runs it. Feature levels 1 to 5 are Android 8.1, 9, 10, 11 and 12.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch

from unjit.converter.targets.litert.operands import Operand, Operator
from unjit.converter.targets.results import Nnapi
from unjit.converter.values import dtype_name
from unjit.passes.ir.sizes import is_free

_LARGEST = torch.finfo(torch.float16).max


class Support(NamedTuple):
    """The level from which an operator takes each dtype, if any does."""

    float32: int | None = None
    int32: int | None = None
    uint8: int | None = None  # int8 too, which the delegate shifts to uint8 below level 4
    float16: int | None = None
    bool: int | None = None
    most_axes: int | None = 4

    def level(self, dtype: torch.dtype) -> int | None:
        return getattr(self, dtype_name(torch.uint8 if dtype == torch.int8 else dtype), None)


_COMPARISONS = ("EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")
_SUPPORT = {
    "RESHAPE": Support(1, int32=6, uint8=1),
    "CONCATENATION": Support(1, uint8=1, float16=3),
    "TRANSPOSE": Support(2, uint8=2, float16=3),
    "STRIDED_SLICE": Support(2, uint8=2),
    "PAD": Support(2, uint8=3),
    "PADV2": Support(3, uint8=3),
    "MIRROR_PAD": Support(7, int32=7, uint8=7, most_axes=None),
    **dict.fromkeys(("SLICE", "TILE", "CAST", "SELECT"), Support(3, int32=3, uint8=3, most_axes=None)),
    **dict.fromkeys(("GATHER", "ARG_MAX", "ARG_MIN"), Support(3, int32=3, uint8=3, float16=3, most_axes=None)),
    "QUANTIZE": Support(3, most_axes=None),
    "DEQUANTIZE": Support(uint8=1),
    **dict.fromkeys(("ADD", "MUL"), Support(1, int32=4)),
    "SUB": Support(2, int32=4),
    "DIV": Support(2),
    **dict.fromkeys(("NEG", "MAXIMUM", "MINIMUM"), Support(3, int32=3, most_axes=None)),
    **dict.fromkeys(_COMPARISONS, Support(3, int32=3, uint8=3, bool=3, most_axes=None)),
    **dict.fromkeys(("LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT"), Support(bool=3, most_axes=None)),
    **dict.fromkeys(("RELU", "RELU6", "RELU_N1_TO_1", "LOGISTIC", "TANH", "FLOOR", "SOFTMAX"), Support(1)),
    **dict.fromkeys(("ABS", "EXP", "LOG", "POW", "SQRT", "RSQRT", "SIN", "LEAKY_RELU"), Support(3, most_axes=None)),
    "COS": Support(3),  # a SUB and a SIN
    "HARD_SWISH": Support(1, most_axes=None),  # below level 4, MULs and an ADD
    "MEAN": Support(2),
    **dict.fromkeys(("SUM", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"), Support(3)),
    "REDUCE_ANY": Support(bool=3),
    **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), Support(1)),
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "DEPTH_TO_SPACE"), Support(1)),
    **dict.fromkeys(("TRANSPOSE_CONV", "RESIZE_NEAREST_NEIGHBOR"), Support(3)),
    "BATCH_MATMUL": Support(6, int32=6),
}
# Before level 3, quantized arithmetic has no per-channel scales, and restricts the per-tensor scales.
_IN_INTEGERS: tuple[str, ...] = (
    "CONV_2D",
    "DEPTHWISE_CONV_2D",
    "TRANSPOSE_CONV",
    "ADD",
    "SUB",
    "MUL",
    "MEAN",
    "QUANTIZE",
    "HARD_SWISH",
)
_IN_INTEGERS += ("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR", "DEPTH_TO_SPACE")
_IN_INTEGERS += ("RELU", "RELU6", "LOGISTIC", "TANH", "LEAKY_RELU")
_SUPPORT |= {kind: _SUPPORT[kind]._replace(uint8=3) for kind in _IN_INTEGERS}
_DATA_INPUT = {"TRANSPOSE_CONV": 2, "SELECT": 1}  # the one whose dtype counts, where it is not the first
_CONSTANT_INPUTS = {
    **dict.fromkeys(("RESHAPE", "TRANSPOSE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (1,)),
    "TRANSPOSE_CONV": (0, 1),
}
# To NNAPI, a tensor without axes is one of unknown rank. The delegate gives the inputs of these an axis.
_TAKE_SCALARS = ("ADD", "SUB", "MUL", "DIV", "POW", "MAXIMUM", "MINIMUM", "LEAKY_RELU", *_COMPARISONS)
_GIVE_SCALARS = (*_TAKE_SCALARS, "ARG_MAX", "ARG_MIN", "REDUCE_MAX", "REDUCE_MIN")


def check(operators: Sequence[Operator], peak: float) -> Nnapi:
    """`peak` is the largest magnitude among the example's activations."""
    weights = {op.output for op in operators if _widens_weights(op)}
    frees = ["free sizes"] * any(is_free(op.output.shape) for op in operators)  # an option of the delegate allows them
    needs = [*frees, *(_need(op, weights) for op in operators if op.output not in weights)]
    obstacles = list(dict.fromkeys(need for need in needs if isinstance(need, str)))
    level = None if obstacles else max((need for need in needs if isinstance(need, int)), default=1)
    floats = [x.data for op in operators for x in op.inputs if x.data is not None and x.data.is_floating_point()]
    peak = max([peak, *(float(data.abs().nan_to_num(0, 0).max()) for data in floats)])
    return Nnapi(level, obstacles, peak <= _LARGEST)


def _widens_weights(operator: Operator) -> bool:
    """Whether this is a DEQUANTIZE of float16 weights that the delegate drops.

    One that computes a model output, and so has a name, does not count.
    """
    return operator.kind == "DEQUANTIZE" and _is_half_constant(operator.inputs[0]) and not operator.output.name


def _is_half_constant(operand: Operand) -> bool:
    return operand.dtype == torch.float16 and operand.data is not None


def _need(operator: Operator, weights: Collection[Operand]) -> int | str:
    """The feature level that the operator needs, or a description of what no level supports."""
    kind, support = operator.kind, _SUPPORT.get(operator.kind)
    if support is None:
        return kind
    x = operator.inputs[_DATA_INPUT.get(kind, 0)]
    if (level := support.level(x.dtype)) is None:
        return f"{kind} on {dtype_name(x.dtype)}"
    obstacle = _shape_obstacle(operator, x, support) or _operand_obstacle(operator, x, support, weights)
    return f"{kind} {obstacle}" if obstacle else max(level, _case_level(operator, x))


def _shape_obstacle(operator: Operator, x: Operand, support: Support) -> str | None:
    kind, inputs, output = operator.kind, operator.inputs, operator.output
    if support.most_axes and (rank := max(len(x.shape), len(output.shape))) > support.most_axes:
        return f"on {rank} axes"
    scalars = [y for y in (inputs if kind in ("GATHER", "LOGICAL_AND", "LOGICAL_OR") else [x]) if not y.shape]
    if (scalars and kind not in _TAKE_SCALARS) or (not output.shape and kind not in _GIVE_SCALARS):
        return "on a scalar"
    match kind:
        case "MAXIMUM" | "MINIMUM" if any(not y.shape and y.data is None for y in inputs):
            return "on a computed scalar"
        case "FULLY_CONNECTED" if len(x.shape) == 1:
            return "on 1 axis"
        case "SELECT" if len({y.shape for y in inputs}) > 1:
            return "that broadcasts"
        case "BATCH_MATMUL" if x.shape[:-2] != inputs[1].shape[:-2]:
            return "that broadcasts"
        case "CONV_2D" if x.shape[3] != inputs[1].shape[3]:
            # It passes validation, but the delegate gives GROUPED_CONV_2D 8 or 11 operands and NNAPI wants 9 or 12.
            return "with groups"
    return None


def _operand_obstacle(operator: Operator, x: Operand, support: Support, weights: Collection[Operand]) -> str | None:
    """The delegate validates float16 constants as float16, but hands them to NNAPI as float32."""
    kind, inputs, dtype = operator.kind, operator.inputs, operator.output.dtype
    if not support.float16 and any(y in weights for y in (inputs if kind == "BATCH_MATMUL" else [x])):
        return "on float16 weights"
    if any(map(_is_half_constant, inputs)):
        return "on a float16 constant"
    if any(inputs[at].data is None and inputs[at] not in weights for at in _CONSTANT_INPUTS.get(kind, ())):
        return "with a computed parameter"
    if kind == "MEAN" and x.quantizer != operator.output.quantizer:
        return "that changes the scale"
    if kind == "CAST" and x.dtype != dtype and (torch.int8 in (x.dtype, dtype) or not support.level(dtype)):
        return f"from {dtype_name(x.dtype)} to {dtype_name(dtype)}"  # NNAPI casts int8 only to itself
    return None


def _case_level(operator: Operator, x: Operand) -> int:
    """The level that the operator's options, shapes and quantization need."""
    output, options = operator.output, operator.options[1] if operator.options else {}
    if any(map(options.get, ("alignCorners", "halfPixelCenters", "keepNumDims"))):
        return 4
    match operator.kind:
        case "QUANTIZE" | "CAST" if output.dtype == torch.int8:
            return 4
        case "DEQUANTIZE" if x.dtype == torch.int8:
            return 4 if x.quantizer and x.quantizer.zero_points[0] else 3
        case "FULLY_CONNECTED" if operator.inputs[1].quantizer:  # whose weights the delegate turns into floats
            return 3
        case "HARD_SWISH" if len(x.shape) > 4:
            return 4
        case "SOFTMAX" if len(x.shape) not in (2, 4):
            return 3
        case "RESIZE_BILINEAR" if output.shape[1] != output.shape[2]:
            return 3
        case "CONCATENATION" if len({y.quantizer for y in (*operator.inputs, output)}) > 1:
            return 3
    is_dilated = max(options.get("dilationHFactor", 1), options.get("dilationWFactor", 1)) > 1
    return 3 if is_dilated or not output.shape else 1

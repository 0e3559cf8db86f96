import pytest
import torch
import torch.nn.functional as F
from torch import bool as boolean
from torch import float16, float32, int8, int32, nn, uint8

from unjit.converter.targets.litert.nnapi import check
from unjit.converter.targets.litert.operands import Operand, Operator, Quantizer

IMAGE, VOLUME = (1, 4, 4, 2), (1, 2, 3, 4, 5)


def tensor(dtype=float32, shape=IMAGE, quantizer=None):
    return Operand(shape, dtype, quantizer=quantizer and Quantizer(*((number,) for number in quantizer)))


def shaped(*shape):
    return tensor(shape=shape)


def constant(*shape, dtype=float32, value=1):
    return Operand(shape, dtype, torch.full(shape, value, dtype=dtype))


AXES, SCALAR, MASK = constant(4, dtype=int32), shaped(), tensor(boolean)


def op(kind, *inputs, to=None, **options):
    """Unless `to` is given, the result is like the first input."""
    x = inputs[0]
    return Operator(
        kind, list(inputs), to or Operand(x.shape, x.dtype, quantizer=x.quantizer), ("", options) if options else None
    )


def need(*operators):
    """The feature level, or the one obstacle."""
    result = check(operators, 1.0)
    assert len(result.obstacles) == (result.level is None)
    return result.level or result.obstacles[0]


def on(kind, dtype=float32, shape=IMAGE):
    x = tensor(dtype, shape)
    if kind == "SELECT":
        return op(kind, tensor(boolean, shape), x, x, to=tensor(dtype, shape))
    return op(kind, x, AXES if kind in ("RESHAPE", "TRANSPOSE", "GATHER") else x)


@pytest.mark.parametrize("kind", ["SELECT_V2", "GELU", "CEIL", "ROUND", "FLOOR_DIV", "FLOOR_MOD", "ATAN2", "SIGN"])
def test_an_operator_that_the_delegate_does_not_map(kind):
    assert need(on(kind)) == kind


DTYPES = float32, int32, uint8, int8, float16, boolean
LEVELS = {
    "RESHAPE": (1, 6, 1, 1, None, None),
    "CONCATENATION": (1, None, 1, 1, 3, None),
    "TRANSPOSE": (2, None, 2, 2, 3, None),
    "STRIDED_SLICE": (2, None, 2, 2, None, None),
    "PAD": (2, None, 3, 3, None, None),
    "PADV2": (3, None, 3, 3, None, None),
    "MIRROR_PAD": (7, 7, 7, 7, None, None),
    "SLICE TILE SELECT": (3, 3, 3, 3, None, None),
    "GATHER ARG_MAX ARG_MIN": (3, 3, 3, 3, 3, None),
    "EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL": (3, 3, 3, 3, None, 3),
    "LOGICAL_AND LOGICAL_OR LOGICAL_NOT REDUCE_ANY": (None, None, None, None, None, 3),
    # Arithmetic is written only in 32 bits.
    "ADD MUL": (1, 4),
    "SUB": (2, 4),
    "DIV MEAN": (2, None),
    "NEG MAXIMUM MINIMUM": (3, 3),
    "RELU RELU6 RELU_N1_TO_1 LOGISTIC TANH FLOOR SOFTMAX HARD_SWISH AVERAGE_POOL_2D MAX_POOL_2D": (1, None),
    "ABS EXP LOG POW SQRT RSQRT SIN COS LEAKY_RELU SUM REDUCE_PROD REDUCE_MAX REDUCE_MIN": (3, None),
    "BATCH_MATMUL": (6, 6),
}


@pytest.mark.parametrize(("kind", "levels"), [(kind, row) for kinds, row in LEVELS.items() for kind in kinds.split()])
def test_the_level_for_each_dtype(kind, levels):
    expected = {dtype: level or f"{kind} on {str(dtype)[6:]}" for dtype, level in zip(DTYPES, levels, strict=False)}
    assert {dtype: need(on(kind, dtype)) for dtype in expected} == expected


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op("CAST", tensor(), to=tensor(int32)), 3),
        (op("CAST", tensor(uint8, quantizer=(0.5, 9)), to=tensor(int32)), 3),
        (op("CAST", MASK, to=tensor()), "CAST on bool"),
        (op("CAST", tensor(), to=MASK), "CAST from float32 to bool"),
        (op("CAST", tensor(int8, quantizer=(0.5, 9)), to=tensor(int32)), "CAST from int8 to int32"),
        (op("CAST", tensor(int8)), 4),
        (op("QUANTIZE", tensor(), to=tensor(uint8, quantizer=(0.5, 9))), 3),
        (op("QUANTIZE", tensor(), to=tensor(int8, quantizer=(0.5, 9))), 4),
        (op("DEQUANTIZE", tensor(uint8, quantizer=(0.5, 9)), to=tensor()), 1),
        (op("DEQUANTIZE", tensor(int8, quantizer=(0.5, 0)), to=tensor()), 3),
        (op("DEQUANTIZE", tensor(int8, quantizer=(0.5, 9)), to=tensor()), 4),
        (op("DEQUANTIZE", tensor(float16), to=tensor()), "DEQUANTIZE on float16"),
        (op("CONCATENATION", tensor(uint8, quantizer=(0.5, 9)), tensor(uint8, quantizer=(0.5, 9))), 1),
        (op("CONCATENATION", tensor(uint8, quantizer=(0.5, 9)), tensor(uint8, quantizer=(0.5, 8))), 3),
        (op("CONCATENATION", tensor(float16), constant(*IMAGE, dtype=float16)), "CONCATENATION on a float16 constant"),
    ],
)
def test_changes_of_dtype_and_scale(operator, expected):
    assert need(operator) == expected


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (on("SIN", shape=VOLUME), 3),
        (on("COS", shape=VOLUME), "COS on 5 axes"),
        (on("HARD_SWISH", shape=VOLUME), 4),
        (on("PAD", shape=VOLUME), "PAD on 5 axes"),
        (on("REDUCE_ANY", boolean, VOLUME), "REDUCE_ANY on 5 axes"),
        (op("RESHAPE", tensor(), AXES, to=shaped(*VOLUME)), "RESHAPE on 5 axes"),
        (on("SOFTMAX", shape=(2, 3)), 1),
        (on("SOFTMAX", shape=(2, 3, 4)), 3),
        (op("FULLY_CONNECTED", shaped(3, 4), constant(2, 4), constant(2), to=shaped(3, 2)), 1),
        (op("FULLY_CONNECTED", shaped(4), constant(2, 4), constant(2), to=shaped(1, 2)), "FULLY_CONNECTED on 1 axis"),
        (op("BATCH_MATMUL", shaped(2, 3, 4), shaped(2, 4, 5)), 6),
        (op("BATCH_MATMUL", shaped(2, 3, 4), shaped(1, 4, 5)), "BATCH_MATMUL that broadcasts"),
        (op("BATCH_MATMUL", shaped(1, 3, 4), shaped(4, 5)), "BATCH_MATMUL that broadcasts"),
        (op("SELECT", MASK, tensor(), shaped(1, 1, 1, 1), to=tensor()), "SELECT that broadcasts"),
        (op("SELECT", tensor(boolean, (1,)), tensor(), tensor(), to=tensor()), "SELECT that broadcasts"),
    ],
)
def test_ranks_and_broadcasting(operator, expected):
    assert need(operator) == expected


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op("ADD", SCALAR, tensor(), to=tensor()), 1),
        (op("ADD", SCALAR, SCALAR), 3),
        (op("MAXIMUM", tensor(), constant()), 3),
        (op("MAXIMUM", tensor(), SCALAR), "MAXIMUM on a computed scalar"),
        (op("EXP", SCALAR), "EXP on a scalar"),
        (op("LOGICAL_AND", MASK, tensor(boolean, ())), "LOGICAL_AND on a scalar"),
        (op("GATHER", tensor(), constant(dtype=int32), to=shaped(4, 4, 2)), "GATHER on a scalar"),
        (op("RESHAPE", shaped(1), constant(0, dtype=int32), to=SCALAR), "RESHAPE on a scalar"),
        (op("SUM", tensor(), AXES, to=SCALAR), "SUM on a scalar"),
        (op("ARG_MAX", shaped(5), constant(dtype=int32), to=tensor(int32, ())), 3),
        (op("PADV2", tensor(), AXES, constant()), 3),
    ],
)
def test_scalars(operator, expected):
    assert need(operator) == expected


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op("CONV_2D", tensor(), constant(2, 1, 1, 2), constant(2), dilationHFactor=1), 1),
        (op("CONV_2D", tensor(), constant(2, 1, 1, 2), constant(2), dilationHFactor=2), 3),
        (op("CONV_2D", shaped(1, 4, 4, 4), constant(4, 1, 1, 2), constant(4)), "CONV_2D with groups"),
        (op("DEPTHWISE_CONV_2D", tensor(), constant(1, 1, 1, 2), constant(2)), 1),
        (op("DEPTHWISE_CONV_2D", tensor(), constant(1, 1, 1, 2), constant(2), dilationWFactor=2), 3),
        (op("TRANSPOSE_CONV", AXES, constant(2, 1, 1, 2), tensor(), to=tensor()), 3),
        (op("TRANSPOSE_CONV", AXES, tensor(), tensor(), to=tensor()), "TRANSPOSE_CONV with a computed parameter"),
        (op("RESHAPE", tensor(), tensor(int32, (4,))), "RESHAPE with a computed parameter"),
        (op("FULLY_CONNECTED", tensor(), constant(2, 2), constant(2), keepNumDims=True), 4),
        (op("RESIZE_BILINEAR", tensor(), AXES, to=shaped(1, 8, 8, 2)), 1),
        (op("RESIZE_BILINEAR", tensor(), AXES, to=shaped(1, 8, 6, 2)), 3),
        (op("RESIZE_BILINEAR", tensor(), AXES, alignCorners=True), 4),
        (op("RESIZE_BILINEAR", tensor(), AXES, halfPixelCenters=True), 4),
        (op("RESIZE_NEAREST_NEIGHBOR", tensor(), AXES), 3),
    ],
)
def test_layers_and_parameters(operator, expected):
    assert need(operator) == expected


WIDENING = op("DEQUANTIZE", constant(*IMAGE, dtype=float16), to=tensor())
WEIGHTS = WIDENING.output


@pytest.mark.parametrize(
    ("operator", "expected"),
    [
        (op("CONV_2D", tensor(), WEIGHTS, constant(1)), 1),
        (op("TRANSPOSE_CONV", AXES, WEIGHTS, tensor(), to=tensor()), 3),
        (op("CONCATENATION", WEIGHTS, tensor()), 1),
        (op("GATHER", WEIGHTS, tensor(int32, (3,))), 3),
        (op("MUL", tensor(), WEIGHTS), 1),
        (op("MUL", WEIGHTS, tensor()), "MUL on float16 weights"),
        (op("SELECT", MASK, tensor(), WEIGHTS, to=tensor()), 3),
        (op("SELECT", MASK, WEIGHTS, tensor(), to=tensor()), "SELECT on float16 weights"),
        (op("BATCH_MATMUL", tensor(), WEIGHTS), "BATCH_MATMUL on float16 weights"),
    ],
)
def test_float16_weights_behind_dequantize(operator, expected):
    assert need(WIDENING, operator) == expected


def test_float16_weights_that_the_model_returns():
    assert need(WIDENING._replace(output=Operand(IMAGE, float32, name="output"))) == "DEQUANTIZE on float16"


def test_the_highest_level_counts_and_each_obstacle_is_named_once():
    assert need(on("ADD"), on("SUB", int32), on("SIN")) == 4
    result = check([on("GELU"), on("ADD"), on("DIV", int32), on("GELU")], 1.0)
    assert (result.level, result.obstacles) == (None, ["GELU", "DIV on int32"])


@pytest.mark.parametrize(("peak", "weight", "fits"), [(65_504, -65_504, True), (70_000, 1, False), (1, -70_000, False)])
def test_an_activation_or_a_weight_beyond_float16_is_flagged(peak, weight, fits):
    assert check([op("MUL", tensor(), constant(1, value=weight))], peak).fits_float16 == fits


def test_a_model_with_float16_weights(exported, folder):
    nnapi = exported("litert", nn.Linear(16, 8), torch.ones(3, 16), precision="fp16", verify=False).nnapi
    assert (nnapi.level, nnapi.obstacles, nnapi.fits_float16) == (1, [], True)

    from ai_edge_litert import schema_py_generated as schema

    codes = schema.ModelT.InitFromPackedBuf((folder / "model.tflite").read_bytes()).operatorCodes
    assert schema.BuiltinOperator.DEQUANTIZE in [code.builtinCode for code in codes]
    assert {code.version for code in codes} == {1}  # the check takes this for granted


def test_a_model_that_is_kept_off_and_exceeds_float16(exported):
    nnapi = exported("litert", lambda x: (F.gelu(x * 300) * 300).cos(), torch.ones(2, 3), verify=False).nnapi
    assert (nnapi.level, nnapi.obstacles, nnapi.fits_float16) == (None, ["GELU"], False)

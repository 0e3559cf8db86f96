"""onnxruntime's own ops, against onnxruntime: node by node, and as its optimiser and its quantizer leave them."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import quantization
from torch import nn

import unjit
from unjit.converter.sources.onnx.contrib import DEFINITIONS

IN_OWN_DOMAIN = ("LayerNormalization", "SimplifiedLayerNormalization", "ConvInteger", "QLinearConv", "QLinearMatMul")


class In:
    """An input of the model. All other operands are stored."""

    def __init__(self, x):
        self.x = torch.as_tensor(x)


def f(*shape, scale=1.0):
    return torch.randn(shape) * scale


def u8(*shape):
    return torch.randint(256, shape, dtype=torch.uint8)


def i8(*shape):
    return torch.randint(-127, 128, shape, dtype=torch.int8)


def i32(*values):
    return torch.tensor(values, dtype=torch.int32)


def grid(scale=0.02, zero=120):
    return torch.tensor(scale), torch.tensor(zero, dtype=torch.uint8)


def columns(count):
    return torch.rand(count) / 100 + 0.001


def four_bits(element, *shape):
    values = np.random.default_rng(0).integers(16, size=shape) - 8 * (element == TensorProto.INT4)
    return values.astype(helper.tensor_dtype_to_np_dtype(element))


def padded():
    return In(i32([1, 1, 1, 1, 0], [1, 1, 0, 0, 0]))


def projection():
    return In(f(2, 5, 16)), f(16, 48, scale=0.3), f(48)


def qkv(queries=5, groups=2):
    return In(f(2, queries, 32)), In(f(2, queries, 16 * groups)), In(f(2, queries, 16 * groups))


def tables():
    return f(20, 8).cos(), f(20, 8).sin()


def node(op, *operands, outputs=1, **attributes):
    return op, operands, outputs, attributes


HEADS, GROUPS, BLOCKS = {"num_heads": 2}, {"num_heads": 2, "kv_num_heads": 1}, {"K": 40, "N": 6, "block_size": 16}
NODES = {
    "norm": lambda: node("LayerNormalization", In(f(2, 5, 8)), f(8), f(8), epsilon=0.1),
    "rms": lambda: node("SimplifiedLayerNormalization", In(f(2, 5, 8)), f(8), epsilon=0.1),
    "skip": lambda: node("SkipLayerNormalization", In(f(2, 5, 8)), In(f(2, 5, 8)), f(8), f(8), f(8), outputs="+--+"),
    "skip_rms": lambda: node("SkipSimplifiedLayerNormalization", In(f(2, 5, 8)), In(f(5, 8)), f(8), f(8), epsilon=0.1),
    "embed": lambda: node(
        "EmbedLayerNormalization",
        In(u8(2, 5).int()),
        padded(),
        f(256, 8),
        f(9, 8),
        f(2, 8),
        f(8),
        f(8),
        padded(),
        outputs=3,
    ),
    "embed_plain": lambda: node(
        "EmbedLayerNormalization", In(u8(2, 5).int()), None, f(256, 8), f(9, 8), None, f(8), f(8), outputs=2
    ),
    "q_embed": lambda: node(
        "QEmbedLayerNormalization",
        In(u8(2, 5).int()),
        padded(),
        u8(256, 8),
        u8(9, 8),
        u8(2, 8),
        u8(8),
        u8(8),
        padded(),
        *columns(5).unbind(),
        *u8(5).unbind(),
        outputs=2,
    ),
    "lstm_lengths": lambda: node(
        "DynamicQuantizeLSTM",
        In(f(9, 3, 8)),
        u8(2, 8, 64),
        u8(2, 16, 64),
        None,
        In(i32(7, 2, 4)),
        None,
        None,
        None,
        columns(2),
        u8(2) // 8 + 112,
        columns(2),
        u8(2) // 8 + 112,
        direction="bidirectional",
        hidden_size=16,
        outputs=3,
    ),
    "gelu": lambda: node("Gelu", In(f(9))),
    "bias_gelu": lambda: node("BiasGelu", In(f(2, 9)), f(9)),
    "fast_gelu": lambda: node("FastGelu", In(f(2, 9)), f(9)),
    "quick_gelu": lambda: node("QuickGelu", In(f(9)), alpha=1.702),
    "conv": lambda: node(
        "FusedConv",
        In(f(1, 2, 5, 5)),
        f(3, 2, 3, 3),
        f(3),
        activation="Clip",
        activation_params=[-1.0, 2.0],
        pads=[1] * 4,
    ),
    "conv_sum": lambda: node("FusedConv", In(f(1, 2, 5, 5)), f(3, 2, 1, 1), f(3), In(f(1, 3, 5, 5)), activation="Relu"),
    "gemm": lambda: node(
        "FusedGemm", In(f(2, 4)), f(3, 4), f(3), transB=1, activation="LeakyRelu", activation_alpha=0.3
    ),
    "matmul": lambda: node("FusedMatMul", In(f(4, 2, 3)), In(f(2, 5, 3)), transBatchA=1, transB=1, alpha=0.3),
    "old_matmul": lambda: node("TransposeMatMul", In(f(4, 2)), In(f(4, 5)), transA=1),
    "sample": lambda: node("GridSample", In(f(1, 2, 4, 4)), In(f(1, 3, 3, 2)), mode="bilinear", padding_mode="border"),
    "triangle": lambda: node("Trilu", In(f(4, 4)), upper=0),
    "attention": lambda: node("Attention", *projection(), padded(), **HEADS),
    "lengths": lambda: node("Attention", *projection(), In(i32(5, 3)), None, In(f(2, 2, 5, 5)), scale=0.2, **HEADS),
    "both_ends": lambda: node("Attention", *projection(), In(i32(5, 4, 1, 2)), qkv_hidden_sizes=[12, 12, 24], **HEADS),
    "causal": lambda: node("Attention", *projection(), unidirectional=1, **HEADS),
    "past": lambda: node("Attention", *projection(), None, In(f(2, 2, 2, 3, 8)), unidirectional=1, outputs=2, **HEADS),
    "integer_attention": lambda: node(
        "QAttention",
        In(u8(2, 5, 16)),
        i8(16, 48),
        f(48),
        grid()[0],
        torch.tensor(0.002),
        padded(),
        grid()[1],
        i8(),
        **HEADS,
    ),
    "heads": lambda: node("MultiHeadAttention", *qkv(), f(96), padded(), In(f(1, 2, 5, 5)), **HEADS),
    "heads_past": lambda: node(
        "MultiHeadAttention",
        *qkv(2),
        None,
        None,
        None,
        In(f(2, 2, 3, 16)),
        In(f(2, 2, 3, 16)),
        unidirectional=1,
        outputs=3,
        **HEADS,
    ),
    "cross": lambda: node("MultiHeadAttention", In(f(2, 3, 32)), In(f(2, 2, 7, 16)), In(f(2, 2, 7, 16)), **HEADS),
    "prompt": lambda: node(
        "GroupQueryAttention", *qkv(5, 1), None, None, i32(4, 4), i32(5), outputs=3, local_window_size=3, **GROUPS
    ),
    "step": lambda: node(
        "GroupQueryAttention",
        *qkv(1, 1),
        In(f(2, 1, 6, 16)),
        In(f(2, 1, 6, 16)),
        i32(6, 3),
        i32(7),
        *tables(),
        do_rotary=1,
        outputs=3,
        **GROUPS,
    ),
    "packed": lambda: node(
        "GroupQueryAttention",
        In(f(1, 3, 64)),
        None,
        None,
        In(f(1, 1, 2, 16)),
        In(f(1, 1, 2, 16)),
        i32(4),
        i32(5),
        *tables(),
        do_rotary=1,
        rotary_interleaved=1,
        outputs=3,
        **GROUPS,
    ),
    "rotary": lambda: node("RotaryEmbedding", In(f(2, 5, 32)), In(torch.randint(20, (2, 5))), *tables()),
    "rotary_part": lambda: node(
        "RotaryEmbedding", In(f(2, 2, 5, 24)), In([3]), *tables(), interleaved=1, rotary_embedding_dim=16, **HEADS
    ),
    "quantize": lambda: node("QuantizeLinear", In(f(3, 9)), *grid()),
    "dequantize": lambda: node("DequantizeLinear", In(u8(3, 9)), *grid()),
    "q_conv": lambda: node(
        "QLinearConv",
        In(u8(1, 4, 6, 6)),
        *grid(),
        i8(6, 2, 3, 3),
        columns(6),
        i8(6) * 0,
        *grid(0.05),
        u8(6).int() * 20,
        group=2,
        pads=[1] * 4,
    ),
    "q_matmul": lambda: node("QLinearMatMul", In(u8(2, 3, 8)), *grid(), i8(8, 5), columns(5), i8(5) * 0, *grid(0.05)),
    "q_gemm": lambda: node(
        "QGemm",
        In(u8(3, 8)),
        *grid(),
        i8(5, 8),
        columns(5),
        i8(5) * 0,
        u8(5).int() * 20,
        *grid(0.05),
        transB=1,
        alpha=0.7,
    ),
    "q_gemm_float": lambda: node("QGemm", In(u8(3, 8)), *grid(), u8(8, 5), *grid()),
    "q_add": lambda: node("QLinearAdd", In(u8(9, 9)), *grid(), In(u8(9)), *grid(0.013, 7), *grid(0.0371)),
    "q_mul": lambda: node("QLinearMul", In(u8(9, 9)), *grid(), In(u8(9)), *grid(0.013, 7), *grid(0.0371)),
    "q_sigmoid": lambda: node("QLinearSigmoid", In(u8(99)), *grid(), *grid(1 / 256, 0)),
    "q_leaky": lambda: node("QLinearLeakyRelu", In(u8(99)), *grid(), *grid(0.013), alpha=0.3),
    "q_mean": lambda: node("QLinearGlobalAveragePool", In(u8(2, 3, 3, 5)), *grid(), *grid(0.013), channels_last=1),
    "q_pool": lambda: node(
        "QLinearAveragePool", In(u8(2, 3, 6, 6)), *grid(), *grid(0.013), kernel_shape=[3, 3], strides=[2, 2]
    ),
    "q_softmax": lambda: node("QLinearSoftmax", In(u8(9, 5)), *grid(), *grid(1 / 256, 0), axis=-1, opset=13),
    "q_concat": lambda: node("QLinearConcat", *grid(0.031), In(u8(2, 3)), *grid(), In(u8(2, 4)), *grid(0.013), axis=1),
    "q_where": lambda: node("QLinearWhere", In(f(9) > 0), In(u8(9)), *grid(), In(u8(9)), *grid(0.013), *grid(0.031)),
    "integer_conv": lambda: node("ConvInteger", In(u8(1, 2, 5, 5)), u8(3, 2, 3, 3), grid()[1], u8(), pads=[1] * 4),
    "dynamic": lambda: node("DynamicQuantizeMatMul", In(f(2, 3, 8)), i8(8, 5), columns(5), None, f(5)),
    "to_float": lambda: node(
        "MatMulIntegerToFloat", In(u8(3, 8)), i8(8, 5), grid()[0], columns(5), grid()[1], None, f(5)
    ),
    "lstm": lambda: node(
        "DynamicQuantizeLSTM",
        In(f(30, 2, 8)),
        u8(2, 8, 64),
        u8(2, 16, 64),
        f(2, 128),
        None,
        In(f(2, 2, 16)),
        None,
        None,
        columns(2),
        u8(2) // 8 + 112,
        columns(2),
        u8(2) // 8 + 112,
        direction="bidirectional",
        hidden_size=16,
        outputs=3,
    ),
    "bits": lambda: node("MatMulNBits", In(f(2, 3, 40)), u8(6, 3, 8), f(18), bits=4, accuracy_level=4, **BLOCKS),
    "bits_zeros": lambda: node("MatMulNBits", In(f(3, 40)), u8(6, 3, 8), f(6, 3), u8(12), None, f(6), bits=4, **BLOCKS),
    "bits_float_zeros": lambda: node("MatMulNBits", In(f(3, 40)), u8(6, 3, 8), f(18), f(18) + 8, bits=4, **BLOCKS),
    "bytes": lambda: node("MatMulNBits", In(f(3, 40)), u8(6, 3, 16), f(6, 3), u8(6, 3), bits=8, **BLOCKS),
    "fp4": lambda: node("MatMulBnb4", In(f(3, 40)), u8(120), f(15), quant_type=0, **BLOCKS),
    "nf4": lambda: node("MatMulBnb4", In(f(3, 40)), u8(120), f(15), quant_type=1, **BLOCKS),
    "rows": lambda: node("GatherBlockQuantized", u8(9, 16), In([[1, 8, 3]]), f(9, 2), block_size=16),
    "rows_zeros": lambda: node("GatherBlockQuantized", u8(9, 16), In([1, 8]), f(9, 2), u8(9, 1), block_size=16),
    "rows_signed": lambda: node(
        "GatherBlockQuantized", four_bits(TensorProto.INT4, 9, 32), In([1, 8]), f(9, 2), block_size=16
    ),
    "rows_unsigned": lambda: node(
        "GatherBlockQuantized", four_bits(TensorProto.UINT4, 9, 32), In([1, 8]), f(9, 2), block_size=16
    ),
}


def saved_node(path, op, operands, outputs, attributes):
    """Returns the example."""
    names = [f"operand{at}" * (x is not None) for at, x in enumerate(operands)]
    results = [
        f"result{at}" * (mark == "+") for at, mark in enumerate("+" * outputs if isinstance(outputs, int) else outputs)
    ]
    given = {name: x.x for name, x in zip(names, operands, strict=True) if isinstance(x, In)}
    body = helper.make_graph(
        [helper.make_node(op, names, results, domain="" if op in IN_OWN_DOMAIN else "com.microsoft", **attributes)],
        op,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.numpy().dtype), x.shape)
            for name, x in given.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in results if name],
        [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in zip(names, operands, strict=True)
            if name and name not in given
        ],
    )
    opsets = [helper.make_opsetid("", 14), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(body, opset_imports=opsets, ir_version=10), path)
    return tuple(given.values())


@pytest.mark.parametrize("name", NODES)
def test_a_node_agrees_with_onnxruntime(name, tmp_path):
    example = saved_node(path := tmp_path / "node.onnx", *NODES[name]())
    conversion = unjit.convert(path, tmp_path / "out", examples=[example])
    assert conversion.verdict.executor.startswith("onnxruntime") and not conversion.notes


def test_causal_attention_rejects_lengths_at_which_onnxruntime_reads_beyond_its_mask(written, tmp_path, imported):
    path = written(
        """(float[b, s, 16] q, float[b, t, 16] k) => (float[b, s, 16] y)
        { y = com.microsoft.MultiHeadAttention <num_heads = 2, unidirectional = 1> (q, k, k) }""",
        more=', "com.microsoft" : 1',
    )
    unjit.convert(path, tmp_path / "out", inputs=["1x4x16", "1x4x16"])
    with pytest.raises(ValueError, match="one new key for each query"):
        imported(tmp_path / "out").load()(f(1, 3, 16), f(1, 5, 16))


def test_every_definition_has_a_node():
    assert {make()[0] for make in NODES.values()} == set(DEFINITIONS)


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: node("Attention", *projection(), do_rotary=1, **HEADS),
            unjit.UnsupportedError,
            "Attention with do_rotary",
        ),
        (
            lambda: node("SkipLayerNormalization", In(f(2, 8)), In(f(2, 8)), f(8), outputs=2),
            unjit.UnsupportedError,
            "output 2 is read",
        ),
        (lambda: node("Attention", *projection()), unjit.InputError, "lacks a valid num_heads"),
        (lambda: node("BiasGelu", In(f(2))), unjit.InputError, "lacks its input 2"),
    ],
)
def test_what_a_definition_does_not_cover_is_refused(make, error, message, tmp_path):
    saved_node(path := tmp_path / "node.onnx", *make())
    with pytest.raises(error, match=message):
        unjit.convert(path, tmp_path / "out")


def kinds_in(path):
    return {each.op_type for each in onnx.load(path).graph.node}


def test_a_transformer_from_the_optimiser(exported, tmp_path):
    layers = nn.Sequential(
        *(nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True) for _ in range(2))
    )
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path := tmp_path / "optimised.onnx")
    onnxruntime.InferenceSession(exported(layers, torch.randn(2, 5, 16), opset_version=14), options)
    assert kinds_in(path) & {"BiasGelu", "Gelu"}
    assert all(unjit.convert(path, tmp_path / "out", to=["onnx", "ncnn"]).targets)


def test_a_network_from_the_quantizer_stays_in_integers(exported, tmp_path):
    class Calls(quantization.CalibrationDataReader):
        left = [{"x": f(1, 3, 16, 16).numpy()} for _ in range(4)]

        def get_next(self):
            return self.left.pop() if self.left else None

    model = nn.Sequential(
        nn.Conv2d(3, 64, 3),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(64, 128, 3),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(128, 9),
    )
    source, path = exported(model, f(1, 3, 16, 16)), tmp_path / "small.onnx"
    quantization.quantize_static(
        source, path, Calls(), quantization.QuantFormat.QOperator, activation_type=quantization.QuantType.QUInt8
    )
    assert {"QLinearConv", "QGemm"} <= kinds_in(path)
    assert all(unjit.convert(path, tmp_path / "out", to=["litert"]).targets)
    assert (tmp_path / "out/model.tflite").stat().st_size < 0.3 * source.stat().st_size

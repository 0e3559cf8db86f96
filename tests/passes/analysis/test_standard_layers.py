"""A standard layer comes back as itself, and as a class of its own where today's layer would compute something else."""

import re

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from tests.op_coverage.functions import Call
from tests.op_coverage.layers import as_children, as_root
from tests.op_coverage.trial import trial
from unjit.passes.ops import LAYERS as ROWS

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

_RANKS = (1, 2, 3)
_ACTIVATIONS = """ReLU() ReLU(inplace=True) ReLU6() LeakyReLU(negative_slope=0.2) PReLU(num_parameters=4)
    RReLU(lower=0.2) ELU(alpha=0.5) CELU(alpha=0.5) SELU() GELU(approximate="tanh") SiLU() Mish() GLU(dim=1)
    Hardswish() Hardsigmoid()
    Hardtanh(min_val=-0.5) Hardshrink(lambd=0.2) Softshrink(lambd=0.2) Softplus(beta=2.0) Sigmoid() LogSigmoid() Tanh()
    Softmax(dim=1) Softmax2d() LogSoftmax(dim=1) Softmin(dim=1) Softsign() Tanhshrink() Dropout(p=0.2) Dropout2d(p=0.2)
    AlphaDropout(p=0.2) FeatureAlphaDropout(p=0.2) Flatten(start_dim=2) PixelShuffle(2) PixelUnshuffle(2)
    ChannelShuffle(2)"""

# The text that builds a layer, which is also the text that must come back, and the shapes of its inputs.
# A shape that starts with `i` is for integers.
LAYERS = {
    **dict.fromkeys(_ACTIVATIONS.split(), "2x4x6x6"),
    **{
        text.replace("#", str(rank)): "2x4" + "x6" * rank
        for rank in _RANKS
        for text in [
            "Conv#d(4, 6, 3, stride=2, padding=1, groups=2, bias=False)",
            'Conv#d(4, 2, 3, padding="same", dilation=2)',
            'Conv#d(4, 2, 3, padding=1, padding_mode="reflect")',
            "ConvTranspose#d(4, 6, 3, stride=2, output_padding=1, groups=2)",
            "BatchNorm#d(4, eps=0.1, affine=False)",
            "InstanceNorm#d(4, affine=True, track_running_stats=True)",
            "MaxPool#d(3, stride=2, padding=1, ceil_mode=True)",
            "MaxPool#d(2, return_indices=True)",
            "AvgPool#d(3, stride=1, count_include_pad=False)",
            "AdaptiveAvgPool#d(2)",
            "AdaptiveMaxPool#d(2)",
            "AdaptiveMaxPool#d(2, return_indices=True)",
            "LPPool#d(3.0, 2, stride=1)",
            *(f"{mode}Pad#d({(1, 2) * rank})" for mode in ("Zero", "Reflection", "Replication", "Circular")),
            f"ConstantPad#d({(1, 2) * rank}, 0.5)",
            "Upsample(size=9)" + " " * rank,
        ]
    },
    "Dropout1d(p=0.2)": "2x4x6",
    "Dropout3d(p=0.2)": "2x4x6x6x6",
    "Threshold(0.1, 2.0)": "3x4",
    "Linear(4, 3, bias=False)": "3x4",
    "Bilinear(4, 5, 2)": "3x4 3x5",
    "Embedding(3, 4, padding_idx=1)": "i2x5",
    'EmbeddingBag(3, 4, mode="sum")': "i2x5",
    "SyncBatchNorm(4)": "2x4x6",
    "LayerNorm((4, 6), bias=False)": "2x4x6",
    "RMSNorm(6, eps=0.1)": "2x4x6",
    "GroupNorm(2, 4)": "2x4x6",
    "LocalResponseNorm(3, alpha=0.1, beta=0.5, k=2.0)": "2x4x6",
    "LocalResponseNorm(2)": "2x4x6x6",
    'Upsample(scale_factor=2.0, mode="bilinear", align_corners=True)': "2x4x6x6",
    "Unflatten(1, (2, 2))": "3x4",
    "Unfold(2, stride=2)": "2x4x6x6",
    "Fold((4, 5), 2)": "1x4x12",
    "CosineSimilarity(dim=0)": "3x4 3x4",
    "PairwiseDistance(p=1.0)": "3x4 3x4",
    "LSTM(4, 5, num_layers=2, bidirectional=True, proj_size=2)": "3x2x4",
    "GRU(4, 5, batch_first=True)": "2x3x4 1x2x5",
    'RNN(4, 5, nonlinearity="relu")': "3x2x4",
    "LSTMCell(4, 5)": "3x4",
    "GRUCell(4, 5, bias=False)": "3x4 3x5",
    'RNNCell(4, 5, nonlinearity="relu")': "3x4 3x5",
    **{
        f"{name}Loss({options})": "3x4 3x4"
        for name, options in {
            "L1": 'reduction="sum"', "MSE": 'reduction="none"', "SmoothL1": "beta=0.5", "Huber": "delta=0.5", "BCE": "",
            "BCEWithLogits": "", "KLDiv": "log_target=True", "PoissonNLL": "full=True", "SoftMargin": "",
            "HingeEmbedding": "margin=0.5",
        }.items()
    },
    "NLLLoss(ignore_index=0)": "3x4 i3",
    "CrossEntropyLoss(label_smoothing=0.1)": "3x4 i3",
    "MultiMarginLoss(p=2)": "3x4 i3",
    "MultiLabelMarginLoss()": "3x4 i3x4",
    "CosineEmbeddingLoss(margin=0.5)": "3x4 3x4 i3",
    "MarginRankingLoss(margin=0.5)": "3x4 3x4 3x4",
    "TripletMarginLoss(swap=True)": "3x4 3x4 3x4",
    "CTCLoss(blank=3)": "5x2x4 i2x2 i2 i2",
}  # fmt: skip
# Eager attention takes another way than its trace, so only the scripted form is the same layer.
SCRIPTED_ONLY = {
    "MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True)": "2x3x4 2x5x4 2x5x4",
    'TransformerEncoderLayer(4, 2, dim_feedforward=8, activation="gelu", batch_first=True)': "2x3x4",
    "TransformerDecoderLayer(4, 2, dim_feedforward=8, activation=nn.SiLU(), norm_first=True)": "3x2x4 5x2x4",
    "TransformerDecoder(nn.TransformerDecoderLayer(4, 2, dim_feedforward=8), 2, norm=nn.LayerNorm(4))": "3x2x4 5x2x4",
    "Transformer(d_model=4, nhead=2, num_encoder_layers=1, num_decoder_layers=2, dim_feedforward=8)": "3x2x4 5x2x4",
}
# The traced ones come back only where the rank of their input is proven.
LEFT_OUT = {"scripted": "SyncBatchNorm", "traced": ("InstanceNorm", "LocalResponseNorm(2)", "LSTMCell")}


def inputs(shapes):
    def make(shape):
        sizes = tuple(map(int, shape.removeprefix("i").split("x")))
        return torch.randint(1, 3, sizes) if shape.startswith("i") else torch.rand(sizes)

    return tuple(map(make, shapes.split()))


def call_of(layer, shapes):
    layer = eval(f"nn.{layer}") if isinstance(layer, str) else layer
    return Call(layer.eval(), [], inputs(shapes), {})


def code_of(script, args, method="forward"):
    outcome = trial(script, args, method)
    assert outcome.status == "agrees", outcome.detail
    return re.sub(r",?\n *\)", ")", re.sub(r"\(\n +", "(", outcome.code))


def test_every_layer_of_the_table_is_tried():
    assert {name for name, _ in ROWS} <= {text.partition("(")[0] for text in LAYERS}


@pytest.mark.parametrize("form", ["traced", "scripted"])
def test_each_layer_comes_back_with_its_settings(form):
    layers = LAYERS if form == "traced" else LAYERS | SCRIPTED_ONLY
    texts = [text for text in layers if not text.startswith(LEFT_OUT[form])]
    code = code_of(*as_children([call_of(text, layers[text]) for text in texts], form))
    printed = dict(re.findall(r"self\.layer(\d+) = (.*)", code))
    assert [printed[str(index)] for index in range(len(texts))] == [f"nn.{text.strip()}" for text in texts]


@pytest.mark.parametrize(
    ("text", "shapes", "form"),
    [
        ("Linear(4, 3)", "2x4", "traced"),
        ("LocalResponseNorm(2)", "2x4x6", "traced"),
        ("LSTM(4, 5, num_layers=2)", "3x2x4", "scripted"),
        ("MultiheadAttention(4, 2)", "3x2x4 5x2x4 5x2x4", "scripted"),
    ],
)
def test_a_model_that_is_one_layer_derives_from_it(text, shapes, form):
    code = code_of(*as_root([call_of(text, shapes)], form))
    name, _, arguments = text.partition("(")
    assert f"class Model(nn.{name}):" in code
    assert f"super().__init__({arguments}" in code


def traced(*layers, shapes="2x4x6x6"):
    args = inputs(shapes)
    return code_of(torch.jit.trace(nn.Sequential(*layers).eval(), args), args)


def test_a_traced_norm_without_weights_takes_its_width_from_the_convolution():
    code = traced(nn.Conv2d(4, 6, 1), nn.ReLU(), nn.InstanceNorm2d(6), nn.GroupNorm(2, 6, affine=False))
    assert "nn.InstanceNorm2d(6)" in code
    assert "nn.GroupNorm(2, 6, affine=False)" in code


def test_and_stays_a_function_without_one():
    assert "F.instance_norm(" in traced(nn.InstanceNorm2d(4))


def test_an_adaptive_pool_that_keeps_an_axis():
    assert "nn.AdaptiveAvgPool2d((None, 1))" in traced(nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d((None, 1)))


@pytest.mark.parametrize("axes", _RANKS)
@pytest.mark.parametrize("layer", ["InstanceNorm#d(4, affine=True, track_running_stats=True)", "LocalResponseNorm(2)"])
def test_a_traced_norm_that_goes_by_the_rank_comes_back_after_a_convolution(layer, axes):
    text = f"nn.{layer}".replace("#", str(axes))
    assert text in traced(getattr(nn, f"Conv{axes}d")(4, 4, 1), eval(text), shapes="2x4" + "x6" * axes)


@pytest.mark.parametrize("layer", [nn.Softsign, nn.Tanhshrink, lambda: nn.LocalResponseNorm(2), nn.ReLU])
def test_a_traced_hook_is_not_lost(layer):
    hooked = layer()
    hooked.register_forward_hook(lambda _layer, _args, result: result * 3)
    assert "* 3" in traced(hooked)


def test_a_traced_cell_without_a_state_comes_back_on_a_matrix():
    assert "nn.LSTMCell(8, 5)" in traced(nn.Flatten(), nn.LSTMCell(8, 5), shapes="3x2x4")


def test_a_traced_cell_keeps_the_order_of_its_states():
    class Step(nn.Module):
        def __init__(self):
            super().__init__()
            self.cell = nn.LSTMCell(4, 4)

        def forward(self, x, hidden, cell):
            return self.cell(x, self.cell(x, (hidden, cell)))[::-1]

    args = inputs("3x4 3x4 3x4")
    assert "nn.LSTMCell(4, 4)" in code_of(torch.jit.trace(Step(), args), args)


def test_a_scripted_layer_that_was_changed_inside_gets_its_own_class():
    layer = nn.TransformerDecoderLayer(4, 2, 8)
    layer.norm2.eps = 0.5
    code = code_of(*as_children([call_of(layer, "3x2x4 5x2x4")], "scripted"))
    assert "class TransformerDecoderLayer" in code
    assert "nn.LayerNorm(4, eps=0.5)" in code


def test_a_stack_of_unlike_layers_gets_its_own_class():
    stack = nn.TransformerDecoder(nn.TransformerDecoderLayer(4, 2, 8), 2)
    stack.layers[1] = nn.TransformerDecoderLayer(4, 2, 8, activation="gelu")
    assert "class TransformerDecoder(" in code_of(*as_children([call_of(stack, "3x2x4 5x2x4")], "scripted"))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(4, 5, batch_first=True)

    def forward(self, x, lengths):
        out, _ = self.lstm(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        return pad_packed_sequence(out, batch_first=True)[0]


def test_scripted_packed_sequences():
    code = code_of(torch.jit.script(Packed().eval()), (torch.rand(2, 3, 4), torch.tensor([2, 3])))
    assert "nn.LSTM(4, 5, batch_first=True)" in code
    assert "nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)" in code


def test_traced_packed_sequences():
    args = torch.rand(2, 3, 4), torch.tensor([2, 3])
    assert "torch.lstm(" in code_of(torch.jit.trace(Packed().eval(), args), args)

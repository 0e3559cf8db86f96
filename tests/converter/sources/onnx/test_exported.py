"""What PyTorch's exporter makes of torch's ops converts back, and holds at a second size."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import unjit


class Calls(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def each(*layers):
    return Calls(lambda x, *layers: tuple(layer(x) for layer in layers), *layers)


def assign(x):
    y = x.clone()
    y[:, 1:3, ::2] = 2.0
    y[y > 1] = -1.0
    return y


IMAGES = {
    "convolutions": lambda: each(
        nn.Conv2d(4, 6, 3, stride=2, padding=(1, 2), groups=2),
        nn.Conv2d(4, 2, (2, 4), padding="same"),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="reflect"),
        nn.Conv2d(4, 2, 3, padding=1, padding_mode="circular"),
        nn.ConvTranspose2d(4, 2, 3, stride=2, padding=1, output_padding=1),
    ),
    "pools": lambda: each(
        nn.MaxPool2d(3, 2, 1, ceil_mode=True),
        nn.AvgPool2d(3, 2, 1),
        nn.AvgPool2d(2, ceil_mode=True, count_include_pad=False),
        nn.AdaptiveAvgPool2d(1),
        nn.AdaptiveMaxPool2d(1),
        Calls(lambda x: F.max_pool2d(x, 2, return_indices=True)[1]),
    ),
    "norms": lambda: each(
        nn.BatchNorm2d(4), nn.InstanceNorm2d(4, affine=True), nn.InstanceNorm2d(4), nn.GroupNorm(2, 4), nn.PReLU(4)
    ),
    "activations": lambda: each(
        nn.ReLU6(),
        nn.Hardswish(),
        nn.Hardsigmoid(),
        nn.SiLU(),
        nn.Mish(),
        nn.GELU(),
        nn.ELU(),
        nn.SELU(),
        nn.Softmax(1),
    ),
    "resizing": lambda: each(
        nn.Upsample(scale_factor=2),
        nn.Upsample(scale_factor=1.5),
        nn.Upsample(scale_factor=0.6, mode="bilinear"),
        nn.Upsample(scale_factor=2, mode="bicubic", align_corners=True),
        nn.Upsample(size=(5, 1), mode="bilinear"),
        Calls(lambda x: F.interpolate(x, (x.size(2) * 2, x.size(3) + 1), mode="bilinear")),
        nn.PixelShuffle(2),
    ),
    "pads": lambda: Calls(
        lambda x: (
            F.pad(x, (1, 2, 0, 3, 1, 0), value=-1.5),
            F.pad(x, (1, -2, -1, 3)),
            F.pad(x, (2, 1, 0, 3), "replicate"),
            F.pad(x, (0, -x.size(3) % 4, 0, -x.size(2) % 4)),
            F.pad(x, (0, x.size(3) // 2, 1, 0), "reflect"),
        )
    ),
    "indexing": lambda: Calls(
        lambda x: (
            x[:, 1:, ::2, -3:-1].flip(2, 3),
            x[-1, :, x.size(2) // 2],
            x[:, torch.tensor([2, -1])],
            x.gather(1, x.argmax(1, keepdim=True)),
            x.topk(2, 1)[1],
            x.roll(1, 3),
            x[x > 0],
            assign(x),
        )
    ),
    "shapes": lambda: Calls(
        lambda x: (
            x.flatten(2).transpose(1, 2),
            x[:, :1].expand(-1, 3, x.size(2), -1).repeat(1, 2, 1, 1),
            torch.stack(x.chunk(2, 1), -1),
            x[:1].squeeze(0) / x.size(3) ** 0.5,
            x.new_zeros(x.size(0), x.numel() // 7) + torch.arange(x.numel() // 7),
        )
    ),
}


@pytest.mark.parametrize("opset", [11, 20])
@pytest.mark.parametrize("name", IMAGES)
def test_ops_on_images(name, opset, exported, tmp_path):
    x = torch.randn(2, 4, 9, 10)
    path = exported(IMAGES[name](), x, dynamic=(0, 2, 3), opset_version=opset)
    verdict = unjit.convert(path, tmp_path / "out", examples=[(x,)]).verdict
    assert verdict.executor == "onnxruntime" and len(set(verdict.checked["forward"])) == 2


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        (lambda: nn.LSTM(3, 5, batch_first=True, bidirectional=True), "nn.LSTM(3, 5, bidirectional=True)"),
        (lambda: nn.GRU(3, 5, num_layers=2), "nn.GRU(5, 5)"),
        (lambda: nn.RNN(3, 5, nonlinearity="relu"), "def recur("),
    ],
)
def test_recurrent_layers(layer, expected, exported, code_of):
    x = torch.randn(2, 4, 3)
    assert expected in code_of(exported(Calls(lambda x, rnn: rnn(x)[0], layer()), x, dynamic=(0, 1)), (x,))


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.step = nn.Linear(3, 3)

    def forward(self, x):
        rows = []
        for i in range(x.size(0)):
            row = self.step(x[i])
            if bool(row.sum() > 0):
                row = row.tanh()
            rows.append(row)
        total = torch.stack(rows)
        while bool(total.abs().sum() < 50):
            total = total * 2
        return total


def test_branches_and_loops_of_a_scripted_model(exported, code_of):
    x = torch.randn(6, 3)
    code = code_of(exported(torch.jit.script(Scripted()), x), (x,))
    assert all(text in code for text in ("for i in range(", "while ", "if ", "nn.Linear(3, 3)"))

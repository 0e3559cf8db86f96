"""Where nobody gives an input, one is found from the model's layers, and the summary says which."""

import shlex
from typing import Optional

import pytest
import torch
from torch import Tensor, nn

import unjit


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 4)

    def forward(self, ids: Tensor, mask: Tensor, extra: Optional[Tensor]) -> Tensor:
        return (self.table(ids) * mask.unsqueeze(2)).sum(1)


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(7, 5, 2)

    def forward(self, x: Tensor, hidden: Tensor, cell: Tensor) -> Tensor:
        return self.lstm(x, (hidden, cell))[0]


class Picky(nn.Module):
    def forward(self, x: Tensor, rate: int) -> Tensor:
        if rate != 22050 or x.size(-1) != (441 if rate == 22050 else 320):
            raise ValueError("another frame")
        return x * 2


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 2, 3)

    def forward(self, images: list[Tensor]) -> Tensor:
        assert images[0].dim() == 3
        return self.conv(torch.stack(images))


def flattened():
    return nn.Sequential(
        nn.Conv2d(1, 4, 5), nn.MaxPool2d(2), nn.Conv2d(4, 6, 3, 2), nn.Flatten(), nn.Linear(6 * 17**2, 3)
    )


@pytest.mark.parametrize(
    ("make", "expected"),
    [
        (lambda: nn.Sequential(nn.Linear(47, 3)), ["1x47"]),
        (lambda: nn.Sequential(nn.BatchNorm2d(5), nn.Conv2d(5, 3, 3, 2)), ["1x5x224x224"]),
        (lambda: nn.Sequential(nn.Conv1d(2, 3, 400, 160)), ["1x2x2880"]),
        (flattened, ["1x1x74x74"]),
        (Text, ["1x16:i64:0..50", "1x16:i64", "None"]),
        (Stateful, ["16x1x7", "2x1x5", "2x1x5"]),
        (Picky, ["1x441", "22050"]),
        (Detector, ["3x224x224"]),
    ],
)
def test_a_scripted_file_needs_no_input(saved, cli, make, expected):
    path = saved(torch.jit.script(make().eval()))
    run = cli("convert", path)
    assert run.status == 0, run.err
    words = shlex.split(run.out.partition("assumed")[2].partition(", since")[0])
    assert words[1::2] == expected
    assert cli("convert", path, *words).status == 0


def test_it_asks_only_when_nothing_works(saved, cli):
    def odd(x: Tensor) -> Tensor:
        return x.view(7, 11, 13)

    run = cli("convert", saved(torch.jit.script(odd)))
    assert run.status == 2 and "unjit found no input that it accepts" in run.err and "--input SHAPE" in run.err


def test_the_tries_leave_no_mark_on_the_state(saved, tmp_path, imported):
    class Counter(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))

        def forward(self, x: Tensor) -> Tensor:
            self.calls.add_(1)
            return x + self.calls

    unjit.convert(saved(torch.jit.script(Counter())), tmp_path / "out")
    assert imported(tmp_path / "out").load().calls == 0


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.frames, self.mix = nn.Conv1d(1, 4, 512, 256), nn.Linear(4, 4)

    def forward(self, x, x_lengths, state):
        return self.mix(self.frames(x[:, None]).mean(2) + state[1]) / x_lengths[:, None]


def test_an_onnx_file_gets_sizes_from_its_windows(tmp_path):
    args, names = (torch.randn(2, 999), torch.tensor([9, 9]), torch.randn(2, 2, 4)), ["x", "x_lengths", "state"]
    axes = {"x": {0: "a", 1: "b"}, "x_lengths": {0: "c"}, "state": {1: "d"}}
    torch.onnx.export(
        Listener(), args, path := tmp_path / "model.onnx", input_names=names, dynamic_axes=axes, dynamo=False
    )
    conversion = unjit.convert(path, tmp_path / "out")
    assert conversion.assumed == "--input 1x4352 --input 1:i64:4352..4353 --input 2x1x4"
    assert conversion.assumed in unjit.inspect(path).notes[0]


def test_a_table_of_positions_gives_the_length_and_nothing_is_left_to_broadcasting(tmp_path):
    class Encoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.places = nn.Conv1d(5, 8, 3, 2, 1), nn.Parameter(torch.randn(150, 8))

        def forward(self, x):
            return self.conv(x).permute(0, 2, 1) + self.places

    axes = {"x": {0: "batch", 1: "features", 2: "length"}}
    torch.onnx.export(
        Encoder(), (torch.randn(1, 5, 300),), tmp_path / "a.onnx", input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    assert unjit.convert(tmp_path / "a.onnx", tmp_path / "out").assumed == "--input 1x5x300"

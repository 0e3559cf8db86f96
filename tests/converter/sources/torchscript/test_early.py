"""Files as early versions of torch saved them keep the meaning that they had then."""

import pickle
import zipfile

import pytest
import torch
from torch import Tensor, nn

import unjit


def aged(path, version=3):
    """Without the records that later versions added."""
    with zipfile.ZipFile(path) as archive:
        records = {name: archive.read(name) for name in archive.namelist() if not name.endswith(("byteorder", "_id"))}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in records.items():
            data = pickle.dumps((), 2) if name.endswith(".debug_pkl") else data
            archive.writestr(name, f"{version}\n" if name.endswith("/version") else data)
    return path


@pytest.fixture
def model_of(tmp_path, imported):
    def convert(path, *args):
        assert unjit.convert(path, tmp_path / "out", examples=[args]).verdict
        assert unjit.check(tmp_path / "out", path)
        return imported(tmp_path / "out").load()

    return convert


def test_an_lstm_with_its_weights_in_a_list(saved, model_of):
    class LSTM(nn.Module):
        def __init__(self, layer):
            super().__init__()
            for name, weight in layer.named_parameters():
                self.register_parameter(name, weight)
            self._flat_weights = list(self.parameters())

        def forward(self, input: Tensor) -> Tensor:
            zeros = torch.zeros(1, input.size(1), 5)
            return torch.lstm(input, [zeros, zeros], self._flat_weights, True, 1, 0.0, False, False, False)[0]

    LSTM.__module__, layer, x = "torch.nn.modules.rnn", nn.LSTM(3, 5), torch.randn(4, 2, 3)
    assert torch.allclose(model_of(saved(torch.jit.script(nn.Sequential(LSTM(layer)))), x)(x), layer(x)[0], atol=1e-6)


def test_stft_gives_pairs_and_istft_takes_them(saved, model_of):
    def louder(x: Tensor, window: Tensor):
        pairs = torch.stft(x, 16, 4, window=window)
        return pairs, torch.istft(pairs * 2, 16, 4, window=window)

    x, window = torch.randn(2, 64), torch.hann_window(16)
    pairs, back = model_of(saved(torch.jit.script(louder)), x, window)(x, window)
    assert torch.equal(pairs, torch.view_as_real(torch.stft(x, 16, 4, window=window, return_complex=True)))
    assert torch.allclose(back, 2 * x, atol=1e-5)


def halves(x: Tensor):
    return x // 2, x // (x * 0 + 2), x.clone().floor_divide_(2)


def test_floor_division_rounded_toward_zero_only_in_early_files(saved, model_of):
    x = torch.tensor([-3, 3])
    assert [y.tolist() for y in model_of(aged(saved(torch.jit.script(halves))), x)(x)] == [[-1, 1]] * 3
    assert [y.tolist() for y in model_of(saved(torch.jit.script(halves)), x)(x)] == [[-2, 1]] * 3


def test_torchs_own_upgraders_apply(saved, model_of):
    def early(x: Tensor):
        return x / 2, torch.full([1], 3)

    quotient, filled = model_of(aged(saved(torch.jit.script(early)), version=2), x := torch.tensor([7]))(x)
    assert (quotient.tolist(), filled.dtype) == ([3], torch.float32)


class Talkative(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x * 2

    @torch.jit.export
    def label(self) -> str:
        return self.describe(0.5)

    @torch.jit.export
    def describe(self, level: float) -> str:
        return f"level {level}"

    @torch.jit.export
    def count(self) -> int:
        return 3


def test_a_method_that_forward_does_not_need_blocks_nothing(saved, tmp_path, imported):
    path, folder = saved(torch.jit.script(Talkative())), tmp_path / "out"
    conversion = unjit.convert(path, folder, inputs=["2x3"])
    assert sorted(note.partition(",")[0] for note in conversion.notes) == [
        "left out the method describe",
        "left out the method label",
    ]
    model = imported(folder).load()
    assert (model.count(), hasattr(model, "label")) == (3, False)
    assert unjit.check(folder, path, inputs=["4x4"])
    with pytest.raises(unjit.UnsupportedError, match="in the method describe"):
        unjit.convert(path, folder, examples=[{"describe": (0.5,)}])


def test_a_trace_that_only_the_optimising_executor_runs(saved, model_of):
    def mixed(x, labels):
        return torch.mm(x, x + labels * 0.5)

    x, labels = torch.randn(3, 3), torch.randint(4, (3, 3))
    assert torch.equal(model_of(saved(mixed, x, labels), x, labels)(x, labels), mixed(x, labels))

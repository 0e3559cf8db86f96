"""`--precision int8`: calibrated on some examples, and judged on the others."""

import numpy as np
import pytest
import torch
from torch import nn

import unjit
from tests.converter.targets.kernels import integer_layers
from tests.converter.targets.test_quantized import Network, image, integer_target  # noqa: F401
from unjit.converter.targets.int8 import distance_of


def examples(count=8, make=image):
    return [(make(),) for _ in range(count)]


@pytest.mark.device
def test_a_network_becomes_small_and_stays_close(exported, delivered, folder, integer_target):  # noqa: F811
    model = Network().eval().requires_grad_(False)
    model.head = nn.Sequential(nn.Linear(64, 1024), nn.ReLU(), nn.Linear(1024, 300)).requires_grad_(False)
    result = exported(integer_target, model, image(), examples=examples(), precision="int8")
    assert (result.status, result.precision) == ("verified", "int8"), result.problems
    facts = result.calibration
    assert (facts.examples, facts.held_out, len(result.checked)) == (6, [3, 7], 2)
    assert facts.bytes < 0.3 * facts.float32_bytes
    assert facts.float32_milliseconds > 0
    assert facts.costs
    second_group = integer_target == "mnn" and "mix" in facts.floats  # which MNN makes a layer of its own
    assert integer_layers(integer_target, folder)[1] == len(facts.floats) + second_group
    calls = examples(3)
    assert distance_of([each[0] for each in delivered(integer_target, *calls)], [model(*call) for call in calls]) < 0.04
    (again,) = unjit.check(folder).targets
    assert (again.status, again.error) == ("verified", pytest.approx(result.error))


def test_a_text_model_stores_its_table_in_bytes(exported, delivered, integer_target):  # noqa: F811
    model = nn.Sequential(nn.Embedding(3000, 128), nn.TransformerEncoderLayer(128, 4, 256, 0, batch_first=True))
    calls = [(torch.randint(3000, (1, length)),) for length in (5, 9, 7, 12)]
    result = exported(integer_target, model, *calls[0], examples=calls, precision="int8")
    assert result.status == "verified", result.problems
    assert result.calibration.bytes < 0.3 * result.calibration.float32_bytes
    ((got,),) = delivered(integer_target, (ids := torch.randint(3000, (1, 40)),))
    assert distance_of([got], [model(ids).detach()]) < 0.04


class Lopsided(nn.Module):
    """The second layer reads one channel that is a thousand times the others, and that it has no use for."""

    def __init__(self):
        super().__init__()
        self.first, self.picky, self.last = nn.Conv2d(3, 8, 1), nn.Conv2d(8, 32, 1), nn.Conv2d(32, 256, 3)
        self.first.weight.data[0] *= 1000
        self.picky.weight.data[:, 0] = 0

    def forward(self, x):
        return self.last(self.picky(self.first(x)).relu())


def test_a_layer_that_would_spoil_the_result_stays_float(exported, integer_target):  # noqa: F811
    result = exported(integer_target, Lopsided(), image(), examples=examples(), precision="int8")
    assert result.status == "verified", result.problems
    assert "picky" in result.calibration.floats
    assert "last" not in result.calibration.floats


def test_the_examples_that_judge_it_did_not_calibrate_it(exported):
    calls = [*examples(3), (image() * 50,)]
    result = exported("onnx", Network(), image(), examples=calls, precision="int8")
    assert result.status == "failed"
    assert "on average" in result.problems[0]


@pytest.mark.parametrize("given", [{}, {"inputs": ["1x3x16x16"], "inputs2": ["1x3x20x20"]}, {"examples": examples(1)}])
def test_made_up_inputs_never_calibrate(saved, folder, given):
    with pytest.raises(unjit.InputError, match=r"real inputs(.|\n)*--example calls"):
        unjit.convert(saved(Network(), image()), folder, to=["onnx"], precision="int8", **given)
    assert not folder.exists()


def test_a_folder_of_examples_with_a_bar_and_a_summary(saved, tmp_path, folder, cli):
    (tmp_path / "calls").mkdir()
    for number in range(5):
        np.save(tmp_path / "calls" / f"{number}.npy", image().double().numpy())
    (tmp_path / "calls" / "._0.npy").write_text("what macOS leaves")
    (tmp_path / "calls" / "README.txt").write_text("pictures")
    steps, source = [], saved(Lopsided(), image())
    unjit.convert(source, folder, examples=[tmp_path / "calls"], to=["onnx"], precision="int8", progress=steps.append)
    assert "Calibrating [##########----------] 5/8" in steps
    printed = cli("convert", source, "-o", folder, "--example", tmp_path / "calls", "--to=onnx", "--precision=int8").out
    for words in (
        "calibrated on 4 examples",
        "of the size in float32",
        " times as fast here",
        "comes from last",
        "stay in floats: ",
    ):
        assert words in printed


def test_a_folder_without_examples_says_what_it_needs(saved, tmp_path, folder):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos" / "cat.jpg").write_bytes(b"")
    with pytest.raises(unjit.InputError, match=r"holds no \.pt"):
        unjit.convert(saved(Network(), image()), folder, examples=[tmp_path / "photos"])


def test_a_model_without_layers_is_refused(exported):
    result = exported("onnx", torch.tanh, image(), examples=examples(2), precision="int8")
    assert result.status == "unsupported"
    assert "nothing in the model can be int8" in result.problems[0]

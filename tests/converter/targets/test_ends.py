"""`--until`, `--fix` and `--image`, and the commands that a refusal suggests."""

import shlex

import pytest
import torch
from torch import Tensor, nn

import unjit
from tests.converter.targets.devices import in_float32
from unjit.converter.targets.ends import parsed_image
from unjit.converter.targets.ncnn.table import TABLE
from unjit.converter.targets.results import Image
from unjit.converter.verify.comparison import Comparison, Tolerance


def agree(got, expected):
    return not Comparison(Tolerance()).compare(got, [x.detach() for x in expected], "").differences


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        self.boxes, self.scores = nn.Conv2d(8, 4, 1), nn.Conv2d(8, 1, 1)

    def forward(self, x):
        return self.boxes(x), self.scores(x).sigmoid()


class Detector(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), Head()
        self.body[1].running_mean += 1

    def forward(self, x):
        boxes, scores = self.head(self.body(x))
        return boxes.round().unique() + scores.max()


def test_a_target_ends_at_a_module(exported, delivered, folder, target):
    model, x = Detector().eval(), torch.randn(1, 3, 6, 6)
    result = exported(target, model, torch.randn(1, 3, 6, 6), until="head")
    assert result.status == "verified", result.problems
    assert agree(delivered(target, (x,))[0], model.head(model.body(x)))
    assert "unique" in (folder / "model.py").read_text()
    assert [each.status for each in unjit.check(folder).targets] == ["verified"]


def test_a_layer_is_not_folded_into_what_lies_behind_the_end(exported, delivered):
    model, x = Detector().eval(), torch.randn(1, 3, 6, 6)
    assert exported("onnx", model, x, until="body.0")
    assert agree(delivered("onnx", (x,))[0], [model.body[0](x)])


class Twice(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = nn.Linear(4, 4)

    def forward(self, x):
        return self.mix(self.mix(x))


@pytest.mark.parametrize(
    ("model", "shape", "options", "message"),
    [
        (Detector, (1, 3, 6, 6), {"until": "head.box"}, r"calls no module head.box\n.*head.scores, head.boxes"),
        (Twice, (1, 4), {"until": "mix"}, "has 2 calls"),
        (Twice, (1, 4), {"fix": ["rate"]}, r"not an argument of forward\n.*x"),
        (Twice, (1, 4), {"fix": ["x"]}, "would have no input"),
        (Twice, (1, 4), {"image": "imagenet"}, "needs a float32 argument with 3 channels"),
        (Detector, (1, 3, 6, 6), {"image": "0.5"}, "not a mean and a deviation"),
        (Detector, (1, 3, 6, 6), {"image": "0.5/0"}, "not a mean and a deviation"),
    ],
)
def test_a_wrong_end_is_bad_usage(saved, folder, model, shape, options, message):
    with pytest.raises(unjit.InputError, match=message):
        unjit.convert(saved(model(), torch.randn(shape)), folder, to=["onnx"], **options)
    assert not folder.exists()


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.wide, self.narrow = nn.Linear(8, 2), nn.Linear(4, 2)

    def forward(self, x: Tensor, rate: Tensor) -> Tensor:
        return self.wide(x) if bool(rate == 16000) else self.narrow(x[:, ::2])


@pytest.fixture
def listener(tmp_path):
    torch.jit.script(Listener()).save(tmp_path / "listener.pt")
    torch.save((torch.randn(1, 8), torch.tensor(8000)), tmp_path / "call.pt")
    return tmp_path / "listener.pt"


def test_an_argument_is_held(listener, tmp_path, delivered, folder, target):
    (result,) = unjit.convert(listener, folder, examples=[tmp_path / "call.pt"], to=[target], fix=["rate"]).targets
    assert len(result.inputs) == 1
    assert "it is valid only for rate=8000" in result.notes
    x = torch.randn(1, 8)
    assert agree(delivered(target, (x,))[0], [torch.jit.load(listener)(x, torch.tensor(8000))])
    assert [each.status for each in unjit.check(folder).targets] == ["verified"]


def suggestions(printed):
    return [shlex.split(line.partition(": unjit ")[2]) for line in printed.splitlines() if ": unjit convert" in line]


class Whole(nn.Module):
    def forward(self, x):
        return nn.functional.avg_pool2d(x, [x.size(2) - 1, 2])


def test_each_command_that_a_refusal_prints_works(cli, saved, listener, tmp_path, installed):
    def options_suggested(*words):
        refused = cli("convert", *words, "--to", installed("ncnn"))
        assert refused.status == 3
        for each in suggestions(refused.out):
            assert cli(*each).status == 0, each
        return [" ".join(each[-4:]) for each in suggestions(refused.out)]

    assert options_suggested(listener, "--example", tmp_path / "call.pt") == ["--fix rate --to ncnn"]
    cut, whole = options_suggested(saved(Detector(), torch.randn(1, 3, 6, 6)), "-o", "a b")
    assert (cut, whole) == ("--until head --to ncnn", "-o a b --to onnx")
    (fixed,) = options_suggested(saved(Whole(), torch.randn(1, 3, 6, 6)), "--input2", "1x3x8x8", "-o", "c")
    assert fixed.endswith("--static --to ncnn")


def test_inspect_lists_what_blocks_a_target_and_writes_nothing(cli, saved, tmp_path):
    source = saved(Detector(), torch.randn(1, 3, 6, 6))
    before, run = sorted(tmp_path.iterdir()), cli("inspect", source, "--to", "tflite", "--to", "onnx")
    assert (run.status, sorted(tmp_path.iterdir())) == (0, before)
    assert "onnx         nothing blocks it" in run.out
    assert "_unique2 in Model.forward" in run.out
    assert suggestions(run.out)[0][-4:] == ["--until", "head", "--to", "litert"]


def test_a_target_that_differs_names_the_first_module(exported, monkeypatch, installed):
    monkeypatch.setitem(TABLE, "tanh", TABLE["sigmoid"])
    model = nn.Sequential(
        nn.Linear(4, 4), nn.Sequential(nn.ReLU(), nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), nn.Linear(4, 2)
    )
    result = exported(installed("ncnn"), model, torch.randn(1, 4))
    assert (result.status, result.parts_at) == ("failed", "1.2")
    assert "is 1.2." in result.problems[-2]


@pytest.mark.device
@pytest.mark.parametrize("sizes", [[(6, 7)], [(6, 7), (9, 8)]])
def test_a_target_takes_an_image_as_bytes(exported, delivered, folder, target, sizes):
    model, calls = nn.Conv2d(3, 4, 3, padding=1), [(torch.randn(1, 3, *size),) for size in sizes]
    result = exported(target, model, *calls[0], examples=calls, image="imagenet")
    assert result.status == "verified", result.problems
    (port,) = result.inputs
    assert (port.dtype, port.shape[3]) == ("uint8", 3)
    assert port.runtime_dtype == ("float32" if target in ("ncnn", "paddle-lite") else None)
    pixels = torch.randint(256, (1, *sizes[-1], 3), dtype=torch.uint8)
    scaled = (pixels / 255 - torch.tensor([0.485, 0.456, 0.406])) / torch.tensor([0.229, 0.224, 0.225])
    ((got,),) = delivered(target, (pixels,), options=in_float32(target))
    assert torch.allclose(got, model(scaled.permute(0, 3, 1, 2)), atol=1e-3)
    assert [each.status for each in unjit.check(folder).targets] == ["verified"]


@pytest.mark.parametrize(
    "text", ["0.5/0.5", "127.5/127.5", "mean=0.5,std=0.5", " Signed", "[.5] / [.5]", "mean=(0.5) std=(5e-1)"]
)
def test_an_image_is_described_as_people_do(text):
    assert parsed_image(text) == Image([127.5], [127.5])


def test_near_ties_are_not_held_against_a_target(exported, edge_target):
    def best(x):
        scores = torch.cat([x[:, :1] * (1 + 3e-8 * torch.arange(12.0)) / 3 * 3, x], 1)
        return scores.topk(40).indices

    x = torch.cat([torch.tensor([[5.1]]), torch.randn(1, 60)], 1)
    result = exported(edge_target, best, x)
    assert result.status == "verified", result.problems
    assert any("near ties" in note for note in result.notes)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.cell = nn.Linear(3, 3), nn.Linear(3, 3)
        self.register_buffer("hidden", torch.zeros(3))

    def forward(self, x):
        self.hidden = self.cell(self.first(x) + self.hidden)
        return self.hidden


def test_an_end_does_not_cut_a_state_off_from_its_update(exported):
    assert exported("onnx", torch.jit.script(Recurrent()), torch.randn(3), until="first").status == "verified"
    result = exported("onnx", torch.jit.script(Recurrent()), torch.randn(3), until="cell")
    assert "self.hidden is used before cell ends, but is updated only after that" in result.problems


def test_only_the_largest_arguments_are_images(exported):
    frames, camera = torch.rand(2, 1, 3, 6, 6), torch.rand(1, 3, 3) * 500
    result = exported("onnx", lambda a, b, k: (a - b).mean((2, 3)) @ k, *frames, camera, image="unit")
    assert [port.dtype for port in result.inputs] == ["uint8", "uint8", "float32"]


@pytest.mark.parametrize(("scale", "image"), [(255, "unit"), (1, "bytes")])
def test_int8_is_not_calibrated_on_images_of_another_scale(exported, scale, image):
    calls = [(torch.rand(1, 3, 16, 16) * scale,) for _ in range(4)]
    result = exported("onnx", nn.Conv2d(3, 16, 3), *calls[0], examples=calls, image=image, precision="int8")
    assert not result
    assert "nearly all of one or two values" in result.problems[0]

"""Real architectures, end to end through `unjit.convert`."""

import subprocess

import pytest
import torch
from ruff import find_ruff_bin
from torch import nn
from torchvision import models

import unjit

IMAGE = torch.rand(1, 3, 64, 64)
TOKENS = torch.tensor([[5, 9, 2, 7], [3, 8, 0, 0]]), torch.tensor([[1, 1, 1, 1], [1, 1, 0, 0]])


class Text(nn.Module):
    def __init__(self):
        from transformers import BertConfig, BertModel

        super().__init__()
        # bert-base's twelve layers, narrower
        self.bert = BertModel(BertConfig(vocab_size=50, hidden_size=48, intermediate_size=96))

    def forward(self, input_ids, attention_mask):
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).to_tuple()


def vision(name, **options):
    return lambda: models.get_model(name, weights=None, **options)


# How to build it, its example, and the most lines that its file may have.
TRACED = {
    "resnet50": (vision("resnet50", num_classes=10), (IMAGE,), 150),
    "mobilenet_v3": (vision("mobilenet_v3_small"), (IMAGE,), 220),
    "swin": (lambda: models.SwinTransformer([4, 4], 16, [2, 2], [2, 4], [7, 7], num_classes=10), (IMAGE,), 220),
    "bert": (Text, TOKENS, 250),
}


@pytest.fixture(scope="module", params=TRACED)
def case(request, tmp_path_factory):
    build, example, most_lines = TRACED[request.param]
    torch.manual_seed(0)
    original, folder = build().eval(), tmp_path_factory.mktemp(request.param)
    torch.jit.trace(original, example, check_trace=False).save(folder / "model.pt")
    unjit.convert(folder / "model.pt", folder / "out")
    return original, example, folder / "out", most_lines


def first(result):
    return result[0] if isinstance(result, tuple) else result


def test_is_short_clean_and_has_the_authors_tree(case, imported):
    original, _, folder, most_lines = case
    model = imported(folder).load()
    assert len((folder / "model.py").read_text().splitlines()) < most_lines
    assert list(dict(model.named_modules())) == list(dict(original.named_modules()))
    assert set(original.state_dict()) <= set(model.state_dict())
    for command in (["check"], ["format", "--check", "--line-length=120"]):
        subprocess.run([find_ruff_bin(), *command, "--isolated", "--no-cache", folder / "model.py"], check=True)


def test_has_the_gradients_of_the_original(case, imported):
    original, example, folder, _ = case
    model = imported(folder).load()
    for each in (original, model):
        first(each(*example)).square().sum().backward()
    for name, parameter in original.named_parameters():
        torch.testing.assert_close(model.get_parameter(name).grad, parameter.grad)


def test_passes_through_export_and_compile(case, imported):
    original, example, folder, _ = case
    model = imported(folder).load()
    for form in (torch.export.export(model, example).module(), torch.compile(model, backend="eager", fullgraph=True)):
        torch.testing.assert_close(first(form(*example)), first(original(*example)))


def test_a_scripted_detector(converted, imported):
    options = {"weights_backbone": None, "num_classes": 3, "min_size": 64, "max_size": 96, "box_score_thresh": 0.0}
    detector = vision("fasterrcnn_mobilenet_v3_large_320_fpn", **options)().eval()
    conversion = converted(script := torch.jit.script(detector), [IMAGE[0]])
    other = [torch.rand(3, 70, 50), torch.rand(3, 40, 90)]
    _, found = imported(conversion.folder).load()(other)
    assert len(found[0]["boxes"]) > 0
    torch.testing.assert_close(found, script(other)[1])

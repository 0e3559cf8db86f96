"""Save one of the models on which conversion is timed, with its example beside it. All have random weights.

Usage: python benchmarks/sized_models.py NAME FOLDER
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

Case = tuple[nn.Module, tuple[Tensor, ...]]


def classifier(name: str) -> Case:
    import torchvision

    return torchvision.models.get_model(name), (torch.rand(1, 3, 224, 224),)


class Text(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).to_tuple()


def language_model(name: str) -> Case:
    import transformers

    if name == "bert-base":
        model = transformers.BertModel(transformers.BertConfig())
    else:
        model = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6))
    return Text(model), (torch.randint(1000, 20000, (1, 32)), (torch.arange(32) < 28).long()[None])


class Arithmetic(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count

    def forward(self, x: Tensor) -> Tensor:
        y = x
        for _ in range(self.count // 4):
            y = (y.cos() * 0.75 - x).relu()
        return y


def blocks(count: int) -> Case:
    layers = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()) for _ in range(count))
    return nn.Sequential(nn.Sequential(*layers)), (torch.rand(1, 8, 8, 8),)


def weights(megabytes: int) -> Case:
    width = round((megabytes * 1e6 / 4 / 10) ** 0.5)
    return nn.Sequential(*(nn.Linear(width, width) for _ in range(10))), (torch.rand(1, width),)


def case_named(name: str) -> Case:
    """`resnet50`, `swin_t`, `distilgpt2`, `bert-base`, or a count followed by `-ops`, `-blocks` or `-MB`."""
    count, _, unit = name.partition("-")
    sized: dict[str, Callable[[int], Case]] = {
        "ops": lambda ops: (Arithmetic(ops), (torch.rand(1, 3, 8, 8),)),
        "blocks": blocks,
        "MB": weights,
    }
    named = partial(language_model if name in ("distilgpt2", "bert-base") else classifier, name)
    return sized[unit](int(count)) if unit in sized else named()


if __name__ == "__main__":
    torch.manual_seed(0)
    module, example = case_named(sys.argv[1])
    with torch.no_grad():
        torch.jit.trace(module.eval(), example, check_trace=False).save(Path(sys.argv[2], "model.pt"))
    torch.save(example, Path(sys.argv[2], "example.pt"))
    shapes = (str(list(tensor.shape)).replace(" ", "") + "i64" * (not tensor.is_floating_point()) for tensor in example)
    Path(sys.argv[2], "inputshape.txt").write_text(",".join(shapes))

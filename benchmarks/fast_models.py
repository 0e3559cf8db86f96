"""`--optimize fast` on eight networks, beside the loaded source, torch.jit.freeze and the module that pnnx writes.

Usage: python benchmarks/fast_models.py [--threads N] [--rounds N] [--match REGEX] [--keep DIR]
"""

from __future__ import annotations

import argparse
import contextlib
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from importlib.metadata import distribution
from pathlib import Path

import torch
import torchvision
import transformers
from timing import import_file, time_in_turns
from torch import Tensor, nn
from torch.utils import _pytree as pytree

import unjit

Case = tuple[nn.Module, tuple[Tensor, ...]]


@torch.no_grad()
def classifier(name: str) -> Case:
    """Random weights, with batch norms that have seen a batch, so that activations are of a usual size."""
    model = torchvision.models.get_model(name)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            layer.weight.uniform_(0.5, 1.0)
            layer.bias.normal_(0.3, 0.2)
    model(torch.rand(4, 3, 224, 224))
    return model, (torch.rand(1, 3, 224, 224),)


class MiniLM(nn.Module):
    """The architecture of all-MiniLM-L6-v2, with random weights."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 384, "num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
        self.bert = transformers.BertModel(transformers.BertConfig(**sizes))

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> tuple[Tensor, ...]:
        return self.bert(input_ids=input_ids, attention_mask=attention_mask).to_tuple()


def minilm() -> Case:
    return MiniLM(), (torch.randint(1000, 20000, (1, 128)), (torch.arange(128) < 120).long()[None])


CASES: dict[str, Callable[[], Case]] = {
    "ResNet-50": partial(classifier, "resnet50"),
    "MobileNetV3": partial(classifier, "mobilenet_v3_large"),
    "EfficientNet-B0": partial(classifier, "efficientnet_b0"),
    "DenseNet-121": partial(classifier, "densenet121"),
    "ShuffleNetV2": partial(classifier, "shufflenet_v2_x1_0"),
    "ConvNeXt-T": partial(classifier, "convnext_tiny"),
    "Swin-T": partial(classifier, "swin_t"),
    "MiniLM": minilm,
}


def from_pnnx(source: Path, args: tuple[Tensor, ...]) -> nn.Module:
    """pnnx is given the example's sizes, and its module holds only at those."""
    shapes = ",".join(f"{list(x.shape)}{'f32' if x.is_floating_point() else 'i64'}".replace(" ", "") for x in args)
    binary = str(distribution("pnnx").locate_file("pnnx/pnnx"))
    subprocess.run([binary, source.name, f"inputshape={shapes}"], cwd=source.parent, capture_output=True, check=True)
    with contextlib.chdir(source.parent):
        return import_file(source.with_name(f"{source.stem}_pnnx.py")).Model().eval()


@torch.no_grad()
def rivals_of(case: Case, folder: Path) -> dict[str, nn.Module]:
    model, args = case
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "source.pt"
    torch.jit.trace(model.eval(), args, check_trace=False).save(source)
    rivals = {
        "source": torch.jit.load(source),
        "frozen": torch.jit.freeze(torch.jit.load(source).eval()),
        "pnnx": from_pnnx(source, args),
    }
    for level in ("exact", "fast"):
        conversion = unjit.convert(source, folder / level, examples=[args], optimize=level)
        rivals[level] = import_file(conversion.folder / "model.py").load()
    return rivals


@torch.no_grad()
def error_of(rival: nn.Module, source: nn.Module, args: tuple[Tensor, ...]) -> float:
    """The largest difference, as a share of the result's magnitude."""
    pairs = zip(pytree.tree_leaves(rival(*args)), pytree.tree_leaves(source(*args)), strict=True)
    return max(float((got - want).abs().max() / want.abs().max()) for got, want in pairs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--threads", type=int, default=1, help="0 leaves it to torch")
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--match", default=".")
    parser.add_argument("--keep", type=Path, help="keep the sources and the generated modules here")
    options = parser.parse_args()
    torch.set_num_threads(options.threads or torch.get_num_threads())
    print("| model | source, ms | frozen | pnnx | exact | fast | fast / frozen | error of fast |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    rows = []
    for name in filter(re.compile(options.match).search, CASES):
        torch.manual_seed(0)
        case = CASES[name]()
        with tempfile.TemporaryDirectory() as scratch:
            rivals = rivals_of(case, Path(options.keep or scratch, name))
            times = time_in_turns(rivals, case[1], options.rounds)
        rows.append([times["source"] / times[rival] for rival in list(rivals)[1:]] + [times["frozen"] / times["fast"]])
        ratios, error = " | ".join(f"{n:.2f}" for n in rows[-1]), error_of(rivals["fast"], rivals["source"], case[1])
        print(f"| {name} | {times['source'] * 1e3:.1f} | {ratios} | {error:.0e} |", flush=True)
    means = " | ".join(f"{statistics.geometric_mean(column):.2f}" for column in zip(*rows, strict=True))
    print(f"| geometric mean | | {means} | |")


if __name__ == "__main__":
    main()

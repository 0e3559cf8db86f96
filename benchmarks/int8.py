"""`--precision int8` on trained networks and real inputs: the size, the speed, and how much of the answers is kept.

Usage: python benchmarks/int8.py [--match REGEX] [--to TARGET]... [--keep DIR]
It downloads timm/resnet18.a1_in1k, timm/resnet50.a1_in1k and sentence-transformers/all-MiniLM-L6-v2. The pictures are
crops of scikit-image's photographs, and the sentences are from Python's own manual.
"""

from __future__ import annotations

import argparse
import os
import pydoc_data.topics
import random
import re
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import skimage.data
import timm
import torch
import torch.nn.functional as F
import transformers
from timing import import_file, time_in_turns
from torch import Tensor, nn
from torchvision.transforms import v2

import unjit

TARGETS = ("onnx", "ncnn", "mnn", "litert")
GIVEN, UNSEEN = 64, 300
Call = tuple[Tensor, ...]


class Case(NamedTuple):
    model: nn.Module
    calls: Sequence[Call]
    kept: Callable[[Tensor, Tensor], str]  # of all results, and all that they should be


def classifier(name: str) -> Case:
    photos = [
        getattr(skimage.data, each)()
        for each in ("astronaut", "chelsea", "coffee", "rocket", "camera", "clock", "coins")
    ]
    photos.append(skimage.data.stereo_motorcycle()[0])
    scaled = v2.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
    cropped = v2.Compose(
        [
            v2.ToImage(),
            v2.RGB(),
            v2.RandomResizedCrop(224, (0.4, 1)),
            v2.RandomHorizontalFlip(),
            v2.ToDtype(torch.float32, True),
            scaled,
        ]
    )
    calls = [(cropped(random.choice(photos)).as_subclass(Tensor)[None],) for _ in range(GIVEN + UNSEEN)]
    model = timm.create_model(name, pretrained=True)
    return Case(model, calls, lambda got, wanted: f"{(got.argmax(1) == wanted.argmax(1)).float().mean():.1%}")


class Embedder(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.bert = transformers.AutoModel.from_pretrained(name)

    def forward(self, input_ids: Tensor, attention_mask: Tensor) -> Tensor:
        states = self.bert(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state
        return F.normalize((states * attention_mask[..., None]).sum(1))


def embedder(name: str) -> Case:
    text = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = random.sample(sorted(set(re.findall(r"[A-Z][a-z ,]{40,200}\.", text))), GIVEN + UNSEEN)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokens = (tokenizer(each, return_tensors="pt", padding="max_length", max_length=64) for each in sentences)
    calls = [(each.input_ids, each.attention_mask) for each in tokens]
    return Case(Embedder(name), calls, lambda got, wanted: f"{F.cosine_similarity(got, wanted).min():.4f}")


CASES: dict[str, Callable[[], Case]] = {
    "ResNet-18, top-1 answers": partial(classifier, "resnet18.a1_in1k"),
    "ResNet-50, top-1 answers": partial(classifier, "resnet50.a1_in1k"),
    "MiniLM, least cosine": partial(embedder, "sentence-transformers/all-MiniLM-L6-v2"),
}


@torch.no_grad()
def rows_of(case: Case, folder: Path, targets: Sequence[str]) -> list[str]:
    folder.mkdir(parents=True, exist_ok=True)
    given, unseen, rows = case.calls[:GIVEN], case.calls[GIVEN:], []
    torch.jit.trace(case.model.eval(), given[0], check_trace=False).save(folder / "source.pt")
    unjit.convert(folder / "source.pt", folder / "fp32", examples=given[:1], to=targets, static=True)
    results = unjit.convert(
        folder / "source.pt", folder / "int8", examples=given, to=targets, precision="int8", static=True
    ).targets
    wanted = torch.cat([case.model(*call) for call in unseen])
    for result in results:
        facts = result.calibration
        assert facts and facts.bytes and facts.float32_bytes
        rivals = {own: import_file(folder / own / f"run_{result.name}.py").load() for own in ("fp32", "int8")}
        got = torch.cat([torch.from_numpy(rivals["int8"](*call)[0]) for call in unseen])
        wide, narrow = time_in_turns(rivals, unseen[0], 30).values()
        cells = [
            f"{facts.bytes / facts.float32_bytes:.3f}",
            f"{wide / narrow:.2f}",
            len(facts.floats),
            f"{result.error:.1%}",
        ]
        rows.append(" | ".join(map(str, [result.name, *cells, case.kept(got, wanted)])))
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default=".")
    parser.add_argument("--to", action="append", choices=TARGETS)
    parser.add_argument("--keep", type=Path, help="keep the sources and the output folders here")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    print("| model | target | size | speed | float layers | error | kept |", "|---|---|--:|--:|--:|--:|--:|", sep="\n")
    for name in filter(re.compile(options.match).search, CASES):
        torch.manual_seed(0)
        random.seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            for row in rows_of(CASES[name](), Path(options.keep or scratch, name.split(",")[0]), options.to or TARGETS):
                print(f"| {name} | {row} |", flush=True)


if __name__ == "__main__":
    main()

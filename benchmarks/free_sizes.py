"""One file for each target, run at three sizes that it was not written from, and timed beside a file of a fixed size.

Usage: python benchmarks/free_sizes.py [--rounds N] [--match REGEX] [--to TARGET]... [--keep DIR]

The exit status is 1 unless every file is verified, and agrees with torch at the three sizes.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from fast_models import MiniLM, classifier
from targets import TARGETS
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from unet import UNet
from upscaler import Upscaler

import unjit
from unjit.converter.targets.interface import named
from unjit.converter.verify.comparison import Comparison, Tolerance


class Case(NamedTuple):
    model: Callable[[], nn.Module]
    call: Callable[..., tuple[Tensor, ...]]
    given: Sequence[tuple[int, ...]]
    unseen: Sequence[tuple[int, ...]]  # the second is the one that is timed


def tokens(count: int) -> tuple[Tensor, ...]:
    return torch.randint(1000, 20000, (1, count)), (torch.arange(count) < count - count // 8).long()[None]


def image(height: int, width: int) -> tuple[Tensor, ...]:
    return (torch.rand(1, 3, height, width),)


def of_torchvision(name: str) -> nn.Module:
    return classifier(name)[0]


CASES = {
    "MiniLM": Case(MiniLM, tokens, [(16,), (21,)], [(8,), (128,), (384,)]),
    "U-Net": Case(UNet, image, [(48, 64), (61, 55)], [(37, 90), (224, 224), (301, 120)]),
    "ESRGAN": Case(Upscaler, image, [(16, 24), (21, 19)], [(9, 40), (96, 96), (75, 131)]),
    "MobileNetV3": Case(
        partial(of_torchvision, "mobilenet_v3_large"), image, [(64, 96), (99, 71)], [(50, 130), (224, 224), (320, 201)]
    ),
}


@torch.no_grad()
def cells_of(case: Case, folder: Path, targets: Sequence[str], rounds: int) -> list[str | None]:
    """For each target, the free file's time as a multiple of the fixed file's, and its largest error."""
    model, calls = case.model().eval(), [case.call(*sizes) for sizes in case.unseen]
    given = [case.call(*sizes) for sizes in case.given]
    folder.mkdir(parents=True, exist_ok=True)
    torch.jit.trace(model, given[0], check_trace=False).save(folder / "source.pt")
    unjit.convert(folder / "source.pt", folder / "free", examples=given, to=targets)
    unjit.convert(folder / "source.pt", folder / "fixed", examples=calls[1:2], to=targets, static=True)
    for number, call in enumerate(calls):
        np.savez(folder / f"inputs{number}.npz", *(x.numpy() for x in call))
    expected, cells = [pytree.tree_leaves(model(*call)) for call in calls], []
    for target in targets:
        runtime: Any = named(target).runtime
        command = [runtime.python(), "-B", Path(__file__).with_name("free_and_fixed.py"), folder, runtime.script]
        child = subprocess.run([*command, str(rounds)], capture_output=True, text=True, check=True)
        free, fixed = map(float, child.stderr.split()[-2:])
        got = [list(map(torch.from_numpy, np.load(path).values())) for path in sorted(folder.glob("outputs*.npz"))]
        comparison = Comparison(Tolerance()).compare(got, expected, target)
        print(*comparison.differences, sep="\n", end="", file=sys.stderr)
        cells.append(None if comparison.differences else f"{free / fixed:.2f} ({comparison.error:.0e})")
    return cells


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--match", default=".")
    parser.add_argument("--to", action="append", choices=TARGETS)
    parser.add_argument("--keep", type=Path, help="keep the sources and the output folders here")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    targets, all_agree = options.to or TARGETS, True
    print(f"| model | sizes | {' | '.join(targets)} |", "|---|---|" + "--:|" * len(targets), sep="\n")
    for name in filter(re.compile(options.match).search, CASES):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            cells = cells_of(CASES[name], Path(options.keep or scratch, name).absolute(), targets, options.rounds)
        sizes = ", ".join("x".join(map(str, sizes)) for sizes in CASES[name].unseen)
        print(f"| {name} | {sizes} | {' | '.join(cell or 'wrong' for cell in cells)} |", flush=True)
        all_agree &= all(cells)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())

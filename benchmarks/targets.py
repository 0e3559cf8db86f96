"""Every target on seven networks at full size: its error, and its speed beside torch.jit.freeze, on one thread.

Usage: python benchmarks/targets.py [--rounds N] [--match REGEX] [--precision fp32|fp16] [--keep DIR]

The exit status is 1 unless every target is verified.
"""

from __future__ import annotations

import argparse
import os
import re
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from fast_models import Case, classifier, minilm
from timing import import_file, time_in_turns
from unet import UNet

import unjit
from unjit.converter.targets import paddle_lite

CASES: dict[str, Callable[[], Case]] = {
    "ResNet-18": partial(classifier, "resnet18"),
    "MobileNetV2": partial(classifier, "mobilenet_v2"),
    "MobileNetV3": partial(classifier, "mobilenet_v3_large"),
    "ShuffleNetV2": partial(classifier, "shufflenet_v2_x1_0"),
    "EfficientNet-B0": partial(classifier, "efficientnet_b0"),
    "U-Net": lambda: (UNet(), (torch.rand(1, 3, 224, 224),)),
    "MiniLM": minilm,
}
TARGETS = ("onnx", "ncnn", "mnn", "litert", "paddle-lite")

# Paddle-Lite cannot be loaded into this process, so it cannot take turns. It is timed straight afterwards.
TIME_PADDLE_LITE = """
import statistics, sys, time, timeit, numpy, run_paddle_lite as script
model, inputs = script.load(), [numpy.ones(port["shape"], port["dtype"]) for port in script.INPUTS]
times = timeit.repeat(lambda: model(*inputs), timer=time.process_time, number=1, repeat=int(sys.argv[1]))
print(statistics.median(times))
"""


def converted(case: Case, folder: Path, precision: Any) -> unjit.Conversion:
    model, args = case
    folder.mkdir(parents=True, exist_ok=True)
    with torch.no_grad():
        torch.jit.trace(model.eval(), args, check_trace=False).save(folder / "source.pt")
    try:
        return unjit.convert(folder / "source.pt", folder / "model", examples=[args], to=TARGETS, precision=precision)
    except unjit.TargetError as error:
        print(error, file=sys.stderr)
        return error.conversion


def seconds_of(conversion: unjit.Conversion, args: tuple[torch.Tensor, ...], rounds: int) -> dict[str, float]:
    """Each target is called through its delivered script, so copying arrays in and out counts."""
    folder, verified = conversion.folder, [target.name for target in conversion.targets if target]
    rivals = {name: import_file(folder / f"run_{name}.py").load() for name in verified if name != "paddle-lite"}
    seconds = time_in_turns(
        {"frozen": torch.jit.freeze(torch.jit.load(conversion.source).eval()), **rivals}, args, rounds
    )
    if "paddle-lite" in verified:
        command = [paddle_lite.RUNTIME.python(), "-B", "-c", TIME_PADDLE_LITE, str(rounds)]
        seconds["paddle-lite"] = float(subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout)
    return seconds


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=30)
    parser.add_argument("--match", default=".")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--keep", type=Path, help="keep the sources and the output folders here")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    # Without this, the MKL in Paddle-Lite's package takes an AMD processor for one without AVX.
    os.environ["MKL_DEBUG_CPU_TYPE"] = "5"
    torch.set_num_threads(1)
    lines = [f"| model | frozen, ms | {' | '.join(TARGETS)} | fastest |", "|---|" + "--:|" * (len(TARGETS) + 2)]
    ratios, all_verified = [], True
    for name in filter(re.compile(options.match).search, CASES):
        torch.manual_seed(0)
        case = CASES[name]()
        with tempfile.TemporaryDirectory() as scratch:
            conversion = converted(case, Path(options.keep or scratch, name), options.precision)
            seconds = seconds_of(conversion, case[1], options.rounds)
        frozen = seconds.pop("frozen")
        cells = [f"{frozen / seconds[t.name]:.2f} ({t.error:.0e})" if t else t.status for t in conversion.targets]
        fastest = frozen / min(seconds.values(), default=float("nan"))
        lines.append(f"| {name} | {frozen * 1e3:.1f} | {' | '.join(cells)} | {fastest:.2f} |")
        print(lines[-1], file=sys.stderr)
        all_verified &= all(conversion.targets)
        if name != "MiniLM":
            ratios.append([frozen / seconds.get(target, float("nan")) for target in TARGETS] + [fastest])
    means = " | ".join(f"{statistics.geometric_mean(column):.2f}" for column in zip(*ratios, strict=True))
    print(*lines, f"| geometric mean, without MiniLM | | {means} |", sep="\n")
    return 0 if all_verified else 1


if __name__ == "__main__":
    sys.exit(main())

"""Detectors, speech, text and a quantized network in every target: the error, and the speed beside the source.

Usage: python benchmarks/shipped.py [--match REGEX] [--to TARGET]... [--keep DIR]
The exit status is 1 unless every target is verified.
"""

from __future__ import annotations

import argparse
import os
import re
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

import shipped_models as models
import torch
from fast_models import Case
from targets import TARGETS

import unjit

CASES: dict[str, Callable[[], Case]] = {
    "YOLO-style, with top-k": models.yolo,
    "SSDLite, scripted": models.ssdlite,
    "Whisper-tiny encoder, from sound": models.whisper,
    "GPT-2 step, with its cache": models.gpt2,
    "MobileNetV2, quantized": models.quantized_mobilenet,
}


@torch.no_grad()
def results_of(name: str, folder: Path, targets: Sequence[str]) -> list[unjit.TargetResult]:
    """GPT-2's cache has a free length. SSDLite is whole in ONNX, and elsewhere ends before its NMS."""
    model, args = CASES[name]()
    folder.mkdir(parents=True, exist_ok=True)
    source = (
        model if isinstance(model, torch.jit.ScriptModule) else torch.jit.trace(model.eval(), args, check_trace=False)
    )
    source.save(folder / "source.pt")
    del model, source
    examples, results = [args, *[models.gpt2_call(5)] * name.startswith("GPT")], []
    ends = {target: "head" if name.startswith("SSD") and target != "onnx" else None for target in targets}
    for until in dict.fromkeys(ends.values()):
        to = [target for target in targets if ends[target] == until]
        try:
            results += unjit.convert(
                folder / "source.pt", folder / (until or "model"), examples=examples, to=to, until=until
            ).targets
        except unjit.TargetError as error:
            print(error, file=sys.stderr)
            results += error.conversion.targets
    return results


def cell(result: unjit.TargetResult) -> str:
    if not (result and result.source_milliseconds and result.milliseconds):
        return result.status
    return f"{result.source_milliseconds / result.milliseconds:.2f} ({result.error:.0e})"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default=".")
    parser.add_argument("--to", action="append", choices=TARGETS)
    parser.add_argument("--keep", type=Path, help="keep the sources and the output folders here")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    targets, all_verified = options.to or TARGETS, True
    print(f"| model | {' | '.join(targets)} |", "|---|" + "--:|" * len(targets), sep="\n")
    for name in filter(re.compile(options.match).search, CASES):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            results = results_of(name, Path(options.keep or scratch, name.split()[0].strip(",")), targets)
        print(f"| {name} | {' | '.join(map(cell, results))} |", flush=True)
        all_verified &= all(results)
    return 0 if all_verified else 1


if __name__ == "__main__":
    sys.exit(main())

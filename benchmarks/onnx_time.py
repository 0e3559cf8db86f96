"""What `--to onnx` with free sizes adds to a plain `unjit convert`. Both run as fresh processes, in turns.

Usage: python benchmarks/onnx_time.py [--match REGEX] [--rounds N]
"""

from __future__ import annotations

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path

from conversion import NETWORKS, Cost, median, run


def converted(folder: Path, *flags: str) -> Cost:
    shutil.rmtree(folder / "out", ignore_errors=True)
    return run([Path(sys.executable).with_name("unjit"), "convert", "model.pt", "-o", "out", "--json", *flags], folder)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default=".")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    print("| model | plain | what ONNX adds | free axes |", "|---|--:|--:|--:|", sep="\n")
    for name in filter(re.compile(options.match).search, ("mobilenet_v3_large", *NETWORKS)):
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            run(
                [sys.executable, "-W", "ignore", Path(__file__).resolve().with_name("sized_models.py"), name, folder],
                folder,
            )
            plain, more = zip(
                *((converted(folder), converted(folder, "--to=onnx")) for _ in range(options.rounds)), strict=True
            )
        (target,) = json.loads(more[0].printed)["targets"]
        free = {size for port in target["inputs"] for size in port["shape"] if isinstance(size, str)}
        seconds = median(plain).seconds
        print(f"| {name} | {seconds:.1f} s | {median(more).seconds / seconds - 1:.2f}x | {len(free)} |", flush=True)


if __name__ == "__main__":
    main()

"""Check that model.py, beside this file, is the model that it was converted from.

    python check.py           against the results recorded in reference.pt, within a tolerance
    python check.py SOURCE    against the model file itself, on fresh inputs

Both sides make the same calls in a row, in eval mode, from equal state and seeds. They must agree in
what they return or raise, in what they write to their inputs, and in the state that they keep.
The exit status is 0 if they do, 1 if they differ, and 2 if the check could not be made.
"""

from __future__ import annotations

import argparse
import math
import sys
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

from unjit.converter.sources.exported.file import ProgramFile, is_exported_program
from unjit.converter.sources.exported.running import load_program
from unjit.converter.sources.loaded import Loaded, load_library
from unjit.converter.sources.onnx.rewriting import STAGES
from unjit.converter.sources.onnx.running import OnnxModel
from unjit.converter.sources.torchscript.running.choice import script_loaders
from unjit.converter.values import (
    error_line,
)
from unjit.converter.verify.comparison import (
    Comparison,
    Tolerance,
)
from unjit.converter.verify.judging import judge_folder
from unjit.converter.verify.observing import Recording, replay
from unjit.converter.verify.reference import Reference


def _check(folder: Path, source: Path | None, tolerance: Tolerance) -> tuple[Comparison, str]:
    reference = Reference.read(folder / "reference.pt")
    if not reference.recording:
        raise ValueError("no calls were recorded; give some to: unjit check DIR SOURCE --input SHAPE")
    if source is None:
        return judge_folder(folder, reference.recording, tolerance), "the recorded results"
    for library in reference.libraries:
        load_library(library)
    with source.open("rb") as file:
        is_onnx = file.read(1) == b"\x08"  # the number of its first field; TorchScript is a zip archive
    loaders: dict[str, Callable[[], Loaded]] = {}
    if is_onnx:
        loaders[""] = lambda: OnnxModel(source).loaded()
        loaders |= {f", with its own values at the {each}": partial(_shown, source, each) for each in STAGES}
    elif is_exported_program(source):
        loaders[""] = lambda: load_program(program := ProgramFile.open(source), program.tensors())
    else:
        loaders = script_loaders(source)
    recording: Recording = []
    verdicts = []
    for how, load in loaders.items():
        if recording := replay(load(), recording) if recording else reference.record_afresh(load):
            verdicts.append((judge_folder(folder, recording, reference.allowance(tolerance)), f"{source}{how}"))
            if not verdicts[-1][0].differences:
                return verdicts[-1]
    if not verdicts:
        raise ValueError(f"{source} rejects all the recorded calls")
    return verdicts[0]


def _shown(source: Path, stage: str) -> Loaded:
    return OnnxModel(source, stage).loaded()


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", nargs="?", type=Path, help="the file that model.py was converted from")
    parser.add_argument("--rtol", type=float, help="relative tolerance (default: by dtype)")
    parser.add_argument("--atol", type=float, help="absolute tolerance (default: by the magnitude of each channel)")
    args = parser.parse_args(argv)
    if not all(0 <= (bound or 0) < math.inf for bound in (args.rtol, args.atol)):
        parser.error("a tolerance must be a finite number, 0 or more")
    try:
        with warnings.catch_warnings(action="ignore"):
            comparison, against = _check(Path(__file__).parent, args.source, Tolerance(args.rtol, args.atol))
    except Exception as error:
        print(f"error: the check could not be made: {error_line(error)}", file=sys.stderr)
        return 2
    if comparison.differences:
        print(f"model.py differs from {against}", *comparison.differences[:10], sep="\n  ")
        return 1
    closeness = f"error {comparison.error:.1e} of a channel's magnitude, where {comparison.bound:.1e} is allowed"
    closeness = closeness if comparison.error else "no error"
    print(f"model.py agrees with {against}: {closeness if comparison.tolerance else 'identical, bit for bit'}")
    return 0


if __name__ == "__main__":
    sys.exit(main())

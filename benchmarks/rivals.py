"""Our files against those of each runtime's usual converter, in the same runtime and with the same options.

Usage: python benchmarks/rivals.py [--rounds N] [--match REGEX] [--to TARGET]... [--keep DIR]
For ncnn the rival is pnnx with fp16=0. For ONNX it is torch's exporter, and for MNN that file through MNN's converter.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import re
import runpy
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

import ncnn
import numpy as np
import torch
from fast_models import Case
from targets import CASES
from timing import time_in_turns

import unjit
from unjit.converter.targets import mnn

TARGETS = ("onnx", "ncnn", "mnn")


def in_ncnn(stem: Path, outputs: int) -> Callable[..., Any] | None:
    """Without float16, which our file forbids by itself. None if ncnn cannot load it."""
    net = ncnn.Net()
    net.opt.num_threads = 1
    net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
    if net.load_param(f"{stem}.ncnn.param") or net.load_model(f"{stem}.ncnn.bin"):
        return None

    def run(arrays: list[np.ndarray]) -> list[np.ndarray]:
        with net.create_extractor() as extractor:
            for at, array in enumerate(arrays):
                extractor.input(f"in{at}", ncnn.Mat(array[0]).clone())
            return [np.array(extractor.extract(f"out{at}")[1]) for at in range(outputs)]

    return run


def write_theirs(case: Case, source: Path, folder: Path, ours: unjit.TargetResult) -> None:
    model, args = case
    if ours.name == "ncnn":
        shapes = ",".join(f"{list(x.shape)}{'f32' if x.is_floating_point() else 'i64'}".replace(" ", "") for x in args)
        (folder / "model.pt").write_bytes(source.read_bytes())
        command = [str(distribution("pnnx").locate_file("pnnx/pnnx")), "model.pt", f"inputshape={shapes}", "fp16=0"]
        subprocess.run(command, cwd=folder, capture_output=True, check=True)
        return
    if not (folder / "model.onnx").exists():
        inputs, outputs = ([port.name for port in ports] for ports in (ours.inputs, ours.outputs))
        torch.onnx.export(
            model,
            args,
            folder / "model.onnx",
            input_names=inputs,
            output_names=outputs,
            external_data=False,
            verbose=False,
        )
    if ours.name == "mnn":
        mnn.RUNTIME.call(
            Path(mnn.__file__).with_name("convert.py"),
            "--modelFile",
            folder / "model.onnx",
            "--MNNModel",
            folder / "model.mnn",
        )


@torch.no_grad()
def ratios_of(case: Case, folder: Path, targets: Sequence[str], rounds: int) -> list[float | None]:
    """How many times as fast our file is. None where the rival's does not run, or gives other results."""
    (model, args), ours, theirs = case, folder / "ours", folder / "theirs"
    theirs.mkdir(parents=True, exist_ok=True)
    torch.jit.trace(model.eval(), args, check_trace=False).save(folder / "source.pt")
    ratios: list[float | None] = []
    for result in unjit.convert(folder / "source.pt", ours, examples=[args], to=targets, static=True).targets:
        if not any(theirs.glob(f"model.{result.name}*")):
            write_theirs(case, folder / "source.pt", theirs, result)
        script = runpy.run_path(str(ours / f"run_{result.name}.py"))
        if result.name == "ncnn":
            rivals = [in_ncnn(own / "model", len(result.outputs)) for own in (ours, theirs)]
        else:
            rivals = [script["start"](ours, script["INPUTS"], script["OUTPUTS"], 1)]
            with contextlib.suppress(SystemError):  # MNN's converter has not written it
                rivals.append(script["start"](theirs, script["INPUTS"], script["OUTPUTS"], 1))
        arrays = [
            x.numpy().astype(port.runtime_dtype or port.dtype) for x, port in zip(args, result.inputs, strict=True)
        ]
        got = [rival(arrays)[0].ravel() for rival in rivals if rival]
        is_same = (
            len(got) == 2 and got[0].shape == got[1].shape and abs(got[0] - got[1]).max() < 1e-2 * abs(got[0]).max()
        )
        times = time_in_turns(dict(zip("ab", rivals, strict=True)), (arrays,), rounds) if is_same else None  # type: ignore[arg-type]
        ratios.append(times and times["b"] / times["a"])  # type: ignore[arg-type]
    return ratios


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=60)
    parser.add_argument("--match", default=".")
    parser.add_argument("--to", action="append", choices=TARGETS)
    parser.add_argument("--keep", type=Path, help="keep the files here, and use the rivals' again")
    options = parser.parse_args()
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)
    targets, rows = options.to or TARGETS, []
    print(f"| model | {' | '.join(targets)} |", "|---|" + "--:|" * len(targets), sep="\n")
    for name in filter(re.compile(options.match).search, CASES):
        torch.manual_seed(0)
        with tempfile.TemporaryDirectory() as scratch:
            rows.append(
                ratios_of(CASES[name](), Path(options.keep or scratch, name).absolute(), targets, options.rounds)
            )
        print(f"| {name} | {' | '.join(f'{x:.2f}' if x else 'no rival' for x in rows[-1])} |", flush=True)
    means = (
        statistics.geometric_mean(list(filter(None, column)) or [float("nan")]) for column in zip(*rows, strict=True)
    )
    print(f"| geometric mean | {' | '.join(f'{mean:.2f}' for mean in means)} |")


if __name__ == "__main__":
    main()

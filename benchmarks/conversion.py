"""What `unjit convert` costs, verification included, beside the floor and pnnx.

The floor is a fresh process that imports torch, loads the file and runs it once. This script imports
no torch itself, since Linux counts a parent's memory in its child's peak.

Usage: python benchmarks/conversion.py [--match REGEX] [--rounds N] [--chart FILE.svg]
"""

from __future__ import annotations

import argparse
import compileall
import json
import os
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distribution
from pathlib import Path

NETWORKS = ("resnet50", "swin_t", "distilgpt2", "bert-base")
GROWTH = (("1000-ops", "10000-ops"), ("100-blocks", "1000-blocks"), ("100-MB", "1000-MB"))
SMALLEST, LARGEST = "1-blocks", "5000-MB"
PATIENCE = 8  # pnnx is stopped at this many times unjit's time

# Each prints the seconds from after `import torch` to its first output.
FIRST_OUTPUT = """
import sys, time, torch
example = torch.load("example.pt")
started = time.perf_counter()
{load}
with torch.no_grad():
    model(*example)
print(time.perf_counter() - started)
"""
FLOOR = FIRST_OUTPUT.format(load='model = torch.jit.load("model.pt")')
GENERATED = FIRST_OUTPUT.format(load='sys.path.insert(0, "out"); from model import load; model = load()')


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float
    finished: bool = True
    printed: str = ""


@dataclass(frozen=True)
class Row:
    floor: Cost
    unjit: Cost
    pnnx: Cost | None
    first_output: float  # of the generated module, as a share of the source's
    working: float  # unjit's seconds beyond start-up, by its own clock
    inspection: float  # the seconds of `unjit inspect`


def run(command: Sequence[str | Path], folder: Path, limit: float = 3600, may_fail: bool = False) -> Cost:
    started = time.perf_counter()
    with subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as child:
        alarm = threading.Timer(limit, child.kill)
        alarm.start()
        printed = child.stdout.read() if child.stdout else ""
        _, status, used = os.wait4(child.pid, 0)
        alarm.cancel()
    seconds = time.perf_counter() - started
    if status and not may_fail:
        sys.exit(f"failed in {folder}: {command}")
    return Cost(seconds, used.ru_maxrss * 1024 / 1e6, seconds < limit, printed)


def median(costs: Sequence[Cost]) -> Cost:
    return Cost(statistics.median(cost.seconds for cost in costs), statistics.median(cost.megabytes for cost in costs))


def measure(name: str, rounds: int, with_pnnx: bool) -> Row:
    python = [sys.executable, "-W", "ignore"]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        run([*python, Path(__file__).resolve().with_name("sized_models.py"), name, folder], folder)
        commands = (
            [*python, "-c", FLOOR],
            [Path(sys.executable).with_name("unjit"), "convert", "model.pt", "-o", "out", "--json"],
            [*python, "-B", "-c", GENERATED],
            [Path(sys.executable).with_name("unjit"), "inspect", "model.pt"],
        )
        turns = []
        for _ in range(rounds):
            shutil.rmtree(folder / "out", ignore_errors=True)
            turns.append([run(command, folder) for command in commands])
        floors, ours, loads, looks = zip(*turns, strict=True)
        first_output = statistics.median(
            float(a.printed) / float(b.printed) for a, b in zip(loads, floors, strict=True)
        )
        pnnx = None
        if with_pnnx:
            binary = str(distribution("pnnx").locate_file("pnnx/pnnx"))
            shapes = f"inputshape={(folder / 'inputshape.txt').read_text()}"
            pnnx = run([binary, "model.pt", shapes], folder, PATIENCE * median(ours).seconds, may_fail=True)
        working = statistics.median(json.loads(cost.printed)["seconds"] for cost in ours)
        return Row(median(floors), median(ours), pnnx, first_output, working, median(looks).seconds)


def line(name: str, row: Row) -> str:
    floor, ours, pnnx = row.floor, row.unjit, row.pnnx
    rival = "" if pnnx is None else f"{'' if pnnx.finished else 'over '}{pnnx.seconds / ours.seconds:.1f}x"
    cells = [
        name,
        f"{floor.seconds:.1f} s, {floor.megabytes:.0f} MB",
        f"{ours.seconds / floor.seconds:.2f}x",
        f"{ours.megabytes / floor.megabytes:.2f}x",
        rival,
        f"{row.first_output:.2f}x",
        f"{row.inspection / floor.seconds:.2f}x",
    ]
    return f"| {' | '.join(cells)} |"


def draw(rows: dict[str, Row], path: Path) -> None:
    from matplotlib.figure import Figure

    shown = {name: row for name, row in rows.items() if row.pnnx}
    figure = Figure(figsize=(8, 4.2), layout="constrained")
    axes = figure.subplots()
    series = (
        ("floor", "floor: import torch, load, run once", "#b8bcc4"),
        ("unjit", "unjit, verified", "#1f6fd0"),
        ("pnnx", "pnnx", "#e0913a"),
    )
    for place, (field, label, colour) in enumerate(series):
        costs = [getattr(row, field) for row in shown.values()]
        positions = [index + 0.27 * (place - 1) for index in range(len(shown))]
        bars = axes.barh(positions, [cost.seconds for cost in costs], 0.25, label=label, color=colour)
        texts = [f"{cost.seconds:.1f}" if cost.finished else f"stopped at {cost.seconds:.0f}" for cost in costs]
        axes.bar_label(bars, texts, padding=3, fontsize=8)
    axes.set_yticks(range(len(shown)), [name.replace("-", " ") for name in shown])
    axes.set_xlabel("seconds to convert")
    axes.invert_yaxis()
    axes.margins(x=0.16)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else {})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--match", default=".")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    for package in ("unjit", "converter", "passes"):  # as pip does, unless it installs a folder that is being edited
        compileall.compile_dir(Path(__file__).parents[1] / package, quiet=1)
    rivalled = (*NETWORKS, *(large for _, large in GROWTH))
    print("| model | floor | unjit's time | unjit's peak memory | pnnx's time over unjit's | first output | inspect |")
    print("|---|---|---|---|---|---|---|")
    rows: dict[str, Row] = {}
    for name in (*NETWORKS, SMALLEST, *(name for pair in GROWTH for name in pair), LARGEST):
        if re.search(options.match, name):
            rows[name] = measure(name, 1 if name == LARGEST else options.rounds, name in rivalled)
            print(line(name, rows[name]), flush=True)
    for small, large in GROWTH:
        if {small, large} <= rows.keys():
            growth = rows[large].working / rows[small].working
            print(f"From {small} to {large}, the time beyond start-up grows {growth:.1f}x.")
    if options.chart:
        draw(rows, options.chart)


if __name__ == "__main__":
    main()

"""The child process: child.py SCRIPT FOLDER CALLS THREADS [OPTION]... It needs only numpy, and Python 3.10."""

from __future__ import annotations

import json
import runpy
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np


def typical_seconds(call: Callable[[], object]) -> float:
    """The median of up to 20 calls, and of no more than fit into a quarter of a second."""
    times: list[float] = []
    while len(times) < 20 and sum(times) < 0.25:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def main(script: str, folder: Path, count: int, threads: int, options: list[str]) -> None:
    model = runpy.run_path(script)["load"](threads, **dict.fromkeys(options, True))
    calls = [list(np.load(folder / f"inputs{number}.npz").values()) for number in range(count)]
    for number, inputs in reversed(list(enumerate(calls))):  # the first call runs last, since it is then timed
        np.savez(folder / f"outputs{number}.npz", *model(*inputs))
    (folder / "seconds.json").write_text(json.dumps(typical_seconds(lambda: model(*calls[0]))))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4]), sys.argv[5:])

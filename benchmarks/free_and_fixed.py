"""The child process of free_sizes.py: free_and_fixed.py FOLDER SCRIPT ROUNDS. It needs only numpy and the runtime.

It runs the free file on each call, and prints its median CPU time on the second call, and the fixed file's.
"""

from __future__ import annotations

import runpy
import statistics
import sys
import time
from pathlib import Path

import numpy as np


def main(folder: Path, script: str, rounds: int) -> None:
    free, fixed = (runpy.run_path(str(folder / kind / script))["load"]() for kind in ("free", "fixed"))
    calls = [list(np.load(path).values()) for path in sorted(folder.glob("inputs*.npz"))]
    for number, call in enumerate(calls):
        np.savez(folder / f"outputs{number}.npz", *free(*call))
    times: list[list[float]] = [[], []]
    for turn in range(2 * rounds + 4):
        which = (turn + turn // 2) % 2  # each goes first as often as the other
        started = time.process_time()
        (free, fixed)[which](*calls[1])
        times[which].append(time.process_time() - started)
    print("\n", *(statistics.median(own[2:]) for own in times), file=sys.stderr)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2], int(sys.argv[3]))

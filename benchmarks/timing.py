"""What the benchmarks share: converting a model, and timing rivals against each other."""

from __future__ import annotations

import importlib.util
import random
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

import torch


def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(f"{path.parent.name}_{path.stem}", path)
    assert spec is not None and spec.loader is not None
    sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@torch.no_grad()
def time_in_turns(rivals: Mapping[str, Callable[..., Any]], args: tuple[Any, ...], rounds: int) -> dict[str, float]:
    """The median seconds of a call of each rival.

    Each round calls all of them in a shuffled order, so that they share any drift and none always inherits
    another's heap. With one thread the clock is CPU time, which other processes disturb less.
    """
    clock = time.thread_time if torch.get_num_threads() == 1 else time.perf_counter
    for rival in rivals.values():
        for _ in range(4):  # TorchScript profiles its first calls, and optimises after them
            rival(*args)
    names, shuffler = list(rivals), random.Random(0)
    times: dict[str, list[float]] = {name: [] for name in names}
    for _ in range(rounds):
        shuffler.shuffle(names)
        for name in names:
            started = clock()
            rivals[name](*args)
            times[name].append(clock() - started)
    return {name: statistics.median(times[name]) for name in rivals}

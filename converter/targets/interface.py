"""What a target is."""

from __future__ import annotations

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

from torch import Tensor

from unjit.converter.sources.loaded import Loaded
from unjit.converter.targets import TARGETS
from unjit.converter.targets.app import Lines
from unjit.converter.targets.calls import Sample
from unjit.converter.targets.job import Job
from unjit.converter.targets.results import Calibration, Defaults, Nnapi, Port, TargetResult


@dataclass
class Written:
    """What the files of a target take and give, in the order of the job's inputs and outputs."""

    inputs: list[Port]
    outputs: list[Port]
    notes: list[str] = field(default_factory=list)
    counts: Port | None = None  # this field and the next six are as in `TargetResult`
    alarm: Port | None = None
    rtol: float | None = None
    measure: Literal["largest", "rms"] = "largest"
    calibration: Calibration | None = None
    nnapi: Nnapi | None = None
    defaults: Defaults | None = None
    duties: list[str] = field(default_factory=list)  # beyond what the ports say
    settings: dict[str, bool] = field(default_factory=dict)  # for the script's `start`
    conditions: list[str] = field(default_factory=list)  # this field and the next are as in `TargetResult`
    formulas: dict[str, str] = field(default_factory=dict)
    further: Sample | None = None  # a sample at sizes that no example has

    @property
    def all_outputs(self) -> list[Port]:
        return [*self.outputs, *filter(None, (self.counts, self.alarm))]

    def fill_in(self, result: TargetResult) -> None:
        for shared in {each.name for each in fields(self)} & {each.name for each in fields(result)}:
            setattr(result, shared, getattr(self, shared))


class Ran(NamedTuple):
    outputs: list[list[Tensor]]  # of each call
    seconds: float  # the time of the first call, after warming up


class RuntimeFailure(Exception):
    """A runtime or its converter crashed, or rejected the files."""


class Runtime(Protocol):
    def require(self) -> None:
        """Raise a `NotInstalledError` that says how to install the runtime, if it is missing."""

    def write_script(self, folder: Path, written: Written) -> None:
        """Add the script that runs the files."""

    def run(self, folder: Path, calls: Sequence[Sequence[Tensor]]) -> Ran:
        """Run the files in the folder, or raise a `RuntimeFailure`."""


@dataclass(frozen=True)
class Target:
    write: Callable[[Job, Path], Written]  # into an empty folder; raises a `Refusal` for what it lacks
    runtime: Runtime
    lines: Lines | None = None  # the C++ example that calls the model
    walk: Callable[[Job], object] | None = None  # raises what `write` would refuse, and is faster
    # If the script sets options: the runtime without them, and what an app must do where that gives other results.
    with_defaults: tuple[Runtime, str] | None = None
    # For a format with random ops: copies the files into an empty folder, with `FixedNoise`'s numbers for the draws.
    with_fixed_noise: Callable[[Path, Path], None] | None = None
    showing: Callable[[Path], Loaded] | None = None  # opens the folder's files so that a call shows its inner values


def named(name: str) -> Target:
    return importlib.import_module(TARGETS[name]).TARGET

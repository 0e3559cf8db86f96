"""What the operations return. `--json` and report.json are these, field by field."""

from __future__ import annotations

import dataclasses
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from unjit.converter.targets.results import TargetResult

Level = Literal["none", "exact", "fast"]


@dataclass(frozen=True)
class Options:
    """What decides the text of model.py, besides the source and the examples."""

    optimize: Level = "exact"
    flat: bool = False
    static: bool = False
    skip: tuple[str, ...] = ()  # passes that were left out because they changed the results
    libraries: tuple[str, ...] = ()


@dataclass
class LayerError:
    """How far one submodule's output is from what it should be, as a share of its magnitude."""

    module: str
    line: int | None
    error: float


@dataclass
class Fault:
    """The first place at which two models part."""

    module: str  # its path, empty for the root
    class_name: str
    line: int | None  # in model.py
    difference: str
    layers: list[LayerError]  # from shortly before that place on


@dataclass
class Verdict:
    """The outcome of a comparison. It is true if the two sides agree."""

    agrees: bool
    against: Literal["source", "recorded results"]
    executor: str | None = None  # the one that ran the source
    tolerance: dict[str, Any] | None = None  # None where every bit was compared
    error: float = 0.0  # the nearest to its bound, as a share of its channel's magnitude
    bound: float = 0.0  # what the tolerance allows there, in the same measure
    checked: dict[str, list[str]] = field(default_factory=dict)  # each method's calls, by their arguments
    differences: list[str] = field(default_factory=list)
    fault: Fault | None = None
    methods_not_run: list[str] = field(default_factory=list)
    branches: int = 0
    branches_not_run: list[int] = field(default_factory=list)  # their first lines in model.py
    warnings: list[str] = field(default_factory=list)
    targets: list[TargetResult] = field(default_factory=list)  # those in the folder, as `check` found them

    def __bool__(self) -> bool:
        return self.agrees


@dataclass
class Conversion:
    source: Path
    folder: Path
    options: Options
    verdict: Verdict | None  # None if it was not verified
    ops_before: int
    ops_after: int
    passes: dict[str, int]  # the rewrites that each pass made
    classes: int
    lines: int
    files: dict[str, int] = field(default_factory=dict)  # their sizes in bytes
    notes: list[str] = field(default_factory=list)
    targets: list[TargetResult] = field(default_factory=list)
    kept: list[TargetResult] = field(default_factory=list)  # from an earlier conversion into the same folder
    advice: list[str] = field(default_factory=list)  # what to do next, if the results differ
    assumed: str = ""  # the `--input` options of the call that unjit thought of, if none was given
    stores_examples: bool = False  # reference.pt and the targets' raw files hold values that the user gave
    seconds: float = 0.0


@dataclass
class Export:
    folder: Path
    targets: list[TargetResult]
    kept: list[TargetResult]  # the earlier ones that were not asked for again, or whose renewal failed
    notes: list[str]
    stores_examples: bool  # the targets' raw files hold values that the user gave
    seconds: float


@dataclass
class ModuleSummary:
    path: str
    class_name: str
    parameters: int  # its own and its children's, tied ones once
    output: str | None = None  # shapes and FLOPs are known only if the model was run
    flops: int | None = None
    milliseconds: float | None = None  # of its own ops in torch, without its children's, if it was timed


@dataclass
class Inspection:
    path: Path
    kind: str
    size: int
    methods: list[str]  # their signatures
    recorded_inputs: dict[str, list[str]]
    extra_files: list[str]
    modules: list[ModuleSummary] = field(default_factory=list)
    ops: dict[str, int] = field(default_factory=dict)
    obstacles: list[str] = field(default_factory=list)  # what would block a conversion
    blockers: dict[str, list[str]] = field(default_factory=dict)  # what would block each target that was asked about
    notes: list[str] = field(default_factory=list)
    passes: dict[str, int] | None = None  # the rewrites that a conversion would make, if a page was asked for


def as_json(value: Any) -> Any:
    """A result in what strict JSON can hold: an infinite error becomes the string "inf"."""
    if dataclasses.is_dataclass(value):
        value = vars(value)
    if isinstance(value, dict):
        return {key: as_json(item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [as_json(item) for item in value]
    if isinstance(value, Path) or (isinstance(value, float) and not math.isfinite(value)):
        return str(value)
    return value

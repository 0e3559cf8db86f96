"""What the user asks of the targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from unjit.converter.progress import Progress, silent
from unjit.converter.results import Options
from unjit.converter.sources.interface import Source
from unjit.converter.targets.results import Ends, Precision
from unjit.converter.values import Call


@dataclass(frozen=True)
class Order:
    source: Source
    calls: Sequence[Call]  # the calls that the user gave, or that the source records
    options: Options
    precision: Precision = "fp32"
    opset: int | None = None
    ends: Ends = field(default_factory=Ends)
    examples: Sequence[Call] = ()  # those of the calls whose values are the user's own
    command: Sequence[str] = ()  # the command line, without --to and --until; empty if there is none
    progress: Progress = silent
    from_python: bool = False  # model.py itself is the source, and has no IR
    as_pnnx: bool = False  # name the ports in0, out0 and so on, and free only sizes that differ between calls

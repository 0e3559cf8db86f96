"""What the user asks of the targets."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from unjit.converter.results import Options
from unjit.converter.sources.interface import Source
from unjit.converter.targets.results import Precision
from unjit.converter.values import Call


@dataclass(frozen=True)
class Order:
    source: Source
    calls: Sequence[Call]  # those that the user gave, or that the source records
    options: Options
    precision: Precision = "fp32"
    opset: int | None = None
    as_pnnx: bool = (
        False  # which names the ports in0, out0 and so on, and frees only the sizes that the calls differ in
    )

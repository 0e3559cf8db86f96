"""What becomes of a `--to`. `--json` and report.json hold these, field by field."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal

Precision = Literal["fp32", "fp16"]


@dataclass
class Port:
    """An input or an output of a target."""

    name: str
    shape: list[int | str]  # as the model has it; a free size has a name
    dtype: str
    example: list[int] | None = None  # the shape that it was converted at, if a size is free
    batch_axis: int | None = None  # an axis of size 1 that the runtime's tensor lacks
    runtime_shape: list[int] | None = None  # these two are given where the runtime's tensor is of another kind
    runtime_dtype: str | None = None


@dataclass
class Nnapi:
    """How a LiteRT graph fits LiteRT's NNAPI delegate. No driver has run it."""

    level: int | None  # the lowest feature level that has all its ops, if there is one
    obstacles: list[str]
    fits_float16: bool  # its weights and the example's activations, which relaxed precision needs


@dataclass
class TargetResult:
    """The outcome of one `--to`. It is true if the files were written."""

    name: str
    status: Literal["verified", "not verified", "failed", "unsupported", "not installed", "a bug in unjit"]
    precision: Precision
    problems: list[str] = field(default_factory=list)
    files: list[str] = field(default_factory=list)
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    checked: list[str] = field(default_factory=list)  # the calls, by their sizes
    error: float | None = None  # the nearest to its bound, as a share of its channel's magnitude
    tolerance: float | None = None  # that bound, in the same measure
    milliseconds: float | None = None
    source_milliseconds: float | None = None
    nnapi: Nnapi | None = None
    notes: list[str] = field(default_factory=list)

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> TargetResult:
        parts: dict[str, Any] = {side: [Port(**port) for port in row[side]] for side in ("inputs", "outputs")}
        parts["nnapi"] = row["nnapi"] and Nnapi(**row["nnapi"])
        return cls(**row | parts)

    def __bool__(self) -> bool:
        return self.status in ("verified", "not verified")

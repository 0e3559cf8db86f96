"""The result of a `--to`. `--json` and report.json hold these classes, field by field."""

from __future__ import annotations

import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

Precision = Literal["fp32", "fp16", "int8"]
STATE_FILE = "initial_state.npz"  # which all targets of a folder share


@dataclass
class Port:
    """An input or an output of a target."""

    name: str
    shape: list[int | str]  # as the model has it; a free size is a name, or a formula of such
    dtype: str
    example: list[int] | None = None  # the shape that it was converted at, if a size is free
    batch_axis: int | None = None  # an axis of size 1 that the runtime's tensor lacks
    runtime_shape: list[int | str] | None = None  # this and the next are set if the runtime's tensor differs
    runtime_dtype: str | None = None
    runtime_axes: list[int] | None = None  # the order in which that tensor has the axes, if it is another
    # An input's values, where the target does not take all that its dtype holds.
    range: list[int] | None = None  # the least and the greatest integer
    values: str | None = None  # "finite", "finite or -inf" or "free of NaN"
    # Only for an output whose size depends on values. `shape` is then the most that it can have. Each pair is such an
    # axis, and the index in the output `counts` that holds the real length of that axis.
    counted: list[list[int]] | None = None
    # Only for the alarm output: what each of its elements means when it is not 0.
    alarms: list[str] | None = None


@dataclass
class Defaults:
    """A further check of a target, as its runtime computes when an app sets no option. It is true if it agrees."""

    how: str
    agrees: bool
    error: float  # this and the next are fractions of a channel's magnitude
    tolerance: float

    def __bool__(self) -> bool:
        return self.agrees


@dataclass
class Nnapi:
    """How a LiteRT graph fits LiteRT's NNAPI delegate. No driver has run it."""

    level: int | None  # the lowest feature level that has all its ops, if there is one
    obstacles: list[str]
    fits_float16: bool  # its weights and the example's activations, which relaxed precision needs


@dataclass
class Image:
    """How a target scales the bytes of each channel: it subtracts the mean, and divides by the deviation."""

    mean: list[float]
    deviation: list[float]

    def __str__(self) -> str:
        """As `--image` takes it."""
        unit = 1 if max(map(abs, self.mean + self.deviation)) > 1 else 255
        text = "/".join(",".join(f"{x / unit:.9g}" for x in part) for part in (self.mean, self.deviation))
        return "bytes" if (self.mean, self.deviation) == ([0], [1]) else text


@dataclass
class Ends:
    """The values of `--until`, `--fix` and `--image`."""

    until: str | None = None
    fix: list[str] = field(default_factory=list)
    image: Image | None = None


@dataclass
class Calibration:
    """How a `--precision int8` target was calibrated, and what it gained."""

    examples: int  # the number of examples used for calibration
    held_out: list[int]  # the examples used for verification, as indices into the recorded calls
    floats: list[str]  # the layers that stay float, since they would spoil the result
    costs: dict[str, float]  # the int8 layers that cause the most error, with an estimate of what each does alone
    bytes: int | None = None
    float32_bytes: int | None = None
    float32_milliseconds: float | None = None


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
    error: float | None = None  # the worst error relative to its bound, as a fraction of its channel's magnitude
    tolerance: float | None = None  # that bound, in the same measure
    milliseconds: float | None = None
    source_milliseconds: float | None = None
    nnapi: Nnapi | None = None
    notes: list[str] = field(default_factory=list)
    defaults: Defaults | None = None  # the check with the runtime's default options, if they differ
    counts: Port | None = None  # these two are further outputs, behind `outputs`
    alarm: Port | None = None
    rtol: float | None = None  # the tolerance, if it is not the default for the dtype
    measure: Literal["largest", "rms"] = "largest"  # how errors are measured; "rms" is for integer layers
    calibration: Calibration | None = None
    ends: Ends = field(default_factory=Ends)
    parts_at: str | None = None  # the first module whose output differs from model.py's, if it failed
    duties: list[str] = field(default_factory=list)  # what an app must do, and the script does
    conditions: list[str] = field(default_factory=list)  # on the free sizes, in Python's syntax
    formulas: dict[str, str] = field(default_factory=dict)  # defines the other names in `conditions` and in shapes

    samples: list[int] = field(default_factory=list)  # below float32: a checksum of each call that it was verified on
    edition: str = ""  # identifies the edited model.py and weights that were exported; empty if unedited

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> TargetResult:
        parts: dict[str, Any] = {side: [Port(**port) for port in row[side]] for side in ("inputs", "outputs")}
        for name, kind in (
            ("nnapi", Nnapi),
            ("defaults", Defaults),
            ("counts", Port),
            ("alarm", Port),
            ("calibration", Calibration),
        ):
            parts[name] = row.get(name) and kind(**row[name])
        ends = row.get("ends", {})
        parts["ends"] = Ends(**ends | {"image": ends.get("image") and Image(**ends["image"])})
        return cls(**row | parts)

    def flags(self) -> str:
        """The options that ask for such a target."""
        words = ["--to", self.name, *["--precision", self.precision] * (self.precision != "fp32")]
        words += ["--until", self.ends.until] if self.ends.until else []
        words += [word for name in self.ends.fix for word in ("--fix", name)]
        words += ["--image", str(self.ends.image)] if self.ends.image else []
        return shlex.join(words)

    def __bool__(self) -> bool:
        return self.status in ("verified", "not verified")

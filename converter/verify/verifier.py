"""Compare output folders with one recording of a source, and give the verdict."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from unjit.converter.results import Verdict
from unjit.converter.sources.interface import Source
from unjit.converter.values import describe, is_ordinary, tensors
from unjit.converter.verify.comparison import RTOL, SATURATION, Tolerance, identical
from unjit.converter.verify.coverage import branches
from unjit.converter.verify.judging import judge_folder
from unjit.converter.verify.lines import Lines
from unjit.converter.verify.observing import Recording, replay

_DIFFERENCES = 10  # the most differences that a verdict keeps


class Verifier:
    """The source is recorded first and the generated model runs afterwards, so the two are never in memory together."""

    def __init__(self, source: Source, recording: Recording, tolerance: Tolerance | None) -> None:
        self.source = source
        self.tolerance = tolerance
        self._recordings = {source.executors[0]: recording}

    def recording(self, executor: str | None = None) -> Recording:
        first = self._recordings[self.source.executors[0]]
        if executor is None:
            return first
        if executor not in self._recordings:
            self._recordings[executor] = replay(self.source.load(executor), first)
        return self._recordings[executor]

    def verify(self, folder: Path) -> Verdict:
        """The verdict under the first executor that agrees, or else under the first."""
        verdicts = []
        for executor in self.source.executors:
            verdict = give_verdict(folder, self.recording(executor), self.tolerance, list(self.source.methods))
            verdict.against, verdict.executor = "source", executor
            if verdict:
                return verdict
            verdicts.append(verdict)
        return verdicts[0]

    def source_repeats_itself(self) -> bool:
        again = replay(self.source.load(self.source.executors[0]), self.recording())
        return identical(*([seen.result for _, seen in recording] for recording in (again, self.recording())))


def give_verdict(folder: Path, recording: Recording, tolerance: Tolerance | None, methods: list[str]) -> Verdict:
    lines = Lines()
    comparison = judge_folder(folder, recording, tolerance, lines.load)
    verdict = Verdict(
        agrees=not comparison.differences,
        against="recorded results",
        tolerance=None if tolerance is None else _stated(tolerance),
        error=comparison.error,
        bound=comparison.bound,
        differences=comparison.differences[:_DIFFERENCES],
    )
    for call, seen in recording:
        arguments = ", ".join(map(describe, call.args))
        arguments = arguments if len(call.args) == 1 else f"({arguments})"
        verdict.checked.setdefault(call.method, []).append(arguments + (" (raises)" if seen.raised else ""))
    if verdict:
        arms = branches(folder, lines)
        verdict.branches, verdict.branches_not_run = len(arms), [line for line, ran in arms.items() if not ran]
        unchecked = (name for name in methods if name not in verdict.checked)
        verdict.methods_not_run = [name for name in unchecked if f"Model.{name}" not in lines.methods_run]
        verdict.warnings = list(_weak_outputs(recording, exact=tolerance is None))
        if comparison.drift:
            verdict.warnings.append(
                "the error was measured layer by layer: "
                f"end to end it is {comparison.drift:.1e} of a channel's magnitude"
            )
    return verdict


def _stated(tolerance: Tolerance) -> dict[str, Any]:
    return {
        "rtol": RTOL if tolerance.rtol is None else tolerance.rtol,
        "atol": "rtol times the magnitude of each channel" if tolerance.atol is None else tolerance.atol,
    }


def _weak_outputs(recording: Recording, *, exact: bool) -> Iterator[str]:
    """Agreement on an output that is always empty, NaN or the same says little about the code that makes it."""
    outputs: dict[tuple[str, int, int], list[Tensor]] = {}
    for call, seen in recording:
        found = list(tensors(seen.result))
        for index, tensor in enumerate(found, 1):
            outputs.setdefault((call.method, index, len(found)), []).append(tensor)
    for (method, index, count), values in outputs.items():
        if weakness := _weakness(values, exact):
            which = "the output" if count == 1 else f"output {index}"
            yield f"{which} of {method} is {weakness} in every call, which proves little"


def _weakness(values: list[Tensor], exact: bool) -> str | None:
    values = [value.dequantize() if value.is_quantized else value for value in values]
    if not all(map(is_ordinary, values)):
        return None
    filled = [value for value in values if value.numel()]
    if not filled:
        return "empty"
    if all(bool(value.isnan().all()) for value in filled):
        return "all NaN"
    first = filled[0].flatten()[0]
    uniform = all(bool((value == first).all()) for value in filled)
    if uniform or (len(values) > 1 and all(identical(values[0], v) for v in values[1:])):
        return "constant"
    return "nearly zero" if not exact and all(map(is_faint, filled)) else None


def is_faint(value: Tensor) -> bool:
    """Whether the values are non-negative and so small that the error allowed for probabilities exceeds 1% of them."""
    return value.is_floating_point() and bool(((value.double() >= 0) & (value.double() < 100 * SATURATION)).all())

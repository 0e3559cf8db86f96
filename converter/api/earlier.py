"""The targets of an earlier conversion into the same folder, which a new one keeps where they still hold."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

from unjit.converter.errors import InputError
from unjit.converter.output.report import Report, fingerprint, untouched
from unjit.converter.progress import Progress
from unjit.converter.results import Conversion
from unjit.converter.targets.results import TargetResult
from unjit.converter.verify.observing import Recording

_WEIGHTS = "weights.safetensors"


def keep_targets(
    conversion: Conversion, staged: Path, source_hash: str, recording: Recording, progress: Progress
) -> None:
    """Copy them into the staged folder and list them in `conversion.kept`. Each of the others gets a note."""
    try:
        report = Report(conversion.folder)
    except InputError:
        return
    conversion.notes += notes_on_replaced(report.targets, conversion.targets)
    written = {target.name for target in conversion.targets if target}
    earlier = [target for target in report.targets if target and target.name not in written]
    if not earlier:
        return
    reason, intact = _other_origin(report, conversion, staged, source_hash), untouched(conversion.folder)
    for target in earlier:
        changed = [f"{name} has been changed or removed" for name in target.files if name not in intact]
        fault = reason or next(iter(changed), None)
        names = [] if fault else [name for name in target.files if not (staged / name).exists()]
        for name in names:
            shutil.copyfile(conversion.folder / name, staged / name)
        fault = fault or _fault(target, staged, recording, progress)
        if fault:
            conversion.notes.append(
                f"dropped the earlier {target.name} target, since {fault}. To write it again, add: {target.flags()}"
            )
            for name in names:
                (staged / name).unlink()
        else:
            conversion.kept.append(target)


def notes_on_replaced(earlier: Sequence[TargetResult], new: Sequence[TargetResult]) -> list[str]:
    """For each target that has lost its precision or its ends to a new one of the same name."""
    flags = {target.name: target.flags() for target in new if target}
    return [
        f"replaced the earlier {target.name} target, which was written with {target.flags()}"
        for target in earlier
        if target and flags.get(target.name, target.flags()) != target.flags()
    ]


def _other_origin(report: Report, conversion: Conversion, staged: Path, source_hash: str) -> str | None:
    if report.source_hash != source_hash:
        return "it came from another source"
    if report.version != version("unjit"):  # whose faults this one may have corrected
        return f"unjit {report.version} wrote it"
    if replace(report.options, skip=()) != replace(conversion.options, skip=()):
        return "it was written with other options"
    # The hash of an ONNX file does not cover its external data.
    return None if fingerprint(staged / _WEIGHTS) == report.files.get(_WEIGHTS) else "it has other weights"


def _fault(target: TargetResult, staged: Path, recording: Recording, progress: Progress) -> str | None:
    """The examples may be others than the target was written for. If none of them fits it, its verdict stands."""
    if not recording:
        return None
    from unjit.converter.targets.judging import check_again

    (again,) = check_again(staged, [target], recording, progress)
    return f"it is wrong for the new inputs: {again.problems[0]}" if again.status == "failed" else None

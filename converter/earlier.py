"""The targets of an earlier conversion into the same folder, which a new one keeps where they still hold."""

from __future__ import annotations

import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from converter.build import Progress
from converter.errors import InputError
from converter.report import Report, fingerprint
from converter.results import Conversion
from converter.targets.results import TargetResult
from converter.verify.standalone import Recording

_WEIGHTS = "weights.safetensors"


def keep_targets(
    conversion: Conversion, staged: Path, source_hash: str, recording: Recording, progress: Progress
) -> None:
    """Copy them into the staged folder and list them in `conversion.kept`. Each of the others gets a note."""
    try:
        report = Report(conversion.folder)
    except InputError:
        return
    written = {target.name for target in conversion.targets if target}
    earlier = [target for target in report.targets if target and target.name not in written]
    if not earlier:
        return
    reason = _other_origin(report, conversion, staged, source_hash)
    for target in earlier:
        names = [name for name in target.files if not (staged / name).exists()]
        fault = reason or _copy(names, report, conversion.folder, staged) or _fault(target, staged, recording, progress)
        if fault:
            conversion.notes.append(f"dropped the earlier {target.name} target, since {fault}")
            for name in names:
                (staged / name).unlink(missing_ok=True)
        else:
            conversion.kept.append(target)


def _other_origin(report: Report, conversion: Conversion, staged: Path, source_hash: str) -> str | None:
    if report.source_hash != source_hash:
        return "it came from another source"
    if replace(report.options, skip=()) != replace(conversion.options, skip=()):
        return "it was written with other options"
    # The hash of an ONNX file does not cover its external data.
    return None if fingerprint(staged / _WEIGHTS) == report.files.get(_WEIGHTS) else "it has other weights"


def _copy(names: list[str], report: Report, folder: Path, staged: Path) -> str | None:
    for name in names:
        with suppress(FileNotFoundError, IsADirectoryError):
            shutil.copyfile(folder / name, staged / name)
        if not (staged / name).exists() or fingerprint(staged / name) != report.files.get(name):
            return f"{name} has been changed or removed"
    return None


def _fault(target: TargetResult, staged: Path, recording: Recording, progress: Progress) -> str | None:
    """The examples may be others than the target was written for. Without any, its verdict stands."""
    if not recording:
        return None
    from converter.targets.judging import check_again

    (again,) = check_again(staged, [target], recording, progress)
    if again.status in ("verified", "not installed"):
        return None
    return f"it does not hold for these examples: {again.problems[0]}"

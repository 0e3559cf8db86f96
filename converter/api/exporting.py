"""`export`: write targets from a folder's model.py and weights as they are now."""

from __future__ import annotations

import filecmp
import os
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unjit.converter.api.earlier import notes_on_replaced
from unjit.converter.api.edited import FolderSource
from unjit.converter.api.wishes import Wish
from unjit.converter.errors import InputError, TargetError
from unjit.converter.inputs.calls import GivenExample, with_second_size
from unjit.converter.limits import working_conditions
from unjit.converter.output.folder import scratch_in
from unjit.converter.output.report import amend_report, untouched
from unjit.converter.progress import Progress, silent
from unjit.converter.results import Export
from unjit.converter.targets import target_names
from unjit.converter.targets.exporting import export_and_time
from unjit.converter.targets.results import STATE_FILE, Precision, TargetResult
from unjit.converter.verify.plan import record_source


def export(
    folder: str | os.PathLike[str],
    *,
    to: Sequence[str],
    inputs: Sequence[Any] = (),
    inputs2: Sequence[Any] = (),
    examples: Sequence[GivenExample] = (),
    static: bool = False,
    precision: Precision = "fp32",
    opset: int | None = None,
    until: str | None = None,
    fix: Sequence[str] = (),
    image: str | None = None,
    verify: bool = True,
    force: bool = False,
    progress: Progress = silent,
) -> Export:
    """Write targets from a folder that `convert` wrote, edited or fine-tuned, and verify them against its model.py.

    The options are those of `convert`. Without inputs, the recorded calls serve. A target replaces an earlier one of
    the same name only if it succeeds, and files that somebody has changed only with `force`. All else stays.

    Raises `InputError`, or `TargetError` if a target fails. The others are then in place.
    """
    started, folder = time.monotonic(), Path(folder)
    wish = Wish(target_names(to), precision, opset, until, [fix] if isinstance(fix, str) else fix, image)
    if not wish.names:
        raise InputError("no target is given", "Add one with --to.")
    if static and inputs2:
        raise InputError("--static fixes all sizes, and --input2 leaves some free", "Give one of them.")
    with working_conditions():
        progress(f"Reading {folder}")
        source = FolderSource(folder)
        edition, options = source.edition(), replace(source.report.options, static=static)
        calls = with_second_size(source, source.calls(inputs, examples, progress), inputs2)
        wish.require_examples(calls)
        progress("Running the model")
        recording = source.in_recorded_order(record_source(source, calls, second_size=not static))
        given = {"--input": inputs, "--input2": inputs2, "--example": examples}
        order = replace(wish.order(source, calls, options, given, force=force, verb="export"), from_python=True)
        with scratch_in(folder) as staged:
            results = export_and_time(
                folder, recording, order, wish.names, into=staged, verify=verify, progress=progress
            )
            for result in results:
                result.edition = edition
            kept = _put_in_place(source, [result for result in results if result], staged, force=force)
    notes = source.notes_on_stale([target for target in kept if target.name not in wish.names])
    notes += notes_on_replaced(source.report.targets, results)
    done = Export(folder, results, kept, notes, any(call.is_given for call in calls), time.monotonic() - started)
    if not all(results):
        raise TargetError(done)
    return done


def _put_in_place(source: FolderSource, new: list[TargetResult], staged: Path, *, force: bool) -> list[TargetResult]:
    """Returns the earlier targets that stay."""
    folder, names = source.path, {result.name for result in new}
    earlier, intact = source.report.targets, untouched(folder)
    kept = [target for target in earlier if target and target.name not in names]
    files = list(dict.fromkeys(name for result in new for name in result.files))
    for name in (name for name in files if os.path.lexists(folder / name)):
        is_same = (folder / name).is_file() and filecmp.cmp(folder / name, staged / name, shallow=False)
        if (folder / name).is_dir() or not (name in intact or force or is_same):
            raise InputError(
                f"{folder / name} is in the way: unjit did not write it, or it has been changed since",
                "Nothing was replaced. Move it, or add --force, which overwrites the files of these targets.",
            )
        if name == STATE_FILE and not is_same and (sharing := [each.name for each in kept if name in each.files]):
            flags = " ".join(f"--to {each}" for each in sharing)
            raise InputError(f"the targets share {name}, and it would change", f"Nothing was replaced. Add: {flags}")
    needed = {*files, *(name for target in kept for name in target.files)}
    gone = {name for target in earlier if target.name in names for name in target.files} & intact - needed
    for name in files:
        (staged / name).replace(folder / name)
    for name in gone:
        (folder / name).unlink()
    if new:
        amend_report(folder, written=files, removed=gone, targets=[*new, *kept])
    return kept

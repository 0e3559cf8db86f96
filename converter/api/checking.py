"""`check`: hold an output folder, edited or not, against its recorded results or against its source."""

from __future__ import annotations

import math
import os
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unjit.converter.api.edited import read_reference
from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.inputs.calls import Example, GivenExample, given_examples
from unjit.converter.limits import working_conditions
from unjit.converter.output.report import Report, sha256, untouched
from unjit.converter.progress import Progress, silent
from unjit.converter.results import Verdict
from unjit.converter.sources.interface import open_source
from unjit.converter.targets.results import STATE_FILE
from unjit.converter.verify.blame import explain_failure, sound_build
from unjit.converter.verify.comparison import Tolerance
from unjit.converter.verify.guessing import with_assumed
from unjit.converter.verify.observing import Recording
from unjit.converter.verify.plan import record_source
from unjit.converter.verify.reference import Reference
from unjit.converter.verify.verifier import Verifier, give_verdict
from unjit.converter.wording import listed


def check(
    folder: str | os.PathLike[str],
    source: str | os.PathLike[str] | None = None,
    *,
    inputs: Sequence[Any] = (),
    examples: Sequence[GivenExample] = (),
    rtol: float | None = None,
    atol: float | None = None,
    libraries: Sequence[str] = (),
    progress: Progress = silent,
) -> Verdict:
    """Check a folder that `convert` wrote. The verdict is true if the two sides agree.

    Without `source`, the recorded calls are made again. With it, both models run: on `inputs` and
    `examples` as `convert` takes them, or else on the recorded calls with fresh values. Either way, each
    target in the folder is run too, if its runtime is installed.
    """
    folder, tolerance = Path(folder), Tolerance(rtol, atol)
    if not all(0 <= (bound or 0) < math.inf for bound in (rtol, atol)):
        raise InputError("a tolerance must be a finite number, 0 or more")
    report = Report(folder)
    if not (folder / "model.py").is_file():
        raise InputError(f"{folder} has no model.py")
    with working_conditions():
        reference = read_reference(folder / "reference.pt")
        if source is not None:
            progress(f"Reading {source}")
            verdict, recording = _against_source(
                folder, Path(source), report, reference, inputs, examples, tolerance, libraries, progress
            )
        elif inputs or examples or not reference.recording:
            problem = "new inputs have no recorded results" if reference.recording else "no results were recorded"
            raise InputError(f"{problem}, so the check needs the source", f"Name it: unjit check {folder} SOURCE")
        else:
            progress("Verifying")
            verdict, recording = give_verdict(folder, reference.recording, tolerance, report.methods), []
        given = recording if inputs or examples else []
        _add_targets(verdict, folder, report, reference.recording or recording, given, bool(examples), progress)
        return verdict


def _add_targets(
    verdict: Verdict,
    folder: Path,
    report: Report,
    recorded: Recording,
    given: Recording,
    is_real: bool,
    progress: Progress,
) -> None:
    """Run each target on the given calls, or else on the recorded ones. Made-up values do not judge fp16 or int8.

    A target of which neither a model file nor the script is left was removed on purpose.
    """
    written = (target for target in report.targets if target)
    held = [each for each in written if any((folder / name).exists() for name in each.files if _runs(name))]
    if not held:
        return
    from unjit.converter.targets.judging import check_again  # only a target pays for these imports

    asked = [replace(each, samples=[], calibration=None) if is_real else each for each in held]
    tried = check_again(folder, asked, given, progress) if given else []
    results = {each.name: each for each in tried if each.status != "not verified"}
    if rest := [each for each in held if each.name not in results]:
        results |= {each.name: each for each in check_again(folder, rest, recorded, progress)}
    verdict.warnings += [
        f"{each.name} was not run on the given inputs: it takes other sizes, or needs a real --example"
        for each in rest
        if given
    ]
    verdict.targets, intact = [results[each.name] for each in held], untouched(folder)
    for target in verdict.targets:
        changed = sorted({*target.files} - intact)
        if target.status == "not verified" and any(map(_runs, changed)):
            target.status, target.problems = "failed", [f"{listed(changed)} changed, and no recorded call can test it"]
        if target.status == "failed":
            verdict.agrees = False
            verdict.differences += [f"{target.name}: {problem}" for problem in target.problems]
        elif changed:  # not every file of a target can be run here
            verdict.warnings.append(f"files of {target.name} have changed since it was written: {listed(changed)}")


def _runs(name: str) -> bool:
    return name != STATE_FILE and not name.endswith((".raw", ".cpp"))


def _against_source(
    folder: Path,
    path: Path,
    report: Report,
    reference: Reference,
    inputs: Sequence[Any],
    examples: Sequence[GivenExample],
    tolerance: Tolerance,
    libraries: Sequence[str],
    progress: Progress,
) -> tuple[Verdict, Recording]:
    source = open_source(path, libraries or report.options.libraries)
    if kept := {name: signature for name, signature in source.methods.items() if name in report.methods}:
        source.methods = kept  # the others could not be converted
    calls = given_examples(source, inputs, examples)
    progress("Running the source")
    if calls or not reference.recording:
        calls = calls or with_assumed(source, source.program(), [], ["check", str(folder), str(path)])
        recording = record_source(source, calls, second_size=not report.options.static)
    else:
        recording = reference.record_afresh(lambda: source.load(source.executors[0]))
        if not recording and source.drop_first_executor():
            recording = reference.record_afresh(lambda: source.load(source.executors[0]))
        if not recording:
            raise InputError(f"{path} rejects all the calls recorded in {folder}", "Is it the right file?")
    progress("Verifying")
    verifier = Verifier(source, recording, reference.allowance(tolerance))
    verdict = verifier.verify(folder)
    if not verdict:
        progress("The results differ: looking for the cause")
        with tempfile.TemporaryDirectory() as scratch:
            explain_failure(verifier, verdict, folder, _twin(verifier, report, Path(scratch)))
    if sha256(path) != report.source_hash:
        verdict.warnings.append(f"{path} is not the file that {folder} was converted from")
    return verdict, verifier.recording(verdict.executor)


def _twin(verifier: Verifier, report: Report, scratch: Path) -> Path | None:
    """The folder as it was before anybody edited it."""
    examples = [Example(call, "a recorded call") for call, _ in verifier.recording()[:1]]
    try:
        sound = sound_build(verifier, report.options, examples, scratch)
    except (UnsupportedError, OSError):  # the verdict stands without it
        return None
    return sound[0].folder if sound else None

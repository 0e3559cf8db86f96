"""When results differ, find out why: a pass, a place in the model, or the source itself."""

from __future__ import annotations

import gc
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from unjit.converter.build import Build, build
from unjit.converter.inputs.calls import Example
from unjit.converter.results import Options, Verdict
from unjit.converter.verify.comparison import Tolerance
from unjit.converter.verify.judging import LOAD_FAILURE, judge_folder
from unjit.converter.verify.locate import locate_by_parts, locate_by_twin
from unjit.converter.verify.verifier import Verifier


def without_faulty_pass(
    verifier: Verifier, failed: Build, examples: Sequence[Example], scratch: Path
) -> tuple[Build, Verdict] | None:
    """Find a conversion that agrees with the source and skips as few passes as possible.

    Returns None if the passes are not to blame.
    """
    asked, suspects = failed.options, tuple(failed.outcome.passes)
    bare = replace(asked, optimize="none", flat=False, static=False, skip=suspects)  # some passes run at every level
    fallback = sound_build(verifier, bare, examples, scratch) if suspects else None
    if fallback is None:
        return None
    # Late passes first: leaving out an early one may hide the fault only by giving the faulty one nothing to do.
    choices = [replace(asked, skip=(name,)) for name in reversed(suspects)]
    choices += [replace(asked, optimize="exact")] * (asked.optimize == "fast")
    return next(filter(None, (sound_build(verifier, options, examples, scratch) for options in choices)), fallback)


def sound_build(
    verifier: Verifier, options: Options, examples: Sequence[Example], scratch: Path
) -> tuple[Build, Verdict] | None:
    """Convert the source afresh. None if the result differs from it."""
    made = build(verifier.source.program(), options, examples, scratch)
    gc.collect()
    if verdict := verifier.verify(made.folder):
        return made, verdict
    shutil.rmtree(made.folder)
    return None


def explain_failure(verifier: Verifier, verdict: Verdict, folder: Path, twin: Path | None) -> None:
    """Add to the verdict where the models first differ. `twin` is a conversion that agrees, if there is one."""
    if verdict.differences[0].startswith(LOAD_FAILURE):
        return
    source, recording = verifier.source, verifier.recording()
    if twin:
        verdict.fault = locate_by_twin(folder, twin, recording, verifier.tolerance)
    elif not verifier.source_repeats_itself():
        verdict.warnings.append("two runs of the source differ from each other too: it may return uninitialized memory")
    else:
        verdict.fault = locate_by_parts(folder, source.load(source.executors[0]), recording, verifier.tolerance)
    if verifier.tolerance is None and not judge_folder(folder, recording, Tolerance()).differences:
        verdict.warnings.append("only the last bits differ: the results agree within the default tolerance")

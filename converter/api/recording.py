"""`record`: take what an edited model.py gives now for the results that `check` holds it to."""

from __future__ import annotations

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unjit.converter.api.edited import FolderSource
from unjit.converter.errors import InputError
from unjit.converter.inputs.calls import GivenExample
from unjit.converter.limits import working_conditions
from unjit.converter.output.folder import scratch_in
from unjit.converter.output.report import amend_report, untouched
from unjit.converter.progress import Progress, silent
from unjit.converter.results import Verdict
from unjit.converter.values import describe
from unjit.converter.verify.comparison import Tolerance
from unjit.converter.verify.observing import Recording, Session
from unjit.converter.verify.plan import record_source
from unjit.converter.verify.script import check_script
from unjit.converter.verify.verifier import give_verdict


def record(
    folder: str | os.PathLike[str],
    *,
    inputs: Sequence[Any] = (),
    examples: Sequence[GivenExample] = (),
    progress: Progress = silent,
) -> Verdict:
    """Replace the results in reference.pt with those of model.py and its weights as they are now.

    The recorded calls are made again, unless `inputs` or `examples` give others. Returns the verdict of a second run
    against the first. If that is false, the model does not repeat itself, and nothing is replaced.
    """
    folder = Path(folder)
    with working_conditions():
        progress(f"Reading {folder}")
        source = FolderSource(folder)
        reference, calls = source.reference, source.calls(inputs, examples, progress) if inputs or examples else []
        progress("Running the model")
        recording = record_source(source, calls, second_size=True) if calls else _made_again(source)
        reference.recording = source.in_recorded_order(recording)
        verdict = give_verdict(folder, reference.recording, Tolerance(), source.report.methods)
        if verdict:
            # The check.py of an earlier version may not read all that is recorded today.
            names = ["reference.pt", *{"check.py"} & untouched(folder)]
            with scratch_in(folder) as staged:
                reference.save(staged / "reference.pt")
                (staged / "check.py").write_bytes(check_script().encode())
                for name in names:
                    (staged / name).replace(folder / name)
                sizes: dict[str, Any] = (
                    {"sizes_given": len({describe(each.call.args) for each in calls})} if calls else {}
                )
                amend_report(folder, written=names, **sizes)
            verdict.warnings += source.notes_on_stale(source.report.targets)
    return verdict


def _made_again(source: FolderSource) -> Recording:
    """A later call that the model no longer takes, as at another size, is left out."""
    session = Session(lambda: source.load(""))
    for call, before in source.reference.recording:
        seen = session.make(call)
        if seen.raised and before.raised:
            session.keep(call, seen)
        elif seen.raised and not session.recording:
            raise InputError(
                f"{source.path / 'model.py'} rejects its recorded call {call.method}{describe(call.args)}",
                seen.raised[:600],
                "If it takes other arguments now, give them with --input or --example.",
            )
    if not session.recording:
        raise InputError(f"{source.path} has no recorded call", "Give one with --input or --example.")
    return session.finish()

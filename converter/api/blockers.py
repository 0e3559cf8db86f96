"""`inspect --to`: go through a target's table with the model, and neither write nor run anything of it."""

from __future__ import annotations

import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from unjit.converter.api.wishes import Wish
from unjit.converter.build import build
from unjit.converter.errors import UnsupportedError
from unjit.converter.inputs.calls import given_examples
from unjit.converter.progress import Progress
from unjit.converter.results import Options
from unjit.converter.sources.interface import Source
from unjit.converter.targets.detours import try_out
from unjit.converter.targets.exporting import explained
from unjit.converter.targets.interface import named
from unjit.converter.targets.job import Job
from unjit.converter.verify.guessing import with_assumed
from unjit.converter.verify.plan import record_source
from unjit.passes.small.graph import Refusal


def blockers(source: Source, inputs: Sequence[Any], names: Sequence[str], progress: Progress) -> dict[str, list[str]]:
    """A refusal names lines of model.py, so that is written into a scratch folder."""
    program, options = source.program(), Options(libraries=tuple(source.libraries))
    command = ["inspect", str(source.path), *(word for name in names for word in ("--to", name))]
    examples = with_assumed(source, program, given_examples(source, inputs, ()), command)
    with tempfile.TemporaryDirectory() as scratch:
        folder = build(program, options, examples, Path(scratch), progress).folder
        order = Wish(names).order(source, examples, options, {"--input": inputs})
        try:
            job = Job(folder, record_source(source, examples, second_size=False), order)
        except UnsupportedError as error:
            return {name: [error.message, *error.details] for name in names}
        return {name: _of_target(job, name, progress) for name in names}


def _of_target(job: Job, name: str, progress: Progress) -> list[str]:
    progress(f"Trying {name}")
    try:
        try_out(named(name), job)
    except Refusal as refused:
        return list(explained(refused, job, name, named(name)).details)
    except UnsupportedError as error:
        return [error.message, *error.details]
    return []

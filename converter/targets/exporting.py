"""Write targets, and keep the files of those that agree with the recorded results."""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path

import torch

from unjit.converter.errors import InputError, NotInstalledError, UnsupportedError, place_of_bug
from unjit.converter.progress import Progress, silent
from unjit.converter.sources.interface import Source
from unjit.converter.targets.interface import RuntimeFailure, Target
from unjit.converter.targets.job import Job
from unjit.converter.targets.judging import judge
from unjit.converter.targets.order import Order
from unjit.converter.targets.refusals import refusal
from unjit.converter.targets.results import STATE_FILE, TargetResult
from unjit.converter.targets.running.arrays import save_arrays
from unjit.converter.targets.running.child import typical_seconds
from unjit.converter.values import Call, error_line
from unjit.converter.verify.observing import Recording
from unjit.converter.wording import listed
from unjit.passes.small.graph import Refusal


def export(
    folder: Path,
    recording: Recording,
    order: Order,
    targets: Mapping[str, Target],
    *,
    verify: bool = True,
    progress: Progress = silent,
) -> list[TargetResult]:
    """Write each target into `folder`, which holds the verified model.

    A target that fails leaves no file and raises nothing: its result says why.
    """
    job = functools.cache(lambda: Job(folder, recording, order))
    return [
        _export(TargetResult(name, "not verified", order.precision), target, job, verify, folder, progress)
        for name, target in targets.items()
    ]


def source_milliseconds(source: Source, call: Call) -> float:
    """How long the source takes for the call, under the executor that its users have by default."""
    subject = source.load(source.executors[-1])
    method, args = getattr(subject.model, call.method), copy.deepcopy(call.args)
    with torch.no_grad(), subject.context():
        for _ in range(2):  # TorchScript profiles its first call, and optimises at the second
            method(*args)
        return typical_seconds(lambda: method(*args)) * 1e3


def _export(
    result: TargetResult, target: Target, get_job: Callable[[], Job], verify: bool, folder: Path, progress: Progress
) -> TargetResult:
    with tempfile.TemporaryDirectory(dir=folder) as place:
        scratch = Path(place).absolute()
        try:
            if verify:
                target.runtime.require()
            progress(f"Writing {result.name}")
            job = get_job()
            try:
                written = target.write(job, scratch)
            except Refusal as refused:
                raise refusal(job, result.name, refused.obstacles) from None
            target.runtime.write_script(scratch, written)
            result.inputs, result.outputs = written.inputs, written.outputs
            result.counts, result.alarm, result.rtol = written.counts, written.alarm, written.rtol
            result.notes, result.nnapi, result.defaults = written.notes, written.nnapi, written.defaults
            result.duties = [*_duties_of_ports(result), *written.duties]
            result.conditions, result.formulas = written.conditions, written.formulas
            _add_calling_notes(job, result, scratch)
            if verify:
                progress(f"Running {result.name}")
                judge(target, job, scratch, result, written.further)
        except UnsupportedError as error:
            result.status, result.problems = "unsupported", [error.message, *error.details]
        except NotInstalledError as error:
            result.status, result.problems = "not installed", [error.message, *error.details]
        except (RuntimeFailure, InputError) as error:
            result.status, result.problems = "failed", [str(error)]
        except (OSError, MemoryError):
            raise
        except Exception as error:  # which must not cost the user the Python result
            result.status, result.problems = "a bug in unjit", [error_line(error)[:300], place_of_bug(error)]
        if result:
            result.files = [path.replace(folder / path.name).name for path in sorted(scratch.iterdir())]
    return result


def _duties_of_ports(result: TargetResult) -> Iterator[str]:
    names: dict[str, list[str]] = {}
    for port in result.inputs:
        if condition := f"from {port.range[0]:,} to {port.range[1]:,}" if port.range else port.values:
            names.setdefault(condition, []).append(port.name)
    yield from (f"keep {listed(own)} {condition}" for condition, own in names.items())
    if counts := result.counts:
        cuts = [
            f"axis {axis} of {port.name} to {counts.name}[{at}]"
            for port in result.outputs
            for axis, at in port.counted or ()
        ]
        yield f"cut {listed(cuts, 4)}, since the rest is filler"
    if alarm := result.alarm:
        causes = listed(alarm.alarms or [], 2)
        yield f"discard the results unless the output {alarm.name} is all zeros. It is not when {causes}"


def _add_calling_notes(job: Job, result: TargetResult, folder: Path) -> None:
    if job.fixed:
        result.notes.append(f"it holds only for {', '.join(job.fixed)}")
    if count := job.state_count:
        ports = result.inputs[-count:]
        save_arrays(folder / STATE_FILE, {name: x.numpy() for name, x in job.initial_state.items()})
        pairs = zip(result.outputs[-count:], ports, strict=True)
        loop = ", ".join(f"{new.name} as {old.name}" for new, old in pairs)
        result.notes.append(f"the state is the caller's: start from {STATE_FILE}, then pass {loop}")

"""Write targets, and keep the files of those that agree with the recorded results."""

from __future__ import annotations

import copy
import functools
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from unjit.converter.errors import InputError, NotInstalledError, UnsupportedError, place_of_bug
from unjit.converter.progress import Progress, silent
from unjit.converter.sources.interface import Source
from unjit.converter.targets.app import write_app
from unjit.converter.targets.detours import ending_before, first_module_apart, ways_around
from unjit.converter.targets.interface import RuntimeFailure, Target, named
from unjit.converter.targets.job import Job
from unjit.converter.targets.judging import judge
from unjit.converter.targets.order import Order
from unjit.converter.targets.refusals import refusal
from unjit.converter.targets.results import STATE_FILE, Calibration, Ends, TargetResult
from unjit.converter.targets.running.arrays import save_arrays
from unjit.converter.targets.running.child import typical_seconds
from unjit.converter.values import Call, error_line, typed_arguments
from unjit.converter.verify.observing import Recording
from unjit.converter.wording import listed
from unjit.passes.small.graph import Refusal


def export(
    folder: Path,
    recording: Recording,
    order: Order,
    targets: Mapping[str, Target],
    *,
    into: Path | None = None,
    verify: bool = True,
    progress: Progress = silent,
) -> list[TargetResult]:
    """Write each target beside the verified model in `folder`, or `into` another.

    A target that fails leaves no file and raises nothing: its result says why.
    """
    into = into or folder
    job = functools.cache(lambda: Job(folder, recording, replace(order, progress=progress)))
    if order.ends != Ends():
        with suppress(UnsupportedError):
            job()  # a wrong name is bad usage, and no fault of a target
    return [
        _export(
            TargetResult(name, "not verified", order.precision, ends=order.ends), target, job, verify, into, progress
        )
        for name, target in targets.items()
    ]


def export_and_time(
    folder: Path,
    recording: Recording,
    order: Order,
    names: Sequence[str],
    *,
    into: Path,
    verify: bool,
    progress: Progress,
) -> list[TargetResult]:
    """Each verified target gets the source's time beside its own."""
    targets = {name: named(name) for name in names}
    results = export(folder, recording, order, targets, into=into, verify=verify, progress=progress)
    if timed := [result for result in results if result.status == "verified"]:
        progress("Timing the source")
        milliseconds = source_milliseconds(order.source, recording[0][0])
        for result in timed:
            result.source_milliseconds = milliseconds
    return results


def source_milliseconds(source: Source, call: Call) -> float:
    """How long the source takes for the call, under the executor that its users have by default."""
    subject = source.load("optimising" if "optimising" in source.executors else source.executors[0])
    method = getattr(subject.model, call.method)
    args = typed_arguments(method, copy.deepcopy(call.args))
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
            _write(result, target, job, scratch, verify)
            if result.status == "failed" and result.measure == "largest" and not job.order.as_pnnx and target.lines:
                _locate(result, target, job)
            if result.calibration and result:
                _compare_with_float32(result, result.calibration, target, job, scratch)
            if result and target.lines and not job.order.as_pnnx:
                write_app(scratch, result, job.samples[0], target.lines)
        except UnsupportedError as error:
            result.status, result.problems = "unsupported", [error.message, *error.details]
        except NotInstalledError as error:
            result.status, result.problems = "not installed", [error.message, *error.details]
        except (RuntimeFailure, InputError) as error:
            result.status, result.problems = "failed", [str(error)]
        except (OSError, MemoryError):
            raise
        except Exception as error:  # a bug in a target must not cost the user the Python result
            result.status, result.problems = "a bug in unjit", [error_line(error)[:300], place_of_bug(error)]
        if result:
            result.files = [path.replace(folder / path.name).name for path in sorted(scratch.iterdir())]
    return result


def _write(result: TargetResult, target: Target, job: Job, folder: Path, verify: bool) -> None:
    try:
        written = target.write(job, folder)
    except Refusal as refused:
        raise explained(refused, job, result.name, target) from None
    target.runtime.write_script(folder, written)
    written.fill_in(result)
    result.duties = [*_duties_of_ports(result), *written.duties]
    _add_calling_notes(job, result, folder)
    if verify:
        job.order.progress(f"Running {result.name}")
        judge(target, job, folder, result, written.further)
    if result.calibration and not result:
        result.problems.append(
            "Give more examples, or use --precision fp16. "
            "If the model sorts its results, end the export before the sort with --until."
        )


def explained(refused: Refusal, job: Job, name: str, target: Target) -> UnsupportedError:
    error = refusal(job, name, refused.obstacles)
    job.order.progress(f"Looking for a way to export to {name}")
    ways = list(ways_around(job, name, target, refused.obstacles))
    return UnsupportedError(
        error.message, *error.details, *ways or ["Change those ops in the model, or try another target."]
    )


def _locate(result: TargetResult, target: Target, job: Job) -> None:
    if result.precision == "fp16":
        result.problems.append("float16 may be too coarse for this model. Try without --precision fp16.")
    if not job.order.examples:
        result.problems.append("The inputs were made up, and may not suit the model. Give a real one with --example.")
    if job.order.options.optimize == "fast":
        if job.ends.until:
            result.problems.append(
                "--optimize fast merges layers, which can change the output of the --until module. Try without it."
            )
        return
    result.parts_at = first_module_apart(job, result.name, target)
    if result.parts_at:
        result.problems.append(f"The first module whose output differs from model.py is {result.parts_at}.")
        result.problems += ending_before(job, result.name, target, result.parts_at)


def _compare_with_float32(result: TargetResult, facts: Calibration, target: Target, job: Job, folder: Path) -> None:
    job.order.progress(f"Writing {result.name} in float32, to compare")
    with tempfile.TemporaryDirectory() as place, job.at_precision("fp32"):
        twin = Path(place)
        target.runtime.write_script(twin, target.write(job, twin))
        facts.bytes, facts.float32_bytes = (
            sum(path.stat().st_size for path in own.glob("model.*")) for own in (folder, twin)
        )
        if result.status == "verified":
            facts.float32_milliseconds = target.runtime.run(twin, [job.samples[facts.held_out[0]].inputs]).seconds * 1e3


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
        yield f"discard the results unless the output {alarm.name} is all zeros. It is nonzero when {causes}"


def _add_calling_notes(job: Job, result: TargetResult, folder: Path) -> None:
    if job.ends.until:
        result.notes.append(f"it ends at the output of {job.ends.until}")
    if images := [result.inputs[at].name for at in job.image_inputs]:
        result.notes.append(f"it takes {listed(images)} as bytes, by height, width and channel, and scales them itself")
    if job.fixed:
        result.notes.append(f"it is valid only for {', '.join(job.fixed)}")
    if count := job.state_count:
        ports = result.inputs[-count:]
        save_arrays(folder / STATE_FILE, {name: x.numpy() for name, x in job.initial_state.items()})
        pairs = zip(result.outputs[-count:], ports, strict=True)
        loop = ", ".join(f"{new.name} as {old.name}" for new, old in pairs)
        result.notes.append(f"the app keeps the state: start from {STATE_FILE}, then after each call pass {loop}")

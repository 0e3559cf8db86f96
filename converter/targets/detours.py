"""Retry a target with other `--until` or `--fix` options, to get around a refusal or to locate a mismatch."""

from __future__ import annotations

import bisect
import functools
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from unjit.converter.errors import UnjitError
from unjit.converter.targets.interface import RuntimeFailure, Target, named
from unjit.converter.targets.job import Job, varying
from unjit.converter.targets.judging import judge
from unjit.converter.targets.refusals import modules_before
from unjit.converter.targets.results import TargetResult
from unjit.passes.small.graph import Obstacle, Refusal

_MOST_TRIES = 3  # of each kind


def _with_ends(job: Job, **ends: Any) -> Job:
    """A copy of the job with these ends. int8 becomes float32, so that a trial needs no calibration."""
    order = replace(job.order, ends=replace(job.order.ends, **ends), precision=job.precision.replace("int8", "fp32"))  # type: ignore[arg-type]
    return Job(job.folder, job.recording, order)


def try_out(target: Target, job: Job) -> None:
    """Raises a `Refusal` if the target could not be written."""
    with tempfile.TemporaryDirectory() as place:
        target.walk(job) if target.walk else target.write(job, Path(place))


def _works(target: Target, job: Job, **ends: Any) -> bool:
    try:
        try_out(target, _with_ends(job, **ends))
    except (Refusal, UnjitError, RuntimeFailure):
        return False
    return True


def _command(job: Job, what: str, *more: str, to: str, until: str | None) -> str:
    options = [*more, *(["--until", until] if until else []), "--to", to]
    options += ["--opset", str(job.order.opset)] * bool(job.order.opset and to == "onnx")
    words = list(job.order.command)
    while "--static" in more and "--input2" in words:
        del words[(at := words.index("--input2")) : at + 2]
    return f"{what}: {shlex.join([*words, *options])}" if words else f"{what}, give: {shlex.join(options)}"


def ending_before(job: Job, name: str, target: Target, module: str) -> Iterator[str]:
    """A command for the part of the model that agrees."""
    modules = job.modules_called_once()
    before = [each for each in modules[: modules.index(module)] if not each.startswith(f"{module}.")]
    if before and _works(target, job, until=before[-1]):
        yield _command(
            job, f"To end at the output of {before[-1]}, and do the rest in the app", to=name, until=before[-1]
        )


def ways_around(job: Job, name: str, target: Target, obstacles: Sequence[Obstacle]) -> Iterator[str]:
    """Commands that have been tried as far as writing the file."""
    if job.order.as_pnnx or name == "pnnx":
        return
    ends, first = job.order.ends, job.samples[0]

    command = functools.partial(_command, job, to=name, until=ends.until)
    if all(obstacle.free for obstacle in obstacles) and varying(job.given_samples) and not job.order.options.static:
        fixed = Job(job.folder, job.recording, replace(job.order, options=replace(job.order.options, static=True)))
        if _works(target, fixed):
            yield command("To export for the sizes of the first input only", "--static")
            return
    numbers = [
        own
        for own, x in zip(job.argument_names[: len(first.inputs) - job.state_count], first.inputs, strict=False)
        if x.numel() == 1
    ]
    for held in dict.fromkeys([*((own,) for own in numbers[:_MOST_TRIES]), tuple(numbers)]):
        if 0 < len(held) < len(first.inputs) and _works(target, job, fix=[*ends.fix, *held]):
            yield command(
                f"To hold {' and '.join(held)} at the example's value", *(x for own in held for x in ("--fix", own))
            )
            return
    for until in modules_before(job, obstacles)[:_MOST_TRIES]:
        if _works(target, job, until=until):
            yield command(f"To end at the output of {until}, and do the rest in the app", until=until)
            break
    if name != "onnx" and _works(named("onnx"), job):
        yield command("ONNX supports the whole model", to="onnx")


def first_module_apart(job: Job, name: str, target: Target) -> str | None:
    """The first module whose output differs in the target, found by bisection with `--until`."""

    def differs(until: str) -> bool:
        job.order.progress(f"{name} differs: trying it up to {until}")
        with tempfile.TemporaryDirectory() as place:
            try:
                short, result = _with_ends(job, until=until), TargetResult(name, "not verified", job.precision)
                written = target.write(short, Path(place))
                target.runtime.write_script(Path(place), written)
                written.fill_in(result)
                judge(replace(target, with_defaults=None), short, Path(place), result, written.further)
            except (Refusal, UnjitError, RuntimeFailure):
                return False
        return not result

    modules = job.modules_called_once()
    at = bisect.bisect_left(modules, True, key=differs)
    return modules[at] if at < len(modules) else None

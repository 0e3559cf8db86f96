"""Write targets, run each in its runtime, and keep the files of those that agree with the recorded results."""

from __future__ import annotations

import copy
import functools
import importlib
import tempfile
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch

from converter.build import Progress, silent
from converter.errors import InputError, UnsupportedError
from converter.source import Source
from converter.targets import TARGETS
from converter.targets.interface import RuntimeFailure, Target, Written
from converter.targets.job import Job, Sample
from converter.targets.results import Port, Precision, TargetResult
from converter.targets.running.child import typical_seconds
from converter.verify.standalone import RTOL, Call, Comparison, Recording, Tolerance, describe, error_line
from passes.ir import Program

STATE_FILE = "initial_state.npz"
_MOST_ROUNDING = 1e-3  # of an output's magnitude, that the source's own rounding may account for

Results = Sequence[torch.Tensor]


def export(
    folder: Path,
    recording: Recording,
    names: Sequence[str | tuple[str, Target]],
    *,
    precision: Precision = "fp32",
    verify: bool = True,
    into: Path | None = None,
    program: Callable[[], Program] | None = None,
    progress: Progress = silent,
) -> list[TargetResult]:
    """Write the model in `folder` for each target, beside it or `into` another folder.

    A target that fails leaves no file and raises nothing: its result says why. A name may come with a `Target`
    to use in place of the usual one.
    """
    job = functools.cache(lambda: Job(folder, recording, precision, program))
    targets = dict((name, named(name)) if isinstance(name, str) else name for name in names)
    return [
        _export(TargetResult(name, "not verified", precision), target, job, verify, into or folder, progress)
        for name, target in targets.items()
    ]


def named(name: str) -> Target:
    return importlib.import_module(TARGETS[name]).TARGET


def source_milliseconds(source: Source, call: Call) -> float:
    """How long the source takes for the call, under the executor that its users have by default."""
    subject = source.subject(source.executors[-1])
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
            written = target.write(job, scratch)
            _add_calling_notes(job, written, scratch)
            target.runtime.write_script(scratch, written)
            result.inputs, result.outputs = written.inputs, written.outputs
            result.notes, result.nnapi = written.notes, written.nnapi
            if verify:
                progress(f"Running {result.name}")
                _judge(target, job, scratch, result)
        except UnsupportedError as error:
            result.status, result.problems = "unsupported", [error.message, *error.details]
        except InputError as error:
            result.status, result.problems = "not installed", [error.message, *error.details]
        except RuntimeFailure as error:
            result.status, result.problems = "failed", [str(error)]
        except (OSError, MemoryError):
            raise
        except Exception as error:  # which must not cost the user the Python result
            frame = traceback.extract_tb(error.__traceback__)[-1]
            place = f"at {Path(frame.filename).name}, line {frame.lineno}, in {frame.name}"
            result.status, result.problems = "a bug in unjit", [error_line(error)[:300], place]
        if result:
            result.files = [path.replace(folder / path.name).name for path in sorted(scratch.iterdir())]
    return result


def _add_calling_notes(job: Job, written: Written, folder: Path) -> None:
    if job.fixed:
        written.notes.append(f"it holds only for {', '.join(job.fixed)}")
    if count := job.state_count:
        ports, values = written.inputs[-count:], job.samples[0].inputs[-count:]
        np.savez(folder / STATE_FILE, **{port.name: value.numpy() for port, value in zip(ports, values, strict=True)})  # type: ignore[arg-type]
        pairs = zip(written.outputs[-count:], ports, strict=True)
        loop = ", ".join(f"{new.name} as {old.name}" for new, old in pairs)
        written.notes.append(f"the state is the caller's: start from {STATE_FILE}, then pass {loop}")


def _judge(target: Target, job: Job, folder: Path, result: TargetResult) -> None:
    samples = [sample for sample in job.samples if all(map(_fits, sample.inputs, result.inputs))]
    ran = target.runtime.run(folder, [sample.inputs for sample in samples])
    tolerance = Tolerance(RTOL["float16"] if job.precision == "fp16" else None)
    comparison = _compare(job, ran.outputs, [sample.outputs for sample in samples], tolerance)
    if (
        comparison.differences
        and 0 < comparison.error < _MOST_ROUNDING
        and _agrees_in_float64(job, samples, ran.outputs)
    ):
        comparison.differences.clear()
        result.notes.append("the error is the source's own rounding: with model.py in float64 it is within tolerance")
    result.status = "failed" if comparison.differences else "verified"
    result.problems, result.error = comparison.differences[:5], comparison.error
    result.tolerance = comparison.bound if comparison.error else tolerance.rtol or RTOL["float32"]
    result.checked, result.milliseconds = list(map(_sizes, samples)), ran.seconds * 1e3


def _compare(job: Job, got: Sequence[Results], expected: Sequence[Results], tolerance: Tolerance) -> Comparison:
    comparison = Comparison(tolerance)
    for number, call in enumerate(zip(got, expected, strict=True), 1):
        for name, ours, theirs in zip(job.output_names, *call, strict=True):
            comparison.compare(ours, theirs, f"call {number}: {name}")
    return comparison


@torch.no_grad()
def _agrees_in_float64(job: Job, samples: Sequence[Sample], got: Sequence[Results]) -> bool:
    """Where a deep model is sensitive to its input, the recorded results can be further off than a target's."""
    try:
        module = copy.deepcopy(job.module).double()
        wide = [module(*(x.double() if x.is_floating_point() else x for x in inputs)) for inputs, _ in samples]
    except RuntimeError:  # its code names float32
        return False
    expected = [[x.to(like.dtype) for x, like in zip(*pair, strict=True)] for pair in zip(wide, got, strict=True)]
    return not _compare(job, got, expected, Tolerance()).differences


def _fits(tensor: torch.Tensor, port: Port) -> bool:
    return all(isinstance(size, str) or size == given for size, given in zip(port.shape, tensor.shape, strict=True))


def _sizes(sample: Sample) -> str:
    return describe(sample.inputs[0] if len(sample.inputs) == 1 else tuple(sample.inputs))

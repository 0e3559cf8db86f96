"""Run a target's files in its runtime, and compare the outputs with the recorded results."""

from __future__ import annotations

import tempfile
import zlib
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from unjit.converter.errors import NotInstalledError
from unjit.converter.progress import Progress
from unjit.converter.sources.loaded import Loaded
from unjit.converter.targets.calls import Calls, Sample
from unjit.converter.targets.int8 import distance_of
from unjit.converter.targets.interface import RuntimeFailure, Target, named
from unjit.converter.targets.results import STATE_FILE, Defaults, TargetResult
from unjit.converter.targets.running.shapes import free_sizes
from unjit.converter.targets.ties import unsettled
from unjit.converter.targets.weights import bytes_of
from unjit.converter.values import describe, dtype_name, error_line, tensors
from unjit.converter.verify.comparison import RTOL, Comparison, Tolerance, identical
from unjit.converter.verify.observing import Recording
from unjit.converter.verify.steering import Steering
from unjit.converter.verify.verifier import is_faint
from unjit.converter.wording import listed
from unjit.passes.lower.mode import Mode

_MOST_ROUNDING = 1e-3  # the largest relative error that the source's own rounding may explain
_MOST_UNSETTLED = 0.5
DEFAULTS_TOLERANCE = 2e-2  # for a runtime's defaults, which trade digits for speed

Results = Sequence[torch.Tensor]


def judge(target: Target, job: Calls, folder: Path, result: TargetResult, further: Sample | None = None) -> None:
    """Fill in the verdict, or raise a `RuntimeFailure`."""
    samples = _fitting(job, result)
    if result.precision != "fp32":
        result.samples = result.samples or list(map(_checksum, samples))
    samples += filter(None, [further])
    calls, expected = [sample.inputs for sample in samples], [sample.outputs for sample in samples]
    ran = target.runtime.run(folder, calls)
    if job.draws and target.with_fixed_noise:
        with tempfile.TemporaryDirectory() as place:
            target.with_fixed_noise(folder, Path(place))
            ran = ran._replace(outputs=target.runtime.run(Path(place), calls).outputs)
        result.notes.append("it draws random numbers, so it and model.py were compared with the same fixed draws")
    tolerance = Tolerance(result.rtol or (RTOL["float16"] if result.precision == "fp16" else None))
    comparison = _compared(job, samples, ran.outputs, tolerance, result)
    is_near = comparison.differences and result.measure == "largest" and 0 < comparison.error < DEFAULTS_TOLERANCE
    if is_near and target.showing:
        steered = _layer_by_layer(job, samples, target.showing(folder), tolerance)
        if not steered.differences:
            result.notes.append(
                "the error was measured layer by layer, since the model amplifies rounding differences: "
                f"end to end it is {comparison.error:.1e}"
            )
            comparison = steered
    result.status = "failed" if comparison.differences else "verified"
    result.problems, result.error = comparison.differences[:5], comparison.error
    result.tolerance = comparison.bound if comparison.error else tolerance.rtol or RTOL["float32"]
    result.checked, result.milliseconds = list(map(_sizes, samples)), ran.seconds * 1e3
    if faint := [name for name, *values in zip(job.output_names, *expected, strict=True) if all(map(is_faint, values))]:
        result.notes.append(f"these outputs are nearly zero in every call, so agreement proves little: {listed(faint)}")
    if result and target.with_defaults:
        runtime, duty = target.with_defaults
        loose = max(DEFAULTS_TOLERANCE, result.rtol or 0)
        comparison = _compared(
            job, samples, runtime.run(folder, calls).outputs, Tolerance(loose), replace(result, notes=[])
        )
        agrees = not comparison.differences
        result.defaults = Defaults("with the runtime's default settings", agrees, comparison.error, loose)
        if not agrees:
            result.duties.append(duty)


def _compared(
    job: Calls, samples: Sequence[Sample], got: Sequence[Results], tolerance: Tolerance, result: TargetResult
) -> Comparison:
    expected = [sample.outputs for sample in samples]
    comparison = compare(job, got, expected, tolerance)
    if result.measure == "rms" and tolerance.rtol:
        return _on_average(job, got, expected, tolerance.rtol)
    settled = _without_ties(job, samples, got) if comparison.differences else None
    if settled and not (again := compare(job, settled[0], expected, tolerance)).differences:
        result.notes.append(
            f"{settled[1]:.1%} of the results depend on how near ties are sorted, and were not compared"
        )
        return again
    if comparison.differences and 0 < comparison.error < _MOST_ROUNDING:
        wide = _in_float64(job, samples, got)
        if wide is not None and not wide.differences:
            result.notes.append(
                "the error was measured against model.py run in float64: against the source, whose own rounding "
                f"is larger, it is {comparison.error:.1e}"
            )
            return wide
    return comparison


def _layer_by_layer(job: Calls, samples: Sequence[Sample], file: Loaded, tolerance: Tolerance) -> Comparison:
    """Compare with model.py, which continues from the file's intermediate values wherever its own are close."""
    got, expected = [], []
    for sample in samples:
        got.append(list(tensors(file.model(*sample.inputs))))
        with Steering(file.inner()):
            expected.append(job.outputs_for(sample.inputs))
    return compare(job, got, expected, tolerance)


def _on_average(job: Calls, got: Sequence[Results], expected: Sequence[Results], rtol: float) -> Comparison:
    errors = dict(
        zip(job.output_names, map(distance_of, zip(*got, strict=True), zip(*expected, strict=True)), strict=True)
    )
    differences = [
        f"{name} is off by {error:.1%} on average, where {rtol:.1%} is allowed"
        for name, error in errors.items()
        if error > rtol
    ]
    return Comparison(None, differences, max(errors.values()), rtol)


def _without_ties(job: Calls, samples: Sequence[Sample], got: Sequence[Results]) -> tuple[list[Results], float] | None:
    """Replace the results that depend on the order of near ties by the expected values.

    Also returns the fraction that was replaced.
    """
    try:
        masks = [unsettled(job, sample) for sample in samples]
    except Exception:  # the user may have edited model.py
        return None
    share = sum(int(mask.sum()) for own in masks for mask in own) / max(
        sum(mask.numel() for own in masks for mask in own), 1
    )
    if not 0 < share <= _MOST_UNSETTLED:
        return None
    return [
        [
            torch.where(mask, x, ours) if ours.shape == x.shape else ours
            for mask, x, ours in zip(own, sample.outputs, results, strict=True)
        ]
        for own, sample, results in zip(masks, samples, got, strict=True)
    ], share


def check_again(
    folder: Path, targets: Sequence[TargetResult], recording: Recording, progress: Progress
) -> list[TargetResult]:
    """A new verdict for each target that was written into the folder."""
    results = [
        replace(target, status="not verified", problems=[], checked=[], error=None, milliseconds=None, notes=[])
        for target in targets
    ]
    jobs: dict[str, Calls] = {}
    for result in results:
        progress(f"Running {result.name}")
        try:
            job = jobs[repr(result.ends)] = jobs.get(repr(result.ends)) or Calls(folder, recording, result.ends)
        except Exception as error:  # the user may have edited model.py
            result.problems = [f"cannot prepare the recorded calls with model.py: {error_line(error)}"]
            continue
        try:
            target = named(result.name)
            if missing := [name for name in result.files if not (folder / name).is_file()]:
                raise RuntimeFailure(f"{missing[0]} is missing")
            if STATE_FILE in result.files and not _holds_the_state(folder / STATE_FILE, job):
                raise RuntimeFailure(f"{STATE_FILE} does not hold the model's initial state")
            target.runtime.require()
            if _fitting(job, result):
                # The folder's script is run as it is, and need not know the option for the runtime's defaults.
                judge(replace(target, with_defaults=None), job, folder.absolute(), result)
            else:
                result.problems = ["it was verified on other inputs than those in reference.pt"]
        except NotInstalledError as error:
            result.status, result.problems = "not installed", [error.message, *error.details]
        except RuntimeFailure as error:
            result.status, result.problems = "failed", [str(error)]
    return results


def _holds_the_state(path: Path, job: Calls) -> bool:
    try:
        with np.load(path) as arrays:
            return identical(list(map(torch.from_numpy, arrays.values())), list(job.initial_state.values()))
    except Exception:  # numpy has no one class for a damaged file
        return False


def compare(job: Calls, got: Sequence[Results], expected: Sequence[Results], tolerance: Tolerance) -> Comparison:
    comparison = Comparison(tolerance)
    for number, (ours, theirs) in enumerate(zip(got, expected, strict=True), 1):
        if len(ours) != len(theirs):
            raise RuntimeFailure(f"call {number} gives {len(ours)} outputs instead of {len(theirs)}")
        for name, *pair in zip(job.output_names, ours, theirs, strict=True):
            comparison.compare(pair[0], pair[1], f"call {number}: {name}")
    return comparison


class _Widening(Mode):
    """Runs a float32 model in float64, even if the model checks its dtypes. Views and writes stay as they are."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (op.is_view or op._schema.is_mutable):
            args, kwargs = pytree.tree_map_only(
                torch.Tensor, lambda x: x.double() if x.dtype == torch.float32 else x, (args, kwargs)
            )
        return op(*args, **kwargs or {})


def _in_float64(job: Calls, samples: Sequence[Sample], got: Sequence[Results]) -> Comparison | None:
    """Compare with model.py run in float64.

    In a deep, sensitive model, the recorded float32 results can be less accurate than the target's.
    """
    calls = [[x.clone() for x in sample.inputs] for sample in samples]
    try:
        with torch.inference_mode(), _Widening():  # so that a convolution is seen before it checks its dtypes
            wide = list(map(job.computed, calls))
    except RuntimeError:  # an op has no such kernel, or writes into float32
        return None
    expected = [[x.to(like.dtype) for x, like in zip(*pair, strict=True)] for pair in zip(wide, got, strict=True)]
    return compare(job, got, expected, Tolerance())


def _fitting(job: Calls, result: TargetResult) -> list[Sample]:
    """Whether fp16 or int8 is exact enough depends on the values, so a later check keeps to those of the verdict."""
    if result.samples:
        return [each for each in job.samples if _checksum(each) in result.samples and _fits(each.inputs, result)]
    held_out = result.calibration.held_out if result.calibration else range(len(job.samples))
    return [each for at, each in enumerate(job.samples) if at in held_out and _fits(each.inputs, result)]


def _checksum(sample: Sample) -> int:
    return zlib.crc32(b"".join(bytes_of(x).numpy().tobytes() for x in sample.inputs))


def _fits(inputs: Sequence[torch.Tensor], result: TargetResult) -> bool:
    if [dtype_name(x.dtype) for x in inputs] != [port.dtype for port in result.inputs]:
        return False
    try:
        free_sizes([x.shape for x in inputs], list(map(vars, result.inputs)), result.conditions, result.formulas)
    except ValueError:
        return False
    return True


def _sizes(sample: Sample) -> str:
    return describe(sample.inputs[0] if len(sample.inputs) == 1 else tuple(sample.inputs))

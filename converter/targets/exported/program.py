"""Export model.py as a function of a target's inputs, and describe the sizes that the program takes."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from unjit.converter.errors import UnsupportedError
from unjit.converter.sources.exported.file import size_in_file
from unjit.converter.sources.exported.following import ExportError, exported, in_memory
from unjit.converter.sources.exported.signature import identifiers
from unjit.converter.sources.exported.sizes import value_of_formula
from unjit.converter.sources.exported.source import ExportedSource
from unjit.converter.targets.calls import Sample
from unjit.converter.targets.interface import Written
from unjit.converter.targets.job import Axes, Job, varying
from unjit.converter.targets.results import Port
from unjit.converter.values import dtype_name
from unjit.converter.verify.sizes import other_parity, same_divisors
from unjit.converter.wording import listed
from unjit.passes.small.graph import Obstacle, Origin, Refusal


def _as_function(job: Job) -> nn.Module:
    """A module that takes the target's inputs.

    It shares the submodules, parameters and buffers of model.py's root, so that the weights keep their names.
    """
    model, function = job.model, nn.Module()
    for table in ("_modules", "_parameters", "_buffers", "_non_persistent_buffers_set"):
        vars(function)[table] = vars(model)[table]

    def forward(*inputs: Tensor) -> Any:
        with job.keeping_the_state():
            outputs = job.computed(inputs, fixes_noise=False)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    kind, names = inspect.Parameter.POSITIONAL_OR_KEYWORD, identifiers(job.argument_names, "input")
    vars(forward)["__signature__"] = inspect.Signature([inspect.Parameter(name, kind) for name in names])
    function.forward = forward
    return function


def export_job(job: Job, free: Axes, largest: Callable[[int], int | None]) -> tuple[Any, Written]:
    """`largest` maps the largest size that the user gave to a free size's upper bound. Raises a `Refusal`."""
    if job.precision != "fp32":
        raise UnsupportedError(f"unjit writes this target in the model's own precision, and not in {job.precision}")
    inputs = tuple(x.clone() for x in job.samples[0].inputs)
    sizes: dict[int, dict[int, Any]] = {}
    for at, axis in free:
        most = largest(max(sample.inputs[at].size(axis) for sample in job.given_samples))
        sizes.setdefault(id(inputs[at]), {})[axis] = torch.export.Dim.AUTO(max=most)
    try:
        program, _ = exported(_as_function(job), inputs, sizes)
    except ExportError as error:
        raise Refusal(Obstacle(Origin(error.step, error.module), error.cause)) from error
    source = in_memory(program, "model.py", is_own=True)
    _require_the_given_sizes(job, source)
    return program, _described(job, source)


def _sizes_of(sample: Sample) -> dict[str, int]:
    return {f"in{at}_{axis}": size for at, x in enumerate(sample.inputs) for axis, size in enumerate(x.shape)}


def _require_the_given_sizes(job: Job, source: ExportedSource) -> None:
    for sample in job.given_samples:
        try:
            source.file.sizes.require(sample.inputs, source.conditions)
        except ValueError as error:
            raise UnsupportedError(
                f"torch.export cannot leave {job.words_for(varying(job.given_samples))} free",
                f"The code of model.py depends on that size: {error}",
                "An axis is fixed if it is the same in all the calls that you give.",
            ) from error


def _described(job: Job, source: ExportedSource) -> Written:
    file, first = source.file, job.samples[0]

    def named(formula: str) -> str:
        return re.sub(r"in(\d+)_(\d+)", lambda found: job.name_of((int(found[1]), int(found[2]))), formula)

    written = Written([], [], conditions=list(map(named, source.conditions)))
    for at, (name, x, sizes) in enumerate(zip(job.input_names, first.inputs, file.sizes.shapes, strict=True)):
        shape: list[int | str] = []
        for axis, size in (sizes or {}).items():
            is_plain = isinstance(size, int) or size.isidentifier()
            shape.append(size if isinstance(size, int) else named(size) if is_plain else job.name_of((at, axis)))
            written.conditions += [] if is_plain else [f"{shape[-1]} == {named(str(size))}"]
        written.inputs.append(_port(name, shape, x))
    for name, x, result in zip(job.output_names, first.outputs, file.results, strict=True):
        own = map(size_in_file, file.graph.values[result.name]["sizes"])
        written.outputs.append(_port(name, [size if isinstance(size, int) else "?" for size in own], x))
    if written.conditions:
        written.duties.append(f"keep to sizes where {listed(written.conditions, 4)}")
    written.further = next(_further_samples(job, source), None)
    return written


def _port(name: str, shape: list[int | str], example: Tensor) -> Port:
    return Port(name, shape, dtype_name(example.dtype), None if shape == list(example.shape) else list(example.shape))


def _further_samples(job: Job, source: ExportedSource) -> Iterator[Sample]:
    """At sizes that the program takes, and that no recorded call has."""
    taken, known = source.file.sizes, list(map(_sizes_of, job.samples))
    for resize in (other_parity, same_divisors, lambda size, _: 2 * size, lambda size, twin: size + 2 + twin):
        free = {name: resize(size, twin % 3) for twin, (name, size) in enumerate(taken.example.items())}
        if free and all(value_of_formula(each, free) for each in source.conditions):
            shapes = tuple(
                tuple(value_of_formula(str(size), free) for size in (shape or {}).values()) for shape in taken.shapes
            )
            if not any(free.items() <= sizes.items() for sizes in known) and (sample := job.sample_at(shapes)):
                yield sample

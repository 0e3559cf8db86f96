"""Convert and verify in a scratch folder, make pnnx's files from the result, and put them in their places."""

from __future__ import annotations

import shutil
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import torch

from unjit.converter.api.conversion import convert
from unjit.converter.errors import TARGET_STATUSES, MismatchError, UnjitError
from unjit.converter.limits import working_conditions
from unjit.converter.output.folder import Destination
from unjit.converter.pnnx.formats import FILES, Formats
from unjit.converter.pnnx.inputs import GivenCalls
from unjit.converter.pnnx.placing import place, set_aside
from unjit.converter.pnnx.python_file import adapted, subject_of
from unjit.converter.pnnx.request import WEIGHTS, Request
from unjit.converter.progress import Progress, silent
from unjit.converter.results import Conversion
from unjit.converter.sources.interface import open_source
from unjit.converter.targets.order import Order
from unjit.converter.targets.results import TargetResult
from unjit.converter.values import Call, tensors
from unjit.converter.verify.comparison import Tolerance
from unjit.converter.verify.judging import judge
from unjit.converter.verify.reference import Reference

_UNINITIALISED = ("aten::empty", "aten::new_empty")


@dataclass
class Outcome:
    conversion: Conversion
    targets: list[TargetResult] = field(default_factory=list)
    files: list[Path] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    seconds: float = 0.0

    @property
    def exit_status(self) -> int:
        """The ncnn files are what the command is run for. Without the graph or the ONNX file it still succeeds."""
        if not self.conversion.verdict:
            return MismatchError.exit_status
        return next((TARGET_STATUSES[each.status] for each in self.targets if each.name == "ncnn" and not each), 0)


def run(request: Request, progress: Progress = silent) -> Outcome:
    """If the Python differs from the source, the outcome's verdict says so, and no file is written."""
    started = time.monotonic()
    nearby = next(iter(request.paths.values()), request.model)
    with working_conditions(), Destination(nearby).staging() as scratch:
        progress(f"Reading {request.model}")
        source = open_source(request.model, request.libraries)
        ops = {op.kind for method in source.program().methods() for op in method.walk()}
        calls, folder = GivenCalls(source, request), scratch / "result"
        with _filled_memory(any(kind.startswith(_UNINITIALISED) for kind in ops)):
            try:
                conversion = convert(
                    request.model,
                    folder,
                    examples=calls.examples,
                    optimize=request.level or "exact",
                    libraries=request.libraries,
                    progress=progress,
                )
            except MismatchError as error:
                return Outcome(error.conversion)
            outcome = Outcome(conversion, warnings=[*request.warnings, *conversion.notes])
            reference = Reference.read(folder / "reference.pt")
            if "pnnxpy" in request.paths:  # first, so that it is there whatever becomes of the others
                outcome.files += place(_python(request, calls, folder, reference))
            order = Order(source, [Call("forward", args) for args in calls.examples], conversion.options, as_pnnx=True)
            for result, files in Formats(request, order, calls, folder, reference.recording, progress).write():
                outcome.targets.append(result)
                outcome.files += place(files)
                outcome.warnings += [f"{result.name}: {note}" for note in result.notes]
                outcome.warnings += [] if result else _withhold(result, request)
    outcome.seconds = time.monotonic() - started
    return outcome


@contextmanager
def _filled_memory(wanted: bool) -> Iterator[None]:
    """In its deterministic mode torch fills what `empty` returns, so that a model that returns it can be compared."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    switch = torch._C._set_deterministic_algorithms  # the public one imports the compiler, which takes seconds
    switch(wanted or before[0], warn_only=wanted or before[1])
    try:
        yield
    finally:
        switch(before[0], warn_only=before[1])


def _python(request: Request, calls: GivenCalls, folder: Path, reference: Reference) -> dict[Path, Path]:
    """Write `model_pnnx.py` and its weights, and check that it also agrees with the source."""
    place, weights = request.paths["pnnxpy"], request.paths[WEIGHTS]
    python = folder / "pnnx" / place.name
    python.parent.mkdir()
    first = reference.recording[:1]
    original = (folder / "model.py").read_text(encoding="utf-8")
    python.write_bytes(adapted(original, weights.name, calls.specs, len(list(tensors(first[0][1].result)))).encode())
    staged = {place: python}
    if "weights.safetensors" in original:
        staged[weights] = python.with_name(weights.name)
        shutil.copyfile(folder / "weights.safetensors", staged[weights])
    if differences := judge(subject_of(python), first, reference.allowance(Tolerance())).differences:
        raise UnjitError(
            f"a bug in unjit: {place} differs from the verified module that it was made from", *differences
        )
    return staged


def _withhold(result: TargetResult, request: Request) -> list[str]:
    """Rename a failed format's old files, so that no script picks up an earlier run's. Returns the warnings."""
    paths = [request.paths[key] for key in FILES[result.name] if key in request.paths]
    moved = [f"{path} was from an earlier run, and is now {set_aside(path)}" for path in paths if path.exists()]
    return [f"did not write {', '.join(map(str, paths))}: {'; '.join(result.problems)}", *moved]

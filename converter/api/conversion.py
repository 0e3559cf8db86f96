"""`convert`: file, IR, passes, Python, verification, folder."""

from __future__ import annotations

import gc
import os
import time
import typing
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from unjit.converter.api.advice import after_a_difference, program_of
from unjit.converter.api.earlier import keep_targets
from unjit.converter.api.modules import summarised
from unjit.converter.api.opening import Model, is_file, name_of, opened
from unjit.converter.api.wishes import Wish, require_choice
from unjit.converter.build import Build, build
from unjit.converter.errors import InputError, MismatchError, TargetError
from unjit.converter.inputs.calls import (
    Example,
    GivenExample,
    given_examples,
    named_files,
    with_second_size,
)
from unjit.converter.limits import working_conditions
from unjit.converter.output.folder import Destination, default_folder
from unjit.converter.output.report import sha256, write_report
from unjit.converter.progress import Progress, silent
from unjit.converter.results import Conversion, Level, Options, Verdict
from unjit.converter.sources.interface import Source
from unjit.converter.targets import target_names
from unjit.converter.targets.order import Order
from unjit.converter.targets.results import Precision, TargetResult
from unjit.converter.values import describe
from unjit.converter.verify.blame import explain_failure, without_faulty_pass
from unjit.converter.verify.comparison import Tolerance
from unjit.converter.verify.guessing import with_assumed
from unjit.converter.verify.observing import Recording
from unjit.converter.verify.plan import record_source
from unjit.converter.verify.reference import Reference
from unjit.converter.verify.script import check_script
from unjit.converter.verify.verifier import Verifier

_HEAVY = 50_000_000  # bytes of weights that are worth the time of a collection


def convert(
    model: Model,
    output: str | os.PathLike[str] | None = None,
    *,
    inputs: Sequence[Any] = (),
    inputs2: Sequence[Any] = (),
    examples: Sequence[GivenExample] = (),
    optimize: Level = "exact",
    flat: bool = False,
    static: bool = False,
    to: Sequence[str] = (),
    precision: Precision = "fp32",
    opset: int | None = None,
    until: str | None = None,
    fix: Sequence[str] = (),
    image: str | None = None,
    libraries: Sequence[str] = (),
    verify: bool = True,
    force: bool = False,
    progress: Progress = silent,
) -> Conversion:
    """Turn a model into a folder with readable Python, and verify that it is the same model.

    `model` is a TorchScript, .pt2 or ONNX file, or an `nn.Module`, a `ScriptModule` or an `ExportedProgram`.
    `inputs` has one item per argument: a spec such as `"1x3x224x224"`, or the value itself. Each of
    `examples` is a whole call: a tuple of arguments, a file that holds one, or `{method: arguments}`.
    `inputs2` gives a second size, like `inputs`. The axes that differ stay free in the targets.
    The targets end at the module `until`, hold the arguments in `fix`, and take bytes as `image` says.

    Raises `InputError`, `UnsupportedError`, or `MismatchError` if the result differs from the source.
    If one of the targets in `to` fails, the rest is written, and `TargetError` is raised.
    """
    started, path = time.monotonic(), name_of(model)
    require_choice("optimize", optimize, typing.get_args(Level))
    wish = Wish(target_names(to), precision, opset, until, [fix] if isinstance(fix, str) else fix, image)
    if static and inputs2:
        raise InputError("--static fixes all sizes, and --input2 leaves some free", "Give one of them.")
    options = Options(optimize, flat, static, libraries=tuple(map(_portable, libraries)))
    folder = default_folder(path) if output is None else Path(output)
    destination = Destination(
        folder, force=force, inputs=[*[path] * is_file(model), *named_files([*inputs, *inputs2], examples)]
    )
    with working_conditions(), ThreadPoolExecutor(1) as background, ExitStack() as held:
        progress(f"Reading {path}")
        source = held.enter_context(opened(model, options.libraries, inputs, examples))
        destination.check()
        source_hash = background.submit(lambda: sha256(path) if is_file(model) else "")
        program = program_of(source)
        calls = given_examples(source, inputs, examples, progress)
        calls = with_assumed(source, program, calls, ["convert", str(path)] if verify or static or to else None)
        calls = with_second_size(source, calls, inputs2)
        wish.require_examples(calls)
        given = {"-o": [output] * (output is not None), "--input": inputs, "--input2": inputs2, "--example": examples}
        given |= {} if is_file(model) else {"MODEL": [model]}  # which no command can name
        modules, _ = summarised(program, calls[0].call if calls else None, timed=bool(to) and verify)
        with destination.staging() as scratch:
            made = build(program, options, calls, scratch, progress)  # before the source runs, which may change it
            del program
            conversion = _summary(source, made, folder)
            reference = Reference([], _is_exact(source, options), source.libraries)
            if verify:
                made, verdict, reference.recording = _verify(source, made, calls, scratch, progress)
                conversion = replace(
                    _summary(source, made, folder), verdict=verdict, notes=_notes(options, made.options)
                )
            if conversion.verdict is not None and not conversion.verdict:
                destination = destination.for_failure()
                conversion.folder = destination.path
                command = Wish(()).command(source, options, given, force=force)
                conversion.advice = list(after_a_difference(conversion, calls, command))
            else:
                recording = reference.recording
                if to:
                    recording = recording or record_source(source, calls, second_size=not static)
                    order = wish.order(source, calls, made.options, given, force=force)
                    conversion.targets = _targets(order, made.folder, recording, wish.names, verify, progress)
                keep_targets(conversion, made.folder, source_hash.result(), recording, progress)
            conversion.notes += [
                f"left out the method {name}, which has {why}" for name, why in source.left_out.items()
            ]
            conversion.assumed = next((each.assumed for each in calls if verify or static or to), "")
            conversion.stores_examples = bool(verify or to) and any(example.is_given for example in calls)
            progress(f"Finishing {conversion.folder}")
            conversion.source = path
            _complete(made.folder, source, reference, conversion)
            sizes = len({describe(each.call.args) for each in calls if each.call.method == "forward"})
            write_report(
                made.folder,
                conversion,
                source_hash=source_hash.result(),
                source=source,
                modules=modules,
                sizes_given=sizes,
            )
            destination.receive(made.folder)
    conversion.seconds = time.monotonic() - started
    if conversion.verdict is not None and not conversion.verdict:
        raise MismatchError(conversion)
    if not all(conversion.targets):
        raise TargetError(conversion)
    return conversion


def _verify(
    source: Source, made: Build, examples: Sequence[Example], scratch: Path, progress: Progress
) -> tuple[Build, Verdict, Recording]:
    progress("Running the source")
    _free_weights(made)
    recording = record_source(source, examples, second_size=not made.options.static)
    _free_weights(made)
    progress("Verifying")
    verifier = Verifier(source, recording, None if _is_exact(source, made.options) else Tolerance())
    verdict = verifier.verify(made.folder)
    if not verdict:
        progress("The results differ: looking for the cause")
        if sound := without_faulty_pass(verifier, made, examples, scratch):
            made, verdict = sound
        else:
            explain_failure(verifier, verdict, made.folder, twin=None)
    return made, verdict, verifier.recording(verdict.executor)


def _free_weights(made: Build) -> None:
    """The IR and a loaded source hold the weights in cycles. They are young, since the collector is switched off."""
    if (made.folder / "weights.safetensors").stat().st_size > _HEAVY:
        gc.collect(1)


def _targets(
    order: Order, folder: Path, recording: Recording, names: Sequence[str], verify: bool, progress: Progress
) -> list[TargetResult]:
    from unjit.converter.targets.exporting import export_and_time  # only a target pays for these imports

    return export_and_time(folder, recording, order, names, into=folder, verify=verify, progress=progress)


def _is_exact(source: Source, options: Options) -> bool:
    return source.shares_kernels and options.optimize != "fast"


def _portable(library: str) -> str:
    return os.path.abspath(library) if os.path.isfile(library) else library


def _summary(source: Source, made: Build, folder: Path) -> Conversion:
    ops = made.outcome.ops_before, made.outcome.ops_after
    return Conversion(source.path, folder, made.options, None, *ops, made.outcome.passes, made.classes, made.lines)


def _notes(asked: Options, used: Options) -> list[str]:
    if used == asked:
        return []
    if len(used.skip) == 1:
        return [f"the pass {used.skip[0]} changed the results, so it was left out"]
    instead = "all of them were left out" if used.skip else f"--optimize {used.optimize} was used instead"
    return [f"several passes changed the results, so {instead}"]


def _complete(folder: Path, source: Source, reference: Reference, conversion: Conversion) -> None:
    """Add all that goes with model.py and its weights."""
    (folder / "check.py").write_bytes(check_script().encode())
    try:
        reference.save(folder / "reference.pt")
    except RuntimeError as error:  # torch's writer hides the file's own error behind one about its position
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    renamed = source.write_extra_files(folder / "extra")
    conversion.notes += [f"the extra file {name!r} was written as extra/{place}" for name, place in renamed.items()]

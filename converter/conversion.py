"""`convert`: file, IR, passes, Python, verification, folder."""

from __future__ import annotations

import gc
import os
import shutil
import time
import typing
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from converter.build import Build, Progress, build, silent
from converter.errors import InputError, MismatchError
from converter.folder import Destination, default_folder
from converter.inputs.calls import Example, GivenExample, given_examples, named_files, require_examples, with_recorded
from converter.limits import working_conditions
from converter.report import sha256, write_report
from converter.results import Conversion, Level, Options, Verdict
from converter.source import Source, open_source
from converter.verify import standalone
from converter.verify.blame import explain_failure, without_faulty_pass
from converter.verify.plan import record_source
from converter.verify.standalone import Reference, Tolerance
from converter.verify.verifier import Verifier


def convert(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str] | None = None,
    *,
    inputs: Sequence[Any] = (),
    examples: Sequence[GivenExample] = (),
    optimize: Level = "exact",
    flat: bool = False,
    static: bool = False,
    libraries: Sequence[str] = (),
    verify: bool = True,
    force: bool = False,
    progress: Progress = silent,
) -> Conversion:
    """Turn a TorchScript file into a folder with readable Python, and verify that it is the same model.

    `inputs` has one item per argument: a spec such as `"1x3x224x224"`, or the value itself. Each of
    `examples` is a whole call: a tuple of arguments, a file that holds one, or `{method: arguments}`.

    Raises `InputError`, `UnsupportedError`, or `MismatchError` if the result differs from the source.
    """
    started, path = time.monotonic(), Path(model)
    if optimize not in typing.get_args(Level):
        raise InputError(f"optimize is one of {', '.join(typing.get_args(Level))}, not {optimize!r}")
    options = Options(optimize, flat, static, libraries=tuple(map(_portable, libraries)))
    folder = default_folder(path) if output is None else Path(output)
    destination = Destination(folder, force=force, inputs=[path, *named_files(inputs, examples)])
    with working_conditions(), ThreadPoolExecutor(1) as background:
        progress(f"Reading {path}")
        source = open_source(path, options.libraries)
        destination.check()
        source_hash = background.submit(sha256, path)
        calls = given_examples(source, inputs, examples)
        program = source.program()
        calls = with_recorded(source, program, calls)
        if verify or static:
            require_examples(source, calls, ["convert", str(path)])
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
            progress(f"Finishing {conversion.folder}")
            _complete(made.folder, source, reference, conversion, source_hash.result())
            destination.receive(made.folder)
    conversion.seconds = time.monotonic() - started
    if conversion.verdict is not None and not conversion.verdict:
        raise MismatchError(conversion)
    return conversion


def _verify(
    source: Source, made: Build, examples: Sequence[Example], scratch: Path, progress: Progress
) -> tuple[Build, Verdict, standalone.Recording]:
    progress("Running the source")
    recording = record_source(source, examples, second_size=not made.options.static)
    gc.collect()  # the IR is full of cycles, and holds the source's weights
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


def _complete(folder: Path, source: Source, reference: Reference, conversion: Conversion, source_hash: str) -> None:
    """Add all that goes with model.py and its weights."""
    shutil.copyfile(standalone.__file__, folder / "check.py")
    try:
        reference.save(folder / "reference.pt")
    except RuntimeError as error:  # torch's writer hides the file's own error behind one about its position
        raise error.__context__ if isinstance(error.__context__, OSError) else error from None
    renamed = source.write_extra_files(folder / "extra")
    conversion.notes += [f"the extra file {name!r} was written as extra/{place}" for name, place in renamed.items()]
    write_report(folder, conversion, source_hash=source_hash, methods=list(source.methods))

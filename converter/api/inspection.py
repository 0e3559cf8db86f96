"""`inspect`: what a file holds, and what would block its conversion.

Importing torch takes longer than all else, so it is imported only where a file needs it. A trace does not.
"""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.limits import working_conditions
from unjit.converter.progress import Progress, silent
from unjit.converter.results import Inspection
from unjit.converter.sources.identify import identify
from unjit.converter.sources.interface import open_source
from unjit.converter.sources.torchscript.archive import Archive
from unjit.converter.sources.torchscript.outline import outline
from unjit.converter.targets import target_names


def inspect(
    model: str | os.PathLike[str],
    *,
    inputs: Sequence[Any] = (),
    to: Sequence[str] = (),
    html: str | os.PathLike[str] | None = None,
    libraries: Sequence[str] = (),
    progress: Progress = silent,
) -> Inspection:
    """Describe a model file. None of its code runs, unless `inputs` are given, which add shapes and FLOPs, or
    targets in `to`, for which it lists what would block them. `html` names a page to write.
    """
    path, names = Path(model), target_names(to)
    if html is not None:
        from unjit.converter.output import page

        page.require_place_for_a_page(Path(html))
    progress(f"Reading {path}")
    with working_conditions():
        describe = _torchscript if identify(path) == "torchscript" else _graph
        found, specs = describe(path, inputs, libraries, progress, html is not None)
        if names and not found.obstacles:
            from unjit.converter.api.blockers import blockers

            found.notes.clear()
            with _noting_obstacles(found):
                found.blockers = blockers(open_source(path, libraries), inputs, names, progress)
        elif not (inputs or found.obstacles):
            flags = [word for spec in specs or ["SPEC"] for word in ("--input", spec)]
            found.notes.append(f"Run it for shapes and FLOPs: {shlex.join(['unjit', 'inspect', str(path), *flags])}")
    if html is not None:
        _write(Path(html), page.page_of_inspection(found))
        found.notes.append(f"Wrote {html}. Open it in a browser.")
    return found


def _write(path: Path, content: bytes) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from error


def _torchscript(
    path: Path, inputs: Sequence[Any], libraries: Sequence[str], progress: Progress, for_a_page: bool
) -> tuple[Inspection, list[str]]:
    archive = Archive(path)
    found, is_whole = outline(archive)
    specs = found.recorded_inputs.get("forward", [])
    if inputs or not is_whole:
        from unjit.converter.api.examining import examine
        from unjit.converter.sources.torchscript.recorded import recorded_inputs
        from unjit.converter.sources.torchscript.source import TorchScriptSource

        found.recorded_inputs = {name: list(map(str, args)) for name, args in recorded_inputs(archive).items()}
        with _noting_obstacles(found):
            specs = examine(
                TorchScriptSource(archive, libraries, computes=bool(inputs)),
                inputs,
                found,
                progress,
                for_a_page=for_a_page,
            )
    return found, specs


def _graph(
    path: Path, inputs: Sequence[Any], libraries: Sequence[str], progress: Progress, for_a_page: bool
) -> tuple[Inspection, list[str]]:
    """An ONNX file or an exported program."""
    from unjit.converter.api.examining import examine

    source: Any = open_source(path, libraries)
    declared, specs = {"forward": source.declared_inputs}, []
    found = Inspection(path, source.description, path.stat().st_size, [], declared, source.extra_files)
    with _noting_obstacles(found):
        specs = examine(source, inputs, found, progress, for_a_page=for_a_page)
    found.ops = dict(source.ops.most_common())
    return found, specs


@contextmanager
def _noting_obstacles(found: Inspection) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        found.obstacles = [error.message, *error.details]

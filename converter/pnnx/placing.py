"""Move finished files to the places that were asked for, which may lie on several file systems."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping
from contextlib import ExitStack
from itertools import count
from pathlib import Path

from unjit.converter.output.folder import Destination


def place(files: Mapping[Path, Path]) -> list[Path]:
    """`files` gives the staged file for each place. None is replaced until all have arrived beside their places."""
    with ExitStack() as stack:
        arrived = {}
        for path, staged in files.items():
            real = Path(os.path.realpath(path))
            arrived[real] = stack.enter_context(Destination(path).staging()) / "file"
            shutil.move(staged, arrived[real])
            real.parent.mkdir(parents=True, exist_ok=True)
        for real, staged in arrived.items():
            staged.replace(real)
    return list(files)


def set_aside(path: Path) -> Path:
    """Rename a file to `NAME.old`, or to `NAME.old-2` if that is taken."""
    names = (path.with_name(f"{path.name}.old{f'-{number}' * (number > 1)}") for number in count(1))
    return path.rename(next(name for name in names if not os.path.lexists(name)))

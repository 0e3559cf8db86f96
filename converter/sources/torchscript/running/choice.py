"""Choose how to run a TorchScript file, and refuse one that would touch other files."""

from __future__ import annotations

import re
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch

from unjit.converter.sources.files import file_ops_in
from unjit.converter.sources.loaded import Loaded
from unjit.converter.sources.torchscript.running.as_python import ScriptText
from unjit.converter.sources.torchscript.running.jit import Script

AS_PYTHON = "its text, as Python"


def script_executors() -> tuple[str, ...]:
    return ("plain", "optimising") if hasattr(torch._C, "import_ir_module") else (AS_PYTHON,)


def script_loaders(path: Path) -> dict[str, Callable[[], Loaded]]:
    """For check.py, by the words that name each way."""
    with zipfile.ZipFile(path) as archive:
        texts = (archive.read(name) for name in archive.namelist() if re.fullmatch(r"[^/]*/code/.*\.py", name))
        if found := file_ops_in(b"\n".join(texts).decode("latin-1")):
            raise ValueError(f"{path} reads or writes files, with {found[0][0]}")
    if AS_PYTHON in script_executors():
        return {", run as Python": lambda: ScriptText(path).loaded()}
    hows = {"": "plain", " under TorchScript's optimising executor": "optimising"}
    return {how: partial(lambda name: Script(path).loaded(name), executor) for how, executor in hows.items()}

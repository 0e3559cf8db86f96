"""A runtime that has a Python package, and that may crash."""

from __future__ import annotations

import importlib.util
import json
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from subprocess import PIPE, STDOUT

import numpy as np
import torch
from packaging.requirements import Requirement
from torch import Tensor

from unjit.converter.errors import NotInstalledError
from unjit.converter.targets.interface import Ran, RuntimeFailure, Written
from unjit.converter.targets.running.script import script_text


@dataclass(frozen=True)
class ChildRuntime:
    package: str  # as it is imported
    extra: str  # the extra of unjit that installs the package
    starter: Path  # a module whose docstring is about the runtime's tensors, and whose `start` loads the files
    script: str
    options: tuple[str, ...] = ()  # of the script's `load`, to be switched on

    def python(self) -> str:
        require_package(self.package, self.extra)
        return sys.executable

    def require(self) -> None:
        self.python()

    def write_script(self, folder: Path, written: Written) -> None:
        (folder / self.script).write_bytes(script_text(self.script, self.starter, written).encode())

    def run(self, folder: Path, calls: Sequence[Sequence[Tensor]]) -> Ran:
        with tempfile.TemporaryDirectory() as place:
            scratch = Path(place)
            for number, call in enumerate(calls):
                np.savez(scratch / f"inputs{number}.npz", *(tensor.numpy() for tensor in call))
            threads = torch.get_num_threads()
            self.call(
                Path(__file__).with_name("child.py"), folder / self.script, scratch, len(calls), threads, *self.options
            )
            if not (scratch / "seconds.json").exists():
                raise RuntimeFailure(f"{self.script} ended before it had made the calls")
            outputs = []
            for number in range(len(calls)):
                with np.load(scratch / f"outputs{number}.npz") as arrays:
                    outputs.append(list(map(torch.from_numpy, arrays.values())))
            return Ran(outputs, json.loads((scratch / "seconds.json").read_text()))

    def call(self, program: Path, *arguments: object) -> str:
        """Run a program under the runtime's interpreter, and return what it printed. Paths must be absolute."""
        command = [self.python(), "-B", str(program), *map(str, arguments)]
        with tempfile.TemporaryDirectory() as elsewhere:  # for what a runtime leaves in its working directory
            child = subprocess.run(command, cwd=elsewhere, input=b"", stdout=PIPE, stderr=STDOUT, check=False)
        printed = child.stdout.decode(errors="replace")
        if child.returncode:
            ending = "failed" if child.returncode > 0 else f"crashed ({signal.strsignal(-child.returncode)})"
            raise RuntimeFailure(f"{self.package} {ending}: {last_words(printed)}")
        return printed


def require_package(package: str, extra: str) -> None:
    """Check that the package is installed and new enough. pip enforces an extra's minimum versions only if that extra
    was requested.
    """
    advice = f"In unjit's folder, run: pip install '.[{extra}]'"
    if importlib.util.find_spec(package) is None:
        raise NotInstalledError(f"{package} is not installed", advice)
    for wanted in map(Requirement, metadata.requires("unjit") or ()):
        if wanted.marker and wanted.marker.evaluate({"extra": extra}):
            with suppress(metadata.PackageNotFoundError):
                if not wanted.specifier.contains(found := metadata.version(wanted.name), prereleases=True):
                    raise NotInstalledError(f"{wanted.name} {found} is too old: unjit needs {wanted.specifier}", advice)


def last_words(printed: str) -> str:
    """The end of a program's output, less the call stack if it is Python's."""
    lines = [line.strip() for line in printed.splitlines() if line.strip() and not line.startswith(("  ", "Traceback"))]
    return " ".join(lines[-2:])[-500:] or "it printed nothing"

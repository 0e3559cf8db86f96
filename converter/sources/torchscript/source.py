"""A TorchScript file as the source of a conversion."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

import torch

from unjit.converter.errors import InputError, UnsupportedError
from unjit.converter.sources.files import file_ops_in
from unjit.converter.sources.libraries import load_libraries
from unjit.converter.sources.loaded import Loaded
from unjit.converter.sources.torchscript.archive import Archive
from unjit.converter.sources.torchscript.outline import signatures
from unjit.converter.sources.torchscript.program import read_program
from unjit.converter.sources.torchscript.reading.objects import Store
from unjit.converter.sources.torchscript.reading.unit import Unit
from unjit.converter.sources.torchscript.recorded import recorded_inputs
from unjit.converter.sources.torchscript.running.as_python import ScriptText
from unjit.converter.sources.torchscript.running.choice import AS_PYTHON, script_executors
from unjit.converter.sources.torchscript.running.explaining import explained
from unjit.converter.sources.torchscript.running.jit import Script
from unjit.converter.sources.torchscript.running.lstm_guard import guard_lstms
from unjit.converter.sources.torchscript.running.python_ops import AuthorsError
from unjit.converter.values import error_line
from unjit.passes.ir import Program


class TorchScriptSource:
    """Without `computes`, the program is only good for describing it, since no `__setstate__` computes anything."""

    kind = "TorchScript"
    shares_kernels = True
    port_names: tuple[list[str], list[str]] | None = None
    free_axes: frozenset[tuple[int, int]] | None = None
    declared: list[tuple[int | str | None, ...]] | None = None

    def __init__(self, archive: Archive, libraries: Sequence[str] = (), *, computes: bool = True) -> None:
        self.archive, self.path, self._computes = archive, archive.path, computes
        self.executors: Sequence[str] = script_executors()
        self.left_out: dict[str, str] = {}
        if touching := file_ops_in("\n".join(archive.code.values())):
            raise UnsupportedError.listing([(f"{op}, which reads or writes a file,", place) for op, place in touching])
        self.libraries = load_libraries(archive.ops, libraries)
        self.recorded_inputs = recorded_inputs(archive)
        self.methods = signatures(Unit(archive))

    def program(self) -> Program:
        root = Store(Unit(self.archive), computes=self._computes).root()
        try:
            program = read_program(root, self.left_out)
        except RecursionError as error:
            raise InputError(f"{self.path} has malformed code", "A function calls itself.") from error
        self.methods = {name: signature for name, signature in self.methods.items() if name not in self.left_out}
        return program

    def load(self, executor: str) -> Loaded:
        try:
            if executor == AS_PYTHON:
                return ScriptText(self.path).loaded()
            script = Script(self.path)
        except MemoryError:
            raise
        except Exception as error:
            text = str(error).strip()
            cause = error_line(error) if "Traceback" in text else text.partition("\n")[0].rstrip(":")
            raise InputError(
                f"PyTorch {torch.__version__} cannot load {self.path}, although it is a TorchScript archive",
                cause or type(error).__name__,
            ) from error
        if "aten::lstm" in self.archive.ops:
            guard_lstms(script.module)
        return script.loaded(executor)

    def drop_first_executor(self) -> bool:
        """The plain one promotes some traced numbers to float64, which the next op may not take."""
        before, self.executors = self.executors, self.executors[-1:]
        return before != self.executors

    def write_extra_files(self, folder: Path) -> dict[str, str]:
        return self.archive.write_extra_files(folder)

    def is_raised_on_purpose(self, error: Exception) -> bool:
        return isinstance(error, AuthorsError) or type(error).__module__.startswith("torch.jit")

    def explain(self, error: Exception) -> str:
        return explained(error, self.archive.code)

"""Load and run a TorchScript file with `torch.jit`."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, cast

import torch

from unjit.converter.sources.loaded import Attributes, Loaded
from unjit.converter.sources.torchscript.running.early import restore_early_meanings
from unjit.converter.values import (
    EnumMember,
)

_OTHER_DEVICE = re.compile(rb'torch\.device\("(?:cuda|mps|xpu|hip|xla)(?::\d+)?"\)|torch\.cuda\(')


class _StandIn(type):
    """The Python class for a class or an enum that exists only in a TorchScript file."""

    def __getattr__(cls, name: str) -> EnumMember:
        return EnumMember(name)


class Script:
    """A TorchScript file, loaded for the CPU whatever device it was saved on."""

    def __init__(self, path: Path) -> None:
        self.unit = torch._C.CompilationUnit()
        load: Any = torch._C.import_ir_module  # what `torch.jit.load` calls, but that drops the unit
        with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(path) as archive:
            code = {name: archive.read(name) for name in archive.namelist() if re.fullmatch(r"[^/]*/code/.*\.py", name)}
            path = _moved_to_cpu(path, code, Path(folder, "model.pt"))
            loaded = load(self.unit, bytes(path), torch.device("cpu"), {}, False)
            restore_early_meanings(self.unit, archive, b"".join(code.values()))
        self.module: torch.jit.ScriptModule = torch.jit._recursive.wrap_cpp_module(loaded).eval()

    @contextmanager
    def running(self, executor: str = "plain") -> Iterator[None]:
        """Choose the executor, and let the file's own objects and enums cross into Python."""
        state: Any = torch.jit._state
        before = state._python_cu, state._get_python_class
        state._python_cu, state._get_python_class = self.unit, lambda name: _StandIn(name, (), {})
        try:
            with torch.jit.optimized_execution(executor != "plain"):
                yield
        finally:
            state._python_cu, state._get_python_class = before

    def loaded(self, executor: str) -> Loaded:
        return Loaded(self.module, partial(self.running, executor), _script_attributes)


def saved_if_scripted(model: Any, path: Path) -> bool:
    if is_scripted := isinstance(model, torch.jit.ScriptModule | torch.jit.ScriptFunction):
        path.write_bytes(cast("Any", model).save_to_buffer())
    return is_scripted


def _script_attributes(module: Any) -> Attributes:
    return ((name, partial(module._c.getattr, name)) for name in module._concrete_type.get_attributes())


def _moved_to_cpu(path: Path, code: dict[str, bytes], scratch: Path) -> Path:
    """The file, or a copy of it at `scratch` if its code names an accelerator."""

    def on_cpu(match: re.Match[bytes]) -> bytes:  # as long as before, since the debug records hold offsets
        if _enclosing_call(match.string[match.string.rfind(b"\n", 0, match.start()) + 1 : match.start()]) in (
            b"eq",
            b"ne",
        ):
            return match[0]  # the code asks where it runs
        return (b"torch.cpu(" if match[0].endswith(b"(") else b'torch.device("cpu")').ljust(len(match[0]))

    if not any(map(_OTHER_DEVICE.search, code.values())):
        return path
    with zipfile.ZipFile(path) as archive, zipfile.ZipFile(scratch, "w") as moved:
        for name in archive.namelist():
            if name in code:
                moved.writestr(name, _OTHER_DEVICE.sub(on_cpu, code[name]))
            else:
                with archive.open(name) as old, moved.open(name, "w", force_zip64=True) as new:
                    shutil.copyfileobj(old, new)
    return scratch


def _enclosing_call(start_of_line: bytes) -> bytes | None:
    """The function whose arguments are open where the text ends."""
    open_calls: list[bytes] = []
    for name, bracket in re.findall(rb"(\w*)([()])", start_of_line):
        open_calls = [*open_calls, name] if bracket == b"(" else open_calls[:-1]
    return open_calls[-1] if open_calls else None

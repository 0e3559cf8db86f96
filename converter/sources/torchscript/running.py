"""Load and run a TorchScript file."""

from __future__ import annotations

import re
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch

from unjit.converter.sources.loaded import Attributes, Loaded
from unjit.converter.values import (
    EnumMember,
)

EXECUTORS = ("plain", "optimising")
_OTHER_DEVICE = re.compile(rb'torch\.device\("(?:cuda|mps|xpu|hip|xla)(?::\d+)?"\)|torch\.cuda\(')
_SPECTRA = """
def of_one(x: Tensor):
    return x.is_complex()

def of_two(x: Tensor, window: Tensor):
    return x.is_complex() or window.is_complex()

def as_complex(x: Tensor):
    return x if x.is_complex() else torch.view_as_complex(x.contiguous())
"""


class _StandIn(type):
    """The Python class for a class or an enum that exists only in a TorchScript file."""

    def __getattr__(cls, name: str) -> EnumMember:
        return EnumMember(name)


class Script:
    """A TorchScript file, loaded for the CPU whatever device it was saved on."""

    def __init__(self, path: Path) -> None:
        self.unit = torch._C.CompilationUnit()
        load: Any = torch._C.import_ir_module  # what `torch.jit.load` calls, but that drops the unit
        with tempfile.TemporaryDirectory() as folder:
            with zipfile.ZipFile(path) as archive:
                names = archive.namelist()
                code = {name: archive.read(name) for name in names if re.fullmatch(r"[^/]*/code/.*\.py", name)}
            path = _moved_to_cpu(path, code, Path(folder, "model.pt"))
            loaded = load(self.unit, bytes(path), torch.device("cpu"), {}, False)
        if any(b"stft" in text for text in code.values()):
            _restore_spectra_as_pairs(self.unit, is_old=not any(name.endswith("/byteorder") for name in names))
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


def _restore_spectra_as_pairs(unit: Any, *, is_old: bool) -> None:
    """Before torch 2.0, `stft` gave pairs of floats unless it was told otherwise, and `istft` took such.

    Today both raise an error there, and no upgrader of torch's restores them. `is_old` is known of files before 2.1.
    """
    graphs, helpers = [function.graph for function in unit.get_functions()], torch.jit.CompilationUnit(_SPECTRA)

    def replace(graph: Any, node: Any, at: int, helper: Any, *args: Any) -> None:
        with graph.insert_point_guard(node):
            node.replaceInput(at, graph.insertGraph(helper.graph, list(args))[0])

    for graph in graphs:
        for node in (*graph.findAllNodes("aten::stft"), *graph.findAllNodes("prim::CallFunction")):
            given = list(node.inputs())
            if node.kind() == "aten::stft":
                names = [argument.name for argument in torch._C.parse_schema(node.schema()).arguments]
            elif re.fullmatch(r"__torch__\.torch\.functional\.(\w+\.)?stft", name := given[0].type().annotation_str):
                names = ["", *(argument.name for argument in unit.find_function(name).schema.arguments)]
            else:
                continue
            if "return_complex" in names and given[at := names.index("return_complex")].type().kind() == "NoneType":
                x, window, is_old = given[not names[0]], given[names.index("window")], True
                is_plain = window.type().kind() != "TensorType"
                replace(graph, node, at, *((helpers.of_one, x) if is_plain else (helpers.of_two, x, window)))
    for graph in graphs:
        for node in graph.findAllNodes("aten::istft"):
            if is_old or node.inputsAt(0).node().kind() in ("aten::stack", "aten::view_as_real"):
                replace(graph, node, 0, helpers.as_complex, node.inputsAt(0))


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

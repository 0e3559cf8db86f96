"""A TorchScript file as the source of a conversion."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from unjit.converter.errors import InputError, UnjitError, UnsupportedError
from unjit.converter.sources.interface import Parameter, Signature
from unjit.converter.sources.loaded import Loaded
from unjit.converter.sources.torchscript.archive import Archive
from unjit.converter.sources.torchscript.libraries import load_libraries
from unjit.converter.sources.torchscript.lstm_guard import guard_lstms
from unjit.converter.sources.torchscript.program import read_program
from unjit.converter.sources.torchscript.recorded import recorded_inputs
from unjit.converter.sources.torchscript.running import EXECUTORS, Script
from unjit.converter.sources.torchscript.unit import Unit
from unjit.converter.values import error_line
from unjit.passes.ir import Program


class TorchScriptSource:
    kind = "TorchScript"
    executors: Sequence[str] = EXECUTORS
    shares_kernels = True
    port_names: tuple[list[str], list[str]] | None = None
    free_axes: frozenset[tuple[int, int]] | None = None
    declared: list[tuple[int | str | None, ...]] | None = None

    def __init__(self, path: Path, libraries: Sequence[str] = ()) -> None:
        self.path = path
        self.left_out: dict[str, str] = {}
        self.archive = Archive.open(path)
        ops = self.archive.ops()
        self.libraries = load_libraries(ops, libraries)
        self._has_lstm = "aten::lstm" in ops
        self.recorded_inputs = recorded_inputs(self.archive)
        self._unused: Script | None = None  # loaded, and never run
        script = self._script()
        module: Any = script.module
        names = sorted(module._c._method_names(), key=lambda name: name != "forward")
        with script.running():
            self.methods = {
                name: _signature(module._c._get_method(name).schema) for name in names if not name.startswith("_")
            }

    def program(self) -> Program:
        script = self._script()
        program = read_program(script.module, Unit(script.unit, self.path), self.left_out)
        self.methods = {name: signature for name, signature in self.methods.items() if name not in self.left_out}
        return program

    def load(self, executor: str) -> Loaded:
        script = self._script()
        self.release()
        if self._has_lstm:
            guard_lstms(script.module)
        return script.loaded(executor)

    def drop_first_executor(self) -> bool:
        """The plain one promotes some traced numbers to float64, which the next op may not take."""
        before, self.executors = self.executors, self.executors[-1:]
        return before != self.executors

    def release(self) -> None:
        self._unused = None

    def write_extra_files(self, folder: Path) -> dict[str, str]:
        return self.archive.write_extra_files(folder)

    def is_raised_on_purpose(self, error: Exception) -> bool:
        return isinstance(error, torch.jit.Error)

    def explain(self, error: Exception) -> str:
        cause = error_line(error).removeprefix("RuntimeError: ").partition(" Declaration: ")[0]
        serialized = str(error).partition("Traceback of TorchScript, original code")[0]
        frames = re.findall(r'File "code/(.*)\.py", line (\d+)', serialized)
        if not frames:
            return cause
        lines = [self.archive.code.get(file.replace("/", "."), "").splitlines()[: int(line)] for file, line in frames]
        marked = re.findall(r"(?m)^(.*)\n( *)~+ <--- HERE", serialized)
        calls = [line[len(indent) :] for line, indent in marked]
        path = ".".join(filter(None, map(_callee_path, calls[:-1], lines)))
        classes = re.findall(r"(?m)^class (\w+)\(Module\)", "\n".join(line for text in lines for line in text))
        op = re.match(r"(?:torch|ops\.(?!prim)(\w+))\.(\w+)", calls[-1]) if calls else None
        place = (path or "the model") + (f" ({classes[-1]})" if classes else "")
        return f"in {place}: " + (f"{op[1] or 'aten'}::{op[2]}: " if op else "") + cause

    def _script(self) -> Script:
        if self._unused is None:
            try:
                self._unused = Script(self.path)
            except Exception as error:
                raise _load_failure(self.path, error) from error
        return self._unused


def _callee_path(call: str, lines: list[str]) -> str:
    """The submodule in a call such as `(fc).forward(x)`, by following assignments such as `fc = self.fc` back."""
    receiver = re.match(r"\(?(\w+)\)?\.", call)
    variable, path = receiver[1] if receiver else "self", list[str]()
    for line in reversed(lines):
        if variable == "self" or line.lstrip().startswith("def "):
            break
        if step := re.fullmatch(rf'\s*{variable} = (?:(\w+)\.(\w+)|getattr\((\w+), "(.*)"\))', line):
            variable = step[1] or step[3]
            path.insert(0, step[2] or step[4])
    return ".".join(path)


def _signature(schema: torch.FunctionSchema) -> Signature:
    def annotation(type: Any) -> str:
        return re.sub(r"__torch__\.(\w+\.)*", "", type.annotation_str).replace("NoneType", "None")

    def default(argument: Any) -> str | None:
        if not argument.has_default_value():
            return None
        if argument.type.kind() == "EnumType":
            return f"{annotation(argument.type)}.{argument.default_value.name}"
        return repr(argument.default_value)

    parameters = (Parameter(arg.name, annotation(arg.type), default(arg)) for arg in schema.arguments[1:])
    return Signature(schema.name, tuple(parameters), ", ".join(annotation(result.type) for result in schema.returns))


def _load_failure(path: Path, error: Exception) -> UnjitError:
    text = str(error).strip()
    if op := re.search(r"Unknown builtin op: (\S+?)\.?\s", text):
        return UnsupportedError(
            f"the model uses an op that torch {torch.__version__} does not have: {op[1]}",
            "Use the version of torch that saved the file, or name the op's library with --load LIBRARY.",
        )
    if custom := re.search(r"Unknown type name '__torch__\.(torch\.classes\.[\w.]+)'", text):
        return UnsupportedError(
            f"the model uses a custom class that is not loaded: {custom[1]}",
            "Name the Python module or the shared library that defines it with --load LIBRARY.",
        )
    cause = error_line(error) if "Traceback" in text else text.partition("\n")[0].rstrip(":") or type(error).__name__
    return InputError(f"PyTorch {torch.__version__} cannot load {path}, although it is a TorchScript archive", cause)

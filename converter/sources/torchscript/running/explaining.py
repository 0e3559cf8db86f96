"""Say where in a TorchScript model a call failed, and why."""

from __future__ import annotations

import re
from collections.abc import Mapping

from unjit.converter.values import error_line


def explained(error: Exception, code: Mapping[str, str]) -> str:
    cause = error_line(error).removeprefix("RuntimeError: ").partition(" Declaration: ")[0]
    if module := getattr(error, "script_module", None):  # from the text, run as Python
        path, op = type(module).paths[id(module)], getattr(error, "script_op", "")
        return f"in {path or 'the model'} ({type(module).__name__}): " + f"{op}: " * bool(op) + cause
    serialized = str(error).partition("Traceback of TorchScript, original code")[0]
    frames = re.findall(r'File "code/(.*)\.py", line (\d+)', serialized)
    if not frames:
        return cause
    lines = [code.get(file.replace("/", "."), "").splitlines()[: int(line)] for file, line in frames]
    marked = re.findall(r"(?m)^(.*)\n( *)~+ <--- HERE", serialized)
    calls = [line[len(indent) :] for line, indent in marked]
    path = ".".join(filter(None, map(_callee_path, calls[:-1], lines)))
    classes = re.findall(r"(?m)^class (\w+)\(Module\)", "\n".join(line for text in lines for line in text))
    named = re.match(r"(?:torch|ops\.(?!prim)(\w+))\.(\w+)", calls[-1]) if calls else None
    place = (path or "the model") + (f" ({classes[-1]})" if classes else "")
    return f"in {place}: " + (f"{named[1] or 'aten'}::{named[2]}: " if named else "") + cause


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

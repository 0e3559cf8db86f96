"""A loaded TorchScript module, as a program in the IR."""

from __future__ import annotations

import re
from typing import Any

from converter.errors import UnsupportedError
from converter.tracer.calls import Linker
from converter.tracer.definitions import Definitions
from converter.tracer.tree import Placed, read_tree, walk
from converter.tracer.unit import Unit
from passes.ir import Module, Program

# What no trace contains.
_SCRIPTED_KINDS = {"prim::If", "prim::Loop", "prim::With", "prim::GetAttr", "prim::SetAttr", "prim::CreateObject",
                   "prim::CallLayer", "prim::CallPython", "aten::size", "aten::dim"}  # fmt: skip


def read_program(script: Any, unit: Unit) -> Program:
    """Runs none of the model's code, and shares its tensors. Raises `UnsupportedError` with every obstacle."""
    root = Placed(script._c, read_tree(script._c))
    linker = Linker(root, Definitions(unit))
    for placed in walk(root):
        for name in _public_methods(placed):
            linker.public_method(placed, name)
    if root.script._get_forward_hooks() or root.script._get_forward_pre_hooks():
        linker.obstacles.append(("a forward hook", root.module))
    if linker.obstacles:
        raise UnsupportedError.listing([(construct, _where(module)) for construct, module in linker.obstacles])
    program = Program(root.module, list(linker.functions.values()), list(linker.definitions.classes.values()))
    program.traced = not program.functions and not any(
        op.kind in _SCRIPTED_KINDS for method in program.methods() for op in method.walk()
    )
    return program


def _public_methods(placed: Placed) -> list[str]:
    """The methods to keep even if nothing calls them."""
    module = placed.module
    if module.parent and module.class_name.startswith("torch."):
        return []
    names = [name for name in placed.script._method_names() if not name.startswith("__")]
    if module.parent:  # a trace's further calls of a shared module belong to its twins
        return [name for name in names if not re.fullmatch(r"forward\d+", name) and not _is_traced_call(placed, name)]
    return sorted(names, key=lambda name: name != "forward")


def _is_traced_call(placed: Placed, name: str) -> bool:
    return name == "forward" and placed.script._has_method("forward1")


def _where(module: Module | None) -> str:
    return "a function" if module is None else f"{module.path or 'the model'} ({module.short_class_name})"

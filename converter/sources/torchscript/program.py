"""A loaded TorchScript module, as a program in the IR."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import torch

from unjit.converter.errors import UnsupportedError
from unjit.converter.sources.torchscript.calls import Linker, is_traced_call
from unjit.converter.sources.torchscript.definitions import Definitions
from unjit.converter.sources.torchscript.enums import restore_enums
from unjit.converter.sources.torchscript.frozen import restore_frozen_layers
from unjit.converter.sources.torchscript.library import read_root_layer
from unjit.converter.sources.torchscript.sharing import restore_sharing
from unjit.converter.sources.torchscript.text import unlike_python
from unjit.converter.sources.torchscript.tree import Placed, read_tree, walk
from unjit.converter.sources.torchscript.unit import Unit
from unjit.passes.ir import Attribute, Module, Op, Program
from unjit.passes.ir.types import ANY, TENSOR

# What no trace contains.
_SCRIPTED_KINDS = {
    "prim::If",
    "prim::Loop",
    "prim::With",
    "prim::GetAttr",
    "prim::SetAttr",
    "prim::CreateObject",
    "prim::CallLayer",
    "prim::CallPython",
    "prim::dtype",
    "prim::layout",
    "aten::size",
    "aten::dim",
}


def read_program(script: Any, unit: Unit) -> Program:
    """Runs none of the model's code, and shares its tensors. Raises `UnsupportedError` with every obstacle."""
    root = Placed(script._c, read_tree(script._c))
    linker = Linker(root, Definitions(unit))
    for placed in () if read_root_layer(linker, root) else walk(root):
        for name in _public_methods(placed):
            linker.public_method(placed, name)
    if root.script._get_forward_hooks() or root.script._get_forward_pre_hooks():
        linker.obstacles.append(("a forward hook", root.module))
    _refuse(linker.obstacles)
    program = Program(root.module, list(linker.functions.values()), list(linker.definitions.classes.values()))
    program.traced = not program.functions and not any(
        _is_scripted(op) for method in program.methods() for op in method.walk()
    )
    if not program.traced:
        restore_enums(program)
        restore_sharing(program, linker.are_one_object)
    _refuse(list(unlike_python(program)))
    if not root.script.hasattr("training"):
        restore_frozen_layers(root.module)
    _keep_plain_data(root, unit)
    return program


def _refuse(obstacles: list[tuple[str, Module | None]]) -> None:
    if obstacles:
        raise UnsupportedError.listing([(construct, _where(module)) for construct, module in obstacles])


def _is_scripted(op: Op) -> bool:
    settings = (operand for operand in op.operands if isinstance(operand, Attribute) and operand.role == "plain")
    return op.kind in _SCRIPTED_KINDS or any(setting.type != ANY for setting in settings)


def _keep_plain_data(root: Placed, unit: Unit) -> None:
    """Callers read a model's labels or sample rate, even if none of its methods does."""
    module = root.module
    for name in (
        () if module.class_name.startswith("torch.") else unit.attribute_names(root.script._type().qualified_name())
    ):
        if name.startswith("_") or name == "training" or module.free_name(name) != name:
            continue
        with suppress(RuntimeError):  # an object, whose class exists only in the file
            if _is_plain_data(value := root.script.getattr(name)):
                type = TENSOR if isinstance(value, torch.Tensor) else ANY
                module.attributes[name] = Attribute(module, name, value, "plain", type)


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain_data, value.items() if isinstance(value, dict) else value))
    return isinstance(value, (int, float, str, torch.Tensor))


def _public_methods(placed: Placed) -> list[str]:
    """The methods to keep even if nothing calls them."""
    module = placed.module
    if module.parent and module.class_name.startswith("torch."):
        return []
    names = [name for name in placed.script._method_names() if not name.startswith("__")]
    return sorted((name for name in names if not is_traced_call(placed, name)), key=lambda name: name != "forward")


def _where(module: Module | None) -> str:
    return "a function" if module is None else f"{module.path or 'the model'} ({module.short_class_name})"

"""A saved TorchScript module, as a program in the IR."""

from __future__ import annotations

from typing import Any

import torch

from unjit.converter.errors import UnsupportedError
from unjit.converter.sources.torchscript.calls import Linker, is_traced_call
from unjit.converter.sources.torchscript.enums import restore_enums
from unjit.converter.sources.torchscript.frozen import restore_frozen_layers
from unjit.converter.sources.torchscript.library import read_root_layer
from unjit.converter.sources.torchscript.reading.objects import Saved
from unjit.converter.sources.torchscript.reading.types import ScriptType
from unjit.converter.sources.torchscript.sharing import restore_sharing
from unjit.converter.sources.torchscript.text import unlike_python
from unjit.converter.sources.torchscript.tree import Placed, read_tree, walk
from unjit.passes.ir import Attribute, Method, Module, Op, Program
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


def read_program(script: Saved, left_out: dict[str, str]) -> Program:
    """Runs none of the model's code, and shares its tensors. Raises `UnsupportedError` with every obstacle.

    A method that the main one does not need may have obstacles. It is then noted in `left_out`.
    """
    root = Placed(script, read_tree(script))
    linker = Linker(root)
    for placed in () if read_root_layer(linker, root) else walk(root):
        for name in _public_methods(placed):
            linker.public_method(placed, name)
    if any(names for kind, names in script.declaration.lists.items() if "hooks" in kind):
        others = [(construct, _where(method.owner)) for construct, method in linker.obstacles]
        raise UnsupportedError.listing([*others, ("a forward hook", _where(root.module))])
    program = Program(root.module, list(linker.functions.values()), list(linker.definitions.classes.values()))
    _leave_out(program, linker.obstacles, left_out)
    program.traced = not program.functions and not any(
        _is_scripted(op) for method in program.methods() for op in method.walk()
    )
    if not program.traced:
        restore_enums(program)
        restore_sharing(program, linker.are_one_object)
    _leave_out(program, list(unlike_python(program)), left_out)
    if not root.script.has("training"):
        restore_frozen_layers(root.module)
    _keep_plain_data(root)
    return program


def _leave_out(program: Program, obstacles: list[tuple[str, Method]], left_out: dict[str, str]) -> None:
    """Remove the methods that have an obstacle, and those that call such."""
    if not obstacles:
        return
    calls = {method: {op.callee for op in method.walk("prim::Call")} for method in program.methods()}

    def met_by(*methods: Method) -> list[tuple[str, Method]]:
        reached, pending = set(methods), list(methods)
        while pending:
            pending += (new := calls.get(pending.pop(), set()) - reached)
            reached |= new
        return [(construct, method) for construct, method in obstacles if method in reached]

    public = [method for name, method in program.root.methods.items() if not name.startswith("_")]
    implicit = [method for method in calls if method.name.startswith("__")]  # as `sorted` calls `__lt__`
    if fatal := met_by(*public[:1], *implicit):
        raise UnsupportedError.listing([(construct, _where(method.owner)) for construct, method in fatal])
    for method, found in [(method, met_by(method)) for method in calls]:
        if not found:
            continue
        method.body.clear()
        if method.owner is None:
            program.functions.remove(method)
        else:
            del method.owner.methods[method.name]
            if not method.name.startswith("_"):
                left_out[repr(method)] = found[0][0]


def _is_scripted(op: Op) -> bool:
    settings = (operand for operand in op.operands if isinstance(operand, Attribute) and operand.role == "plain")
    return op.kind in _SCRIPTED_KINDS or any(setting.type != ANY for setting in settings)


def _keep_plain_data(root: Placed) -> None:
    """Callers read a model's labels or sample rate, even if none of its methods does."""
    module = root.module
    for name, value in () if module.class_name.startswith("torch.") else root.script.fields.items():
        is_free = not name.startswith("_") and name != "training" and module.free_name(name) == name
        if is_free and _is_plain_data(value) and not _has_definitions(root.script.types[name]):
            type = TENSOR if isinstance(value, torch.Tensor) else ANY
            module.attributes[name] = Attribute(module, name, value, "plain", type)


def _has_definitions(type: ScriptType) -> bool:
    return bool(type.qualified) or any(map(_has_definitions, type.items))


def _is_plain_data(value: Any) -> bool:
    if type(value) in (list, tuple, dict):
        return all(map(_is_plain_data, value.items() if isinstance(value, dict) else value))
    return isinstance(value, (int, float, str, torch.Tensor))


def _public_methods(placed: Placed) -> list[str]:
    """The methods to keep even if nothing calls them."""
    module = placed.module
    if module.parent and module.class_name.startswith("torch."):
        return []
    names = [name for name in placed.script.methods if not name.startswith("__")]
    return sorted((name for name in names if not is_traced_call(placed, name)), key=lambda name: name != "forward")


def _where(module: object) -> str:
    return (
        "a function" if not isinstance(module, Module) else f"{module.path or 'the model'} ({module.short_class_name})"
    )

"""The source's tree of modules, with their parameters and buffers."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from unjit.converter.sources.torchscript.reading.objects import Saved
from unjit.converter.sources.torchscript.reading.origin import is_scripted
from unjit.converter.sources.torchscript.reading.unit import unmangled
from unjit.passes.ir import Attribute, Module


@dataclass(frozen=True, eq=False)
class Placed:
    """A module of the source, whose graphs are read, and its place in the IR's tree.

    A module that two parents share is saved once under each, but only one copy has the graphs.
    """

    script: Saved
    module: Module

    def child(self, name: str) -> Placed:
        return Placed(self.script.get(name), self.module.children[name])


def read_tree(script: Saved, name: str = "", parent: Module | None = None) -> Module:
    module, lists = Module(name, unmangled(script.class_name), parent), script.declaration.lists
    for role in ("parameter", "buffer"):
        for key, value in script.fields.items():
            if isinstance(value, torch.Tensor) and key in lists.get(f"__{role}s__", ()):
                module.attributes[key] = Attribute(module, key, value, role)
    for key, value in script.fields.items():
        if isinstance(value, Saved) and value.declaration.form == "Module":
            module.children[key] = read_tree(value, key, module)
    return module


def walk(placed: Placed) -> list[Placed]:
    return [placed, *(below for name in placed.module.children for below in walk(placed.child(name)))]


def are_twins(one: Module, other: Module) -> bool:
    """Whether both could be the same module of the author's: one class, and the very same tensors."""

    def tensors(module: Module) -> list[tuple[str, int]]:
        return [(a.name, id(a.value)) for a in module.attributes.values() if a.role in ("parameter", "buffer")]

    return (
        one.class_name == other.class_name
        and tensors(one) == tensors(other)
        and list(one.children) == list(other.children)
        and all(map(are_twins, one.children.values(), other.children.values()))
    )


def place_within(placed: Placed, scope: Module) -> Placed | None:
    """The module as `scope` can name it: itself, or its twin there."""
    if scope.contains(placed.module):
        return placed
    if "forward" in placed.script.methods and is_scripted(placed.script.methods["forward"]):
        return None  # it may have settings or state that tell it from a twin
    twins = sorted((m for m in scope.walk() if are_twins(m, placed.module)), key=lambda m: m.path.count("."))
    return Placed(placed.script, twins[0]) if twins else None


def attribute_within(attribute: Attribute, scope: Module) -> Attribute | None:
    """The attribute as `scope` can name it: itself, or one there that is tied to it."""
    if scope.contains(attribute.owner):
        return attribute
    if attribute.role not in ("parameter", "buffer"):
        return None
    return next((a for m in scope.walk() for a in m.attributes.values() if a.value is attribute.value), None)

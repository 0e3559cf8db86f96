"""The source's tree of modules, with their parameters and buffers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch

from unjit.converter.sources.torchscript.definitions import unmangled
from unjit.passes.ir import Attribute, Module


@dataclass(frozen=True, eq=False)
class Placed:
    """A module of the source, whose graphs are read, and its place in the IR's tree.

    A module that two parents share is saved once under each, but only one copy has the graphs.
    """

    script: Any
    module: Module

    def child(self, name: str) -> Placed:
        return Placed(self.script.getattr(name), self.module.children[name])


def read_tree(script: Any, name: str = "", parent: Module | None = None) -> Module:
    module = Module(name, unmangled(script._type().qualified_name()), parent)
    views: Any = torch._C
    for key, tensor in views.ParameterDict(script).items():
        module.attributes[key] = Attribute(module, key, tensor, "parameter")
    for key, tensor in views.BufferDict(script).items():
        module.attributes[key] = Attribute(module, key, tensor, "buffer")
    for key, child in views.ModuleDict(script).items():
        module.children[key] = read_tree(child, key, module)
    return module


def walk(placed: Placed) -> list[Placed]:
    return [placed, *(below for name in placed.module.children for below in walk(placed.child(name)))]


def is_scripted(graph: Any) -> bool:
    """Whether the graph is known to be compiled from source, by a branch or by the form of its debug records."""
    origins = (node.sourceRange() for node in graph.nodes() if node.kind() != "prim::Constant")
    return graph.findNode("prim::If") is not None or next(filter(None, origins), "").startswith('  File "')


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
    if placed.script._has_method("forward") and is_scripted(placed.script._get_method("forward").graph):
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

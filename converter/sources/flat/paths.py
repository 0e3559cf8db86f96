"""The place of a module in the tree."""

from __future__ import annotations

from typing import TypeAlias

from unjit.passes.ir import Module

Path: TypeAlias = tuple[str, ...]


def common_prefix(first: Path, second: Path) -> Path:
    shared = next((i for i, (a, b) in enumerate(zip(first, second, strict=False)) if a != b), len(second))
    return first[:shared]


def module_at(root: Module, path: Path) -> Module:
    """The module at `path`. Missing modules along the path are created."""
    for name in path:
        root = root.children.setdefault(name, Module(name, "", root))
    return root

"""Attributes that are one list, dict or object in the file. Reading gives each a copy."""

from __future__ import annotations

from collections.abc import Callable

from unjit.passes.ir import Attribute, Program
from unjit.passes.ir.traits import written_arguments


def restore_sharing(program: Program, are_one_object: Callable[[Attribute, Attribute], bool]) -> None:
    """Make them one again, if the model changes anything of their type."""
    changed = {
        getattr(op.args[name], "type", None)
        for method in program.methods()
        if method.name != "__init__"
        for op in method.walk()
        for name in (("self",) if op.kind == "prim::SetField" else written_arguments(op.kind))
    }
    distinct: list[Attribute] = []
    for attribute in (attribute for module in program.root.walk() for attribute in module.attributes.values()):
        if attribute.type.name in ("list", "dict", "class") and attribute.type in changed:
            alike = (other for other in distinct if other.type == attribute.type)
            if first := next((other for other in alike if are_one_object(other, attribute)), None):
                attribute.value = first.value
            else:
                distinct.append(attribute)

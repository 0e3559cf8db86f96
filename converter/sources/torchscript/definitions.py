"""TorchScript's types and stored values, as the IR's."""

from __future__ import annotations

from typing import Any

from unjit.converter.sources.torchscript.reading.objects import Saved
from unjit.converter.sources.torchscript.reading.types import ScriptType
from unjit.converter.sources.torchscript.reading.unit import Unit, is_library, unmangled
from unjit.passes.ir.types import ANY, Class, Instance, Type

_SIMPLE = {
    name: Type(name)
    for name in ("Tensor", "int", "float", "complex", "number", "bool", "str", "None", "Device", "list", "tuple")
}
_GENERIC = {"List": "list", "Tuple": "tuple", "Dict": "dict", "Optional": "Optional", "Union": "Union"}


class Definitions:
    """Translates types, and makes one `Class` for each that the file defines."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.classes: dict[str, Class] = {}

    def type_of(self, source: ScriptType) -> Type:
        kind, name = source.name, source.qualified
        if kind in _SIMPLE:
            return _SIMPLE[kind]
        if kind in ("Future", "Await"):  # a fork becomes a plain call
            return self.type_of(source.items[0])
        if kind in _GENERIC:
            items = tuple(map(self.type_of, source.items))
            return Type(_GENERIC[kind], items, self._named_tuple(source, items) if name else None)
        if kind == "Enum":
            return Type("enum", (), self.classes.setdefault(name, self.unit.enum(name)))
        if kind == "Class" and not is_library(name):
            return Type("class", (), self.classes.setdefault(name, Class(str(source), "class")))
        return ANY

    def _named_tuple(self, source: ScriptType, items: tuple[Type, ...]) -> Class:
        name = source.qualified
        if name not in self.classes:
            fields = dict(zip(self.unit.declaration(name).annotations, items, strict=True))
            is_imported = unmangled(name) == "torch.nn.utils.rnn.PackedSequence"
            self.classes[name] = Class(str(source), "namedtuple", fields, is_imported)
        return self.classes[name]

    def stored_value(self, value: Any, source: ScriptType) -> Any:
        """A copy of what an attribute holds. Only its type tells a named tuple from a plain one."""
        if isinstance(value, Saved):
            definition = self.type_of(self.unit.named_type(value.class_name)).definition
            if definition is None:
                raise NotImplementedError(f"an attribute of type {unmangled(value.class_name)}")
            return Instance(definition, {n: self.stored_value(x, value.types[n]) for n, x in value.fields.items()})
        if not isinstance(value, tuple | list | dict):
            return value
        form = type(value).__name__.title()
        source = next((each for each in (source, *source.items) if each.name == form), ScriptType("Any"))
        types = source.items or (source,)
        if isinstance(value, list):
            return [self.stored_value(item, types[0]) for item in value]
        if isinstance(value, dict):
            return {key: self.stored_value(item, types[-1]) for key, item in value.items()}
        parts = tuple(map(self.stored_value, value, source.items or types * len(value)))
        definition = self.type_of(source).definition
        return Instance(definition, dict(zip(definition.fields, parts, strict=True))) if definition else parts

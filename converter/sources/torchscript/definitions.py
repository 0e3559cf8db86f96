"""TorchScript's types and stored values, as the IR's."""

from __future__ import annotations

import re
from typing import Any, TypeAlias

import torch

from unjit.converter.sources.torchscript.unit import Unit
from unjit.passes.ir.types import (
    ANY,
    BOOL,
    DEVICE,
    FLOAT,
    INT,
    NONE,
    NUMBER,
    STR,
    TENSOR,
    Class,
    Instance,
    Member,
    Type,
)

Step: TypeAlias = tuple[str, Any, Any]  # a node kind, its attribute name or constant operand, and its result's type
Origin: TypeAlias = tuple[Any, str, Any]  # of an attribute: its module in the source, its name and its type there

_SIMPLE = {
    "TensorType": TENSOR,
    "IntType": INT,
    "SymIntType": INT,
    "FloatType": FLOAT,
    "ComplexType": Type("complex"),
    "NumberType": NUMBER,
    "BoolType": BOOL,
    "StringType": STR,
    "NoneType": NONE,
    "DeviceObjType": DEVICE,
    "AnyListType": Type("list"),
    "AnyTupleType": Type("tuple"),
}
_GENERIC = {
    "ListType": "list",
    "TupleType": "tuple",
    "DictType": "dict",
    "OptionalType": "Optional",
    "UnionType": "Union",
}


def unmangled(qualified_name: str) -> str:
    """`__torch__.a.___torch_mangle_3.B` is `a.B`."""
    return re.sub(r"___torch_mangle_\d+\.", "", qualified_name).removeprefix("__torch__.")


def is_library(qualified_name: str) -> bool:
    return qualified_name.startswith("__torch__.torch.")


class Definitions:
    """Translates types, and makes one `Class` for each that the file defines."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.classes: dict[str, Class] = {}

    def type_of(self, source: Any) -> Type:
        kind = source.kind()
        if kind in _SIMPLE:
            return _SIMPLE[kind]
        if kind in ("FutureType", "AwaitType"):  # a fork becomes a plain call
            return self.type_of(source.getElementType())
        if kind in _GENERIC:
            items = tuple(map(self.type_of, source.containedTypes()))
            named = kind == "TupleType" and source.annotation_str.startswith("__torch__")
            return Type(_GENERIC[kind], items, self._named_tuple(source, items) if named else None)
        if kind == "EnumType":
            return Type("enum", (), self._enum(source.annotation_str))
        if kind == "ClassType" and not is_library(name := source.qualified_name()):
            return Type("class", (), self.classes.setdefault(name, Class(_short(name), "class")))
        return ANY

    def _named_tuple(self, source: Any, items: tuple[Type, ...]) -> Class:
        name = source.annotation_str
        if name not in self.classes:
            text = source.str().partition("(")[2]
            while (shorter := re.sub(r"\([^()]*\)", "", text)) != text:  # the fields of nested named tuples
                text = shorter
            fields = dict(zip(re.findall(r"(\w+) : ", text), items, strict=True))
            self.classes[name] = Class(
                _short(name), "namedtuple", fields, unmangled(name) == "torch.nn.utils.rnn.PackedSequence"
            )
        return self.classes[name]

    def _enum(self, name: str) -> Class:
        if name not in self.classes:
            self.classes[name] = Class(_short(name), "enum", members=self.unit.enum_members(name))
        return self.classes[name]

    def default_of(self, argument: Any, schema: Any) -> Any:
        """A parameter's default. Python cannot receive a member of the file's enums, but the schema's text names it."""
        type = self.type_of(argument.type)
        enum = next((each.definition for each in (type, *type.items) if each.name == "enum"), None)
        member = re.search(rf" {re.escape(argument.name)}=[^,)]*\.(\w+)>?[,)]", str(schema)) if enum else None
        return Member(enum, member[1]) if enum and member else argument.default_value

    def stored_value(self, module: Any, name: str, source_type: Any) -> Any:
        """What a module's attribute holds."""
        if not _holds_definitions(source_type):
            return module.getattr(name)
        return self._take_apart(module, [("prim::GetAttr", name, source_type)])

    def _take_apart(self, module: Any, path: list[Step]) -> Any:
        """Python cannot receive an object whose class exists only in the file, but it can receive each part."""
        source_type = path[-1][2]
        if not _holds_definitions(source_type):
            return _follow(module, path)

        def part(kind: str, operand: Any, result: Any) -> Any:
            return self._take_apart(module, [*path, (kind, operand, result)])

        kind, items = source_type.kind(), source_type.containedTypes()
        definition = self.type_of(source_type).definition
        if kind == "EnumType" and definition:
            return Member(definition, part("prim::EnumName", ..., torch.StringType.get()))
        if kind == "ClassType" and definition:
            fields = self._fields(source_type).items()
            return Instance(definition, {name: part("prim::GetAttr", name, type) for name, type in fields})
        if kind == "TupleType":
            parts = tuple(part("prim::TupleIndex", index, type) for index, type in enumerate(items))
            return Instance(definition, dict(zip(definition.fields, parts, strict=True))) if definition else parts
        if kind == "ListType":
            length = part("aten::len", ..., torch.IntType.get())
            return [part("aten::__getitem__", index, items[0]) for index in range(length)]
        if kind == "DictType":
            keys = part("aten::keys", ..., torch.ListType(items[0]))
            return {key: part("aten::__getitem__", key, items[1]) for key in keys}
        if kind == "OptionalType":
            return (
                None if part("aten::__is__", None, torch.BoolType.get()) else part("prim::unchecked_cast", ..., *items)
            )
        raise NotImplementedError(f"an attribute of type {source_type.annotation_str}")

    def _fields(self, class_type: Any) -> dict[str, Any]:
        graph = self.unit.function(f"{class_type.qualified_name()}.__init__").graph
        names = dict.fromkeys(node.s("name") for node in graph.findAllNodes("prim::SetAttr"))
        return dict(zip(names, class_type.containedTypes(), strict=True))


def are_one_object(first: Origin, second: Origin) -> bool:
    graph: Any = torch._C.Graph()
    values = []
    for module, name, source_type in (first, second):
        read = graph.create("prim::GetAttr", [graph.addInput().setType(module._type())], 1).s_("name", name)
        values.append(graph.insertNode(read).output().setType(source_type))
    test = graph.insertNode(graph.create("aten::__is__", values, 1)).output().setType(torch.BoolType.get())
    return bool(_run(graph, test, first[0], second[0]))


def _short(qualified_name: str) -> str:
    return qualified_name.rpartition(".")[2]


def _holds_definitions(source_type: Any) -> bool:
    return bool(re.search(r"__torch__\.(?!torch\.classes\.)", source_type.annotation_str))


def _follow(module: Any, path: list[Step]) -> Any:
    """Build and run a graph that takes these steps from the module. It runs none of the file's code."""
    graph: Any = torch._C.Graph()
    value = graph.addInput("module").setType(module._type())
    for kind, operand, result_type in path:
        if kind == "prim::GetAttr":
            node = graph.create(kind, [value], 1).s_("name", operand)
        else:
            node = graph.create(kind, [value] if operand is ... else [value, graph.insertConstant(operand)], 1)
        value = graph.insertNode(node).output().setType(result_type)
    return _run(graph, value, module)


def _run(graph: Any, result: Any, *modules: Any) -> Any:
    graph.registerOutput(result)
    with torch.jit.optimized_execution(False):
        return torch._C._create_function_from_graph("read", graph)(*modules)

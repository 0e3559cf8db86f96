"""The expressions of saved code, as typed nodes."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable
from typing import Any

from unjit.converter.sources.torchscript.archive import op_named
from unjit.converter.sources.torchscript.reading import overloads
from unjit.converter.sources.torchscript.reading.builder import Builder, literal
from unjit.converter.sources.torchscript.reading.graph import Symbol
from unjit.converter.sources.torchscript.reading.pickles import Made
from unjit.converter.sources.torchscript.reading.syntax import CodeError, dotted, scalar, unmarked
from unjit.converter.sources.torchscript.reading.types import (
    BOOL,
    DEVICE,
    INT,
    STR,
    TENSOR,
    ScriptType,
    list_of,
    type_of_scalar,
    unified,
)
from unjit.converter.sources.torchscript.reading.unit import Argument, Declaration, Function, Unit, unmangled
from unjit.converter.sources.torchscript.reading.upgrades import UPGRADES, returns_complex

_OP = re.compile(r"(?:torch(?:\.autograd)?|ops\.(\w+))\.(\w+)")
_CASTS = {"int": "aten::Int", "float": "aten::Float", "bool": "aten::Bool", "str": "aten::str"}
_BUILTINS = {"print": "prim::Print", "sorted": "aten::sorted"}


class Expressions(Builder):
    """`variables` holds each one's value, and the type that it was declared with."""

    def __init__(self, unit: Unit) -> None:
        super().__init__()
        self.unit = unit
        self.variables: dict[str, tuple[Symbol, ScriptType]] = {}
        self.closures: dict[str, Callable[[], Symbol]] = {}  # each appends its body

    def expression(self, node: ast.expr, hint: ScriptType | None = None) -> Symbol:
        """`hint` is the declared type of what it is assigned to."""
        if isinstance(node, ast.Name) and node.id in self.variables:
            symbol, type = self.variables[node.id]
            return symbol if symbol.type == type else self.add("prim::unchecked_cast", [symbol], type)
        if (value := scalar(node)) is not ...:
            return literal(value)
        match node:
            case ast.Call():
                results = self.call(node, hint)
                return results[0] if len(results) == 1 else self.packed(results) if results else literal(None)
            case ast.Attribute():
                return self._attribute(node)
            case ast.List(items):
                symbols = [self.expression(item) for item in items]
                type = _fitting(hint, "List") or list_of(unified([each.type for each in symbols] or [TENSOR]))
                return self.add("prim::ListConstruct", [self.converted(each, type.items[0]) for each in symbols], type)
            case ast.Tuple(items):
                return self.packed([self.expression(item) for item in items])
            case ast.Dict(keys, values):
                pairs = [(self.expression(k), self.expression(v)) for k, v in zip(keys, values, strict=True) if k]
                types = tuple(unified(each.type for each in part) for part in zip(*pairs, strict=True))
                type = _fitting(hint, "Dict") or ScriptType("Dict", types or (STR, TENSOR))
                parts = [self.converted(*each) for pair in pairs for each in zip(pair, type.items, strict=True)]
                return self.add("prim::DictConstruct", parts, type)
            case ast.Subscript(whole, index):
                return self._item(self.expression(whole), index, hint)
            case ast.Name(name):
                raise CodeError(f"{name} is not defined")
        raise CodeError(f"TorchScript does not save an expression such as {ast.unparse(node)[:80]}")

    def _attribute(self, node: ast.Attribute) -> Symbol:
        name = dotted(node)
        if name.startswith("CONSTANTS."):
            return self._constant(self.unit.literal(node))
        if not name.startswith("__torch__."):
            return self.field(self.expression(node.value), unmarked(node.attr))
        if member := self.unit.member(name):
            return Symbol(self.unit.named_type(name.rpartition(".")[0]), member)
        if isinstance(function := self.unit.find(name), Function):
            return Symbol(ScriptType("Function", (), name), function)
        raise CodeError(f"there is no function {name}")

    def _constant(self, value: Any) -> Symbol:
        return literal(value) if isinstance(value, str) else self.add("prim::Constant", [], self._type_of(value), value)

    def _type_of(self, value: Any) -> ScriptType:
        if isinstance(value, Made):
            if value.maker.startswith("__torch__."):
                return self.unit.named_type(value.maker)
            return {"torch.device": DEVICE, "builtins.complex": ScriptType("complex")}.get(value.maker, TENSOR)
        if isinstance(value, dict):
            parts = [unified(map(self._type_of, part)) for part in (value, value.values())] if value else [STR, TENSOR]
            return ScriptType("Dict", tuple(parts))
        if isinstance(value, list):
            return list_of(unified(map(self._type_of, value)) if value else TENSOR)
        return ScriptType("Tuple", tuple(map(self._type_of, value))) if type(value) is tuple else type_of_scalar(value)

    def field(self, owner: Symbol, name: str) -> Symbol:
        if owner.type.name == "Enum" and name in ("name", "value"):
            first = next(iter(self.unit.enum(owner.type.qualified).members.values()))
            result = self.op(f"prim::Enum{name.title()}", owner)
            result.type = STR if name == "name" else type_of_scalar(first)
            return result
        declaration = self.declaration_of(owner)
        if name in declaration.constants:
            return self.expression(declaration.constants[name])
        fields = self.unit.fields(declaration)
        if name not in fields and declaration.form == "Class" and "__init__" in declaration.methods:
            _ = declaration.methods["__init__"].graph  # an early file declares no fields, but these assignments do
        if name not in fields:
            raise CodeError(f"a {owner.type} has no attribute {name}")
        return self.add("prim::GetAttr", [owner], fields[name], name)

    def declaration_of(self, owner: Symbol) -> Declaration:
        if owner.type.name not in ("Module", "Class", "Interface"):
            raise CodeError(f"a {owner.type} is not an object")
        return self.unit.declaration(owner.type.qualified)

    def _item(self, whole: Symbol, index: ast.expr, hint: ScriptType | None) -> Symbol:
        if whole.type.name == "Tuple" and isinstance(index, ast.Slice):
            bounds = slice(*(scalar(bound) if bound else None for bound in (index.lower, index.upper)))
            if all(type(bound) is int for bound in (bounds.start, bounds.stop)):
                return self.packed(self.unpacked(whole, len(whole.type.items))[bounds])
        key = self.expression(index)
        if whole.type.name == "Module" and hint:
            return self.add("prim::ModuleContainerIndex", [whole, key], hint)
        if whole.type.name != "Tuple":
            return self.op("aten::__getitem__", whole, key)
        items = whole.type.items
        if key.type != INT or not items or not (key.value is ... or -len(items) <= key.value < len(items)):
            raise CodeError(f"a {whole.type} has no such item")
        result = self.op("prim::TupleIndex", whole, key)
        result.type = unified(items) if key.value is ... else items[key.value]
        return result

    def call(self, node: ast.Call, hint: ScriptType | None = None) -> list[Symbol]:
        """An op may have several results, or none."""
        name = dotted(node.func)
        is_free = name.partition(".")[0] not in self.variables
        if is_free and (special := self._special_form(name, node.args, hint)):
            return [special]
        if is_free and (found := _OP.fullmatch(name)):
            return self._op(op_named(*found.groups()), node)
        if is_free and name in _BUILTINS:
            return self._op(_BUILTINS[name], node)
        if isinstance(node.func, ast.Attribute) and not name.startswith("__torch__."):
            return [self._method(self.expression(node.func.value), unmarked(node.func.attr), node, hint)]
        if name.endswith(".__new__") and self.unit.named_type(owner := name.removesuffix(".__new__")):
            return [self.add("prim::CreateObject", [], self.unit.named_type(owner))]
        if getattr(self.unit.find(name), "form", "") == "Tuple":
            type = self.unit.named_type(name)
            fields = [Argument("", item, ...) for item in type.items]
            return [self.add("prim::TupleConstruct", self._arguments(fields, node), type)]
        function = self.expression(node.func).value
        if not isinstance(function, Function):
            raise CodeError(f"{name} is not a function")
        args = self._arguments(function.arguments, node)
        if unmangled(function.name) == "torch.functional.stft":
            given = dict(zip((each.name for each in function.arguments), args, strict=True))
            if "return_complex" in given and given["return_complex"].type.name == "None":
                args[list(given).index("return_complex")] = returns_complex(self, self.unit, args[0], given["window"])
        return [self.add("prim::CallFunction", args, function.result, function)]

    def _special_form(self, name: str, args: list[ast.expr], hint: ScriptType | None) -> Symbol | None:
        match name, args:
            case "annotate", [annotation, value]:
                type = self.unit.type(annotation)
                symbol = self.converted(self.expression(value, type), type)
                return Symbol(type, None) if symbol.value is None else symbol
            case "unchecked_cast", [annotation, value]:
                return self.add("prim::unchecked_cast", [self.expression(value)], self.unit.type(annotation))
            case "uninitialized", [annotation]:
                return self.add("prim::Uninitialized", [], self.unit.type(annotation))
            case "getattr", [owner, key] if isinstance(scalar(key), str):
                return self.field(self.expression(owner), scalar(key))
            case "isinstance", [value, kinds]:
                types = tuple(map(self.unit.type, kinds.elts if isinstance(kinds, ast.Tuple) else [kinds]))
                return self.add("prim::isinstance", [self.expression(value)], BOOL, types)
            case "fork" | "awaitable", [ast.Name(closure)] if closure in self.closures:
                result = self.closures[closure]()
                later = ScriptType("Future" if name == "fork" else "Await", (result.type,))
                return self.add("prim::unchecked_cast", [result], later)
            case "torch.device", [ast.Constant(str(device))]:
                return self._constant(Made("torch.device", (device,)))
            case _, [value] if name in _CASTS:
                symbol = self.expression(value)
                return symbol if symbol.type.name == name else self.op(_CASTS[name], symbol)
        return None

    def _op(self, name: str, node: ast.Call) -> list[Symbol]:
        args = [self.expression(arg) for arg in node.args]
        keywords = {keyword.arg or "": self.expression(keyword.value) for keyword in node.keywords}
        if name in UPGRADES and (upgraded := UPGRADES[name](self, self.unit, name, args, keywords)):
            return [upgraded]
        return self.results(name, args, keywords)

    def _method(self, owner: Symbol, name: str, node: ast.Call, hint: ScriptType | None) -> Symbol:
        if owner.type == TENSOR and name == "tolist" and hint:
            return self.add("prim::tolist", [owner], hint)
        if owner.type.name == "Custom":
            if (schema := overloads.custom_method(owner.type, name)) is None or len(schema.results) != 1:
                raise CodeError(f"a {owner.type} has no method {name}")
            return self.add("prim::CallMethod", [owner, *map(self.expression, node.args)], schema.results[0], name)
        if (method := self.declaration_of(owner).methods.get(name)) is None:
            raise CodeError(f"a {owner.type} has no method {name}")
        return self.add("prim::CallMethod", [owner, *self._arguments(method.arguments[1:], node)], method.result, name)

    def _arguments(self, formals: list[Argument], node: ast.Call) -> list[Symbol]:
        if len(node.args) != len(formals) or node.keywords:
            raise CodeError(f"{len(node.args)} arguments are given for {len(formals)}")
        return [self.converted(self.expression(arg), each.type) for arg, each in zip(node.args, formals, strict=True)]


def _fitting(hint: ScriptType | None, name: str) -> ScriptType | None:
    """The list or dict type in an annotation, which may be optional."""
    return (
        next((type for type in (hint, *hint.items[: hint.name == "Optional"]) if type.name == name), None)
        if hint
        else None
    )

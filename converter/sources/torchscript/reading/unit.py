"""The classes and functions that an archive's text defines."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from unjit.converter.errors import InputError
from unjit.converter.sources.torchscript.archive import Archive
from unjit.converter.sources.torchscript.reading.pickles import Made
from unjit.converter.sources.torchscript.reading.syntax import CodeError, dotted, parse, scalar, unmarked
from unjit.converter.sources.torchscript.reading.types import TENSOR, ScriptType, read_type
from unjit.passes.ir.types import Class, Member

if TYPE_CHECKING:
    from unjit.converter.sources.torchscript.reading.graph import Graph

CUSTOM = "__torch__.torch.classes."  # classes that are written in C++
_NUMBERED = re.compile(r"\b__torch__(?:\.\w+)*?\.___torch_mangle_\d+")
_FORMS = {"": "Class", "Module": "Module", "Enum": "Enum", "NamedTuple": "Tuple"}
# Before torch 1.7, these were declared as tensors.
_PACKED = {
    "LinearPackedParams": "Linear",
    "Conv2d": "Conv2d",
    "ConvReLU2d": "Conv2d",
    "Conv3d": "Conv3d",
    "ConvReLU3d": "Conv3d",
}


def unmangled(qualified_name: str) -> str:
    """`__torch__.a.___torch_mangle_3.B` is `a.B`."""
    return re.sub(r"___torch_mangle_\d+\.", "", qualified_name).removeprefix("__torch__.")


def is_library(qualified_name: str) -> bool:
    return qualified_name.startswith("__torch__.torch.")


class Argument(NamedTuple):
    name: str
    type: ScriptType
    default: Any  # as a pickle would hold it, or `...`


@dataclass(eq=False)
class Function:
    unit: Unit
    name: str  # qualified
    package: str
    tree: ast.FunctionDef
    is_scripted: bool | None = None  # once `origin.is_scripted` has found out

    @cached_property
    def arguments(self) -> list[Argument]:
        spec, unit = self.tree.args, self.unit
        with unit.reading(self.package, self.tree):
            defaults = [*[None] * (len(spec.args) - len(spec.defaults)), *spec.defaults, *spec.kw_defaults]
            return [
                Argument(
                    arg.arg,
                    unit.type(arg.annotation) if arg.annotation else TENSOR,
                    unit.literal(default) if default else ...,
                )
                for arg, default in zip((*spec.args, *spec.kwonlyargs), defaults, strict=True)
            ]

    @cached_property
    def result(self) -> ScriptType:
        with self.unit.reading(self.package, self.tree):
            if self.tree.returns is None:
                raise CodeError(f"{self.tree.name} does not say what it returns")
            return self.unit.type(self.tree.returns)

    @cached_property
    def graph(self) -> Graph:
        from unjit.converter.sources.torchscript.reading.compiler import compiled  # only now: it imports torch

        return compiled(self)


@dataclass(eq=False)
class Declaration:
    """A class of any kind."""

    name: str  # qualified
    form: str  # the name of its `ScriptType`
    annotations: dict[str, ast.expr] = field(default_factory=dict)  # of its attributes, in order
    constants: dict[str, ast.expr] = field(default_factory=dict)  # an enum's members too
    lists: dict[str, list[str]] = field(default_factory=dict)  # `__parameters__`, `__buffers__` and the hooks
    methods: dict[str, Function] = field(default_factory=dict)


class Unit:
    """A file of the archive is parsed when one of its names is first needed."""

    def __init__(self, archive: Archive) -> None:
        self.archive = archive
        self.makes_pairs = archive.is_before_2_1  # its spectra may be pairs of floats
        self._definitions: dict[str, Declaration | Function] = {}
        self._firsts: dict[str, str] = {}
        self._texts: dict[tuple[str, str], str] = {}
        self._parsed: set[str] = set()
        self._types: dict[str, ScriptType] = {}
        self._fields: dict[Declaration, dict[str, ScriptType]] = {}
        self._enums: dict[str, Class] = {}

    @contextmanager
    def reading(self, package: str, place: Any = None) -> Iterator[None]:
        """Name the file in an error, and the `lineno` that `place` then has."""
        try:
            yield
        except (CodeError, SyntaxError, ValueError, RecursionError) as error:
            line = getattr(error, "lineno", None) or getattr(place, "lineno", None)
            cause = "it refers to itself" if isinstance(error, RecursionError) else getattr(error, "msg", error)
            where = f"code/{package.replace('.', '/')}.py" + (f", line {line}" if line else "")
            raise InputError(f"{self.archive.path} has malformed code", f"in {where}: {cause}") from error

    def _first_like(self, package: str) -> str:
        """A trace has a file for each instance of a class. Those that differ only in their numbers are read once."""
        if package not in self._firsts:
            self._firsts[package] = package
            if _NUMBERED.fullmatch(package) and package in self.archive.code:
                text = self.archive.code[package]
                same = _NUMBERED.sub(lambda found: "" if found[0] == package else self._first_like(found[0]), text)
                self._firsts[package] = self._texts.setdefault((package.rpartition(".")[0], same), package)
        return self._firsts[package]

    def find(self, qualified_name: str) -> Declaration | Function | None:
        package, _, name = qualified_name.rpartition(".")
        package = self._first_like(package)
        if package not in self._parsed and package in self.archive.code:
            self._parsed.add(package)
            with self.reading(package):
                for statement in parse(self.archive.code[package]):
                    self._define(package, statement)
        return self._definitions.get(f"{package}.{name}")

    def declaration(self, qualified_name: str) -> Declaration:
        if not isinstance(found := self.find(qualified_name), Declaration):
            raise CodeError(f"there is no class {qualified_name}")
        return found

    def _define(self, package: str, statement: ast.stmt) -> None:
        if isinstance(statement, ast.FunctionDef):
            name = f"{package}.{statement.name}"
            self._definitions[name] = Function(self, name, package, statement)
        elif isinstance(statement, ast.ClassDef):
            base = dotted(statement.bases[0]) if statement.bases else ""
            if base not in (*_FORMS, "Interface", "ModuleInterface"):
                raise CodeError(f"the class {statement.name} is derived from {base}")
            declaration = Declaration(f"{package}.{statement.name}", _FORMS.get(base, "Interface"))
            self._definitions[declaration.name] = declaration
            for member in statement.body:
                self._add_member(declaration, package, member)

    def _add_member(self, owner: Declaration, package: str, member: ast.stmt) -> None:
        match member:
            case ast.AnnAssign(ast.Name(name), annotation, None):
                owner.annotations[unmarked(name)] = annotation
            case ast.FunctionDef(name):
                hooks = (*owner.lists.get("__forward_hooks__", ()), *owner.lists.get("__forward_pre_hooks__", ()))
                if name not in hooks:  # a caller finds those as functions
                    owner.methods[name] = Function(self, f"{owner.name}.{name}", package, member)
            case ast.Assign([ast.Name(name)], ast.List(items)):
                owner.lists[name] = [str(scalar(item)) for item in items]
            case ast.Assign([ast.Subscript(ast.Name("__annotations__"), key)], annotation):
                owner.annotations[str(scalar(key))] = annotation
            case ast.AnnAssign(ast.Name(name), _, ast.expr() as value) | ast.Assign([ast.Name(name)], value):
                owner.constants[unmarked(name)] = value
            case ast.Pass():
                pass
            case _:
                raise CodeError(f"the class {unmangled(owner.name)} has a line that defines nothing")

    def type(self, annotation: ast.expr) -> ScriptType:
        return read_type(annotation, self.named_type)

    def named_type(self, name: str) -> ScriptType:
        if name not in self._types:
            if name.startswith(CUSTOM):
                return ScriptType("Custom", (), name)
            found = self.declaration(name)
            items = tuple(self.fields(found).values()) if found.form == "Tuple" else ()
            self._types[name] = ScriptType(found.form, items, found.name)
        return self._types[name]

    def fields(self, declaration: Declaration) -> dict[str, ScriptType]:
        if declaration not in self._fields:
            with self.reading(declaration.name.rpartition(".")[0]):
                types = {name: self.type(annotation) for name, annotation in declaration.annotations.items()}
            packed = _PACKED.get(declaration.name.rpartition(".")[2])
            if packed and types.get("_packed_params") == TENSOR and is_library(declaration.name):
                types["_packed_params"] = self.named_type(f"{CUSTOM}quantized.{packed}PackedParamsBase")
            self._fields[declaration] = types
        return self._fields[declaration]

    def enum(self, name: str) -> Class:
        if (name := self.declaration(name).name) not in self._enums:
            members = {member: scalar(value) for member, value in self.declaration(name).constants.items()}
            if not members or not all(type(value) in (int, float, str) for value in members.values()):
                raise CodeError(f"the enum {unmangled(name)} has no plain values")
            self._enums[name] = Class(name.rpartition(".")[2], "enum", members=members)
        return self._enums[name]

    def member(self, name: str) -> Member | None:
        """What a qualified name such as `__torch__.Color.RED` stands for."""
        owner, _, member = name.rpartition(".")
        found = self.find(owner)
        is_member = isinstance(found, Declaration) and found.form == "Enum" and member in found.constants
        return Member(self.enum(owner), member) if is_member else None

    @cached_property
    def _table(self) -> Any:
        return self.archive.unpickle("constants.pkl") if "constants.pkl" in self.archive.records else ()

    def literal(self, node: ast.expr) -> Any:
        """A default, a constant or an entry of the archive's table, as a pickle would hold it. No op is run for it."""
        if (value := scalar(node)) is not ...:
            return value
        match node:
            case ast.Tuple(items) | ast.List(items):
                return (tuple if isinstance(node, ast.Tuple) else list)(map(self.literal, items))
            case ast.Dict(keys, values) if all(key and scalar(key) is not ... for key in keys):
                return {self.literal(key): self.literal(item) for key, item in zip(keys, values, strict=True) if key}
            case ast.Call(ast.Name("annotate"), [_, value]):
                return self.literal(value)
            case ast.Call(function, [name]) if dotted(function) == "torch.device":
                return Made("torch.device", (self.literal(name),))
            case ast.Call(function, items) if getattr(self.find(dotted(function)), "form", "") == "Tuple":
                return tuple(map(self.literal, items))
            case ast.Attribute(ast.Name("CONSTANTS"), name) if re.fullmatch(r"c\d+", name):
                if isinstance(self._table, tuple) and int(name[1:]) < len(self._table):
                    return self._table[int(name[1:])]
            case ast.Attribute() if member := self.member(dotted(node)):
                return member
        raise CodeError(f"{ast.unparse(node)[:80]} is not a constant")

"""The modules and other objects that an archive holds, with their values."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from unjit.converter.errors import InputError, UnjitError, UnsupportedError
from unjit.converter.runtime.stored import restore_object
from unjit.converter.sources.tensors import Mapped
from unjit.converter.sources.torchscript.reading.pickles import Made
from unjit.converter.sources.torchscript.reading.restoring import UNKNOWN, Restorer
from unjit.converter.sources.torchscript.reading.tensors import tensor_of
from unjit.converter.sources.torchscript.reading.types import ScriptType, alternatives, is_subtype, type_of_scalar
from unjit.converter.sources.torchscript.reading.unit import CUSTOM, Declaration, Function, Unit, unmangled
from unjit.converter.values import error_line
from unjit.passes.ir.types import Member

_BLANKS: dict[str, Any] = {
    "Tensor": lambda: torch.empty(0),
    "int": int,
    "float": float,
    "bool": bool,
    "str": str,
    "List": list,
    "Dict": dict,
}


@dataclass(eq=False)
class Saved:
    """A module, or an object of a TorchScript class."""

    store: Store
    declaration: Declaration
    fields: dict[str, Any] = field(default_factory=dict)

    @property
    def class_name(self) -> str:
        return self.declaration.name

    @property
    def methods(self) -> dict[str, Function]:
        return self.declaration.methods

    @property
    def types(self) -> dict[str, ScriptType]:
        return self.store.unit.fields(self.declaration)

    def has(self, name: str) -> bool:
        return name in self.fields or name in self.declaration.constants

    def get(self, name: str) -> Any:
        """An attribute or a constant."""
        if name in self.fields:
            return self.fields[name]
        with self.store.unit.reading(self.class_name.rpartition(".")[0]):
            return self.store.constant(self.store.unit.literal(self.declaration.constants[name]))


class Store:
    """Makes each record's value once, so that what was one object stays one.

    A class may say in `__setstate__` how its attributes follow from what was saved. Unless `computes` is set, only
    the statements of it that move values are followed, and the other attributes are blank.
    """

    def __init__(self, unit: Unit, *, computes: bool) -> None:
        self.unit = unit
        self.restorer = Restorer(self.constant, lambda name: Saved(self, unit.declaration(name)), computes=computes)
        self._values: dict[int, tuple[Any, Any]] = {}  # each with its record, whose id must stay taken
        self._file = Mapped(unit.archive)

    def root(self) -> Saved:
        with self._reading("data.pkl"):
            root = self._revive("data", self.unit.archive.root)
            if not isinstance(root, Saved) or root.declaration.form != "Module":
                raise ValueError("it holds no module")
            return root

    def constant(self, record: Any) -> Any:
        with self._reading("constants.pkl"):
            return self._revive("constants", record)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except (UnjitError, MemoryError):
            raise
        except Exception as error:  # a record may hold anything in any place
            raise InputError(f"{self.unit.archive.path} is damaged", f"in {name}: {error_line(error)[:300]}") from error

    def _revive(self, folder: str, record: Any) -> Any:
        if type(record) not in (Made, list, tuple, dict):
            return record
        if id(record) not in self._values:
            revive = partial(self._revive, folder)
            if type(record) is Made:
                value = self._made(folder, record)
            elif type(record) is dict:
                value = {revive(key): revive(item) for key, item in record.items()}
            else:
                value = type(record)(map(revive, record))
            self._values[id(record)] = value, record
        return self._values[id(record)][0]

    def _made(self, folder: str, record: Made) -> Any:
        maker, revive = record.maker, partial(self._revive, folder)
        if maker.startswith("torch._utils."):
            return tensor_of(record, lambda key: self._file.bytes_of(f"{folder}/{key}"), revive)
        if maker == "torch.device":
            return torch.device(*record.args)
        if maker == "builtins.complex":
            return complex(*record.args)
        if maker.startswith(CUSTOM):
            return _custom_object(maker, revive(record.state))
        declaration = self.unit.declaration(maker)
        if declaration.form == "Enum":
            enum = self.unit.enum(maker)
            return Member(enum, list(enum.members)[list(enum.members.values()).index(record.args)])
        return self._object(Saved(self, declaration), revive(record.state))

    def _object(self, saved: Saved, state: Any) -> Saved:
        if restore := saved.methods.get("__setstate__"):
            if not _is_of(state, restore.arguments[1].type):
                raise ValueError(f"the state of a {unmangled(saved.class_name)} is not a {restore.arguments[1].type}")
            self.restorer.call(restore, [saved, state])
            state = {name: self._or_blank(saved.fields.get(name, UNKNOWN), type) for name, type in saved.types.items()}
        elif not saved.types and "__init__" in saved.methods:
            _ = saved.methods["__init__"].graph  # which declares the fields of an early file
        saved.fields = {name: state[name] for name in saved.types}
        for name, type in saved.types.items():
            if not _is_of(saved.fields[name], type):
                raise ValueError(f"the attribute {name} of a {unmangled(saved.class_name)} is not a {type}")
        return saved

    def _or_blank(self, value: Any, type: ScriptType) -> Any:
        if value is not UNKNOWN:
            return value
        if type.name == "Tuple":
            return tuple(self._or_blank(UNKNOWN, item) for item in type.items)
        return _BLANKS[type.name]() if type.name in _BLANKS else None


def _custom_object(class_name: str, state: Any) -> Any:
    space, _, name = class_name.removeprefix(CUSTOM).partition(".")
    try:
        getattr(getattr(torch.classes, space), name)
    except RuntimeError as error:
        raise UnsupportedError(
            f"the model uses a custom class that is not loaded: {unmangled(class_name)}",
            "Name the Python module or the shared library that defines it with --load LIBRARY.",
        ) from error
    return restore_object(state, class_name)


def _is_of(value: Any, type: ScriptType) -> bool:
    if isinstance(value, Tensor):
        return is_subtype(ScriptType("Tensor"), type)
    if type.name in ("Optional", "Union", "number"):
        return any(_is_of(value, each) for each in alternatives(type))
    if type.name in ("Any", "Future", "Await") or (value is None and (type.qualified or type.name == "Device")):
        return True  # the second is a blank
    if isinstance(value, Saved):
        return type.name == "Interface" or type.qualified == value.class_name
    if isinstance(value, tuple):
        return type.name == "Tuple" and len(value) == len(type.items) and all(map(_is_of, value, type.items))
    if isinstance(value, list):
        return type.name == "List" and all(_is_of(item, type.items[0]) for item in value)
    if isinstance(value, dict):
        return type.name == "Dict" and all(all(map(_is_of, pair, type.items)) for pair in value.items())
    if isinstance(value, Member | torch.device | torch.ScriptObject):
        return type.name == (
            "Enum" if isinstance(value, Member) else "Device" if isinstance(value, torch.device) else "Custom"
        )
    return type_of_scalar(value) == type

"""The types of values in the IR: TorchScript's own, without sizes or dtypes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from unjit.passes.ir import Method


@dataclass(eq=False)
class Class:
    """A type that the source defines: a named tuple, an enum or a TorchScript class."""

    name: str
    kind: Literal["namedtuple", "enum", "class"]
    fields: dict[str, Type] = field(default_factory=dict)
    is_imported: bool = False  # defined by torch, whose layers check for this very class
    members: dict[str, Any] = field(default_factory=dict)  # of an enum
    methods: dict[str, Method] = field(default_factory=dict, repr=False)  # `self` is their first parameter


@dataclass(frozen=True)
class Type:
    """A name such as `Tensor`, `int`, `list`, `tuple`, `dict`, `Optional` or `Union`, and its items."""

    name: str
    items: tuple[Type, ...] = ()
    definition: Class | None = None

    @property
    def is_mutable(self) -> bool:
        """Whether a value of this type can be written to, or can hold something that can."""
        if self.name in ("tuple", "Optional", "Union"):
            return any(item.is_mutable for item in self.items)
        return self.name not in _IMMUTABLE

    def __str__(self) -> str:
        if self.definition:
            return self.definition.name
        return f"{self.name}[{', '.join(map(str, self.items))}]" if self.items else self.name


@dataclass(frozen=True)
class Member:
    """A literal that is one member of an enum."""

    enum: Class
    name: str


@dataclass(eq=False)
class Instance:
    """A stored object of a TorchScript class or a named tuple."""

    definition: Class
    fields: dict[str, Any]


_IMMUTABLE = {"int", "float", "complex", "bool", "number", "str", "None", "Device", "dtype", "enum"}

TENSOR = Type("Tensor")
INT = Type("int")
FLOAT = Type("float")
NUMBER = Type("number")  # an int, a float, a complex or a bool
BOOL = Type("bool")
STR = Type("str")
NONE = Type("None")
DEVICE = Type("Device")
DTYPE = Type("dtype")
ANY = Type("Any")


def list_of(item: Type) -> Type:
    return Type("list", (item,))

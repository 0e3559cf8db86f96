"""From an op's kind to PyTorch's schema and kernel for it."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import Any

import torch

from unjit.passes.ir import Arg, Op
from unjit.passes.ir.types import TENSOR, Type

_ENUMS: dict[str, tuple[Any, ...]] = {
    "Layout": (
        torch.strided, torch.sparse_coo, torch.sparse_csr, torch._mkldnn,  # type: ignore[attr-defined]
        torch.sparse_csc, torch.sparse_bsr, torch.sparse_bsc, torch.jagged,
    ),
    "MemoryFormat": (torch.contiguous_format, torch.preserve_format, torch.channels_last, torch.channels_last_3d),
    "ScalarType": tuple(
        getattr(torch, name, None)
        for name in (
            "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64", "complex32", "complex64",
            "complex128", "bool", "qint8", "quint8", "qint32", "bfloat16", "quint4x2", "quint2x4", "bits1x8",
            "bits2x4", "bits4x2", "bits8", "bits16", "float8_e5m2", "float8_e4m3fn", "float8_e5m2fnuz",
            "float8_e4m3fnuz", "uint16", "uint32", "uint64", *(f"uint{bits}" for bits in range(1, 8)),
            *(f"int{bits}" for bits in range(1, 8)), "float8_e8m0fnu", "float4_e2m1fn_x2",
        )
    ),
}  # fmt: skip


def overloads_of(name: str) -> list[torch.FunctionSchema]:
    """`torch.ops` finds its ops in the same table."""
    return torch._C._jit_get_schemas_for_operator(name)


@cache
def custom_class_methods() -> list[torch.FunctionSchema]:
    """The schemas of the methods of the C++ classes in `torch.classes`."""
    return torch._C._jit_get_custom_class_schemas()  # type: ignore[attr-defined]


@cache
def schema_of(kind: str) -> torch.FunctionSchema | None:
    """The op's schema, or None for the IR's own kinds."""
    name, _, overload = kind.partition(".")
    return next((s for s in overloads_of(name) if s.overload_name == overload), None)


@cache
def kernel_of(kind: str) -> Any:
    """The callable in `torch.ops`."""
    name, _, overload = kind.partition(".")
    namespace, _, base = name.partition("::")
    return getattr(getattr(getattr(torch.ops, namespace), base), overload or "default")


@cache
def arguments_of(kind: str) -> tuple[torch.Argument, ...]:
    schema = schema_of(kind)
    return tuple(schema.arguments) if schema else ()


@cache
def takes_more(kind: str) -> bool:
    """Whether any number of further arguments may follow those of the schema."""
    return "...)" in str(schema_of(kind)).partition(" -> ")[0]


@cache
def enums_of(kind: str) -> tuple[str | None, ...]:
    return tuple(map(enum_of, arguments_of(kind)))


def enum_of(argument: torch.Argument) -> str | None:
    """`ScalarType`, `Layout` or `MemoryFormat`, for an argument that TorchScript passes as a number."""
    name = str(argument.real_type).removeprefix("Optional[").removesuffix("]")
    return name if name in _ENUMS else None


def decode_enum(enum: str | None, arg: Arg) -> Arg:
    """The dtype, layout or memory format that a number stands for."""
    if enum is None or type(arg) is not int or not 0 <= arg < len(_ENUMS[enum]):
        return arg
    return _ENUMS[enum][arg]


def encode_enum(arg: Arg) -> Arg:
    """The number by which TorchScript knows a dtype, layout or memory format."""
    if isinstance(arg, (torch.dtype, torch.layout, torch.memory_format)):
        return next(members.index(arg) for members in _ENUMS.values() if arg in members)
    return arg


@cache
def defaults_of(kind: str) -> dict[str, Arg]:
    return {
        argument.name: decode_enum(enum_of(argument), tuple(value) if isinstance(value, list) else value)
        for argument in arguments_of(kind)
        if argument.has_default_value()
        for value in [argument.default_value]
    }


def bind(kind: str, *args: Arg, **keywords: Arg) -> dict[str, Arg]:
    """All the arguments of the schema, by name and in order, with its defaults for those not given."""
    names = [argument.name for argument in arguments_of(kind)]
    given = defaults_of(kind) | dict(zip(names, args, strict=False)) | keywords
    assert len(args) <= len(names) and len(given) == len(names), f"wrong arguments for {kind}"
    return {name: given[name] for name in names}


def make_op(kind: str, *args: Arg, types: Sequence[Type] = (TENSOR,), **keywords: Arg) -> Op:
    """A detached op, called as in Python: `make_op("aten::permute", x, (1, 0))`."""
    return Op(kind, bind(kind, *args, **keywords), types)

"""Python versions of the TorchScript built-ins that `torch.ops` cannot run.

`torch.ops` copies the containers that it is given, and refuses generic ones.

A row is found by overload, or else by the op's name, and takes the op's arguments by position.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from unjit.passes.ir.schemas import arguments_of, decode_enum, schema_of
from unjit.passes.ir.traits import base_of, is_dispatched
from unjit.passes.ir.types import Instance


def items_of(sequence: Any) -> Any:
    """The items of a list or tuple. A stored named tuple is an `Instance`, so its fields are returned."""
    return tuple(sequence.fields.values()) if isinstance(sequence, Instance) else sequence


def _from_list(data: list[Any], dtype: Any, device: Any, *_: Any) -> torch.Tensor:
    return torch.tensor(data, device=device).to(dtype=decode_enum("ScalarType", dtype))  # floats pass through float32


def _method(name: str) -> Callable[..., Any]:
    return lambda container, *args: getattr(container, name)(*args)


# These ops only move items into or out of containers, and never inspect an item.
_MOVES: dict[str, Callable[..., Any]] = {
    **{
        f"aten::{name}": _method(name)
        for name in ("clear", "copy", "extend", "get", "insert", "pop", "reverse", "setdefault", "update")
    },
    "aten::__getitem__": operator.getitem,
    "aten::select.t": operator.getitem,
    "prim::TupleIndex": lambda items, index: items_of(items)[index],
    "aten::_set_item": lambda items, key, item: operator.setitem(items, key, item) or items,
    "aten::Delete": operator.delitem,
    "aten::append": lambda items, item: items.append(item) or items,
    "aten::len": len,
    "aten::list": list,
    "aten::dict": dict,
    "aten::slice": lambda items, *bounds: items[slice(*bounds)],
    "aten::keys": list,
    "aten::values": lambda mapping: list(mapping.values()),
    "aten::items": lambda mapping: list(mapping.items()),
    "aten::popitem": lambda mapping: (key := next(iter(mapping)), mapping.pop(key)),
    "aten::add.t": operator.add,
    "aten::add_.t": operator.iadd,
    "aten::mul.left_t": operator.mul,
    "aten::mul.right_": operator.mul,
    "aten::mul_.t": operator.imul,
    "aten::__is__": operator.is_,
    "aten::__isnot__": operator.is_not,
    "aten::_unwrap_optional": lambda value: value,
    "prim::unchecked_cast": lambda value: value,
}
_OTHERS: dict[str, Callable[..., Any]] = {
    "aten::__contains__": operator.contains,
    "aten::remove": list.remove,
    "aten::sort": lambda items, reverse: items.sort(reverse=reverse),
    "aten::sorted.any": sorted,
    "aten::tensor": _from_list,
    "aten::as_tensor.list": _from_list,
    "aten::str": str,
    "aten::format": str.format,
    "aten::percentFormat": lambda pattern, *items: pattern % (items[0] if len(items) == 1 else items),
    "aten::eq.enum": operator.eq,
    "aten::ne.enum": operator.ne,
    "prim::EnumName": lambda member: member.name,
    "prim::EnumValue": lambda member: member.enum.members[member.name],
    "aten::is_grad_enabled": torch.is_grad_enabled,
    "aten::is_autocast_enabled": torch.is_autocast_enabled,
    "aten::is_autocast_cpu_enabled": lambda: torch.is_autocast_enabled("cpu"),
}


@cache
def is_builtin(kind: str) -> bool:
    """Whether the op works on numbers, text or containers. A tensor function of the same name does not count."""
    takes_tensor = any(str(argument.type) == "Tensor" for argument in arguments_of(kind)[:1])
    is_own = kind.startswith(("aten::", "prim::")) and schema_of(kind) is not None
    return is_own and not takes_tensor and not is_dispatched(kind)


def _row(kind: str, table: Mapping[str, Callable[..., Any]]) -> Callable[..., Any] | None:
    if not is_builtin(kind) or (base_of(kind) == "aten::tensor" and kind != "aten::tensor"):
        return None
    return table.get(kind) or table.get(base_of(kind))


@cache
def python_for(kind: str) -> Callable[..., Any] | None:
    return _row(kind, _MOVES) or _row(kind, _OTHERS)


@cache
def only_moves_items(kind: str) -> bool:
    return _row(kind, _MOVES) is not None


@cache
def is_generic(kind: str) -> bool:
    """Whether an argument has a generic type, such as `t` or `t[]`."""
    return any(re.search(r"\b(t\d?|tVal|Any\w*)\b", str(argument.type)) for argument in arguments_of(kind))

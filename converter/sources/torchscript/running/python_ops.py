"""TorchScript's ops, for saved code that runs as Python. The overload is chosen by the values that a call has."""

from __future__ import annotations

import ast
import enum
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

_PYTHON_TYPES: dict[str, Any] = {
    "Tensor": Tensor, "int": (int, torch.dtype, torch.layout, torch.memory_format), "float": float, "complex": complex,
    "bool": bool, "number": (int, float, complex), "str": str, "None": type(None), "NoneType": type(None),
    "Device": torch.device, "Generator": torch.Generator, "list": list, "tuple": tuple, "List": list, "Tuple": tuple,
    "Dict": dict, "Any": object,
}  # fmt: skip


class AuthorsError(Exception):
    """The base of what the model raises on purpose."""


@functools.cache
def split_annotation(text: str) -> tuple[str, tuple[str, ...]]:
    """`Dict[str, int]` is `Dict` of `str` and `int`."""
    node = ast.parse(text, mode="eval").body
    if not isinstance(node, ast.Subscript):
        return text, ()
    items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
    return ast.unparse(node.value), tuple(map(ast.unparse, items))


def has_type(value: Any, annotation: str) -> bool:
    """A list never fits a schema's `List[t]`, since `torch.ops` takes no such."""
    name, items = split_annotation(annotation)
    if name in ("Optional", "Union"):
        return (value is None and name == "Optional") or any(has_type(value, item) for item in items)
    if name.startswith("__torch__."):
        is_custom = isinstance(value, torch.ScriptObject)
        return name == (value._type().qualified_name() if is_custom else getattr(type(value), "__qualname__", ""))
    if not isinstance(value, _PYTHON_TYPES.get(name, ())) or (isinstance(value, bool) and name in ("int", "number")):
        return False
    if name == "Tuple":
        return len(value) == len(items) and all(map(has_type, value, items))
    parts = (value, value.values()) if name == "Dict" else (value,)
    return all(has_type(each, item) for part, item in zip(parts, items, strict=False) for each in part)


@functools.cache
def _candidates(name: str) -> list[tuple[Any, list[tuple[str, str, bool, bool]]]]:
    """The overloads that `torch.ops` can run, which copies each list that it is given."""
    space, _, short = name.partition("::")
    packet, found = getattr(getattr(torch.ops, space), short, None), []
    for overload in (getattr(packet, each) for each in packet.overloads()) if packet else ():
        formals = [
            (a.name, a.type.annotation_str, a.kwarg_only, a.has_default_value()) for a in overload._schema.arguments
        ]
        types = " ".join(type for _, type, _, _ in formals).translate(str.maketrans("[],", "   ")).split()
        is_generic = {"t", "t1", "tVal", "Any", "AnyEnumType"} & set(types)
        changes_list = any(
            a.alias_info and a.type.kind() in ("ListType", "DictType") for a in overload._schema.arguments[:1]
        )
        if not (is_generic or (changes_list and not torch._C._dispatch_has_kernel(overload.name()))):
            found.append((overload, formals))
    return [each for each in found if each[0].name() != "aten::view.dtype"]


def _takes(formals: list[tuple[str, str, bool, bool]], args: tuple[Any, ...], keywords: dict[str, Any]) -> bool:
    positional = [name for name, _, is_keyword, _ in formals if not is_keyword]
    given = dict(zip(positional, args, strict=False)) | keywords
    return (
        len(args) <= len(positional)
        and given.keys() <= {name for name, *_ in formals}
        and all(has_type(given[name], type) if name in given else has_default for name, type, _, has_default in formals)
    )


def _raise(message: str, class_name: str | None = None) -> None:
    raise type((class_name or "Exception").rpartition(".")[2], (AuthorsError,), {})(message)


def _tensor(data: Any, *, dtype: int | None = None, **_: Any) -> Tensor:
    made = torch.tensor(data)  # floats pass through float32, whatever the dtype
    return made if dtype is None else torch.ops.aten.to.dtype(made, dtype)


def _in_place(change: Callable[..., Any]) -> Callable[..., Any]:
    return lambda container, *args: (change(container, *args), container)[1]


def _same(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, bool | enum.Enum) and a == b)


_ON_CONTAINERS: dict[str, Callable[..., Any]] = {
    **{
        name: functools.partial(lambda name, container, *args: getattr(container, name)(*args), name)
        for name in "clear copy count extend format get index insert pop remove reverse setdefault update".split()  # noqa: SIM905
    },
    **{name: getattr(operator, name) for name in ("add", "mul", "eq", "ne")},
    **dict.fromkeys(("wait", "awaitable_wait", "_unwrap_optional", "unchecked_unwrap_optional"), lambda value: value),
    "add_": operator.iadd,
    "mul_": operator.imul,
    "append": _in_place(list.append),
    "_set_item": _in_place(operator.setitem),
    "Delete": operator.delitem,
    "select": operator.getitem,
    "__contains__": operator.contains,
    "__is__": _same,
    "__isnot__": lambda a, b: not _same(a, b),
    "len": len,
    "list": list,
    "dict": dict,
    "sorted": sorted,
    "str": str,
    "id": id,
    "keys": list,
    "values": lambda mapping: list(mapping.values()),
    "items": lambda mapping: list(mapping.items()),
    "popitem": lambda mapping: (key := next(iter(mapping)), mapping.pop(key)),
    "sort": lambda items, reverse=False: items.sort(reverse=reverse),
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
    "percentFormat": lambda pattern, *items: pattern % (items[0] if len(items) == 1 else items),
    "tensor": _tensor,
    "as_tensor": _tensor,
}
_OWN: dict[str, Callable[..., Any]] = {
    "prim::RaiseException": _raise,
    "aten::warn": lambda *_: None,
    "prim::shape": lambda x: list(x.shape),
    "aten::cuda": lambda x: x,
    "aten::format": str.format,
}


def call_op(name: str, /, *args: Any, **keywords: Any) -> Any:
    if name in _OWN:
        return _OWN[name](*args)
    try:
        if name == "aten::lstm" and len(args) == 9 and isinstance(args[1], list):
            _check_lstm(*args)
        for overload, formals in _candidates(name):
            if _takes(formals, args, keywords):
                return overload(*args, **keywords)
        space, _, short = name.partition("::")
        if short in _ON_CONTAINERS and not any(
            isinstance(arg, Tensor) for arg in args[:1] if short in ("add", "mul", "eq", "ne")
        ):
            return _ON_CONTAINERS[short](*args, **keywords)
        converted = (int(arg) if isinstance(arg, bool) else arg for arg in args)  # as TorchScript does for a number
        return getattr(getattr(torch.ops, space), short)(*converted, **keywords)
    except Exception as error:
        vars(error).setdefault("script_op", name)
        raise


def _check_lstm(x: Tensor, states: list[Tensor], weights: list[Tensor], _: bool, layers: int, *options: Any) -> None:
    """oneDNN's kernel does not, and reads past its weights."""
    both, batch_first = options[-2:]
    sizes = [layers * (1 + both), x.size(0 if batch_first else 1)]
    wanted = [[*sizes, weights[1].size(1)], [*sizes, weights[1].size(0) // 4]]
    if x.dim() != 3 or x.size(2) != weights[0].size(1) or [list(state.shape) for state in states] != wanted:
        raise RuntimeError(f"the LSTM takes {weights[0].size(1)} features and states of shape {wanted[0]}")


def with_early_meanings(version: int, *, truncates: bool) -> Callable[..., Any]:
    """`call_op`, as it was when a file of this age was saved."""

    def is_whole(value: Any) -> bool:
        return not (value.is_floating_point() if isinstance(value, Tensor) else isinstance(value, float))

    def call(name: str, /, *args: Any, **keywords: Any) -> Any:
        short, is_binary = name.removeprefix("aten::").removesuffix("_"), len(args) == 2 and isinstance(args[0], Tensor)
        divides_whole = short == "div" and version < 4 and all(map(is_whole, args)) and "rounding_mode" not in keywords
        if is_binary and (divides_whole or (short == "floor_divide" and truncates)):
            name, keywords = name.replace("floor_divide", "div"), keywords | {"rounding_mode": "trunc"}
        elif short == "full" and version < 5 and keywords.get("dtype") is None:
            args = (args[0], float(args[1]))
        elif short in ("linspace", "logspace") and args[2:3] in ((), (None,)):
            args = (*args[:2], 100, *args[3:])
        elif short == "stft":
            place = 9 if len(args) > 6 and isinstance(args[6], str) else 7
            if args[place : place + 1] in ((), (None,)):
                args = args[:place]
                keywords["return_complex"] = any(isinstance(arg, Tensor) and arg.is_complex() for arg in args)
        elif short == "istft" and not args[0].is_complex():
            args = (torch.view_as_complex(args[0].contiguous()), *args[1:])
        return call_op(name, *args, **keywords)

    return call

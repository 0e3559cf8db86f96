"""What models take and give, and how a message shows it."""

from __future__ import annotations

import enum
import inspect
import re
import types
import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

KIND = "__kind__"  # with a string, marks a dict that stands for a named tuple, an enum member or an object


class Call(NamedTuple):
    method: str
    args: tuple[Any, ...]


class EnumMember(NamedTuple):
    name: str


def plain(value: Any) -> Any:
    """A copy of a value that holds only what `torch.load(weights_only=True)` reads."""
    if isinstance(value, Tensor):
        if value.is_nested:
            return {KIND: "nested tensor", "items": plain(value.unbind())}
        return value.to_dense() if value.is_mkldnn else value.detach().resolve_conj().resolve_neg().clone()
    if isinstance(value, enum.Enum | EnumMember):
        return {KIND: "enum", "name": value.name}
    if value is None or isinstance(value, int | float | complex | str | torch.dtype | torch.device):
        return value
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return {KIND: "named tuple", **dict(zip(value._fields, map(plain, value), strict=True))}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, list):
        return list(map(plain, value))
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, torch.Future):
        return {KIND: "future", "value": plain(value.wait())}
    if isinstance(value, nn.Module | torch.ScriptObject) or not hasattr(value, "__dict__"):
        return {KIND: "opaque object"}
    return {KIND: "object", **plain(dict(sorted(vars(value).items())))}


def tensors(value: Any) -> Iterator[Tensor]:
    if isinstance(value, Tensor):
        yield value
    elif isinstance(value, tuple | list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from tensors(item)


def map_tensors(change: Callable[[Tensor], Any], value: Any) -> Any:
    if isinstance(value, Tensor):
        return change(value)
    if isinstance(value, dict):
        return {key: map_tensors(change, item) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return (tuple if isinstance(value, tuple) else list)(map_tensors(change, item) for item in value)
    return value


def outline(value: Any, *, sizes: bool = False) -> Any:
    """The value with each tensor's dtype and rank, or its sizes, in its place."""
    return map_tensors(lambda tensor: (tensor.dtype, tensor.shape if sizes else tensor.dim()), value)


def is_ordinary(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_nested or tensor.is_meta)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe(value: Any) -> str:
    """A value in a few characters: a tensor by its shape."""
    if isinstance(value, Tensor):
        return "x".join(map(str, value.shape)) or "scalar"
    if isinstance(value, dict):
        return "{" + ", ".join(f"{key!r}: {describe(item)}" for key, item in value.items()) + "}"
    if isinstance(value, tuple | list):
        return ("({})" if isinstance(value, tuple) else "[{}]").format(", ".join(map(describe, value)))
    return repr(value)


def mark_of(value: dict[Any, Any]) -> str | None:
    """A model's own dict may have that key too."""
    return mark if isinstance(mark := value.get(KIND), str) else None


def kind_of(value: Any) -> str:
    if isinstance(value, Tensor):
        layout = "" if value.layout == torch.strided else f" {value.layout}"
        return f"a {describe(value)} {dtype_name(value.dtype)}{layout} tensor"
    if isinstance(value, tuple | list):
        return f"a {type(value).__name__} of {len(value)}"
    name = (mark_of(value) or "dict") if isinstance(value, dict) else type(value).__name__
    return "None" if value is None else f"{'an' if name[0] in 'aeiou' else 'a'} {name}"


def refreshed(call: Call, generator: torch.Generator) -> Call:
    """The call with other values of the same kind: shuffled, and shrunk a little if they are floats."""

    def refresh(tensor: Tensor) -> Tensor:
        if not is_ordinary(tensor) or bool(((tensor == 0) | (tensor == 1)).all()):  # a mask keeps its padding
            return tensor
        values = tensor.flatten()[torch.randperm(tensor.numel(), generator=generator)].view(tensor.shape)
        if tensor.is_floating_point() or tensor.is_complex():
            wide = values if values.element_size() > 1 else values.float()
            values = wide * (1 - torch.rand(tensor.shape, generator=generator) / 4)
        return torch.empty_like(tensor).copy_(values)

    return Call(call.method, map_tensors(refresh, call.args))


def typed_arguments(method: Any, args: tuple[Any, ...]) -> tuple[Any, ...]:
    """Calls are kept in plain tuples, which TorchScript takes for named ones and Python does not."""

    def typed(value: Any, hint: Any) -> Any:
        items = typing.get_args(hint)
        if typing.get_origin(hint) in (typing.Union, types.UnionType):
            return typed(value, items[0])
        if isinstance(value, tuple):
            named = hasattr(hint, "_fields")
            hints = list(typing.get_type_hints(hint).values()) if named else items
            if len(hints) == len(value):
                return hint(*map(typed, value, hints)) if named else tuple(map(typed, value, hints))
        elif isinstance(value, list) and items:
            value[:] = [typed(item, items[0]) for item in value]
        elif isinstance(value, dict) and items:
            value.update({key: typed(item, items[-1]) for key, item in value.items()})
        return value

    if not inspect.ismethod(method) or not any(isinstance(arg, tuple | list | dict) for arg in args):
        return args
    hints = typing.get_type_hints(method)
    names = inspect.signature(method).parameters
    return (*(typed(arg, hints.get(name)) for arg, name in zip(args, names, strict=False)), *args[len(names) :])


def error_line(error: BaseException) -> str:
    """An exception's class and message, without the call stacks that TorchScript puts before them."""
    text = str(error).strip()
    if "Traceback of TorchScript" not in text:
        return f"{type(error).__name__}: {' '.join(text.split())}"
    last = re.search(r"^(?:\w+\.)*(\w+: .*)", text.rpartition("<--- HERE")[2], re.MULTILINE | re.DOTALL)
    return " ".join((last[1] if last else text.splitlines()[-1]).split())

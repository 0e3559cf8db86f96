"""Read TorchScript's pickles into plain records. Nothing is imported, and nothing is called."""

from __future__ import annotations

import pickletools
from dataclasses import dataclass
from typing import Any

from unjit.converter import limits

_VALUES = {"BININT", "BININT1", "BININT2", "LONG1", "BINFLOAT", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"}
_FIXED = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_SHORT_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_TAGS = (
    "torch.jit._pickle.restore_type_tag",
    *(f"torch.jit._pickle.build_{item}list" for item in ("int", "tensor", "double", "bool")),
)


class PickleError(Exception):
    """The bytes are not what TorchScript writes."""


class DepthError(Exception):
    """Containers nest beyond the limit."""


@dataclass(eq=False, slots=True)
class Made:
    """What unpickling would get by calling `maker`. Without `args`, it is that name itself."""

    maker: str  # `torch._utils._rebuild_tensor_v2`, `__torch__.Net`, or `storage`
    args: Any = ...
    state: Any = ...


def unpickled(data: bytes) -> Any:
    try:
        value = _run(data)
    except (ValueError, IndexError, KeyError, TypeError, AttributeError) as error:
        raise PickleError(f"{type(error).__name__}: {error}") from error
    if _extent(value, {}, 0) > 10 * len(data) + limits.RECORDS:
        raise PickleError("it refers to its own parts over and over")
    return value


def _run(data: bytes) -> Any:
    stack: list[Any] = []
    outer: list[list[Any]] = []  # the stacks below each mark
    memo: dict[Any, Any] = {}
    for opcode, argument, _ in pickletools.genops(data):
        name = opcode.name
        if name in ("BINGET", "LONG_BINGET"):
            stack.append(memo[argument])
        elif name in ("BINPUT", "LONG_BINPUT"):
            memo[argument] = stack[-1]
        elif name in _VALUES or name in _FIXED:
            stack.append(_FIXED.get(name, argument))
        elif name == "MARK":
            outer.append(stack)
            stack = []
        elif name in ("TUPLE", "APPENDS", "SETITEMS"):
            items, stack = stack, outer.pop()
            if name == "TUPLE":
                stack.append(tuple(items))
            elif name == "APPENDS":
                list.extend(stack[-1], items)
            elif any(type(key) is tuple for key in items[::2]):  # hashing a deep one would crash Python
                raise ValueError("a tuple is the key of a dict")
            else:
                dict.update(stack[-1], zip(items[::2], items[1::2], strict=True))
        elif name in _SHORT_TUPLES:
            stack.append(tuple([stack.pop() for _ in range(_SHORT_TUPLES[name])][::-1]))
        elif name in ("EMPTY_LIST", "EMPTY_DICT"):
            stack.append([] if name == "EMPTY_LIST" else {})
        elif name == "GLOBAL":
            stack.append(Made(str(argument).replace(" ", ".")))
        elif name in ("REDUCE", "NEWOBJ"):
            args, maker = stack.pop(), stack.pop().maker
            stack.append(args[0] if maker in _TAGS else Made(maker, args))
        elif name == "BUILD":
            state = stack.pop()
            stack[-1].state = state
        elif name == "BINPERSID":
            stack.append(Made("storage", stack.pop()))
        elif name not in ("PROTO", "STOP"):
            raise ValueError(f"TorchScript does not write {name}")
    (value,) = stack
    return value


def parts_of(value: Any) -> Any:
    if type(value) is Made:
        return value.args, value.state
    return (*value, *value.values()) if type(value) is dict else value if type(value) in (list, tuple) else ()


def _extent(value: Any, known: dict[int, int], depth: int) -> int:
    """How many values a walk through it meets. One that holds itself is too deep."""
    if not (parts := parts_of(value)):
        return 1
    if id(value) not in known:
        if depth > 2 * limits.NESTING:  # a module is a record and a dict
            raise DepthError
        known[id(value)] = 1 + sum([_extent(part, known, depth + 1) for part in parts])
    return known[id(value)]

"""Find where a model computes with text that Python would write differently.

TorchScript prints `1.0` as `1.`, a dtype as its number and `["a"]` as `[a]`, and its code for that
cannot be called from Python. In a message that does no harm. Anywhere else it is refused.
"""

from __future__ import annotations

from collections.abc import Iterator

from unjit.passes.ir import Arg, Block, Method, Op, Program, Value, is_literal, leaves
from unjit.passes.ir.traits import base_of
from unjit.passes.ir.types import BOOL, INT, Type

_FORMATTERS = ("aten::str", "aten::format", "aten::percentFormat")
_TESTS = ("aten::gt.int", "aten::eq.int", "aten::ne.int")
_ANNOUNCERS = ("prim::RaiseException", "prim::Print", "aten::warn")


def unlike_python(program: Program) -> Iterator[tuple[str, Method]]:
    """The obstacles, each with its method."""
    for method in program.methods():
        for op in method.walk(*_FORMATTERS, "aten::hash.generic"):
            if op.kind not in _FORMATTERS:
                yield "hash()", method
            elif (culprit := _culprit(op)) and not _is_message(op.result, set()):
                yield f"{culprit} ({op.kind})", method


def _culprit(op: Op) -> str | None:
    if op.kind != "aten::str" and not isinstance(op.args["self"], str):
        return "a format that is chosen at run time"
    is_alike = all(_prints_alike(arg, op) for arg in leaves(tuple(op.args.values())))
    return None if is_alike else "text made from a value other than an integer, a bool or a string"


def _prints_alike(arg: Arg, op: Op) -> bool:
    if is_literal(arg):
        return isinstance(arg, (int, str, type(None)))
    if isinstance(arg, Value) and arg.comes_from("prim::layout"):
        return False
    is_spread = op.kind == "aten::percentFormat" and arg.type.name == "tuple"
    return all(map(_is_plain, arg.type.items if is_spread else [arg.type]))


def _is_plain(type: Type) -> bool:
    if type.name == "Optional":
        return _is_plain(type.items[0])
    return (
        type.items in ((INT,), (BOOL,))
        if type.name == "list"
        else type.name in ("int", "bool", "str", "None", "Device")
    )


def _is_message(text: Value, seen: set[Value]) -> bool:
    """Whether the text only ever ends up in an exception, a warning or a print, or is tested for being empty."""
    if text in seen:
        return True
    seen.add(text)
    for user in text.users:
        successors = _successors(text, user)
        if successors is None or not all(_is_message(value, seen) for value in successors):
            return False
    return True


def _successors(text: Value, user: Op | Block) -> list[Value] | None:
    """The values that the text flows into. None if the user does something else with it."""
    if isinstance(user, Block):
        if not isinstance(user.owner, Op):
            return None
        return [value for value in (*user.owner.results, *user.params) if value.type == text.type]
    if isinstance(user.callee, Method):
        return [param for param, arg in zip(user.callee.body.params, user.args.values(), strict=True) if arg is text]
    if user.kind in ("aten::add.str", "aten::join", *_FORMATTERS):
        return user.results
    if user.kind == "prim::Loop":
        return _successors(text, user.blocks[0])
    if user.kind == "aten::append.t":  # complaints that are gathered, and then joined
        items = user.args["self"]
        return [items] if isinstance(items, Value) and items.comes_from("prim::ListConstruct") else None
    return [] if base_of(user.kind) in _ANNOUNCERS or _tests_emptiness(user) else None


def _tests_emptiness(op: Op) -> bool:
    if op.kind in ("aten::len.str", "aten::len.t"):
        return all(
            isinstance(test, Op) and (test.kind == "aten::Bool.int" or (test.kind in _TESTS and test.args["b"] == 0))
            for test in op.result.users
        )
    return op.kind in ("aten::eq.str", "aten::ne.str") and "" in op.args.values()

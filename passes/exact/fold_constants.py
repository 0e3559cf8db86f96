"""Precompute numbers and lists of numbers that never change, and resolve the branches that depend on them.

    before:  n = 2 * 8;  a, b = [n, x.size(0)];  y = x + a if n > 4 else x
    after:   y = x + 16

An op that raises stays, so that it still raises.
"""

from unjit.passes.analysis import interpreter
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Attribute, Method, Op, Value, is_literal, leaves, traits

_NUMBERS = ("int", "float", "bool", "number")


def fold_constants(method: Method, context: Context) -> int:
    folded = 0
    for op in list(method.walk()):  # a snapshot, so that ops moved out of a branch are still visited
        if op.block is None:
            continue
        if op.kind == "prim::If" and isinstance(op.args["condition"], bool):
            folded += _take_branch(op)
        elif op.kind == "prim::Unpack" and (items := _items_of(op.args["self"], context)) is not None:
            if len(items) == len(op.results) and not any(type(item) is tuple for item in items):
                op.replace_with(*items)
                folded += 1
        elif op.kind == "prim::ListConstruct" and op.args["items"] and is_literal(op.args["items"]):
            folded += _is_number_list(op.result) and context.replace_with_literal(op, op.args["items"])
        elif _is_computable(op, context) and (result := _compute(op)) is not None:
            folded += context.replace_with_literal(op, result)
    return folded


def _take_branch(branch: Op) -> bool:
    block = branch.blocks[0 if branch.args["condition"] else 1]
    if any(block.walk("prim::RaiseException", "prim::Uninitialized")):
        return False  # the code after the branch may read values that this side never defines
    for op in block.ops:
        op.detach().insert_before(branch)
    branch.replace_with(*block.results)
    return True


def _items_of(container: Arg, context: Context) -> tuple[Arg, ...] | None:
    if type(container) is tuple:
        return container
    if isinstance(container, Value) and container.op:
        if container.comes_from("prim::TupleConstruct"):
            return container.op.args["items"]
        if container.comes_from("prim::ListConstruct") and not context.effects.is_written(container):
            return container.op.args["items"]
    return None


def _is_number_list(value: Value) -> bool:
    return value.type.name == "list" and value.type.items[0].name in _NUMBERS


def _is_computable(op: Op, context: Context) -> bool:
    if len(op.results) != 1 or not (op.result.type.name in _NUMBERS or _is_number_list(op.result)):
        return False
    if not op.args or not traits.is_trusted(op.kind) or "autocast" in op.kind:
        return False
    asks_a_constant = traits.is_size_query(op.kind) or op.kind in ("aten::Int.Tensor", "aten::item")
    for leaf in leaves(tuple(op.args.values())):
        if isinstance(leaf, Attribute):
            if not asks_a_constant or leaf.role != "constant" or context.effects.is_written(leaf):
                return False
        elif leaf is not None and not isinstance(leaf, (int, float, str)):
            return False
    return not context.effects.has_effect(op)


def _compute(op: Op) -> Arg:
    def real(arg: Arg) -> Arg:
        return [real(item) for item in arg] if type(arg) is tuple else arg.value if isinstance(arg, Attribute) else arg

    try:
        result = interpreter.call_kernel(op.kind, {name: real(arg) for name, arg in op.args.items()})
    except (interpreter.CannotRunError, RuntimeError, ArithmeticError, LookupError, TypeError, ValueError):
        return None
    return tuple(result) if isinstance(result, (list, tuple)) else result

"""Where Python treats floats unlike TorchScript: in arguments, in factors, and in lists that hold a NaN."""

from __future__ import annotations

import math
from functools import partial

import torch

from unjit.passes.analysis.forms.network import FLOATING
from unjit.passes.analysis.magnitudes import name_of
from unjit.passes.context import Context
from unjit.passes.ir import Arg, Attribute, Block, Method, Op, Value, builtins, is_literal, leaves, map_leaves, traits
from unjit.passes.ir.schemas import arguments_of, make_op
from unjit.passes.ir.types import FLOAT, Type

CONVERT = "python::convert"  # an op that converts each number in its argument to the declared float or complex

_SHORT = (torch.float16, torch.bfloat16)
_GIVE_THE_SAME = ("div", "Int", "sqrt", "exp", "log", "floor", "ceil", "len")
_PASS_IT_ON = ("add", "sub", "mul", "pow", "neg", "abs", "min", "max")
_TAKE_ANY_NUMBER = traits.names("add sub rsub mul div add_ sub_ mul_ div_ eq ne lt le gt ge clamp masked_fill")


def holds_floats(type: Type) -> bool:
    """Whether TorchScript converts ints in an argument of this type to floats. It does not inside a union."""
    if type.name == "Union" or (type.definition and type.definition.kind != "namedtuple"):
        return False
    items = type.definition.fields.values() if type.definition else type.items
    return type.name in ("float", "complex") or any(map(holds_floats, items))


def find_float_arguments(method: Method, context: Context) -> int:
    """Mark the float parameters where Python would behave differently on an int, which TorchScript converts."""
    if method.owner is context.program.root:
        method.converted = [param for param in method.body.params if _shows(param, context, set())]
    return 0


def convert_float_arguments(method: Method, context: Context) -> int:
    for param in reversed(method.converted):
        convert = Op(CONVERT, {"value": None}, [param.type])
        param.replace_with(convert.result)
        convert.set("value", param)
        method.body.link(convert, None, method.body.first)
    return len(method.converted)


def _shows(value: Value, context: Context, seen: set[Value]) -> bool:
    if value in seen or not holds_floats(value.type):
        return False
    seen.add(value)
    for user in value.users:
        following = _following(user, value, context)
        if following is None or any(_shows(each, context, seen) for each in following):
            return True
    return False


def _following(user: Op | Block, value: Value, context: Context) -> list[Value] | None:
    """The values that the user may turn into ints if `value` is an int. None if its behaviour could differ."""
    if not isinstance(user, Op) or "complex" in str(value.type):
        return None
    if isinstance(user.callee, Method):
        pairs = zip(user.callee.keywords, user.callee.body.params, strict=True)
        return [param for name, param in pairs if value in leaves(user.args.get(name))]
    if traits.is_dispatched(user.kind):
        formals = [formal for formal in arguments_of(user.kind) if value in leaves(user.args[formal.name])]
        if all("float" in str(formal.type) for formal in formals):
            return []
        is_blind = (
            traits.base_of(user.kind) in _TAKE_ANY_NUMBER and context.shapes.dtypes(user.args["self"]) <= FLOATING
        )
        return [] if is_blind else None
    if user.kind == "prim::Unpack":
        return user.results
    if not builtins.is_builtin(user.kind) or traits.written_arguments(user.kind) or len(user.results) != 1:
        return None
    if name_of(user) in _GIVE_THE_SAME or user.result.type.name == "bool":
        return []
    if name_of(user) in ("add", "sub", "mul") and any(isinstance(arg, float) for arg in user.args.values()):
        return []
    is_passed_on = (name_of(user) in _PASS_IT_ON and user.result.type.name == "float") or builtins.only_moves_items(
        user.kind
    )
    return user.results if is_passed_on else None


def round_factors(method: Method, context: Context) -> int:
    """In a script, `x *= 0.1` first rounds the number to the dtype of `x`. Python does not, if that has 16 bits."""
    count = 0
    for op in method.walk("aten::mul_.Scalar"):
        tensor, factor = op.args.values()
        known = factor.value if isinstance(factor, Attribute) else factor
        is_float = isinstance(known, float) or (isinstance(known, Value) and known.type == FLOAT)
        if not is_float or (
            isinstance(known, float) and all(torch.tensor(known, dtype=d).item() == known for d in _SHORT)
        ):
            continue
        if not context.shapes.dtypes(tensor).isdisjoint(_SHORT):
            rounded = make_op("aten::new_full", tensor, (), factor).insert_before(op).result
            op.become("aten::mul_.Tensor", {"self": tensor, "other": rounded})
            count += 1
    return count


def refuse_nan(method: Method, context: Context) -> int:
    """Add a NaN check before dict keys, and before sorts that cannot be emitted as a call of `torch.ops`."""
    count = 0
    for op in method.walk():
        subject = next(iter(op.args.values()), None)
        type = op.result.type if op.kind == "prim::DictConstruct" else getattr(subject, "type", None)
        if type is None or not type.items or not _may_be_nan(type.items[0], is_key=type.name == "dict"):
            continue
        if type.name == "dict" and (op.kind == "prim::DictConstruct" or builtins.is_builtin(op.kind)):
            names = [name for name in ("keys", "key", "idx") if name in op.args]
        elif op.kind in ("aten::sort.float", "aten::sorted.float") and op.args.get("reverse", False) is False:
            continue
        else:
            names = list(op.args)[:1] if traits.base_of(op.kind) in ("aten::sort", "aten::sorted") else []
        for name in names:
            op.set(name, map_leaves(op.args[name], partial(_checked, reader=op, context=context)))
        count += len(names)
    return count


def _may_be_nan(type: Type, *, is_key: bool = False) -> bool:
    """Whether a value of this type can hold a NaN. A tensor used as a key cannot, since it is compared by identity."""
    return type.name == "float" or (type.name == "Tensor" and not is_key) or any(map(_may_be_nan, type.items))


def _checked(arg: Arg, reader: Op, context: Context) -> Arg:
    if is_literal(arg) and not (isinstance(arg, float) and math.isnan(arg)):
        return arg
    return (
        context.call_of_helper("without_nan", {"value": arg}, getattr(arg, "type", FLOAT)).insert_before(reader).result
    )

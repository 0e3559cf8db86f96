"""Python for TorchScript's own operations on numbers, strings, lists and dicts.

The two look alike and are not: TorchScript's strings are bytes, its `1.0 // 0.1` is 10, and it
takes the root of `x.item()` in single precision. An operation has a row here only where Python
gives the same result. The others go through `torch.ops`, to TorchScript's own code.

Rows are found by overload, or else by the op's name. Arguments stand by position, and `...` stands
for the further ones, up to the last that differs from its default.
"""

from __future__ import annotations

import math

from unjit.converter.emitter.spelling.table import OPERATORS, Row, table
from unjit.passes.ir import Arg, Attribute, Value, leaves
from unjit.passes.ir.traits import is_size_query

_REAL = ("int", "float")
_MIXED = ("int_float", "float_int")
_ONE_REAL = (
    "acos", "acosh", "asin", "asinh", "atan", "atanh", "ceil", "cos", "cosh", "degrees", "erf", "erfc", "exp", "expm1",
    "fabs", "floor", "log", "log10", "log1p", "radians", "sin", "sinh", "sqrt", "tan", "tanh",
)  # fmt: skip
_METHODS = (
    "append", "clear", "copy", "extend", "get", "insert", "join", "partition", "pop", "remove", "reverse", "rpartition",
    "setdefault", "update",
)  # fmt: skip
_ITEMS = ("int", "bool", "str")


def _is_never_negative(arg: Arg) -> bool:
    if isinstance(arg, Value):
        kind = arg.op.kind if arg.op else ""
        keeps_sign = kind in ("aten::Float.int", "aten::floordiv.int", "aten::div.int", "aten::mul.int")
        return is_size_query(kind) or bool(arg.op and keeps_sign and all(map(_is_never_negative, arg.op.args.values())))
    number = arg.value if isinstance(arg, Attribute) else arg
    return isinstance(number, (int, float)) and number >= 0


def _is_whole(arg: Arg) -> bool:
    return isinstance(arg, float) and arg.is_integer()


def _is_never_nan(arg: Arg) -> bool:
    return all(isinstance(number, float) and not math.isnan(number) for number in leaves(arg))


def _is_ascii(arg: Arg) -> bool:
    return isinstance(arg, str) and arg.isascii()


_NUMBER_ROWS: list[Row] = [
    *((op, f"_0 {sign} _1") for op, sign in OPERATORS.items() if op != "remainder"),
    ("remainder.int", "_0 % _1"),
    ("floordiv.int", "_0 // _1"),
    ("divmod.int", "divmod(_0, _1)"),
    ("neg", "-_0"),
    ("__not__", "not _0"),
    ("__is__", "_0 is _1"),
    ("__isnot__", "_0 is not _1"),
    # A power is always a float. Python's is an int for two ints, and complex for a negative base.
    ("pow.int", "float(_0) ** _1"),
    ("pow.float_int", "_0 ** _1"),
    *((f"pow.{overload}", "_0 ** _1", {"_0": _is_never_negative}) for overload in ("float", "int_float")),
    *((f"pow.{overload}", "_0 ** _1", {"_1": _is_whole}) for overload in ("float", "int_float")),
    *((f"pow.{overload}", "math.pow(_0, _1)") for overload in ("float", "int_float")),
    ("round.int", "float(_0)"),
    ("round.float", "round(_0, 0)"),
    *((f"{name}.{overload}", f"math.{name}(_0)") for name in _ONE_REAL for overload in _REAL),
    *(
        (f"{name}.{overload}", f"math.{name}(_0, _1)")
        for name in ("atan2", "copysign", "fmod")
        for overload in (*_REAL, *_MIXED)
    ),
    *((f"log.{overload}", "math.log(_0, _1)") for overload in ("int_int", "float_float", *_MIXED)),
    *((f"{name}.float", f"math.{name}(_0)") for name in ("isfinite", "isinf", "isnan")),
    *((name, f"math.{name}(_0, ...)") for name in ("factorial", "frexp", "gcd", "ldexp", "modf")),
    *((name, f"{name.lower()}(_0, ...)") for name in ("Int", "Float", "Bool", "Complex", "bin", "hex", "oct")),
    ("__range_length", "len(range(_0, _1, _2))"),
    ("__derive_index", "_1 + _0 * _2"),
]  # fmt: skip

_STRING_ROWS: list[Row] = [
    ("len.str", "len(_0.encode())"),
    ("split.str", "_0.split(...)"),
    ("replace", "_0.replace(...)"),
    *((name, f"_0.{name}(_1)") for name in ("startswith", "endswith")),
    *((name, f"_0.{name}(_1)", {"_1": _is_ascii}) for name in ("strip", "lstrip", "rstrip")),
    *((name, f"_0.encode().{name}().decode()") for name in ("lower", "upper")),
    # The reader refuses these three where their text would differ.
    ("str", "str(_0)"),
    ("percentFormat", "_0 % (*_1,)"),
    ("format", "_0.format(*_1)"),
]

_CONTAINER_ROWS: list[Row] = [
    *((name, f"_0.{name}(...)") for name in _METHODS),
    *((name, f"list(_0.{name}())") for name in ("keys", "values", "items")),
    *((name, f"{name}(...)") for name in ("all", "any", "len", "sorted")),
    *((f"sum.{item}", "sum(_0)") for item in ("int", "bool")),
    *((f"count.{item}", "_0.count(_1)") for item in _ITEMS),
    *((f"index.list_{item}", "_0.index(_1)") for item in _ITEMS),
    # Python finds a NaN by its identity, and sorts around it in another way.
    *(("__contains__.float_list", "_1 in _0", {name: _is_never_nan}) for name in ("_0", "_1")),
    *(
        (f"{name}.float_list", f"_0 {OPERATORS[name]} _1", {side: _is_never_nan})
        for name in ("eq", "ne")
        for side in ("_0", "_1")
    ),
    *((f"eq.{item}_list", f"_0 is _1 or torch.ops.aten.eq.{item}_list(_0, _1)") for item in ("float", "Tensor")),
    *((f"ne.{item}_list", f"_0 is not _1 and torch.ops.aten.ne.{item}_list(_0, _1)") for item in ("float", "Tensor")),
    ("count.float", "_0.count(_1)", {"_1": _is_never_nan}),
    ("index.list_float", "_0.index(_1)", {"_1": _is_never_nan}),
    ("remove.float", "_0.remove(_1)", {"_1": _is_never_nan}),
    *((f"remove.{item}", f"del _0[torch.ops.aten.index.list_{item}(_0, _1)]") for item in ("float", "Tensor")),
    ("sort.float", "_0[:] = torch.ops.aten.sorted.float(_0)", {"_1": False}),
    ("sort.float", "_0.sort(reverse=_1)"),
    ("dict", "{}"),
    ("dict", "dict(_0)"),
    ("list.t", "list(_0)"),
    ("Size", "list(_0)"),
    ("__contains__", "_1 in _0"),
    ("__getitem__", "_0[_1]"),
    ("select.t", "_0[_1]"),
    ("slice.t", "_0[_1:_2:_3]"),
    ("_set_item", "_0[_1] = _2"),
    ("Delete", "del _0[_1]"),
    ("add_.t", "_0.extend(_1)"),
    ("mul_.t", "_0[:] = _0 * _1"),
    ("sort", "_0.sort(reverse=_1)"),
    ("popitem", "next((_, _0.pop(_)) for _ in _0)"),  # the first item, where Python takes the last
    ("_unwrap_optional", "_0"),
]

_TORCH_ROWS: list[Row] = [
    ("device", "torch.device(_0, ...)"),
    ("warn", "warnings.warn(_0, stacklevel=2)", {"_1": lambda _: True}),
    ("is_grad_enabled", "torch.is_grad_enabled()"),
    ("set_grad_enabled", "torch.set_grad_enabled(_0)"),
    ("is_autocast_enabled", "torch.is_autocast_enabled()"),
    ("is_autocast_cpu_enabled", 'torch.is_autocast_enabled("cpu")'),
    ("manual_seed", "torch.manual_seed(_0)"),
    *((name, "list(torch.broadcast_shapes(_0, _1))") for name in ("broadcast_shapes", "_infer_size")),
]

_PRIM_ROWS: list[Row] = [
    *((f"abs.{overload}", "abs(_0)") for overload in (*_REAL, "complex", "Scalar")),
    *(
        row
        for name in ("max", "min")
        for row in [
            *((f"{name}.{overload}", f"{name}(...)") for overload in ("int", "self_int", "self_float", "self_bool")),
            (f"{name}.float", f"{name}(_1, _0)"),  # with a NaN, TorchScript gives the second and Python the first
            *((f"{name}.{overload}", f"float({name}(_1, _0))") for overload in _MIXED),
        ]
    ),
    ("id", "id(_0)"),
    ("TupleIndex", "_0[_1]"),
    ("EnumName", "_0.name"),
    ("EnumValue", "_0.value"),
    ("Print", "print(*_0)"),
    ("type", "_0.type"),
    ("index", "_0.index"),
]

BUILTINS = table("aten", [*_NUMBER_ROWS, *_STRING_ROWS, *_CONTAINER_ROWS, *_TORCH_ROWS]) | table("prim", _PRIM_ROWS)
# The overloads for which the row of their name is wrong.
BUILTINS |= {
    f"aten::{kind}": []
    for kind in (
        "__getitem__.str",
        "div.complex",
        "sorted.float",
        *(
            f"mul.{overload}"
            for overload in ("complex", "int_complex", "complex_int", "float_complex", "complex_float")
        ),
    )
}

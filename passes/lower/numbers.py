"""TorchScript's built-ins on numbers, where those depend on free sizes. Each gets its arguments by position."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from unjit.passes.ir.guards import pinned
from unjit.passes.ir.sizes import (
    COMPARISONS,
    apply,
    kind_of,
    product_of,
)

READS = {"Int": "int", "IntImplicit": "int", "Float": "float", "FloatImplicit": "float", "Bool": "bool"}
READS |= {"is_nonzero": "bool", "item": "", "ScalarImplicit": "", "_local_scalar_dense": ""}  # the number in a tensor


def _size(shape: Sequence[Any], dim: int | None = None) -> Any:
    return list(shape) if dim is None else shape[dim]


SIZE_QUERIES: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(("size", "shape", "sym_size"), _size),
    "len": lambda shape: shape[0],
    "numel": product_of,
}


def _each(op: str, *args: Any) -> Any:
    """Reduce two numbers, or a list of numbers, with the op."""
    return functools.reduce(partial(apply, op), args[0] if len(args) == 1 else args)


def _compare(op: str, first: Any, second: Any) -> Any:
    if not isinstance(first, list):
        return apply(op, first, second)
    same = len(first) == len(second) and _each("and", [True, *map(partial(apply, "eq"), first, second)])
    return same if op == "eq" else apply("not", same)


def _of_integers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *args: function(*args) if all(kind_of(x) is int for x in args) else NotImplemented


def _of_truths(op: str, *args: Any) -> Any:
    return apply(op, *args) if all(kind_of(x) is bool for x in args) else NotImplemented


BUILTINS: dict[str, Callable[..., Any]] = {
    **{op: partial(apply, op) for op in ("add", "sub", "mul", "neg", "abs", "floor", "ceil")},
    **{op: partial(apply, op) for op in ("sqrt", "exp", "sin", "cos", "tanh")},
    **{name: partial(apply, op) for name, op in READS.items() if op},
    **{op: partial(_compare, op) for op in COMPARISONS},
    **{op: partial(_each, op) for op in ("min", "max")},
    **{f"__{op}__": partial(_of_truths, op) for op in ("and", "or", "not")},
    "sum": lambda items: _each("add", items),
    "log": lambda x, base=None: apply("log", x) if base is None else NotImplemented,
    "div": partial(apply, "truediv"),
    "pow": lambda base, exponent: apply("pow", apply("float", base), exponent),
    "round": lambda x: apply("float", apply("round", x)),
    "floordiv": _of_integers(partial(apply, "floordiv")),
    "remainder": _of_integers(partial(apply, "mod")),
    "__lshift__": _of_integers(lambda x, bits: x * 2 ** pinned(bits)),
    "__rshift__": _of_integers(lambda x, bits: x // 2 ** pinned(bits)),
    "__range_length": lambda start, stop, step: apply("max", -((start - stop) // step), 0),
    "__derive_index": lambda index, start, step: start + index * step,
    "Size": list,
}

"""Ops that make a tensor out of sizes and numbers. They are lowered only where one of those is free."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from unjit.passes.analysis import shape_rules
from unjit.passes.analysis.forms import dtypes, ranks
from unjit.passes.ir.guards import require
from unjit.passes.ir.sizes import Dim, apply, kind_of, most
from unjit.passes.ops.record import (
    OP,
    Record,
    Result,
    Trait,
    each,
)
from unjit.passes.small import make
from unjit.passes.small.graph import Node


def _filled(out: Result, shape: Sequence[Dim], value: Any) -> Node:
    for size in shape:
        require("ge", size, 0)
    return make.full(shape, value, out.dtype)


def _fill(value: float | None) -> dict[str, Callable[..., Node]]:
    """Three lowering rules, for the forms `zeros`, `zeros_like` and `new_zeros` of an op."""

    def rule(out: Result, shape: Any, *rest: Any) -> Node:
        return _filled(out, shape.shape if isinstance(shape, Node) else shape, rest[0] if value is None else value)

    return {"{}": rule, "{}_like": rule, "new_{}": lambda out, _, *rest: rule(out, *rest)}


def _arange(out: Result, *args: Any) -> Node:
    numbers = args[:-4]  # the last four are dtype, layout, device and pin_memory
    start, end, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if all(kind_of(number) is int for number in numbers):
        count = -((start - end) // step)
    else:
        count = apply("ceil", apply("truediv", apply("sub", end, start), step))
    require("ge", count, 0)
    steps = make.cast(make.arange(count), out.dtype if out.dtype.is_floating_point else torch.int64)
    steps = steps if step == 1 else make.mul(steps, step)
    return steps if start == 0 else make.add(steps, start)


def _linspace(out: Result, start: Any, end: Any, count: Dim, *_: Any) -> Any:
    if not out.dtype.is_floating_point:
        return NotImplemented
    shares = make.div(make.cast(make.arange(count), out.dtype), most(count - 1, 1))
    first, last = (make.cast(x, out.dtype) for x in (start, end))
    return make.add(make.mul(make.sub(1, shares), first), make.mul(shares, last))


def _eye(out: Result, rows: Dim, *rest: Any) -> Node:
    columns = rest[0] if len(rest) > 4 else rows
    return make.binary("eq", make.reshape(make.arange(rows), (rows, 1)), make.arange(columns))


def _random(kind: str, out: Result, shape: Any, *_: Any) -> Node:
    zeros = make.full(shape.shape if isinstance(shape, Node) else shape, 0, torch.float32)
    return make.like("random numbers", zeros, zeros.shape, kind=kind)


def _bernoulli(out: Result, x: Node, *rest: Any) -> Node:
    return make.binary("lt", _random("uniform", out, x), rest[0] if len(rest) > 1 else x)


_FILLS = {"zeros": 0, "ones": 1, "empty": 0, "full": None}
_NEW = OP(rank=ranks.sized, dtype=partial(dtypes.always, torch.float32))
_LIKE = OP(Trait.READS_ONLY_SIZES, rank=ranks.same, dtype=dtypes.kept)
_SCALAR = OP(rank=partial(ranks.exactly, 0), dtype=dtypes.unknown)
_KINDS = {
    "{}": _NEW(sizes=shape_rules.given),
    "{}_like": _LIKE,
    "new_{}": _LIKE(rank=ranks.sized),
}


def _filling(name: str, kind: str) -> Record:
    record = _KINDS[kind](lower=_fill(_FILLS[name])[kind])
    if name != "empty":
        record = record(Trait.CONTIGUOUS if kind == "{}" else Trait.TAKES_INTEGERS_AS_DATA)
    return record(dtype=dtypes.unknown) if (name, kind) == ("full", "{}") else record


RECORDS = {
    **{kind.format(name): _filling(name, kind) for name in _FILLS for kind in _KINDS},
    **each("empty_strided empty_permuted", OP(lower=_fill(0)["{}"])),
    "new_empty_strided": OP(Trait.READS_ONLY_SIZES, lower=_fill(0)["new_{}"]),
    "fill": OP(lower=lambda out, x, value: _filled(out, x.shape, value)),
    "zero": OP(lower=_fill(0)["{}"]),
    "arange": OP(Trait.CONTIGUOUS, rank=partial(ranks.exactly, 1), dtype=dtypes.arange, lower=_arange),
    "linspace": OP(rank=partial(ranks.exactly, 1), dtype=dtypes.unknown, lower=_linspace),
    "eye": _NEW(rank=partial(ranks.exactly, 2), lower=_eye),
    "scalar_tensor": _SCALAR(lower=lambda out, value, *_: make.cast(value, out.dtype)),
    **each("tensor.int tensor.float tensor.bool", _SCALAR),
    **each("tensor as_tensor", OP(dtype=dtypes.unknown)),
    "prim::NumToTensor": _SCALAR(dtype=dtypes.wrapped),
    "_shape_as_tensor": OP(
        Trait.READS_ONLY_SIZES,
        rank=partial(ranks.exactly, 1),
        lower=lambda out, x: make.concat([make.full([1], size, torch.int64) for size in x.shape], 0),
    ),
    "rand": _NEW(lower=partial(_random, "uniform")),
    "randn": _NEW(lower=partial(_random, "normal")),
    "rand_like": _LIKE(lower=partial(_random, "uniform")),
    "randn_like": _LIKE(lower=partial(_random, "normal")),
    "bernoulli": OP(lower=_bernoulli),
    "randperm": OP(rank=partial(ranks.exactly, 1)),
}

"""LiteRT's GPU accelerator holds the last axis in groups of four, and also computes the lanes that fill a group.

A sum over that axis multiplies those lanes by 0. If a division or a logarithm has made them infinite, it gives NaN.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import torch

from unjit.converter.targets.litert.merges import times_one
from unjit.converter.targets.litert.operands import Operand, Operator
from unjit.passes.ir.sizes import Dim, is_free
from unjit.passes.small.make import fixed

_LANES = 4
_UNBOUNDED = ("DIV", "LOG", "POW", "SQRT", "EXP")
_SUMS = {"SUM", "MEAN", "REDUCE_PROD", "CUMSUM", "SOFTMAX"}
_SUMS |= {"FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D", "TRANSPOSE_CONV"}


def with_finite_lanes(operators: Sequence[Operator]) -> list[Operator]:
    """Copy an operand whose spare lanes may not be finite, before it is summed. A copy fills them anew."""
    spoiled: set[Operand] = set()
    result: list[Operator] = []
    for operator in operators:
        if operator.kind in _SUMS:
            operator = operator._replace(inputs=[_copy(x, result) if x in spoiled else x for x in operator.inputs])
        result.append(operator)
        if _has_spare_lanes(operator.output) and _spoils(operator, spoiled):
            spoiled.add(operator.output)
    return result


def _channels(x: Operand) -> Dim:
    """The only axis of a vector is its batch."""
    return x.shape[-1] if len(x.shape) > 1 else 1


def _has_spare_lanes(x: Operand) -> bool:
    """Free sizes and more than four axes keep an operator on the CPU."""
    if x.dtype != torch.float32 or is_free(x.shape) or len(x.shape) > 4:
        return False
    return len(x.shape) < 2 or x.shape[-1] % _LANES != 0


def _spoils(operator: Operator, spoiled: set[Operand]) -> bool:
    first, last = operator.inputs[0], operator.inputs[-1]
    if operator.kind == "RESHAPE":
        return first in spoiled and _channels(first) == _channels(operator.output)
    is_scaling = operator.kind == "DIV" and last.data is not None and last.data.numel() == 1
    if operator.kind in _UNBOUNDED and not is_scaling:
        return True
    numbers = (x.data for x in operator.inputs if x.data is not None and operator.kind not in _SUMS)
    return not spoiled.isdisjoint(operator.inputs) or not all(data.isfinite().all() for data in numbers)


def _copy(x: Operand, operators: list[Operator]) -> Operand:
    """It goes through a shape with another last axis. The accelerator would drop reshapes that cancel."""

    def add(kind: str, given: Operand, shape: Sequence[int], *rows: Sequence[int]) -> Operand:
        more = [Operand((len(row),), torch.int32, torch.tensor(row, dtype=torch.int32)) for row in rows]
        operators.append(Operator(kind, [given, *more], Operand(tuple(shape), x.dtype), None))
        return operators[-1].output

    shape = fixed(x.shape)
    count = math.prod(shape)
    if count == 1:
        row = add("TILE", add("RESHAPE", x, (1, 1), (1, 1)), (1, _LANES), (1, _LANES))
        return add("RESHAPE", add("SLICE", row, (1, 1), (0, 0), (1, 1)), shape, shape)
    last = next((size for size in (*reversed(shape), 1) if size != _channels(x)), count)
    other = (count // last, last) if len(shape) < 3 or last != shape[-2] else (*shape[:-2], shape[-1], last)
    operators.append(times_one(add("RESHAPE", x, other, other)))
    return add("RESHAPE", operators[-1].output, shape, shape)

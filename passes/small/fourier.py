"""A Fourier transform as products with matrices, which every runtime is fast at."""

from __future__ import annotations

import math
from dataclasses import replace

import torch
from torch import Tensor

from unjit.passes.ir.guards import require
from unjit.passes.ir.limit import Limit
from unjit.passes.ir.sizes import Dim, is_free
from unjit.passes.small import make
from unjit.passes.small.graph import Node

_SHORT = 64  # transforms up to this length are not worth splitting
_LONGEST = 2048  # the longest transform done with one matrix, which then takes 64 MB


def turns(rows: int, columns: int, length: int) -> Tensor:
    """exp(-2πi·row·column/length), in complex128."""
    steps = torch.outer(torch.arange(rows), torch.arange(columns)) % length
    return torch.polar(torch.ones((), dtype=torch.float64), steps.double() * (-2 * math.pi / length))


def by_matrices(node: Node, x: Node) -> Node:
    """The operand's last axis has the real and the imaginary part."""
    axis, length = node["axis"], x.shape[node["axis"]]
    rows = make.move(x, axis, x.rank - 2)
    flat = make.reshape(rows, (-1, length, 2))
    if is_free(length):
        result = make.matmul(make.reshape(flat, (-1, 2 * length)), _computed_matrix(length))
    elif (first := _factor_of(int(length))) > 1:
        result = _split(node, flat, first, int(length) // first)
    elif int(length) > _LONGEST:
        raise Limit(f"a prime length over {_LONGEST:,}")
    else:
        basis = turns(*[int(length)] * 3)
        matrix = torch.view_as_real(torch.stack([basis, basis * 1j], 1)).reshape(2 * int(length), -1)
        result = make.linear(make.reshape(flat, (-1, 2 * length)), matrix.T.to(x.dtype))
    return make.move(make.reshape(result, rows.shape), x.rank - 2, axis)


def _factor_of(length: int) -> int:
    return max(each for each in range(1, math.isqrt(length) + 1) if length % each == 0) if length > _SHORT else 1


def _split(node: Node, x: Node, first: int, second: int) -> Node:
    """One Cooley-Tukey step: reshape to a table, transform its columns, apply twiddle factors, transform its rows."""
    table = make.reshape(x, (x.shape[0], first, second, 2))
    columns = replace(node, inputs=(table,), shape=table.shape, attrs={"axis": 1})
    factors = turns(first, second, first * second)
    real, imaginary = (
        make.mul(make.part(columns, 3, at, 1), torch.view_as_real(factors * 1j**at).to(x.dtype)) for at in (0, 1)
    )
    rows = replace(node, inputs=(make.add(real, imaginary),), shape=table.shape, attrs={"axis": 2})
    return make.swap(rows, 1, 2)


def _computed_matrix(length: Dim) -> Node:
    require("le", length, _LONGEST)
    places = make.arange(length)
    steps = make.binary(
        "remainder", make.mul(make.reshape(places, (length, 1, 1, 1)), make.reshape(places, (-1, 1))), length
    )
    angles = make.div(make.mul(make.cast(steps, torch.float32), 2 * math.pi), make.full([1], length, torch.float32))
    quarters = torch.tensor([[0, 1], [-1, 0]]).view(1, 2, 1, 2) * math.pi / 2
    return make.reshape(make.unary("cos", make.add(angles, quarters)), (2 * length, 2 * length))

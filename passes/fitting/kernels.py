"""Describes how a runtime's kernels differ from torch's, on any processor that the runtime supports."""

from __future__ import annotations

import math
from dataclasses import dataclass

from unjit.passes.fitting.ranges import LARGEST
from unjit.passes.small.moves import MOVES

_EXACT_EVERYWHERE = MOVES | {"cast", "neg", "add", "sub", "mul", "sqrt", "floor", "ceil", "sum"}


@dataclass(frozen=True)
class Kernels:
    largest_integer: int
    exact: frozenset[str] = frozenset()  # further ops that are right for zeros, infinities and NaN
    selects: bool = False  # its `where` ignores a NaN in the unused branch, and its comparisons can detect NaN
    reads_sizes: bool = False  # a size may depend on the values in a tensor
    suppresses: bool = False  # it has a kernel for NMS
    rounds_quotients: bool = True  # its division is correctly rounded
    largest_angle: float = math.inf  # for which sin and cos are right
    lowest_pooled: float = -LARGEST  # the value from which a max pool starts

    def is_exact(self, op: str) -> bool:
        return op in _EXACT_EVERYWHERE or op in self.exact

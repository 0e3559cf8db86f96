"""Enforces conditions on values that cannot be proven.

Where it is enough, the accepted range of an input is narrowed. Otherwise the graph tests the values at run time, and
raises an alarm in an extra output.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import torch

from unjit.passes.fitting.ranges import FINITE, Range, Ranges, range_of_size
from unjit.passes.ir.sizes import Dim, is_free
from unjit.passes.small import make
from unjit.passes.small.graph import Node, Origin, in_order

# Limits on narrowing an input. Any narrower, it would reject values that a run-time alarm would accept.
_MOST_HALVINGS = 10
_FEWEST_INTEGERS = 2**14


class Cause(NamedTuple):
    op: str
    module: str
    case: str

    def __str__(self) -> str:
        return f"{self.op} in {self.module or 'forward'} gets {self.case}"


def _peak(x: Node) -> Node:
    return make.reshape(make.reduce("amax", make.reshape(make.cast(x, torch.float32), [1, -1]), [1]), [1])


class Checks:
    def __init__(self, inputs: Mapping[Node, Range], examples: Mapping[Node, Range]) -> None:
        self.inputs = dict(inputs)
        self.ranges = Ranges(inputs)
        self.alarms: dict[Cause, Node] = {}  # each is one number: 0, unless it is raised
        self.origins: dict[Cause, Origin] = {}  # where each was first met
        self.origin = Origin("forward")  # of the node that is being lowered
        self._examples = examples
        self._indices: set[Node] = set()

    def narrow_index(self, x: Node, bounds: Range) -> None:
        """If `x` is just an input, restrict that input to these bounds, since the source rejects other values."""
        while x.op in ("reshape", "transpose", "expand", "flip") or (x.op == "cast" and x.dtype == torch.int64):
            x = x.inputs[0]
        if x in self.inputs and x.dtype in make.INTEGERS:
            self._set(x, self.inputs[x].cut_to(bounds))
            self._indices.add(x)

    def within(self, x: Node, low: Dim, high: Dim, meaning: str) -> Node:
        """Clamp an index to the bounds, so that no runtime crashes. If that changes the index, raise an alarm."""
        if self.ranges[x].is_within(Range(range_of_size(low).high, range_of_size(high).low)):
            return x
        case = f"an integer outside {low:,} to {high:,}" if not is_free(low, high) else "an index outside its axis"
        held = make.binary("minimum", make.binary("maximum", x, low), high)
        self.forbid(make.binary("ne", held, x), meaning or case)
        return held

    def limit(self, x: Node, largest: float, case: str) -> None:
        """Raise an alarm if `|x|` exceeds `largest`.

        Later nodes may assume the bound, as an alarm voids the results.
        """
        if self.ranges[x].size > largest:
            peak = _peak(make.unary("abs", x))
            is_infinite = make.cast(make.binary("ge", peak, math.inf), torch.float32)
            self._raise(is_infinite if largest == FINITE.high else make.unary("relu", make.sub(peak, largest)), case)
            self.ranges.assume(x, self.ranges[x].cut_to(Range(-largest, largest)))

    def forbid(self, flags: Node | None, case: str) -> None:
        if flags is not None:
            self._raise(_peak(flags), case)

    def _raise(self, number: Node, case: str) -> None:
        cause = Cause(self.origin.op, self.origin.module, case)
        self.origins.setdefault(cause, self.origin)
        self.alarms[cause] = make.add(self.alarms[cause], number) if cause in self.alarms else number

    def try_to_narrow(self, x: Node, bounds: Range) -> bool:
        """Whether the integers are within the bounds, after the inputs that they come from have been narrowed."""
        if self.ranges[x].is_within(bounds):
            return True
        nodes = in_order([x], skip=lambda node: node.dtype not in make.INTEGERS)
        before = {node: self.inputs[node] for node in nodes if node in self.inputs and node not in self._indices}
        for narrowed in (*self._halved(before), before):
            for node, own in narrowed.items():
                self._set(node, own)
            self.ranges.forget(node for node in nodes if node not in self.inputs)
            if self.ranges[x].is_within(bounds):
                return True
        return False

    def _halved(self, inputs: Mapping[Node, Range]) -> Iterator[dict[Node, Range]]:
        size = int(max((own.size for own in inputs.values()), default=0))
        for _ in range(_MOST_HALVINGS):
            size = 1 << max((size - 1).bit_length() - 1, 0)
            narrowed = {node: own.cut_to(Range(-size, size)) for node, own in inputs.items()}
            if size < _FEWEST_INTEGERS or not all(
                self._examples[node].is_within(own) for node, own in narrowed.items()
            ):
                return
            yield narrowed

    def _set(self, node: Node, bounds: Range) -> None:
        self.inputs[node] = bounds
        self.ranges.assume(node, bounds)

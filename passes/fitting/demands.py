"""Finds which special values (infinities, NaN) each node's readers can handle, and where rounding matters."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from unjit.passes.fitting.kernels import Kernels
from unjit.passes.small import make
from unjit.passes.small.division import is_power_of_two
from unjit.passes.small.graph import Graph, Node
from unjit.passes.small.moves import MOVES

ELEMENTWISE = frozenset({*make.UNARY, *make.BINARY, "cast", "where", "clip", "gelu", "gelu_tanh", "leaky_relu", "elu"})
_ENDS_INFINITY = {*make.COMPARISONS, "clip", "sigmoid", "tanh", "erf", "hardsigmoid", "argmax", "top_k", "quantize"}
_KEEPS_SIGN = MOVES | {"cast", "add", "where", "maximum", "minimum", "amax", "amin", "max_pool", "relu"}
_PASSES_INFINITY = {"abs", "neg", "sub", "mul", "div", "floor", "ceil", "round", "sqrt", "rsqrt", "exp", "log"}
_PASSES_INFINITY |= {"leaky_relu", "pow"}
_TAKES_INFINITY = _ENDS_INFINITY | _KEEPS_SIGN | _PASSES_INFINITY | {"softmax", "sum", "cumsum", "asin", "acos"}
_JUMPS = {
    *make.COMPARISONS,
    "floor",
    "ceil",
    "round",
    "floor_divide",
    "remainder",
    "argmax",
    "top_k",
    "survivors",
    "int_repr",
}


class Values(enum.IntEnum):
    """The floats that a tensor may hold. Each kind includes the kinds before it."""

    FINITE = 0
    MASKS = 1  # and minus infinity
    NUMBERS = 2  # and plus infinity
    ALL = 3  # and NaN

    @property
    def wording(self) -> str | None:
        """How the description of a model's input states this kind to the user."""
        return ("finite", "finite or -inf", "free of NaN", None)[self]


def values_in(examples: Sequence[Tensor]) -> Values:
    tests = {Values.MASKS: torch.isneginf, Values.NUMBERS: torch.isposinf, Values.ALL: torch.isnan}
    return max((kind for kind, test in tests.items() if any(test(x).any() for x in examples)), default=Values.FINITE)


class Demands:
    def __init__(self, graph: Graph, kernels: Kernels) -> None:
        self._kernels = kernels
        self._before_a_jump = feeding(graph, is_jump, ELEMENTWISE | MOVES)
        # Handled without an alarm and, if ALL, without a repair.
        self.bears: dict[Node, Values] = defaultdict(lambda: Values.ALL)
        self.is_spared = set(graph.outputs)  # nodes in which an infinity or a NaN need not lead to an alarm
        for node in reversed(graph.nodes()):
            passes_on = (
                node.op in ("reshape", "transpose", "concat", "add", "sub", "mul") and node not in self.is_spared
            )
            for x in node.inputs:
                self.bears[x] = min(self.bears[x], self._bears(node))
                if not (passes_on or self.needs_finite(node)):
                    self.is_spared.add(x)
        self.tested_for_nan = feeding(graph, is_nan_test, ELEMENTWISE | MOVES if kernels.selects else MOVES)

    def needs_finite(self, node: Node) -> bool:
        if node.op == "scatter":
            return node["how"] in ("add", "mul")
        return node.op not in _TAKES_INFINITY or (node.op == "cast" and not node.dtype.is_floating_point)

    def needs_rounding(self, node: Node) -> bool:
        """Whether the node is a division whose last bit matters, and which the runtime may round wrongly."""
        is_rough = node.op == "div" and not self._kernels.rounds_quotients and not is_power_of_two(node.inputs[1])
        return is_rough and node in self._before_a_jump

    def runs_as_it_is(self, node: Node) -> bool:
        """Whether the runtime handles NaN correctly in this node and in all nodes after it."""
        is_exact = node.dtype.is_floating_point and self._kernels.is_exact(node.op) and not self.needs_finite(node)
        return is_exact and self.bears[node] is Values.ALL and not self.needs_rounding(node)

    def _bears(self, node: Node) -> Values:
        if self.runs_as_it_is(node):
            return Values.ALL
        if self.needs_finite(node):
            return Values.FINITE
        if node.op in _ENDS_INFINITY:
            return Values.NUMBERS
        if node.op == "softmax":
            return Values.MASKS
        if node.op in _KEEPS_SIGN:
            return min(self.bears[node], Values.NUMBERS)
        return Values.NUMBERS if node.op in _PASSES_INFINITY and self.bears[node] >= Values.NUMBERS else Values.FINITE


def is_jump(node: Node) -> bool:
    """Whether the last digit of an operand can change the whole result."""
    return node.op in _JUMPS or (node.op == "cast" and node.dtype in make.INTEGERS)


def is_nan_test(node: Node) -> bool:
    return node.op in ("eq", "ne") and node.inputs[0] is node.inputs[1] and node.inputs[0].dtype.is_floating_point


def feeding(graph: Graph, is_end: Callable[[Node], bool], through: Collection[str] | None = None) -> set[Node]:
    """The nodes whose values reach an `is_end` node through these ops, or through any op if `through` is None."""
    found: set[Node] = set()
    for node in reversed(graph.nodes()):
        if is_end(node) or (node in found and (through is None or node.op in through)):
            found.update(node.inputs)
    return found

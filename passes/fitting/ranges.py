"""The least and the greatest value that each node can take, for any inputs within their own ranges.

An infinite bound means that the value can be infinite. A float of unknown size is bounded by the largest float32:
sums and products of finite numbers are assumed not to overflow. The nodes must not be able to give NaN.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from unjit.passes.ir.guards import bounds_of
from unjit.passes.ir.sizes import Dim, product_of
from unjit.passes.small import make
from unjit.passes.small.evaluate import FUNCTIONS
from unjit.passes.small.graph import Node, in_order
from unjit.passes.small.moves import MOVES

LARGEST = torch.finfo(torch.float32).max
SMALLEST = torch.finfo(torch.float32).tiny


class Range(NamedTuple):
    low: float
    high: float

    @property
    def size(self) -> float:
        return max(-self.low, self.high)

    def is_within(self, other: Range) -> bool:
        return other.low <= self.low and self.high <= other.high

    def cut_to(self, other: Range) -> Range:
        return Range(*(min(max(bound, other.low), other.high) for bound in self))


FINITE = Range(-LARGEST, LARGEST)
ANY = Range(-math.inf, math.inf)


def hull(values: Iterable[float]) -> Range:
    numbers = [value for value in values if not math.isnan(value)] or [0]
    return Range(min(numbers), max(numbers))


def range_of_data(data: Tensor) -> Range:
    """The least and the greatest element, ignoring NaNs."""
    if data.is_quantized or data.is_complex() or not data.numel():
        return FINITE
    numbers = data[~data.isnan()] if data.isnan().any() else data
    return Range(numbers.min().item(), numbers.max().item()) if numbers.numel() else Range(0, 0)


def range_of_dtype(dtype: torch.dtype) -> Range:
    if dtype == torch.bool:
        return Range(0, 1)
    return Range(torch.iinfo(dtype).min, torch.iinfo(dtype).max) if dtype in make.INTEGERS else ANY


def range_of_size(size: Dim) -> Range:
    """No runtime has a tensor with more elements than 32 bits can count."""
    return Range(*bounds_of(size)).cut_to(range_of_dtype(torch.int32))


class Ranges:
    def __init__(self, inputs: Mapping[Node, Range]) -> None:
        self._known = dict(inputs)

    def __getitem__(self, node: Node) -> Range:
        for new in in_order([node], skip=self._known.__contains__):
            given = [self._known[x] for x in new.inputs]
            low, high = _RULES.get(new.op, _unknown)(new, *given)
            found = Range(low * (abs(low) >= SMALLEST), high * (abs(high) >= SMALLEST))  # tiny values may underflow
            overflows = new.op in ("exp", "pow")
            self._known[new] = Range(*(_rounded(bound, new.dtype, overflows) for bound in found))
        return self._known[node]

    def assume(self, node: Node, bounds: Range) -> Node:
        """Record bounds for the node that interval arithmetic cannot derive."""
        self._known[node] = bounds
        return node

    def forget(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self._known.pop(node, None)


def _rounded(bound: float, dtype: torch.dtype, overflows: bool) -> float:
    """Round a bound as the dtype does: `x.clamp(max=0.1)` reaches float32's 0.1, which is above float64's."""
    if abs(bound) <= LARGEST or math.isinf(bound):
        return torch.tensor(bound, dtype=dtype).item() if dtype == torch.float32 else bound
    return math.copysign(math.inf if overflows else LARGEST, bound)


def _unknown(node: Node, *_: Range) -> Range:
    return range_of_dtype(node.dtype).cut_to(FINITE)


def _any_of(node: Node, *given: Range) -> Range:
    return hull([*itertools.chain(*given), *([node["value"]] if node.attrs.get("mode") == "constant" else [])])


def _at_corners(node: Node, *given: Range) -> Range:
    """The range of an op that is monotonic in each operand, on either side of zero."""
    points = [[*bounds, *[0] * (bounds.low < 0 < bounds.high)] for bounds in given]
    corners = torch.tensor(list(itertools.product(*points)), dtype=torch.float64)
    return hull(FUNCTIONS[node.op](node, *corners.T).tolist())


def _exactly(function: Callable[[float, float], float]) -> Callable[..., Range]:
    """A rule that applies the function to the bounds as Python numbers, which hold any integer exactly."""
    return lambda node, first, second: hull(itertools.starmap(function, itertools.product(first, second)))


def _mul(node: Node, first: Range, second: Range) -> Range:
    products = _times(first, second)
    return Range(max(products.low, 0), products.high) if node.inputs[0] is node.inputs[1] else products


def _sub(node: Node, first: Range, second: Range) -> Range:
    is_below_its_peak = node.inputs[1].op == "amax" and node.inputs[1].inputs[0] is node.inputs[0]
    found = hull(one - other for one, other in itertools.product(first, second))
    return Range(min(found.low, 0), 0) if is_below_its_peak else found


def _div(node: Node, first: Range, second: Range) -> Range:
    if second.low <= 0 <= second.high:
        return Range(0, math.inf) if min(first.low, second.low) >= 0 else ANY
    return _at_corners(node, first, second)


def _floor_divide(node: Node, first: Range, second: Range) -> Range:
    if second.low <= 0 <= second.high:  # a zero divisor is rejected elsewhere
        return FINITE if node.dtype.is_floating_point else Range(-first.size, first.size)
    return hull(one // other for one, other in itertools.product(first, second))


def _remainder(node: Node, first: Range, second: Range) -> Range:
    step = node.dtype in make.INTEGERS
    return Range(min(second.low + step, 0), max(second.high - step, 0))


def _pow(node: Node, base: Range, exponent: Range) -> Range:
    return _at_corners(node, Range(max(base.low, 0), base.high), exponent)


def _cast(node: Node, x: Range) -> Range:
    if node.dtype in make.INTEGERS and x.size < math.inf:
        return Range(math.trunc(x.low), math.trunc(x.high))
    return x


def _compare(node: Node, first: Range, second: Range) -> Range:
    outcomes = {getattr(operator, node.op)(*pair) for pair in itertools.product(first, second)}
    if node.op in ("eq", "ne") and first.low <= second.high and second.low <= first.high:
        outcomes.add(node.op == "eq")
    return hull(map(int, outcomes))


def _sum(node: Node, x: Range) -> Range:
    (source,) = node.inputs
    if node.op == "cumsum":
        return _times(x, Range(1, range_of_size(source.shape[node["axis"]]).high))
    return _times(x, range_of_size(product_of(source.shape[axis] for axis in node["axes"])))


def _times(first: Range, second: Range) -> Range:
    return hull(0 if 0 in pair else pair[0] * pair[1] for pair in itertools.product(first, second))


def _prod(node: Node, x: Range) -> Range:
    size = x.size if x.size <= 1 else LARGEST
    return Range(0 if x.low >= 0 else -size, size)


def _places(node: Node, x: Range) -> Range:
    return Range(0, range_of_size(node.inputs[0].shape[node["axis"]]).high - 1)


def _scatter(node: Node, x: Range, indices: Range, values: Range) -> Range:
    if node["how"] == "add":
        low, high = _times(values, Range(0, range_of_size(node.inputs[1].shape[node["axis"]]).high))
        return Range(x.low + low, x.high + high)
    return FINITE if node["how"] == "mul" else hull([*x, *values])


def _matmul(node: Node, first: Range, second: Range) -> Range:
    return _times(_times(first, second), range_of_size(node.inputs[0].shape[-1]))


def _weighted(node: Node, x: Range) -> Range:
    """Track only the sign, as for a non-negative power spectrum that goes through a filter bank."""
    return Range(float(node["bias"].min()), LARGEST) if x.low >= 0 and node["weight"].min() >= 0 else FINITE


_MONOTONIC = [
    "abs",
    "floor",
    "ceil",
    "round",
    "sqrt",
    "rsqrt",
    "exp",
    "log",
    "erf",
    "asin",
    "acos",
    "atan",
    "relu",
    "sigmoid",
    "tanh",
    "hardsigmoid",
]
_RULES: dict[str, Callable[..., Range]] = {
    "constant": lambda node: range_of_data(node["data"]),
    **dict.fromkeys((*MOVES, "mean", "amax", "amin", "max_pool", "avg_pool"), _any_of),
    "resize": lambda node, x: FINITE if "cubic" in node["mode"] else x,
    **dict.fromkeys(("take", "gather"), lambda node, x, indices: x),
    "scatter": _scatter,
    "quantize": lambda node, x: Range(*node["grid"].bounds),
    "survivors": lambda node, boxes: Range(0, 1),
    "number": lambda node: range_of_size(node["value"]) if node.dtype == torch.int64 else _unknown(node),
    "arange": lambda node: Range(0, range_of_size(node.shape[0]).high - 1),
    "where": lambda node, condition, yes, no: hull([*yes, *no]),
    "cast": _cast,
    "neg": lambda node, x: Range(-x.high, -x.low),
    **dict.fromkeys((*_MONOTONIC, "leaky_relu", "elu", "clip"), _at_corners),
    **dict.fromkeys(("silu", "mish", "hardswish", "gelu", "gelu_tanh"), lambda node, x: Range(-0.4, max(x.high, 0))),
    **dict.fromkeys(("sin", "cos"), lambda node, x: Range(-1, 1)),
    "atan2": lambda node, *_: Range(-4, 4),
    "add": _exactly(operator.add),
    "sub": _sub,
    "mul": _mul,
    "div": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "pow": _pow,
    "maximum": _exactly(max),
    "minimum": _exactly(min),
    **dict.fromkeys(make.COMPARISONS, _compare),
    **dict.fromkeys(("sum", "cumsum"), _sum),
    "prod": _prod,
    **dict.fromkeys(("argmax", "top_k"), _places),
    "softmax": lambda node, x: Range(0, 1),
    "matmul": _matmul,
    **dict.fromkeys(("linear", "conv", "conv_transpose"), _weighted),
}
